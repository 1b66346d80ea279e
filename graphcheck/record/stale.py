"""A stale read: noted inside the backward, and given its names afterwards, where the user's stack is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from graphcheck.record import stacks, torch_api
from graphcheck.record.flow import KEY
from graphcheck.record.notes import Mask, shape_of
from graphcheck.record.save import Save
from graphcheck.trace import Backward, StaleRead, Write

if TYPE_CHECKING:
    from graphcheck.record.recorder import Recorder


class Stale(NamedTuple):
    save: Save
    node: Any
    raises: bool
    write: Write
    version: int
    leads_to: Mask
    retained_by: Backward | None
    difference: str | None

    @classmethod
    def of(
        cls,
        recorder: Recorder,
        save: Save,
        node: Any,
        raises: bool,
        retained_by: Backward | None,
        difference: str | None,
    ) -> Stale:
        with torch_api.without_torch_function():
            version = save.version if save.tensor is None or save.tensor.is_inference() else save.tensor._version
        write = save.version_writer if raises else save.value_writer or save.sharer
        if write is None or difference:
            write = Write(stacks.resolve(save.op.stack) or stacks.UNKNOWN, recorder.clock, "", seen=False)
        op = save.op if save.op.name else node.metadata.get(KEY) or recorder.flow.adopt(node)
        return cls(save, node, raises, write, version, op.upstream, retained_by, difference)

    def describe(self, recorder: Recorder) -> StaleRead:
        save = self.save
        place = save.place()
        shape = shape_of(save.tensor) if save.tensor is not None else save.region.shape if save.region else ()
        key = save.op.stack, self.write.site, shape, self.node.name(), save.op.uses
        found = recorder.names.of_memory(*place, key) if place else None
        # A variable may hold an activation by chance; the expression that made it says more.
        named = found if found and (found.is_member or not save.made_at) else None
        return StaleRead(
            holding=save.holding,
            raises=self.raises,
            write=self.write,
            saved_at=stacks.resolve(save.op.stack) or stacks.UNKNOWN,
            saved_clock=save.op.clock,
            saved_version=save.version,
            version=self.version,
            node=self.node.name().removeprefix("torch::autograd::"),
            name=named.name if named else None,
            shape=named.shape if named else shape,
            leaf=named.leaf if named else None,
            made_at=None if named else stacks.resolve(save.made_at),
            leads_to=recorder.notes.leaves(self.leads_to),
            retained_by=self.retained_by,
            difference=self.difference,
        )
