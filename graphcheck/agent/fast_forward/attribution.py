"""Tells, of each finding of a fast-forward run, in which phase it appeared and how far it can be trusted."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from graphcheck.agent.fast_forward.conditions import Threshold
from graphcheck.agent.fast_forward.controller import ITERATIONS_FOR_RULES, Controller, PhaseStart
from graphcheck.base.events import Span
from graphcheck.lint import phrases, rules
from graphcheck.lint.findings import FastForward, Finding, Result
from graphcheck.source.counter_conditions import Purpose


class _Circumstances(NamedTuple):
    """Where the fast-forward run was when a finding first appeared."""

    start: PhaseStart | None
    has_jumped: bool
    doubt: Span | None  # a condition that the jumps had left in another state than a real run would


class Attribution:
    """Adds to each finding the phase in which it appeared, and makes it a note if a jump may have caused it.

    It has to be shown the result after every event, as it goes by when a finding is first seen.
    """

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._first_seen: dict[object, _Circumstances] = {}

    def apply(self, result: Result) -> Result:
        controller = self._controller
        for finding in result.findings:
            if finding.identity not in self._first_seen:
                self._first_seen[finding.identity] = _Circumstances(
                    self._cause(finding), controller.jumps > 0, controller.doubt
                )
        findings = tuple(_qualified(finding, self._first_seen[finding.identity]) for finding in result.findings)
        # A phase in whose first iteration the script has crashed was not seen.
        phases = []
        for start in controller.phase_starts:
            if start.trained_iterations < controller.trained_iterations or controller.is_complete:
                phases.append(start.span)
        phases += [finding.phase for finding in findings if finding.phase]
        fast_forward = FastForward(
            phases=self._distinct(phases),
            iterations=controller.trained_iterations,
            goal=controller.goal,
            is_complete=controller.is_complete,
            obstacle=controller.obstacle,
            withdrawn=frozenset(self._first_seen).difference(finding.identity for finding in result.findings),
        )
        return replace(result, findings=findings, fast_forward=fast_forward)

    def _distinct(self, spans: list[Span]) -> tuple[Span, ...]:
        """One condition that is written twice, as by a repair that moves a step, begins one phase."""
        began = {start.span: start.trained_iterations for start in reversed(self._controller.phase_starts)}
        phases: dict[tuple[str, int], Span] = {}
        for span in spans:
            phases.setdefault((phrases.code(span), began[span]), span)
        return tuple(phases.values())

    def _cause(self, finding: Finding) -> PhaseStart | None:
        frames = [finding.blame, *(frame for site in finding.sites if site for frame in site.frames)]

        def likelihood(start: PhaseStart) -> tuple[bool | int, ...]:
            source = start.condition and start.condition.source
            guards = source and any(frame.file == start.span.file and frame.line in source.guarded for frame in frames)
            is_recent = self._controller.trained_iterations - start.trained_iterations <= ITERATIONS_FOR_RULES
            trains = source and source.purpose is Purpose.TRAINING
            return (
                is_recent,
                bool(guards),
                isinstance(start.condition, Threshold),
                start.trained_iterations,
                bool(trains),
                bool(source),
            )

        return max(self._controller.phase_starts, key=likelihood, default=None)


def _qualified(finding: Finding, circumstances: _Circumstances) -> Finding:
    start, has_jumped, doubt = circumstances
    notes = []
    if start:
        code = f"`{phrases.code(start.span)}` ({phrases.line(start.span, finding.blame)})"
        if not start.condition:
            where = f"after the first pass of the loop over {code}"
        elif start.condition.source.guarded:
            where = f"where {code} changes"
        else:
            where = f"further on in {code}"
        skipped = "; graphcheck skipped ahead to it" if has_jumped else ""
        notes.append(f"this comes later in the training, {where}{skipped}")
    reservation = None
    if has_jumped and rules.rule_named(finding.rule).judges_values and not finding.holds_for_any_values:
        reservation = "the weights were not those of a real run by then"
    elif doubt and not finding.conflicts:
        reservation = (
            f"a real run may have changed `{phrases.code(doubt)}` ({phrases.line(doubt, finding.blame)}) by then"
        )
    if reservation and finding.fails:
        notes.append(f"{reservation}, so this may not happen in one; --to-end decides")
        finding = replace(finding, severity="note")
    return replace(finding, phase=start.span if start else None, notes=(*notes, *finding.notes))
