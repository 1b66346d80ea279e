"""The one core: events go in, and a result can be taken at any time. Every front end wraps this."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

from graphcheck import rules
from graphcheck.analysis import Analysis
from graphcheck.errors import chain_of
from graphcheck.findings import Result
from graphcheck.trace import Event, Failure

if TYPE_CHECKING:
    from graphcheck.record import Rewrite

LOCATING_RULE = "non-finite-gradient"


class Session:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.analysis = Analysis()
        self.lock = threading.RLock()

    def observe(self, event: Event) -> None:
        with self.lock:
            try:
                self.analysis.observe(event)
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        """A failure of ours must neither reach the program nor pass for a clean run."""
        self.analysis.history.observe(Failure.of(error))

    def recording(
        self,
        *,
        strict: bool,
        locates_non_finite: bool,
        draws_graphs: bool = False,
        after_event: Callable[[Event], None] = lambda event: None,
        on_error: Callable[[BaseException], None] = lambda error: None,
        rewrite: Rewrite | None = None,
    ) -> AbstractContextManager[None]:
        from graphcheck import record  # it imports torch, which takes seconds

        def on_event(event: Event) -> None:
            self.observe(event)
            after_event(event)

        return record.recording(record.Listener(on_event, on_error, strict, locates_non_finite, draws_graphs, rewrite))

    def result(self, steps: int = 1) -> Result:
        """What is known so far. `steps` is how many each optimizer was meant to take."""
        with self.lock:
            history = self.analysis.history
            return Result(
                findings=tuple(rules.check(self.analysis, on_error=self._fail)),
                backwards=history.backwards,
                steps=dict(history.steps),
                lagging=tuple(history.short_of(steps)),
                remarks=tuple(history.remarks),
                fault=history.fault,
                training=self.analysis.ledger.training(),
                timeline=tuple(history.timeline),
                graphs=tuple(history.graphs.values()),
            )


def ended_by(result: Result, error_text: str | None) -> Result:
    """Drop the explanations of errors that did not end the run. An empty text is a failure that left no message."""
    findings = [
        finding
        for finding in result.findings
        if not finding.only_if_fatal
        or (error_text is not None and (not error_text or (finding.raised or "") in error_text))
    ]
    return replace(result, findings=tuple(findings))


def text_of(error: BaseException) -> str:
    return "\n".join(map(str, chain_of(error)))
