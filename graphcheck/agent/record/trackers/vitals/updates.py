"""How far a step moves each module's weights."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import torch

from graphcheck.agent.record.readers import samples, values
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.torch_api import internals

_MOST_ELEMENTS = 2**16  # of one parameter; of a larger one, so many are copied at even distances


class Sample(NamedTuple):
    """A parameter, and a copy of its elements or of some of them."""

    parameter: torch.Tensor
    before: torch.Tensor


def sample(parameters: list[torch.Tensor]) -> list[Sample]:
    with internals.without_torch_dispatch():
        readable = (each for each in parameters if each.requires_grad and values.is_readable(each) and each.numel())
        return [Sample(parameter, _part(parameter).clone()) for parameter in readable]


def by_module(taken: list[Sample], tensors: TensorTable) -> dict[str, tuple[float, float]]:
    """The norm of the change, and that of the weights. A module is the one that holds a parameter itself."""
    squares: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    with internals.without_torch_dispatch():
        for parameter, before in taken:
            after = _part(parameter)
            if after.shape != before.shape:
                continue
            leaf = tensors.of_leaf(parameter).leaf
            name = leaf.modules[-1].name if leaf.modules else leaf.name or "(parameters with no name)"
            for index, tensor in enumerate((after - before, before)):
                norm = values.norm(tensor) or 0.0
                squares[name][index] += norm * norm * parameter.numel() / before.numel()
    return {name: (math.sqrt(change), math.sqrt(size)) for name, (change, size) in squares.items()}


def _part(parameter: torch.Tensor) -> torch.Tensor:
    stride = samples.spacing(parameter.numel(), _MOST_ELEMENTS)
    return parameter.detach().reshape(-1)[::stride]
