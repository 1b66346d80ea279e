"""Decides whether a candidate is a repair, by running it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from graphcheck import phrases
from graphcheck.findings import Ending, Finding, Result
from graphcheck.fixes.edits import Sources
from graphcheck.fixes.observations import Comparison, Measurements
from graphcheck.fixes.plan import Candidate
from graphcheck.fixes.trials import Trial, Trials
from graphcheck.torch_api.messages import VERSION_ERROR

_LONGEST_REASON = 140


class Unprovable(Exception):
    """No candidate can be judged, for the reason given."""


@dataclass(frozen=True)
class Proof:
    """A candidate that passed, and what was shown of it."""

    candidate: Candidate
    verdict: Literal["exact", "changed"]
    errors: dict[str, float]  # the largest relative error of each optimizer's gradient
    steps: int
    remaining: tuple[Finding, ...]  # with the line numbers of the repaired source
    inherited: tuple[Finding, ...] = ()  # of the original, and no longer visible to the rules, though still there
    changes_buffers: bool = False


@dataclass(frozen=True)
class Rejection:
    """A candidate that failed, and why."""

    candidate: Candidate
    reason: str
    diagnosis: Result | None = None  # if conflicts are left


class Verifier:
    """Judges the candidates of `search` against one reference run."""

    def __init__(self, trials: Trials, diagnosis: Result, select: Callable[[Result], Result]) -> None:
        self._trials = trials
        self._diagnosis = diagnosis
        self._select = select
        self._reference = trials.measure(Sources(), reference=True)

    @cached_property
    def reference(self) -> Measurements:
        run = self._reference.result()
        if run.failure:
            raise Unprovable(f"even with the old values kept, the script {_shortened(run.failure)}")
        if not any(any(update.gradient) for update in run.updates):
            raise Unprovable("no step had a gradient that is finite and not zero, so there is nothing to compare")
        return run

    @cached_property
    def _zero_lr_reference(self) -> Trial[Measurements]:
        return self._trials.measure(Sources(), reference=True, zero_lr=True)

    @cached_property
    def _names(self) -> dict[int, str]:
        """The diagnosis ran the same program, so its optimizers first stepped in the same order."""
        numbers = list(dict.fromkeys(number for _, number in self.reference.by_optimizer))
        names = list(self._diagnosis.steps)
        return dict(zip(numbers, names, strict=True)) if len(numbers) == len(names) else {}

    @cached_property
    def _unrepeatable(self) -> str | None:
        again = self._trials.measure(Sources(), reference=True, longer=True).result()
        return self._compare(self.reference, again).training()

    def _compare(self, expected: Measurements, actual: Measurements) -> Comparison:
        return Comparison(expected, actual, self._names)

    def run_plain(self, candidate: Candidate) -> Trial[Measurements]:
        def differs(run: Measurements) -> bool:
            if candidate.claims or not self._reference.future.done() or len(run.updates) > 64:
                return False
            return bool(Comparison(self._reference.result(), run, {}).gradients())

        return self._trials.measure(candidate.sources, longer=True, give_up=differs)

    def mismatch(self, plain: Measurements) -> str | None:
        """Why a run is not exact."""
        comparison = self._compare(self.reference, plain)
        return comparison.gradients() or _shortened(plain.failure) or comparison.training() or comparison.state()

    def verify(self, candidate: Candidate, meanwhile: Callable[[], None] = lambda: None) -> Proof | Rejection:
        """`meanwhile` may start further trials, which then queue behind this candidate's."""
        with ExitStack() as cleanup:
            plain = self.run_plain(candidate)
            lint = self._trials.lint(candidate.sources)
            cleanup.callback(lint.drop)
            meanwhile()
            failure = plain.result().failure
            if failure and VERSION_ERROR in failure and self.reference:
                return Rejection(candidate, "still raises", self._selected(candidate, lint.result()))
            outcome = (self._changed if candidate.claims else self._exact)(candidate, plain.result(), cleanup)
            if isinstance(outcome, Proof):
                return self._linted(outcome, self._selected(candidate, lint.result()))
            if not failure and self._unrepeatable:
                raise Unprovable(
                    f"the script does not repeat itself, even when seeded: run twice, {self._unrepeatable}"
                )
            # A silent conflict that was hidden behind the first also shows as a wrong gradient.
            is_silent = any(finding.silent for finding in self._diagnosis.findings if finding.conflicts)
            return Rejection(candidate, outcome, self._selected(candidate, lint.result()) if is_silent else None)

    def _exact(self, candidate: Candidate, plain: Measurements, cleanup: ExitStack) -> Proof | str:
        errors = self._compare(self.reference, plain).errors()
        return self.mismatch(plain) or Proof(candidate, "exact", errors, len(self.reference.updates), ())

    def _changed(self, candidate: Candidate, plain: Measurements, cleanup: ExitStack) -> Proof | str:
        moving = self._compare(self.reference, plain)
        if reason := _shortened(plain.failure) or moving.steps():
            return reason
        if not self._diagnosis.steps:
            return "cannot be checked without an optimizer"
        if "detached-constant" in candidate.claims and candidate.edits[1:]:
            return "cannot be checked: this detach would hide a fault in the other edits"
        if candidate.claims != {"redone"} and (reason := moving.trained()):
            return reason
        trials = [
            self._trials.measure(candidate.sources, reference=True),
            self._trials.measure(candidate.sources, reference=True, zero_lr=True, longer=True),
        ]
        for trial in trials:
            cleanup.callback(trial.drop)
        own, zero_lr, before = (trial.result() for trial in (*trials, self._zero_lr_reference))
        if failure := own.failure or zero_lr.failure or before.failure:
            return f"could not be checked: a control run {_shortened(failure)}"
        true = self._compare(own, plain)
        held = self._compare(before, zero_lr)
        if reason := true.gradients() or true.steps():
            return reason
        if candidate.claims == {"redone"}:
            reason = held.training()
        else:  # A detach changes gradients but no values; and in the first step, no state has been carried yet.
            first = None if "detached-constant" in candidate.claims else held.gradients(steps=1)
            reason = held.steps() or held.trained() or held.losses() or first
        if reason:
            return f"with the weights held still, {reason}"
        return Proof(candidate, "changed", true.errors(), len(own.updates), (), changes_buffers=bool(held.state()))

    def _selected(self, candidate: Candidate, result: Result) -> Result:
        with candidate.sources.in_linecache():
            return self._select(result)

    def _linted(self, proof: Proof, result: Result) -> Proof | Rejection:
        if any(finding.conflicts for finding in result.findings):
            return Rejection(proof.candidate, "leaves an overwrite", result)
        if result.fault or not result.backwards or result.ending is Ending.CRASHED:
            return Rejection(proof.candidate, "could not be checked by the rules")
        known = {(finding.rule, finding.optimizer) for finding in self._diagnosis.findings if finding.fails}
        if new := [f.rule for f in result.findings if f.fails and (f.rule, f.optimizer) not in known]:
            return Rejection(proof.candidate, f"brings a new finding: {phrases.listed(new)}")
        # The same gradients hold the same leak, also where they are now assigned by hand.
        visible = {(finding.rule, finding.optimizer) for finding in result.findings}
        leaks = [
            f for f in self._diagnosis.findings if f.rule == "gradient-leak" and (f.rule, f.optimizer) not in visible
        ]
        return replace(proof, remaining=result.findings, inherited=tuple(leaks))


def _shortened(failure: str | None) -> str | None:
    return f"{failure[: _LONGEST_REASON - 3]}..." if failure and len(failure) > _LONGEST_REASON else failure
