"""The share of an activation's units that are dead, or of its values that are saturated."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.state.op import Mask, Op
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import Activity

_RECTIFIERS = ("relu", "relu_", "relu6")
_MIDDLE_AND_REACH = {"tanh": (0, 1), "tanh_": (0, 1), "sigmoid": (0.5, 0.5), "sigmoid_": (0.5, 0.5)}
_SATURATED = 0.99  # of the way from the middle to a bound, where the slope is 2% of its largest
_FEWEST_SAMPLES = 8  # with fewer, many a healthy unit is zero by chance
_MOST_ACTIVATIONS = 512
_VALUES_AT_ONCE = 2**20  # so that the temporary copies stay small


@dataclass
class _Activation:
    """What one activation has given since the last backward."""

    op: str
    alive: torch.Tensor | None = None  # for a rectifier: which units were above zero for some sample
    samples: int = 0
    saturated: int = 0
    values: int = 0


class Units:
    """Looks at the results of ReLU, tanh and sigmoid."""

    def __init__(self, tensors: TensorTable) -> None:
        self._tensors = tensors
        self._activations: dict[tuple[Stack | None, Mask], _Activation] = {}

    def saw(self, op: Op, result: torch.Tensor) -> None:
        is_rectifier = op.name in _RECTIFIERS
        if not (is_rectifier or op.name in _MIDDLE_AND_REACH) or not op.nearest or result.dim() < 2:
            return
        if len(self._activations) >= _MOST_ACTIVATIONS or not result.numel():
            return
        # The layers of a Sequential share one line, and are told apart by their weights.
        activation = self._activations.setdefault((op.stack, op.nearest), _Activation(op.name.strip("_")))
        with internals.without_torch_dispatch(), torch.no_grad():
            if is_rectifier:
                self._add_rectified(activation, op, result)
            else:
                activation.saturated += _count_saturated(result, *_MIDDLE_AND_REACH[op.name])
                activation.values += result.numel()

    def _add_rectified(self, activation: _Activation, op: Op, result: torch.Tensor) -> None:
        is_linear = any(len(info.leaf.shape) == 2 for info in self._tensors.each(op.nearest))
        axis = result.dim() - 1 if is_linear else 1
        alive = result.amax([other for other in range(result.dim()) if other != axis]) > 0
        if activation.alive is not None and activation.alive.shape == alive.shape:
            alive |= activation.alive.to(alive.device)
        activation.alive = alive
        activation.samples += result.numel() // len(alive)

    def take(self) -> tuple[Activity, ...]:
        found = []
        activations, self._activations = self._activations, {}
        for key, activation in activations.items():
            leaves = (info.leaf for info in self._tensors.each(key[1]))
            after = next((leaf.modules[-1].name if leaf.modules else leaf.name for leaf in leaves), None) or "a layer"
            if activation.values:
                found.append(Activity(activation.op, after, "saturated", activation.saturated / activation.values))
            elif activation.alive is not None and activation.samples >= _FEWEST_SAMPLES:
                with internals.without_torch_dispatch():
                    dead = 1 - int(activation.alive.sum()) / len(activation.alive)
                found.append(Activity(activation.op, after, "dead", dead))
            else:  # small batches are taken together
                self._activations[key] = activation
        return tuple(found)


def _count_saturated(result: torch.Tensor, middle: float, reach: float) -> int:
    parts = result.chunk(1 + result.numel() // _VALUES_AT_ONCE)
    return int(sum(((part - middle).abs_() > _SATURATED * reach).count_nonzero() for part in parts))
