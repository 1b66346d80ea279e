"""Works through the findings of a script. Each repair is proved against the program as the earlier ones left it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace

from graphcheck.base.events import GraphCut
from graphcheck.fixes import plan
from graphcheck.fixes.attempt import NO_EDIT, Attempt
from graphcheck.fixes.crash_search import CrashSearch, crash_in
from graphcheck.fixes.edits import Sources
from graphcheck.fixes.experiments import ProofExperiments
from graphcheck.fixes.overwrite_search import repair_overwrites
from graphcheck.fixes.plan import Candidate
from graphcheck.fixes.program import Edit, Program, conflicts_of
from graphcheck.fixes.verify import Proof, Rejection, Verifier
from graphcheck.lint.findings import Ending, Finding, Result
from graphcheck.runner.process import Launch

MAX_CORRECTIONS = 12


@dataclass
class Repair:
    """All that `search` tried and proved, for `graphcheck fix` to report and apply."""

    attempts: list[Attempt] = field(default_factory=list)
    chain: list[Proof] = field(default_factory=list)  # each builds on the one before

    @property
    def usable(self) -> list[Proof]:
        """The versions that run."""
        return [proof for proof in self.chain if proof.diagnosis and not conflicts_of(proof.diagnosis)]

    @property
    def obstacle(self) -> str:
        return next((attempt.obstacle for attempt in reversed(self.attempts) if attempt.obstacle), NO_EDIT)

    def is_exact_up_to(self, proof: Proof) -> bool:
        return all(each.verdict == "exact" for each in self.chain[: self.chain.index(proof) + 1])

    def choice_in(self, proof: Proof) -> int | None:
        """Which of two repairs this version holds, counted from 1. None if it is from before any choice."""
        held = self.chain[: self.chain.index(proof) + 1]
        choices = (enumerate(attempt.proofs, 1) for attempt in self.attempts if attempt.proofs[1:])
        return next((number for choice in choices for number, each in choice if each in held), None)


def search(
    launch: Launch, diagnosis: Result, select: Callable[[Result], Result], say: Callable[[str], None], pick: int
) -> Repair:
    """First what stops the script, then the overwrites, and then the rest. `pick` chooses between two readings."""
    if diagnosis.internal_error or (diagnosis.ending is Ending.CRASHED and not crash_in(diagnosis)):
        return Repair(
            [Attempt(obstacle="the run failed for another reason too, so there are no gradients to compare with")]
        )
    session = _RepairSession(launch, diagnosis, select, say)
    if crash_in(diagnosis) and not session.get_past_crash():
        return session.repair
    if conflicts_of(session.diagnosis) and not session.repair_overwrites(pick):
        return session.repair
    session.correct_the_rest()
    return session.repair


class _RepairSession:
    """Repairs one finding after another, and holds the program as it stands after the repairs so far."""

    def __init__(
        self, launch: Launch, diagnosis: Result, select: Callable[[Result], Result], say: Callable[[str], None]
    ) -> None:
        self.repair = Repair()
        self.diagnosis = diagnosis
        self._sources = Sources()
        self._tried: set[object] = set()  # two findings may call for the same edit
        self._launch = launch
        self._select = select
        self._say = say

    def _adopt(self, attempt: Attempt, pick: int = 1) -> bool:
        self.repair.attempts.append(attempt)
        if attempt.proofs:
            proof = attempt.proofs[:pick][-1]
            assert proof.diagnosis is not None
            self.repair.chain.append(proof)
            self._sources = proof.candidate.sources
            self.diagnosis = proof.diagnosis
        return bool(attempt.proofs)

    def get_past_crash(self) -> bool:
        searcher = CrashSearch(self._launch, self._sources, self._select, self._say)
        attempt = searcher.run(self.diagnosis)
        self._launch = searcher.launch
        return self._adopt(attempt)

    def repair_overwrites(self, pick: int) -> bool:
        with self._sources.in_linecache():
            program = Program(self._sources, self.diagnosis)
            return self._adopt(repair_overwrites(self._launch, program, self._select, self._say), pick)

    def correct_the_rest(self) -> None:
        # Whoever came with a crash has not asked for their training to change where it may be right as it is.
        is_cautious = bool(self.repair.chain)
        given_up: set[object] = set()
        for _ in range(MAX_CORRECTIONS):
            with self._sources.in_linecache():
                program = Program(self._sources, self.diagnosis)
                faults = [f for f in self.diagnosis.findings if f.fails and f.message_key not in given_up]
                options = [(f, self._untried(plan.corrections_for(program, f))) for f in faults]
            options = [(f, edits) for f, edits in options if edits and not (is_cautious and _is_optional(f, edits[0]))]
            if not options:
                return
            finding, edits = min(options, key=lambda option: option[1][0].claim != "same")
            if not self._adopt(self._correct(finding, edits)):
                given_up.add(finding.message_key)

    def _untried(self, edits: list[Edit]) -> list[Edit]:
        return [edit for edit in edits if self._key_of(edit) not in self._tried]

    def _key_of(self, edit: Edit) -> object:
        return self._sources.spliced(edit.splices).key

    def _correct(self, finding: Finding, edits: list[Edit]) -> Attempt:
        attempt = Attempt()
        interventions = [edits[0].intervention] if edits[0].intervention else []
        with attempt.searching(), closing(ProofExperiments(self._launch, self.diagnosis, self._say)) as experiments:
            verifier = Verifier(experiments, self.diagnosis, self._select, self._sources, interventions)
            for edit in edits:
                attempt.tried += 1
                self._tried.add(self._key_of(edit))
                self._say(f"trying: {edit.summary}")
                placed = replace(edit, shown_at=tuple(filter(None, (finding.blame, finding.use))))
                outcome = verifier.verify(Candidate(self._sources, ()).then([placed]))
                if isinstance(outcome, Proof) and not _is_gone(finding, self.diagnosis, outcome):
                    outcome = Rejection(outcome.candidate, "leaves the finding")
                if isinstance(outcome, Proof) and (other := _next_cut(finding, self.diagnosis, outcome)):
                    outcome = Rejection(outcome.candidate, f"is not enough: {other.message}")
                if isinstance(outcome, Proof) and _tests_fewer_models(finding, self.diagnosis, outcome):
                    outcome = Rejection(outcome.candidate, "could not be checked: the edited model was not tested")
                if proof := attempt.note_outcome(outcome):
                    attempt.proofs.append(proof)
                    break
        return attempt


def _is_optional(finding: Finding, edit: Edit) -> bool:
    return finding.severity == "warning" and edit.claim != "same"


def _tests_fewer_models(finding: Finding, before: Result, proof: Proof) -> bool:
    """A finding from an experiment also goes away if the experiment can no longer be made."""
    earlier = sum(finding.rule in model.tested for model in before.models)
    later = sum(finding.rule in model.tested for model in proof.diagnosis.models) if proof.diagnosis else 0
    return later < earlier


def _is_gone(finding: Finding, before: Result, proof: Proof) -> bool:
    earlier = sum(each.message_key == finding.message_key for each in before.findings)
    later = sum(each.message_key == finding.message_key for each in proof.remaining)
    return later < earlier


def _next_cut(finding: Finding, before: Result, proof: Proof) -> Finding | None:
    """A value may lose its graph twice, as in `torch.tensor([loss.item()])`. One edit then mends nothing."""
    known = {each.message_key for each in before.findings}
    for other in proof.remaining:
        is_new = other.rule == finding.rule and other.message_key not in known
        if is_new and not _cut_off_by(finding).isdisjoint(_cut_off_by(other)):
            return other
    return None


def _cut_off_by(finding: Finding) -> set[str | None]:
    return {leaf.name for leaf in finding.subject.leaves} if isinstance(finding.subject, GraphCut) else set()
