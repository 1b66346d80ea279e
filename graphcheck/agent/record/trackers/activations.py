"""Which activation a tensor is the result of, and where the user's code has it."""

from __future__ import annotations

import math
from collections import defaultdict
from weakref import WeakKeyDictionary

import torch

from graphcheck.agent.record.readers import running_modules, stacks
from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.state.marks import Activation
from graphcheck.agent.record.state.op import Mask
from graphcheck.agent.record.state.seen_op import SeenOp
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.base import op_names
from graphcheck.base.events.evidence import LastActivation

BOUNDS = {
    "relu": (0.0, math.inf),
    "relu6": (0.0, 6.0),
    "softplus": (0.0, math.inf),
    "sigmoid": (0.0, 1.0),
    "hardsigmoid": (0.0, 1.0),
    "softmax": (0.0, 1.0),
    "tanh": (-1.0, 1.0),
    "log_softmax": (-math.inf, 0.0),
}
LAYERS = ("ReLU", "ReLU6", "Softplus", "Sigmoid", "Hardsigmoid", "Softmax", "Tanh", "LogSoftmax")


class Activations:
    """Marks the results of activations, and keeps the mark through views and casts."""

    def __init__(self, tensors: TensorTable) -> None:
        self._tensors = tensors
        self._built_at: WeakKeyDictionary[torch.nn.Module, Stack] = WeakKeyDictionary()
        self._layers_before: dict[int, set[Mask]] = defaultdict(set)  # for each place

    def built(self, layer: torch.nn.Module) -> None:
        if running_modules.can_be_key(layer):
            self._built_at[layer] = stacks.capture()

    def of(self, tensor: torch.Tensor) -> Activation | None:
        info = self._tensors.by_id.get(id(tensor))
        return None if info is None else info.activation

    def saw(self, seen: SeenOp) -> None:
        if not seen.inputs or not seen.has_graph:
            return
        name = _name_of(seen)
        given = self.of(seen.inputs[0])
        if given and (name in op_names.KEEP_VALUES or (name == "dropout" and given.name == "relu")):
            self._tensors.of(seen.result).activation = given
            return
        for tensor in seen.inputs:
            if used := self.of(tensor):
                used.uses += 1
        if name in BOUNDS:
            activation = Activation(name, seen.stack, self._building_line(), _is_over_one_element(seen))
            self._layers_before[activation.place].add(seen.op.nearest)
            self._tensors.of(seen.result).activation = activation
        elif self.of(seen.result):  # it was changed in place
            self._tensors.of(seen.result).activation = None

    def _building_line(self) -> Stack | None:
        """Inside a Sequential, a layer has no line that calls it."""
        if sum(frame.f_code.co_name == "forward" for frame in stacks.until_user_code()) < 2:
            return None
        for call in running_modules.calls(most=1):
            if running_modules.can_be_key(call.module):
                return self._built_at.get(call.module)
        return None

    def describe(self, activation: Activation) -> LastActivation:
        is_removable = activation.uses == 1 and len(self._layers_before[activation.place]) == 1
        called = stacks.site_of(activation.called)
        return LastActivation(activation.name, called, stacks.resolve(activation.built), is_removable)


def _name_of(seen: SeenOp) -> str:
    name = seen.op.name.removesuffix("_")
    if name == "hardtanh" and (seen.argument(1, "min_val"), seen.argument(2, "max_val")) == (0, 6):
        return "relu6"
    if name in ("clamp", "clamp_min", "clip") and len(seen.inputs) == 1:
        return "relu" if seen.argument(1, "min") == 0 and seen.argument(2, "max") is None else name
    return name


def _is_over_one_element(seen: SeenOp) -> bool:
    if seen.op.name not in ("softmax", "log_softmax") or not seen.result.ndim:
        return False
    axis = seen.argument(1, "dim")
    if axis is None:  # PyTorch's old default
        axis = 0 if seen.result.ndim in (1, 3) else 1
    return isinstance(axis, int) and seen.result.shape[axis] == 1
