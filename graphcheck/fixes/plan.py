"""From conflicts to candidates: which strategies to try for each cause, in which order, and in which combination."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from typing import NamedTuple, TypeAlias

from graphcheck.analysis.overwrites import Conflict
from graphcheck.fixes.edits import NotApplicable, Sources
from graphcheck.fixes.program import Claim, Edit, Program
from graphcheck.fixes.strategies import clone, detach, move, out_of_place, redo_forward, reorder, snapshot
from graphcheck.trace import Backward

Strategy: TypeAlias = Callable[[Program, Sequence[Conflict]], Edit | Iterable[Edit]]

_MAX_COMBINATIONS = 4096


class EditChoices(NamedTuple):
    """Conflicts that one edit repairs together, and the edits that may, most natural first."""

    conflicts: list[Conflict]
    edits: list[Edit]


@dataclass(frozen=True, eq=False)
class Candidate:
    sources: Sources
    edits: tuple[Edit, ...]

    @property
    def summary(self) -> str:
        return "; ".join(edit.summary for edit in self.edits)

    @property
    def claims(self) -> set[Claim]:
        return {edit.claim for edit in self.edits} - {"same"}

    def then(self, edits: Iterable[Edit]) -> Candidate:
        """With further edits. One that overlaps another is left for the next round."""
        taken: list[Edit] = []
        sources = self.sources
        for edit in edits:
            with suppress(NotApplicable):
                sources = self.sources.spliced(splice for each in (*taken, edit) for splice in each.splices)
                taken.append(edit)
        return Candidate(sources, (*self.edits, *taken))


def causes(program: Program) -> list[EditChoices]:
    def cause_of(conflict: Conflict) -> object:
        if not conflict.write.optimizer:
            return conflict.write.site.all_frames[0]
        return detach.is_carried(program, conflict)

    groups = reorder.grouped([c for c in program.conflicts if c.holding != "autocast"], cause_of)
    return [EditChoices(own, _edits(program, own, _strategies(program, own))) for own in groups]


def _strategies(program: Program, conflicts: Sequence[Conflict]) -> list[Strategy]:
    first, read = conflicts[0], conflicts[0].reads[0]
    if first.write.optimizer and detach.is_carried(program, first):
        is_spared = not any(map(program.needs_old_values, conflicts))
        exactly = reorder.reorder if is_spared else move.split_loop
        return [exactly, detach.without_graph, detach.detach, redo_forward.redo_forward]
    if first.write.optimizer:
        exact: list[Strategy] = [move.split_loop, reorder.reorder, reorder.reorder_without_moving, move.swap_updates]
        return [*exact, redo_forward.redo_forward]
    if not first.write.seen:
        return [clone.clone_saved]
    if read.leaf or (read.name and "." in read.name):  # the write is meant to last
        return [clone.clone_saved, move.move_write]
    if read.made_at and read.made_at.span == read.saved_at.span:
        return [out_of_place.out_of_place, clone.clone_written, clone.clone_saved, move.move_write]
    outer = first.write.site.frames[1:]
    if read.made_at or any(isinstance(call, Backward) and call.site.frames == outer for call in program.calls):
        return [out_of_place.out_of_place, clone.clone_saved, clone.clone_written, move.move_write]
    # Not an activation: whoever handed it in may count on the write, long after the steps that a trial sees.
    rebinding: list[Strategy] = [out_of_place.out_of_place, clone.clone_written]
    return [clone.clone_saved, move.move_write, *(rebinding if clone.writes_own_variable(program, first) else ())]


def _edits(program: Program, conflicts: Sequence[Conflict], strategies: Iterable[Strategy]) -> list[Edit]:
    found: dict[object, Edit] = {}
    for strategy in strategies:
        with suppress(NotApplicable):
            proposed = strategy(program, conflicts)
            for edit in [proposed] if isinstance(proposed, Edit) else proposed:
                if edit.splices:
                    program.sources.spliced(edit.splices)  # raises unless the result parses
                    found.setdefault(edit.splices, edit)
    return list(found.values())


def combinations(found: Sequence[EditChoices]) -> Iterator[tuple[Edit, ...]]:
    """An edit for each cause. Those that change the computation come last."""
    ranked = islice(product(*(list(enumerate(cause.edits)) for cause in found)), _MAX_COMBINATIONS)
    for choice in sorted(ranked, key=lambda c: (sum(e.claim != "same" for _, e in c), sum(rank for rank, _ in c))):
        yield tuple(edit for _, edit in choice)


def last_resort(program: Program) -> list[Edit]:
    """A carried graph is not preserved: it would grow without end."""
    carried = [c for c in program.conflicts if c.write.optimizer and detach.is_carried(program, c)]
    if any(conflict.backward.built >= conflict.write.clock for conflict in carried):
        return []
    return _edits(program, program.conflicts, [snapshot.snapshot])
