"""Turns a backward's read of an overwritten tensor into an event, with the user's name for that tensor."""

from __future__ import annotations

from typing import Any

from graphcheck.agent.record.readers import stacks
from graphcheck.agent.record.state.context import StaleSave
from graphcheck.agent.record.state.tensors import TensorTable, shape_of
from graphcheck.agent.record.trackers.dependencies import Dependencies
from graphcheck.agent.record.trackers.names import NameFinder
from graphcheck.agent.record.trackers.old_graphs import reached_only_through_old
from graphcheck.base.events import Leaves, StaleRead


class StaleReads:
    """Builds the `StaleRead` for each overwritten tensor that a backward has read, once that has ended."""

    def __init__(self, tensors: TensorTable, names: NameFinder, dependencies: Dependencies) -> None:
        self._tensors = tensors
        self._names = names
        self._dependencies = dependencies

    def describe(self, stale_saves: list[StaleSave], roots: list[Any]) -> tuple[StaleRead, ...]:
        first = min((stale.write.clock for stale in stale_saves if stale.write.optimizer), default=None)
        only_through = 0 if first is None else reached_only_through_old(roots, first, self._tensors)
        return tuple(self._describe(stale, self._tensors.leaves(only_through)) for stale in stale_saves)

    def _describe(self, stale: StaleSave, only_through: Leaves) -> StaleRead:
        save = stale.save
        op = save.op if save.op.name else self._dependencies.op_at(stale.node)
        place = save.place()
        shape = shape_of(save.tensor) if save.tensor is not None else save.region.shape if save.region else ()
        key = save.op.stack, stale.write.site, shape, stale.node.name(), save.op.uses
        found = self._names.of_memory(*place, key) if place else None
        # For an activation, the expression that made it says more than a variable that happens to hold it.
        named = found if found and (found.is_member or not save.made_at) else None
        return StaleRead(
            saved_via=save.saved_via,
            raises=stale.raises,
            write=stale.write,
            saved_at=stacks.site_of(save.op.stack),
            saved_clock=save.op.clock,
            saved_version=save.version,
            version=stale.version,
            node=stale.node.name().removeprefix("torch::autograd::"),
            name=named.name if named else None,
            shape=named.shape if named else shape,
            leaf=named.leaf if named else None,
            is_member=bool(named and named.is_member),
            made_at=None if named else stacks.resolve(save.made_at),
            leads_to=self._tensors.leaves(op.upstream),
            retained_by=stale.retained_by,
            difference=stale.difference,
            only_through=only_through,
        )
