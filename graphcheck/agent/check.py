"""The one core: events go in, and a result can be taken at any time. Every front end wraps this."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from graphcheck.agent.torch_api import versions
from graphcheck.base import debug
from graphcheck.base.events import Event, InternalError
from graphcheck.lint import phrases, rules
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.analysis.budget import Budget
from graphcheck.lint.findings import Result

if TYPE_CHECKING:
    from graphcheck.agent.record.state.sink import Rewrite

LOCATING_RULES = ("non-finite-gradient", "non-finite-loss")
MODEL_RULES = ("samples-mixed", "future-leak", "misaligned-labels", "constant-output")


class Check:
    """Records one program, feeds the events to an `Analysis`, and runs the rules on it when asked for a result.

    Each front end makes one, and the monitor one for each window.
    """

    def __init__(self, loaded_files: Callable[[], list[str]] = list) -> None:
        self._loaded_files = loaded_files
        self.restart()

    def restart(self) -> None:
        self.analysis = Analysis(self._loaded_files)
        self.lock = threading.RLock()

    def observe(self, event: Event) -> None:
        with self.lock:
            try:
                self.analysis.observe(event)
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        """A failure of ours must neither reach the program nor pass for a clean run."""
        debug.swallowed(error, "an analysis or a rule failed")
        self.analysis.history.observe(InternalError.of(error))

    def recording(
        self,
        *,
        strict: bool,
        locates_non_finite: bool,
        is_short: bool = False,
        checks_functions: bool = True,
        checks_models: bool = True,
        draws_graphs: bool = False,
        measures: bool = False,
        reruns: bool = False,
        vital_steps: int = 0,
        after_event: Callable[[Event], None] = lambda event: None,
        on_error: Callable[[BaseException], None] = lambda error: None,
        rewrite: Rewrite | None = None,
    ) -> AbstractContextManager[None]:
        versions.require_supported()  # it imports torch, which takes seconds
        from graphcheck.agent.record.recording import recording
        from graphcheck.agent.record.state.sink import Listener

        def on_event(event: Event) -> None:
            self.observe(event)
            after_event(event)

        listener = Listener(
            on_event=on_event,
            on_error=on_error,
            strict=strict,
            locates_non_finite=locates_non_finite,
            is_short=is_short,
            draws_graphs=draws_graphs,
            measures=measures,
            reruns=reruns,
            rewrite=rewrite,
            checks_functions=checks_functions,
            checks_models=checks_models,
            vital_steps=vital_steps,
        )
        return recording(listener)

    def budget(self, steps: int | None, *, fast_forward_follows: bool = False) -> Budget:
        return Budget(self.analysis, steps, fast_forward_follows=fast_forward_follows)

    def lagging(self, steps: int) -> tuple[str, ...]:
        return tuple(optimizer.name for optimizer in self.analysis.pending_steps.lagging(steps))

    def _about_skipped_steps(self) -> list[str]:
        skipped = self.analysis.skipped_steps.by_optimizer.items()
        names = [each.name for each, skips in skipped if skips.count > 1 and not self.analysis.history.steps[each.name]]
        return [f"the GradScaler skipped every step of {name}, as the gradient overflowed" for name in names]

    def result(self, steps: int = 0) -> Result:
        """What is known so far. `steps` is how many each optimizer was meant to take."""
        with self.lock:
            history = self.analysis.history
            return Result(
                findings=tuple(rules.check(self.analysis, on_error=self._fail)),
                backwards=history.backwards,
                steps=dict(history.steps),
                lagging=self.lagging(steps),
                unjudged=rules.needing_more_than(max(history.steps.values(), default=0)),
                remarks=(*history.remarks, *self._about_skipped_steps(), *versions.caveats()),
                internal_error=history.internal_error,
                training=self.analysis.grad_history.training(),
                models=self.analysis.model_tests.coverage(phrases.groups),
                flow=self.analysis.flow(),
                vitals=self.analysis.vitals.vitals,
                between=tuple(history.between),
                timeline=tuple(history.timeline),
                clock=history.backwards + history.steps.total(),
                run_facts=self.analysis.pending_steps.run_facts(),
                reentrant=frozenset(history.reentrant),
                graphs=tuple(history.graphs.values()),
                rank_log=self.analysis.rank_log or None,
            )
