"""The conflicts between two lines, with the facts about them that decide the remedy."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from graphcheck.base.events import Backward, GradientAccess, Leaves, Optimizer, StaleRead, Step, Write, all_of
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.source import carriers, dataflow, files
from graphcheck.source.project import may_call
from graphcheck.source.syntax import covers


@dataclass(frozen=True)
class ConflictGroup:
    """The conflicts between one line that writes and one that calls backward. Each becomes one finding."""

    analysis: Analysis
    conflicts: tuple[Conflict, ...]

    @property
    def write(self) -> Write:
        return self.conflicts[0].write

    @property
    def backward(self) -> Backward:
        return self.conflicts[0].backward

    @cached_property
    def reads(self) -> list[StaleRead]:
        """One for each tensor; first the one that PyTorch would raise on."""
        reads = sorted((read for conflict in self.conflicts for read in conflict.reads), key=_prominence)
        distinct: dict[object, StaleRead] = {}
        for read in reads:
            distinct.setdefault(read.name or (read.made_at or read.saved_at).span, read)
        return list(distinct.values())

    @property
    def main_read(self) -> StaleRead:
        return self.reads[0]

    @cached_property
    def trainers(self) -> list[Optimizer]:
        """The optimizers that this backward is for: those that step next, or were cleared just before it."""
        grad_history = self.analysis.grad_history
        backward = self.backward
        appliers = grad_history.appliers(backward.site)
        later = (call for call in self.analysis.history.timeline if getattr(call, "clock", 0) > backward.clock)
        following = takewhile(lambda call: not isinstance(call, Backward), later)
        if stepping := [call.optimizer for call in following if isinstance(call, Step) and call.optimizer in appliers]:
            return stepping
        candidates = appliers or [
            optimizer for optimizer in grad_history.optimizer_histories if optimizer.parameters & backward.reaches
        ]
        others = [optimizer for optimizer in candidates if optimizer is not self.write.optimizer] or candidates
        clears = [c.leaves for c in self.conflicts[0].between if isinstance(c, GradientAccess) and c.action == "clear"]
        return [optimizer for optimizer in others if any(leaves & optimizer.parameters for leaves in clears)] or others

    @cached_property
    def wanted(self) -> Leaves:
        """The leaves whose gradient this backward is run for."""
        if self.backward.inputs is not None:
            return self.backward.inputs
        if self.trainers:
            return all_of(optimizer.parameters for optimizer in self.trainers)
        parameters = frozenset(leaf for leaf in self.backward.reaches if leaf.is_parameter)
        return parameters - (self.write.optimizer.parameters if self.write.optimizer else set()) or parameters

    @cached_property
    def applied(self) -> Leaves | None:
        """The leaves whose gradient from this backward is used. None if the run ended before that could be seen."""
        if self.backward.inputs is not None:
            return self.backward.inputs
        # One line may step a whole list of optimizers in turn. This backward is not for the others of them.
        steps = [call for call in self.analysis.history.timeline if isinstance(call, Step)]
        lines = {step.site for step in steps if step.optimizer in self.trainers}
        others = {step.optimizer for step in steps if step.site in lines}.difference(self.trainers)
        optimizer_histories = self.analysis.grad_history.optimizer_histories.values()
        fed = (
            optimizer_history.fed_by.get(self.backward.site, ())
            for optimizer_history in optimizer_histories
            if optimizer_history.optimizer not in others
        )
        return all_of(fed) or None

    @property
    def stale_paths(self) -> Leaves:
        """The leaves that the stale ops hand gradient to."""
        reads = [read for conflict in self.conflicts for read in conflict.reads]
        if len({read.write.optimizer for read in reads}) > 1:  # later turns of a loop over optimizers are for others
            reads = [read for read in reads if read.write.clock < self.backward.clock] or reads
        return all_of(read.leads_to for read in reads)

    @property
    def trained_by_both(self) -> Leaves:
        """The parameters that the step has replaced, and that this backward trains too."""
        stepped = self.write.optimizer.parameters if self.write.optimizer else frozenset()
        return self.wanted & stepped & self.backward.reaches

    @cached_property
    def passes_unrun_backward(self) -> bool:
        """Whether a line between the write and the backward could call backward too, and has not done so yet."""
        common = files.common_block(self.write.site, self.backward.site)
        if not common:
            return False
        file, block, first, second = common
        calls = (
            call for call in (*self.analysis.history.timeline, *self.conflicts[0].between) if isinstance(call, Backward)
        )
        ran = {frame for call in calls for frame in call.site.all_frames if frame.file == file}
        between = dataflow.flattened(block[block.index(first) + 1 : block.index(second)])
        unrun = (statement for statement in between if not any(covers(statement, frame) for frame in ran))
        return any(may_call(files.syntax(file), statement, "backward") for statement in unrun)

    @cached_property
    def is_made_for_next_iteration(self) -> bool:
        """Whether the stale forward stands ahead of the step in a loop, unused by that iteration's backward."""
        read = self.main_read
        common = files.common_block(read.saved_at, self.write.site)
        if not common or read.retained_by or not self.conflicts[0].repeats:
            return False
        file, block, forward, step = common
        is_in_loop = isinstance(files.syntax(file).parents[forward], ast.For | ast.While)
        return is_in_loop and block.index(forward) < block.index(step)

    @cached_property
    def carrier(self) -> carriers.Carrier | None:
        return carriers.of_state(self.main_read.saved_at, self.backward.site) if self.is_carried else None

    @cached_property
    def is_carried(self) -> bool:
        """Whether the stale graph is from an earlier pass through a loop, other than one over optimizers."""
        write = self.write
        backward = self.backward
        steps = (call for call in self.analysis.history.timeline if isinstance(call, Step) and call.site == write.site)
        if len({step.optimizer for step in steps}) > 1 and backward.built < write.clock:
            return False
        return self.conflicts[0].repeats or files.stands_below(write.site, backward.site)


def conflict_groups(analysis: Analysis, belongs: Callable[[Conflict], bool]) -> Iterator[ConflictGroup]:
    by_lines: dict[object, list[Conflict]] = {}
    for conflict in filter(belongs, analysis.overwrites.conflicts.values()):
        write = conflict.write.site
        backward = conflict.backward.site
        # A helper that steps for several optimizers stands for the lines that call it.
        callers = (
            (write.divergence_from(backward), backward.divergence_from(write))
            if files.same_function(write, backward)
            else ()
        )
        by_lines.setdefault((write.span, write.library, backward.span, backward.library, callers), []).append(conflict)
    return (ConflictGroup(analysis, tuple(conflicts)) for conflicts in by_lines.values())


def _prominence(read: StaleRead) -> tuple[bool, bool]:
    return not read.raises, not read.raises and len(read.shape) < 2
