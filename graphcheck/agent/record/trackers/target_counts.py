"""Over how many targets each loss is a mean, and with what weight that mean enters a backward."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from graphcheck.agent.record.readers import samples
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.graph import op_of
from graphcheck.agent.record.state.seen_op import SeenOp, when_trained
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.base.events.evidence import TargetCount

_MOST_READS = 1024


@dataclass(eq=False)
class TargetCounts:
    """Emits `TargetCount`, for the losses over classes and for `(losses * mask).sum() / mask.sum()`."""

    _context: Context
    _sink: Sink
    _tensors: TensorTable

    def __post_init__(self) -> None:
        self._reads = 0

    def saw(self, seen: SeenOp) -> None:
        name = seen.op.name
        if seen.result.ndim or not seen.inputs or self._reads > _MOST_READS:
            return
        if not seen.has_graph:
            is_kept = name in ("clamp", "clamp_min", "float", "to", "add") and self._is_count(seen.inputs[0])
            if is_kept or (name in ("sum", "count_nonzero") and not seen.op.cuts):
                self._tensors.of(seen.result).is_count = True
        elif name in ("cross_entropy", "nll_loss") and seen.op.is_mean:
            target = seen.inputs[1]
            if not target.is_floating_point() and samples.has_values(target):
                count = samples.count_other_than(target, seen.kwargs.get("ignore_index", -100))
                self._emit_if_trained(seen, count, is_masked=count < target.numel())
        elif name == "div" and len(seen.inputs) == 2 and self._is_count(seen.inputs[1]):
            summed = op_of(seen.inputs[0])
            if summed and summed.name == "sum":
                for total in samples.elements(seen.inputs[1]):
                    if abs(total - round(total, 0)) < 1e-3:  # otherwise it is a sum of weights
                        self._emit_if_trained(seen, total, is_masked=True)

    def _is_count(self, tensor: torch.Tensor) -> bool:
        info = self._tensors.by_id.get(id(tensor))
        return info is not None and info.is_count

    def _emit_if_trained(self, seen: SeenOp, count: float, *, is_masked: bool) -> None:
        self._reads += 1
        site = seen.site
        reaches = self._tensors.leaves(seen.op.upstream & self._tensors.parameters)

        def emit(gradient: torch.Tensor) -> None:
            for weight in samples.elements(gradient):
                self._sink.emit(TargetCount(site, reaches, count, is_masked, weight))

        when_trained(self._context, self._sink, seen.result, emit)
