"""Follows NaN and inf through a forward, from the op that makes them for as long as they last.

That means reading the result of every op. A long recording reads only those that are known to make NaN, and all
others once one has.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from graphcheck.agent.record.readers import stacks, values
from graphcheck.agent.record.readers.functions import SINGULAR, Args, Kwargs
from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.graph import in_forward_order, node_of, op_of, roots_of, walk_ops
from graphcheck.agent.record.state.op import Op
from graphcheck.agent.record.state.saves import Save
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.record.trackers import non_finite
from graphcheck.agent.record.trackers.names import NameFinder
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import FirstNonFinite

_CALLS_READ_AFTER = 4  # backward calls and steps


@dataclass(eq=False)
class NonFiniteValues:
    """Marks each tensor that holds NaN or inf with the op at which that began, to explain such a loss."""

    _context: Context
    _sink: Sink
    _tensors: TensorTable
    _names: NameFinder

    def __post_init__(self) -> None:
        self._input_names: dict[Stack, str | None] = {}

    def made(self, op: Op, outputs: list[torch.Tensor], inputs: list[torch.Tensor], args: Args, kwargs: Kwargs) -> None:
        if "empty" in op.name:
            return
        for tensor in outputs:
            if not tensor.is_floating_point() or torch.nn.parameter.is_lazy(tensor):
                continue
            found = None
            if _is_view_of(tensor, inputs):
                found = self._known(inputs[0]) if inputs else None  # a view may be far larger than its memory
            elif values.is_non_finite(tensor):
                found = self._origin(op, tensor, inputs, (*args, *kwargs.values()))
                if not any((known := self._known(given)) and known[0] is found[0] for given in inputs):
                    op.non_finite = found[0]
            if found or self._known(tensor):
                self._tensors.of(tensor).non_finite = found

    def made_by_risky_op(
        self, op: Op, outputs: list[torch.Tensor], inputs: list[torch.Tensor], args: Args, kwargs: Kwargs
    ) -> None:
        if not outputs or _is_regular(op, args):
            return
        if op.name.strip("_") in SINGULAR and (node := node_of(outputs[0])) is not None:
            non_finite.hook_singular_nodes(self._context, self._sink, op, node)
        self.made(op, outputs, inputs, args, kwargs)
        if self._known(outputs[0]):
            self._read_every_op()

    def origin_of(self, outputs: Any) -> FirstNonFinite | None:
        """For a loss that is not finite."""
        found = next((known[0] for known in map(self._known, outputs) if known), None)
        found = found or self._among_saved(roots_of(outputs))
        self._read_every_op()
        return found

    def _read_every_op(self) -> None:
        self._context.reads_until = max(self._context.reads_until, self._context.clock + _CALLS_READ_AFTER)

    def _among_saved(self, roots: list[Any]) -> FirstNonFinite | None:
        """The first op that has saved such a value, where the ops were not read as they ran."""
        if self._context.clock < self._context.reads_until or not internals.SLOTS_SHOW_CONTENT:
            return None
        ops = dict(walk_ops(roots))
        for node, _ in in_forward_order(roots):
            op = ops[node]
            if op is None or not op.stack:
                continue
            for slot, tensor in _saved_by(node):
                if not _is_float_with_nan(tensor):  # an infinity alone may be a mask
                    continue
                made_by = op if slot.startswith(("result", "output")) else op_of(tensor)
                if made_by is not None and not made_by.is_weight:
                    return FirstNonFinite(made_by.name, stacks.resolve(made_by.stack), "unread")
                base = internals.base_of(tensor)
                cause, _ = self._brought_in(op, op.stack, tensor if made_by is None or base is None else base)
                return cause
        return None

    def _known(self, tensor: object) -> tuple[FirstNonFinite, bool] | None:
        info = self._tensors.by_id.get(id(tensor))
        return info.non_finite if info else None

    def _origin(
        self, op: Op, result: torch.Tensor, inputs: list[torch.Tensor], given: Args
    ) -> tuple[FirstNonFinite, bool]:
        stack = op.stack or stacks.capture()
        site = stacks.resolve(stack)
        # An op in place has overwritten its first input.
        bad_inputs = [
            t for t in inputs if (self._known(t) if t is result else t.is_floating_point() and values.is_non_finite(t))
        ]
        causes = [self._known(tensor) or self._brought_in(op, stack, tensor) for tensor in bad_inputs]
        if real_cause := next((cause for cause in causes if not cause[1]), None):
            return real_cause
        if causes:
            return (FirstNonFinite(op.name, site, "infinity"), False) if _has_nan(result) else causes[0]
        is_given = not inputs or any(isinstance(value, float) and not math.isfinite(value) for value in given)
        return FirstNonFinite(op.name, site, "input" if is_given else "op"), is_given and not _has_nan(result)

    def _brought_in(self, op: Op, stack: Stack, tensor: torch.Tensor) -> tuple[FirstNonFinite, bool]:
        is_activation = tensor.requires_grad and node_of(tensor) is not None
        if is_activation and _has_nan(tensor) and (earlier := self._among_saved(roots_of([tensor]))):
            return earlier, False
        if stack not in self._input_names:
            self._input_names[stack] = self._names.of_tensors([tensor]).get(id(tensor))
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        cause = FirstNonFinite(
            op.name, stacks.resolve(stack), "parameter" if is_parameter else "input", self._input_names[stack]
        )
        return cause, not is_parameter and not _has_nan(tensor)


def _is_view_of(result: torch.Tensor, inputs: list[torch.Tensor]) -> bool:
    if internals.base_of(result) is None or any(result is given for given in inputs):
        return False
    # Every result of a subclass is a view, of the plain tensor that the op has computed.
    return type(result) is torch.Tensor or any(values.storage_of(each) is values.storage_of(result) for each in inputs)


def _is_regular(op: Op, args: Args) -> bool:
    """As `x ** 2` and `x / 8` are."""
    number = args[1] if len(args) > 1 and type(args[1]) in (int, float) else None
    if not number or op.name.startswith("__r"):
        return False
    return "div" in op.name or ("pow" in op.name and number > 0 and number % 1 == 0)


def _saved_by(node: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor that our hooks hold for a node, with the name of its slot."""
    for slot in internals.slot_names(node):
        for raw in internals.raw_slots(node, slot):
            if isinstance(raw.data, Save) and raw.data.tensor is not None:
                yield slot, raw.data.tensor


def _is_float_with_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and values.is_non_finite(tensor) and _has_nan(tensor)


def _has_nan(tensor: torch.Tensor) -> bool:
    with internals.without_torch_dispatch():
        return tensor.layout is not torch.strided or bool(internals.local_tensor(tensor).isnan().any())
