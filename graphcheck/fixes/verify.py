"""Decides whether a candidate is a repair, by running it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal

from graphcheck.base.events import Backward
from graphcheck.base.interventions import AllowForbiddenWrites, CopySavedTensors, HoldWeights, Intervention
from graphcheck.base.torch_messages import VERSION_ERROR
from graphcheck.fixes.crossing import LinesRun
from graphcheck.fixes.edits import Sources
from graphcheck.fixes.experiments import ProofExperiments
from graphcheck.fixes.plan import Candidate
from graphcheck.fixes.program import MATCHING, conflicts_of
from graphcheck.fixes.reaching import unreached_lines
from graphcheck.lint import phrases
from graphcheck.lint.findings import Ending, Finding, Result
from graphcheck.lint.measurements import NO_NOISE, Comparison, Line, Measurements
from graphcheck.runner.experiments import BackgroundRun
from graphcheck.source import files

_LONGEST_REASON = 140


class Unprovable(Exception):
    """No candidate can be judged, for the reason given."""


@dataclass(frozen=True, eq=False)
class Proof:
    """A candidate that passed verification, with what was compared and how closely it agreed."""

    candidate: Candidate
    verdict: Literal["exact", "changed"]
    errors: dict[str, float]  # the largest relative error of each optimizer's gradient
    steps: int  # that were taken, and not skipped by a scaler; with no optimizer, backward calls
    inherited: tuple[Finding, ...] = ()  # of the original, and no longer visible to the rules, though still there
    changed_state: str | None = None  # which buffers now end up otherwise, in words
    unrun: tuple[Line, ...] = ()  # between the edits
    counts_backwards: bool = False
    noise: float = 0.0  # between the gradients of two reference runs, where it had to be allowed for
    phases: int = 0  # later ones, that were compared too
    base: Sources = field(default_factory=Sources)  # the version that it was compared with
    diagnosis: Result | None = None  # of the repaired source

    @property
    def remaining(self) -> tuple[Finding, ...]:
        """With the line numbers of the repaired source."""
        return self.diagnosis.findings if self.diagnosis else ()


@dataclass(frozen=True)
class Rejection:
    """A candidate that failed verification, and why."""

    candidate: Candidate
    reason: str
    diagnosis: Result | None = None  # if conflicts are left


class Verifier:
    """Proves or rejects candidates, by running each and comparing it with one reference run.

    The reference is the program before the edit, with copies of its saved tensors and any further interventions.
    """

    def __init__(
        self,
        experiments: ProofExperiments,
        diagnosis: Result,
        select: Callable[[Result], Result],
        base: Sources | None = None,
        interventions: Sequence[Intervention] = (),
    ) -> None:
        self._base = base or Sources()
        self._measure_base = partial(experiments.measure, self._base, CopySavedTensors(), *interventions)
        self._gives_only_values = AllowForbiddenWrites() in interventions
        self._experiments = experiments
        self._diagnosis = diagnosis
        self._select = select
        self._noise = NO_NOISE  # until a candidate fails, and the reference is run again
        self._reference = self._measure_base(lines_in=diagnosis.run_facts.training_names().files)

    @cached_property
    def reference(self) -> Measurements:
        run = self._reference.result()
        if run.failure:
            raise Unprovable(f"in the reference run, the script {_shortened(run.failure)}")
        is_scaled = any(isinstance(call, Backward) and call.is_scaled for call in self._diagnosis.timeline)
        if is_scaled and not self._diagnosis.torch_steps:
            raise Unprovable("the scaler let no step through, so there is nothing to compare")
        if not _has_gradient(run) and not self._gives_only_values:
            raise Unprovable("no step had a gradient that is finite and not zero, so there is nothing to compare")
        return run

    @cached_property
    def _zero_lr_reference(self) -> BackgroundRun[Measurements]:
        return self._measure_base(HoldWeights())

    @cached_property
    def _names(self) -> dict[int, str]:
        """The diagnosis ran the same program, so its optimizers first stepped in the same order."""
        numbers = list(dict.fromkeys(number for _, number in self.reference.by_optimizer))
        names = list(self._diagnosis.torch_steps)
        return dict(zip(numbers, names, strict=True)) if len(numbers) == len(names) else {}

    @cached_property
    def _unrepeatable(self) -> str | None:
        again = self._measure_base(longer=True).result()
        self._noise = self._compare(self.reference, again).as_noise()
        return self._compare(self.reference, again).training()

    @cached_property
    def _lines_run(self) -> LinesRun:
        return LinesRun(self._base, self.reference.lines)

    def _compare(self, expected: Measurements, actual: Measurements) -> Comparison:
        return Comparison(expected, actual, self._names, self._noise)

    def run_plain(self, candidate: Candidate, *, keeps_old_values: bool = False) -> BackgroundRun[Measurements]:
        def is_decided(run: Measurements) -> bool:
            if candidate.claims - MATCHING or not self._reference.future.done() or len(run.updates) > 64:
                return False
            reference = self._reference.result()
            comparison = Comparison(reference, run, {}, self._noise)
            is_past = not reference.finished and all(each.updates < len(run.updates) for each in reference.snapshots)
            has_caught_up = is_past and not comparison.steps() and not comparison.losses()
            return has_caught_up or bool(comparison.gradients())

        interventions = [CopySavedTensors()] if keeps_old_values else []
        followed = self._diagnosis.run_facts.training_names().files if "mended" in candidate.claims else ()
        adds_steps = any(edit.adds_steps for edit in candidate.edits)
        return self._experiments.measure(
            candidate.sources,
            *interventions,
            longer=True,
            has_more_steps=adds_steps,
            lines_in=followed,
            give_up=is_decided,
        )

    def mismatch(self, plain: Measurements) -> str | None:
        """Why a run is not exact."""
        comparison = self._compare(self.reference, plain)
        return comparison.gradients() or _shortened(plain.failure) or comparison.training() or comparison.state()

    def verify(self, candidate: Candidate, meanwhile: Callable[[], None] = lambda: None) -> Proof | Rejection:
        """`meanwhile` may start further experiments, which then queue behind this candidate's."""
        with ExitStack() as cleanup:
            # Once the reference has ended, the plain run can stop early. So it is not the one to run beside it.
            lint = self._experiments.lint(candidate.sources) if self._experiments.run_in_pairs else None
            plain = self.run_plain(candidate)
            lint = lint or self._experiments.lint(candidate.sources)
            cleanup.callback(lint.drop)
            meanwhile()
            cleanup.callback(plain.drop)
            if reason := self._unseen(candidate):
                return Rejection(candidate, reason)
            failure = plain.result().failure
            if failure and VERSION_ERROR in failure and self.reference:  # which raises if nothing can be proved
                return Rejection(candidate, "still raises", self._selected(candidate, lint.result()))
            outcome = self._judge(candidate, plain.result(), cleanup)
            if isinstance(outcome, Proof):
                return self._linted(outcome, self._selected(candidate, lint.result()))
            noise = self._noise
            if not failure and self._unrepeatable:
                raise Unprovable(
                    f"the script does not repeat itself, even when seeded: run twice, {self._unrepeatable}"
                )
            if self._noise is not noise:
                return self.verify(candidate)
            # A silent conflict that was hidden behind the first also shows as a wrong gradient.
            is_silent = any(finding.silent for finding in self._diagnosis.findings if finding.conflicts)
            return Rejection(candidate, outcome, self._selected(candidate, lint.result()) if is_silent else None)

    def verify_past_crash(self, candidate: Candidate) -> Proof | Rejection:
        """The diagnosis is the candidate's own. What it shows was hidden behind the crash, and has its turn later."""
        with ExitStack() as cleanup:
            plain = self.run_plain(candidate, keeps_old_values=bool(conflicts_of(self._diagnosis)))
            outcome = self._judge(candidate, plain.result(), cleanup)
        return (
            self._completed(outcome, self._diagnosis) if isinstance(outcome, Proof) else Rejection(candidate, outcome)
        )

    def _unseen(self, candidate: Candidate) -> str | None:
        crossed = [statement for edit in candidate.edits for statement in edit.crossed]
        unrun = self._lines_run.unrun(crossed) if crossed else []
        return f"moves a statement across {places(unrun)}, which did not run" if unrun else None

    def _judge(self, candidate: Candidate, plain: Measurements, cleanup: ExitStack) -> Proof | str:
        if candidate.claims == {"mended"}:
            return self._mended(candidate, plain)
        if candidate.claims - MATCHING:
            return self._changed(candidate, plain, cleanup)
        errors = self._compare(self.reference, plain).errors()
        verdict: Literal["exact", "changed"] = "changed" if candidate.claims else "exact"
        return self.mismatch(plain) or Proof(candidate, verdict, errors, len(self.reference.updates))

    def _mended(self, candidate: Candidate, plain: Measurements) -> Proof | str:
        """Every gradient may differ, so no reference has the right ones. The training has to be the same in outline.

        The rules then measure the edited program again. Their silence counts only because it got to the same lines.
        """
        outline = self._compare(self.reference, plain)
        if reason := _shortened(plain.failure) or outline.steps() or outline.trained():
            return reason
        if all(map(math.isfinite, self.reference.losses)) and not all(map(math.isfinite, plain.losses)):
            return "makes a loss that is not finite"
        spans = [span for edit in candidate.edits for span in edit.shown_at]
        if unreached := unreached_lines(self._base, candidate.sources, spans, self.reference.lines, plain.lines):
            return f"could not be checked: the edited script did not reach {places(unreached)}"
        return Proof(candidate, "changed", {}, len(self.reference.updates))

    def _completed(self, proof: Proof, result: Result) -> Proof:
        unrun = tuple(self._lines_run.between_edits(proof.candidate.sources))
        phases = len(result.fast_forward.phases) if result.fast_forward else 0
        noise = max(self._noise.gradients, default=0.0)
        return replace(
            proof,
            diagnosis=result,
            unrun=unrun,
            phases=phases,
            base=self._base,
            noise=noise,
            counts_backwards=not self._diagnosis.torch_steps,
        )

    def _changed(self, candidate: Candidate, plain: Measurements, cleanup: ExitStack) -> Proof | str:
        moving = self._compare(self.reference, plain)
        if reason := _shortened(plain.failure) or moving.steps():
            return reason
        allows_write = candidate.claims == {"write-allowed"}
        if not _has_gradient(plain):
            return "leaves no gradient"
        if (
            allows_write and not self._diagnosis.torch_steps
        ):  # an update by hand, whose values as written are all there is
            return self.mismatch(plain) or Proof(candidate, "changed", moving.errors(), len(plain.updates))
        if not self._diagnosis.torch_steps:
            return "cannot be checked without an optimizer"
        if "detached-constant" in candidate.claims and candidate.edits[1:]:
            return "cannot be checked: this detach would hide a fault in the other edits"
        if candidate.claims != {"redone"} and (reason := moving.trained()):
            return reason
        controls = [
            self._experiments.measure(candidate.sources, CopySavedTensors()),
            self._experiments.measure(candidate.sources, CopySavedTensors(), HoldWeights(), longer=True),
        ]
        for run in controls:
            cleanup.callback(run.drop)
        own, zero_lr, before = (run.result() for run in (*controls, self._zero_lr_reference))
        if failure := own.failure or zero_lr.failure or before.failure:
            return f"could not be checked: a control run {_shortened(failure)}"
        true = self._compare(own, plain)
        held = self._compare(before, zero_lr)
        if reason := true.gradients() or true.steps():
            return reason
        if candidate.claims == {"redone"}:
            reason = held.training()
        elif allows_write:
            reason = held.steps() or held.trained() or held.losses()
        else:  # A detach changes gradients but no values; and in the first step, no state has been carried yet.
            first = None if "detached-constant" in candidate.claims else held.gradients(steps=1)
            reason = held.steps() or held.trained() or held.losses() or first
        if reason:
            return f"with the weights held still, {reason}"
        return Proof(candidate, "changed", true.errors(), len(own.updates), changed_state=held.state())

    def _selected(self, candidate: Candidate, result: Result) -> Result:
        with candidate.sources.in_linecache():
            return self._select(result.with_unreached())

    def _linted(self, proof: Proof, result: Result) -> Proof | Rejection:
        if conflicts_of(result):
            return Rejection(proof.candidate, "leaves an overwrite", result)
        if result.internal_error or not result.backwards or result.ending is Ending.CRASHED:
            return Rejection(proof.candidate, "could not be checked by the rules")
        known = {(finding.rule, finding.optimizer) for finding in self._diagnosis.findings if finding.fails}
        if new := [f.rule for f in result.findings if f.fails and (f.rule, f.optimizer) not in known]:
            return Rejection(proof.candidate, f"brings a new finding: {phrases.listed(new)}")
        # The same gradients hold the same leak, also where they are now assigned by hand.
        visible = {(finding.rule, finding.optimizer) for finding in result.findings}
        leaks = [
            f for f in self._diagnosis.findings if f.rule == "gradient-leak" and (f.rule, f.optimizer) not in visible
        ]
        return replace(
            self._completed(proof, result), inherited=() if "corrected" in proof.candidate.claims else tuple(leaks)
        )


def _has_gradient(run: Measurements) -> bool:
    return any(any(sketch) for update in run.updates for sketch in update.gradients)


def places(lines: Sequence[Line]) -> str:
    return phrases.listed(str(files.position(path, number)) for path, number in lines)


def _shortened(failure: str | None) -> str | None:
    return f"{failure[: _LONGEST_REASON - 3]}..." if failure and len(failure) > _LONGEST_REASON else failure
