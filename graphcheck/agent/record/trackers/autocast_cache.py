"""Autocast keeps its cast of each weight until the outermost block ends, whatever happens to the weight."""

from __future__ import annotations

from itertools import islice
from typing import Any

import torch

from graphcheck.agent.record.readers import values
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.graph import KEY, node_of, walk
from graphcheck.agent.record.state.op import Mask, Op, union
from graphcheck.agent.record.state.saves import Save
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.torch_api import internals
from graphcheck.agent.torch_api.internals import sequence_number_of, version_of
from graphcheck.base.events import Write


class AutocastCache:
    """Finds the ops that get autocast's cached cast of a weight after that weight has changed."""

    def __init__(self, context: Context, tensors: TensorTable) -> None:
        self._context = context
        self._tensors = tensors
        self.suspects: Mask = 0
        self._written: dict[Mask, tuple[Write, int, int]] = {}

    def before_write(self, tensors: list[torch.Tensor]) -> list[tuple[torch.Tensor, int | None]]:
        """The parameters among `tensors` whose casts may be cached, each with its checksum."""
        if not _cache_is_open():
            return []
        weights = [t for t in tensors if t.requires_grad and t.is_leaf]
        for tensor in tensors:
            if not tensor.requires_grad:
                weights += self._aliased_by(tensor)
        weights = [weight for weight in weights if not torch.nn.parameter.is_lazy(weight)]
        return [(weight, values.checksum(weight)) for weight in weights if weight.dtype is torch.float32]

    def _aliased_by(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """An alias from `.data` or `.detach()` remembers the parameter that it was cut from."""
        info = self._tensors.by_id.get(id(tensor))
        if info is None:
            return []
        single_leaves = union(mask for mask in info.cuts.values() if mask.bit_count() == 1)
        sources = [source() for source in self._tensors.each(single_leaves)]
        storage = values.storage_of(tensor)
        return [source for source in sources if source is not None and values.storage_of(source) is storage]

    def after_write(self, weights: list[tuple[torch.Tensor, int | None]], write: Write) -> None:
        for weight, before in weights:
            if values.checksum(weight) != before:
                bit = self._tensors.of_leaf(weight).bit
                self.suspects |= bit
                self._written[bit] = write, internals.next_sequence_number(), version_of(weight)

    def check(self, op: Op, outputs: list[torch.Tensor]) -> None:
        """A cast node that is older than the write, and that the user did not make, came from the cache."""
        roots = [node for tensor in outputs if (node := node_of(tensor)) is not None]
        if not roots:
            return
        children = [child for root in roots for child, _ in root.next_functions]
        for node in islice(walk(children, stop_at_ops=True), 256):
            if node.name() == "ToCopyBackward0" and KEY not in node.metadata:
                weight = getattr(node.next_functions[0][0], "variable", None)
                bit = 0 if weight is None else self._tensors.of_leaf(weight).bit
                if weight is not None and bit & self.suspects and sequence_number_of(node) < self._written[bit][1]:
                    self._report_when_run(roots[0], op, weight, self._written[bit][0])
        self.suspects &= ~op.uses

    def _report_when_run(self, node: Any, op: Op, weight: torch.Tensor, write: Write) -> None:
        save = Save(op.bare_copy(), version_of(weight))
        save.saved_via = "autocast"
        save.tensor = weight
        save.value_writer = write

        def report(_: object) -> None:
            self._context.note_stale(save, internals.current_node(), raises=False)

        node.register_prehook(report)


def _cache_is_open() -> bool:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0 and torch.is_autocast_cache_enabled()
