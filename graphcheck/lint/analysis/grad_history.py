"""What happens to each `.grad`: a backward adds to it, the program clears it, a step applies it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from graphcheck.base.events import (
    Backward,
    GradAccumulated,
    GradientAccess,
    GradientHandedOn,
    Jump,
    Leaf,
    Leaves,
    NewOptimizer,
    Optimizer,
    Site,
    Step,
    UnoptimizedCheck,
    all_of,
)
from graphcheck.lint.analysis.counting import Counted, count
from graphcheck.lint.analysis.set_by_hand import HandSetSources

_Followed: TypeAlias = (
    Backward | GradAccumulated | GradientAccess | GradientHandedOn | NewOptimizer | Step | Jump | UnoptimizedCheck
)

# Dead optimizers are forgotten beyond this many, as a program may make one in every iteration.
_MOST_OPTIMIZERS = 2048
_STEPS_BETWEEN_MERGES = 64  # of the entries that no step touches


@dataclass(eq=False)
class Contribution:
    """Gradient from one line that is still in `.grad`."""

    backward: Backward
    leaves: set[Leaf]
    applied: dict[Optimizer, Step] = field(default_factory=dict)  # the first step of each that applied it
    inputs: set[Leaf] = field(default_factory=set)  # leaves in no optimizer that it also filled
    read: set[Leaf] = field(default_factory=set)
    calls: int = 1
    duplicate: Duplicate | None = None
    losses: dict[int, Backward] = field(default_factory=dict)  # a call for each kind of loss among them


class MixedGradient(NamedTuple):
    """One step applied the gradients of two lines to the same parameters."""

    step: Step
    foreign: Backward
    intended: Backward
    leaves: Leaves
    foreign_applied: tuple[Step, ...]  # by other optimizers, before this step
    intended_applied: tuple[Step, ...]
    read_inputs: Leaves  # the program read what the foreign backward, and not the intended one, left in these


class Leak(NamedTuple):
    """A mixed gradient whose foreign part is for this optimizer; or with None, for an input."""

    mix: MixedGradient
    owner: Optimizer | None


class Reuse(NamedTuple):
    """A step applied gradient that the same optimizer had applied before."""

    step: Step
    backward: Backward
    leaves: Leaves
    backward_between: bool


class Discard(NamedTuple):
    """Gradient was cleared before the step that could have applied it."""

    clear: Site | None
    backward: Backward
    leaves: Leaves
    step: Step
    total: bool  # nothing was left for the step; otherwise it applied a later gradient from the same line


class Duplicate(NamedTuple):
    """One loss has added its gradient to the same parameters twice."""

    first: Site
    second: Backward
    leaves: Leaves


class ShortGroup(NamedTuple):
    """A clear dropped the first batches of a group of accumulation, and the step came when it would have anyway."""

    discard: Discard
    dropped: int
    applied: int


class Switch(NamedTuple):
    """`requires_grad` changed between a forward and its backward, and a step got no gradient for it."""

    backward: Backward
    set_at: Site | None
    step: Step


class Unstepped(NamedTuple):
    """An optimizer that gets gradient, and has taken no step."""

    optimizer: Optimizer
    has_no_step_call: bool  # in the source


class Training(NamedTuple):
    """One optimizer's row in the report: which lines fed it, and which parameters it updated."""

    optimizer: Optimizer
    steps: int
    fed_by: dict[Site | None, Leaves]  # None: gradients that the program set by hand
    updated: Leaves


@dataclass(eq=False)
class OptimizerHistory:
    """What one optimizer's steps have applied so far, and which gradient for it was cleared unused."""

    optimizer: Optimizer
    steps: int = 0
    last_step: Step | None = None
    drops: Counter[Site] = field(default_factory=Counter)  # how often each line's gradient for it was cleared unused
    # Before its first step: the latest gradient of each line, and the calls that have added to it since a clear.
    piled_up: dict[Site, tuple[Contribution, int]] = field(default_factory=dict)
    group: int = 0  # the backward calls of one line that its last step applied
    jumped_at: int | None = None  # its steps at the latest jump
    fed_by: dict[Site | None, set[Leaf]] = field(default_factory=dict)
    updated: set[Leaf] = field(default_factory=set)
    applied: dict[tuple[Site, int], tuple[Backward, set[Leaf]]] = field(default_factory=dict)  # by kind of loss
    applied_by_hand: dict[tuple[Site, int], tuple[Backward, set[Leaf]]] = field(default_factory=dict)
    cut_off: dict[Site, Backward] = field(default_factory=dict)  # calls whose loss passed a cut, up to its second step
    dropped: dict[tuple[Site | None, Site], tuple[Contribution, Leaves, bool]] = field(default_factory=dict)


class GradHistory:
    """Follows each gradient from its backward to the step that applies it, or the clear that drops it."""

    def __init__(self) -> None:
        self.optimizer_histories: dict[Optimizer, OptimizerHistory] = {}
        self.accumulated: set[Leaf] = set()
        self.mixes: dict[tuple[str, Site, Site], Counted[MixedGradient]] = {}
        self.reuses: dict[tuple[str, Site], Counted[Reuse]] = {}
        self.discards: dict[tuple[str, Site | None, Site, bool], Counted[Discard]] = {}
        self.short_groups: dict[tuple[str, Site | None], Counted[ShortGroup]] = {}
        self.duplicates: dict[tuple[Site, Site], Counted[tuple[Duplicate, Step]]] = {}
        self.missed: dict[Leaf, Counted[Switch]] = {}  # steps lost to a switched flag since it last got gradient
        self.unoptimized: dict[Leaf, Site] = {}  # never changed, with the line that feeds each
        self.moved: set[Leaf] = set()  # in no optimizer, but changed by hand
        self._contributions: list[Contribution] = []
        self._steps = 0
        self._last_overflow: Contribution | None = None
        self._by_hand: set[Leaf] = set()
        self._hand_set_sources = HandSetSources()
        self._has_shards = False
        self._switched: dict[Leaf, tuple[Backward, Site | None]] = {}
        self._last_backward: Backward | None = None

    def observe(self, event: _Followed) -> None:
        match event:
            case Backward():
                self._begin(event)
            case GradAccumulated(backward, leaves):
                self._accumulation(backward, leaves)
            case GradientAccess():
                self._access(event)
            case GradientHandedOn():
                self._hand_set_sources.handed_on(event)
            case NewOptimizer(optimizer):
                self._history_of(optimizer)
                self._has_shards |= optimizer.sharded
            case Step(skipped=False):
                self._step(event)
            case Jump():
                self._forget_iteration()
            case UnoptimizedCheck(unchanged, changed):
                for entry in self._contributions:
                    self.unoptimized |= dict.fromkeys(
                        unchanged & (entry.leaves | (entry.inputs - entry.read)), entry.backward.site
                    )
                self.moved |= changed
                self.unoptimized = {leaf: site for leaf, site in self.unoptimized.items() if leaf not in changed}

    @property
    def owned(self) -> Leaves:
        """The parameters that are in some optimizer."""
        return all_of(optimizer.parameters for optimizer in self.optimizer_histories)

    @property
    def updated(self) -> Leaves:
        """The parameters that some step has had gradient for."""
        return all_of(optimizer_history.updated for optimizer_history in self.optimizer_histories.values())

    @property
    def waiting(self) -> list[Contribution]:
        """Gradient that no step has applied yet."""
        return [entry for entry in self._contributions if not entry.applied]

    def appliers(self, site: Site) -> list[Optimizer]:
        """The optimizers that ever applied gradient from this line."""
        return [
            optimizer
            for optimizer, optimizer_history in self.optimizer_histories.items()
            if site in optimizer_history.fed_by
        ]

    def training(self) -> tuple[Training, ...]:
        steps = Counter[str]()
        latest: dict[str, OptimizerHistory] = {}
        for optimizer, optimizer_history in self.optimizer_histories.items():
            steps[optimizer.name] += optimizer_history.steps
            latest[optimizer.name] = optimizer_history
        rows = []
        for name, optimizer_history in latest.items():
            optimizer = optimizer_history.optimizer
            if optimizer_history.steps or (optimizer.alive and not optimizer.auxiliary):
                fed_by = {site: frozenset(leaves) for site, leaves in optimizer_history.fed_by.items()}
                rows.append(Training(optimizer, steps[name], fed_by, frozenset(optimizer_history.updated)))
        return tuple(rows)

    def _history_of(self, optimizer: Optimizer) -> OptimizerHistory:
        if optimizer not in self.optimizer_histories:
            if len(self.optimizer_histories) >= _MOST_OPTIMIZERS and (
                dead := next((o for o in self.optimizer_histories if not o.alive), None)
            ):
                del self.optimizer_histories[dead]
                self.accumulated -= dead.parameters
            self.optimizer_histories[optimizer] = OptimizerHistory(optimizer)
        return self.optimizer_histories[optimizer]

    def _forget_iteration(self) -> None:
        """What was skipped might have cleared or applied any gradient, so nothing is judged across a jump."""
        self._contributions = self.waiting
        self._switched.clear()
        for optimizer_history in self.optimizer_histories.values():
            optimizer_history.jumped_at = optimizer_history.steps

    def _begin(self, backward: Backward) -> None:
        self._last_backward = backward
        if backward.accumulates:
            for leaf, site in backward.switched.items():
                self._switched[leaf] = backward, site
            if self._has_shards:
                self._hand_set_sources.reached_unsharded(backward)
        else:
            self._hand_set_sources.differentiated(backward)
        if backward.cuts or backward.conversions:
            for optimizer_history in self.optimizer_histories.values():
                if optimizer_history.steps < 2 and optimizer_history.optimizer.alive:
                    optimizer_history.cut_off[backward.site] = backward

    def _accumulation(self, backward: Backward, leaves: Leaves) -> None:
        parameters = {leaf for leaf in leaves if leaf.is_parameter}
        self.accumulated |= parameters
        if self.missed or self._switched:
            for leaf in parameters:
                self.missed.pop(leaf, None)
                self._switched.pop(leaf, None)
        entry = next((e for e in self._contributions if not e.applied and e.backward.site == backward.site), None)
        duplicate = self._duplicate(backward, parameters) if backward.repeats else None
        if entry is None:
            self._contributions.append(entry := Contribution(backward, set()))
        if entry.backward is not backward:
            entry.calls += 1
        entry.backward = entry.losses[id(backward.loss)] = backward
        entry.duplicate = entry.duplicate or duplicate
        entry.leaves |= parameters
        entry.inputs = set(leaves - parameters)
        for optimizer, optimizer_history in self.optimizer_histories.items():
            if not optimizer_history.steps and not optimizer.parameters.isdisjoint(parameters):
                _, calls = optimizer_history.piled_up.get(backward.site, (entry, 0))
                optimizer_history.piled_up[backward.site] = entry, calls + 1

    def _duplicate(self, backward: Backward, leaves: set[Leaf]) -> Duplicate | None:
        for entry in self.waiting:
            is_same_loss = (entry.backward.clock, entry.backward.site) == backward.repeats
            if is_same_loss and not entry.read and (twice := entry.leaves & leaves):
                return Duplicate(entry.backward.site, backward, frozenset(twice))
        return None

    def _access(self, access: GradientAccess) -> None:
        if access.action == "rescale":
            return
        if access.action == "decay":  # what is left is kept on purpose, as momentum
            for entry in self._contributions:
                if entry.applied:
                    entry.leaves -= access.leaves
            self._contributions = [entry for entry in self._contributions if entry.leaves or not entry.applied]
            return
        if access.action == "read":
            for entry in self._contributions:
                entry.read = {*(leaf for leaf in entry.read if leaf.is_parameter), *entry.inputs & entry.read}
                entry.read |= access.leaves & (entry.leaves | entry.inputs)
            return
        if access.action == "clear":
            self._by_hand -= access.leaves
            if access.site:
                self._hand_set_sources.cleared(access.leaves)
        else:
            self._by_hand |= {leaf for leaf in access.leaves if leaf.is_parameter}
            self.accumulated |= self._by_hand
        if access.action == "edit":
            return
        for entry in [entry for entry in self._contributions if not access.leaves.isdisjoint(entry.leaves)]:
            removed = access.leaves & entry.leaves
            entry.leaves -= removed
            if not entry.applied and (taken := removed if access.action == "assign" else removed & entry.read):
                self._hand_set_sources.taken(entry.losses.values(), taken)
            if access.action == "clear":
                self._drop(entry, removed, access)
        self._contributions = [entry for entry in self._contributions if entry.leaves]

    def _drop(self, entry: Contribution, leaves: Leaves, clear: GradientAccess) -> None:
        for optimizer, optimizer_history in self.optimizer_histories.items():
            if optimizer_history.piled_up and not leaves.isdisjoint(optimizer.parameters):
                optimizer_history.piled_up.pop(entry.backward.site, None)
        if clear.non_finite:
            self._last_overflow = entry
        elif not clear.in_step and entry is not self._last_overflow:
            for optimizer_history in self.optimizer_histories.values():
                if entry.applied and optimizer_history.steps:  # only one that has never stepped can have missed it
                    continue
                if own := leaves & optimizer_history.optimizer.parameters:
                    optimizer_history.dropped[clear.site, entry.backward.site] = entry, own, bool(entry.read)
                    optimizer_history.drops[entry.backward.site] += 1

    def _step(self, step: Step) -> None:
        optimizer = step.optimizer
        optimizer_history = self._history_of(step.optimizer)
        touched = [entry for entry in self._contributions if not entry.leaves.isdisjoint(optimizer.parameters)]
        entries = [] if optimizer.sharded else touched  # autograd fills other tensors than the shards
        applied = {entry: own for entry in entries if (own := step.with_gradient & entry.leaves)}
        for entry, leaves in applied.items():
            optimizer_history.fed_by.setdefault(entry.backward.site, set()).update(leaves)
            for kind, backward in entry.losses.items():
                optimizer_history.applied.setdefault((backward.site, kind), (backward, set()))[1].update(leaves)
            if (duplicate := entry.duplicate) and duplicate.leaves & leaves and optimizer not in entry.applied:
                count(self.duplicates, (duplicate.first, duplicate.second.site), (duplicate, step))
            if earlier := entry.applied.get(optimizer) or _step_of_predecessor(entry, optimizer):
                between = bool(
                    self._last_backward and self._last_backward.clock > (optimizer_history.last_step or earlier).clock
                )
                count(self.reuses, (optimizer.name, step.site), Reuse(step, entry.backward, leaves, between))
        if by_hand := step.with_gradient.difference(*applied.values()) | (step.with_gradient & self._by_hand):
            optimizer_history.fed_by.setdefault(None, set()).update(by_hand)
        for backward, leaves in self._hand_set_sources.applied(by_hand, optimizer.parameters):
            key = backward.site, id(backward.loss)
            optimizer_history.applied_by_hand.setdefault(key, (backward, set()))[1].update(leaves)
        if len(applied) > 1:
            self._note_mixes(step, {entry: own for entry, own in applied.items() if optimizer not in entry.applied})
        if optimizer_history.dropped:
            self._note_discards(
                step, optimizer_history, {entry.backward.site: entry.calls for entry in applied}, bool(by_hand)
            )
        if self._switched:
            self._note_switches(step)

        for entry in touched:
            entry.applied.setdefault(optimizer, step)
        self._steps += 1
        if len(touched) > 1 or self._steps % _STEPS_BETWEEN_MERGES == 0:
            self._merge_entries()
        optimizer_history.steps += 1
        optimizer_history.piled_up.clear()
        optimizer_history.last_step = step
        optimizer_history.group = max((entry.calls for entry in applied), default=0)
        optimizer_history.updated |= step.with_gradient

    def _note_switches(self, step: Step) -> None:
        for leaf in [leaf for leaf in self._switched if leaf in step.optimizer.parameters]:
            backward, set_at = self._switched.pop(leaf)
            if leaf not in step.with_gradient:
                count(self.missed, leaf, Switch(backward, set_at, step))

    def _note_mixes(self, step: Step, applied: dict[Contribution, Leaves]) -> None:
        for foreign, foreign_leaves in applied.items():
            for intended, intended_leaves in applied.items():
                if foreign.backward.site != intended.backward.site and (shared := foreign_leaves & intended_leaves):
                    read = frozenset(foreign.inputs & foreign.read - intended.inputs)
                    others = (*foreign.applied.values(),), (*intended.applied.values(),)
                    mix = MixedGradient(step, foreign.backward, intended.backward, shared, *others, read)
                    count(self.mixes, (step.optimizer.name, foreign.backward.site, intended.backward.site), mix)

    def _note_discards(
        self, step: Step, optimizer_history: OptimizerHistory, sites: dict[Site, int], by_hand: bool
    ) -> None:
        total = not step.with_gradient and all(
            e.leaves.isdisjoint(step.optimizer.parameters) for e in self._contributions
        )
        # A cut epoch has so few steps that its odd end would look like a habit.
        dropped = {} if optimizer_history.jumped_at == optimizer_history.steps else optimizer_history.dropped
        for (clear, site), (entry, leaves, was_read) in dropped.items():
            # A gradient that the program has read may have done its work, as the first of SAM's two does.
            if not entry.applied and (total or (site in sites and not was_read and not by_hand)):
                discard = Discard(clear, entry.backward, leaves, step, total)
                first = Counted(
                    discard, steps_before=0 if optimizer_history.jumped_at is None else optimizer_history.steps
                )
                self.discards.setdefault((step.optimizer.name, clear, site, total), first).count += 1
                if not total and entry.calls + sites[site] == optimizer_history.group:
                    count(
                        self.short_groups, (step.optimizer.name, clear), ShortGroup(discard, entry.calls, sites[site])
                    )
        optimizer_history.dropped.clear()

    def _merge_entries(self) -> None:
        """Gradient that is never cleared would otherwise leave an entry behind for every iteration."""
        merged: dict[tuple[Site, frozenset[Optimizer]], Contribution] = {}
        for entry in self._contributions:
            key = entry.backward.site, frozenset(optimizer for optimizer in entry.applied if optimizer.alive)
            if (first := merged.setdefault(key, entry)) is not entry:
                first.leaves |= entry.leaves
                first.losses |= entry.losses
        self._contributions = list(merged.values())


def _step_of_predecessor(entry: Contribution, optimizer: Optimizer) -> Step | None:
    """Some programs make their optimizer anew for each step."""
    steps = (step for other, step in entry.applied.items() if other.parameters == optimizer.parameters)
    return next((step for step in steps if optimizer.created and step.optimizer.created == optimizer.created), None)
