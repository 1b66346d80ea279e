"""Finds the weights of every live `nn.Module`, whether or not it ever runs a forward."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count

import torch

from graphcheck.agent.experiment.sketches import sketch
from graphcheck.agent.torch_api import internals
from graphcheck.base.patching import after_method


class LiveModules:
    """Tracks every module that the script makes, so that two runs can compare their weights and buffers.

    A module has the same number in every run, as all runs make their modules in the same order.
    """

    def __init__(self) -> None:
        self._new: list[weakref.ref[torch.nn.Module]] = []
        self._numbered: dict[int, weakref.ref[torch.nn.Module]] = {}
        self._numbers = count()

    def install(self, undo: ExitStack) -> None:
        for method in ("__init__", "__setstate__"):  # a copy is made by the second
            after_method(undo, torch.nn.Module, method, lambda module: self._new.append(weakref.ref(module)))

    def sketches(self) -> dict[tuple[int, str], Sequence[float]]:
        # An edit may make one more loss module, so those without tensors get no number.
        self._numbered |= {next(self._numbers): ref for ref in self._new if _tensors(ref())}
        self._new = []
        self._numbered = {number: ref for number, ref in self._numbered.items() if ref() is not None}
        return {
            (number, f"{type(ref()).__name__}.{name}"): sketch(tensor)
            for number, ref in self._numbered.items()
            for name, tensor in _tensors(ref()).items()
            if _is_readable(tensor)
        }


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _tensors(module: torch.nn.Module | None) -> dict[str, torch.Tensor]:
    members = {} if module is None else internals.module_members(module)[1]
    return {name: tensor for name, tensor in members.items() if tensor is not None}


def _is_readable(tensor: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized:
        return False
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and internals.has_storage(tensor)
    return not is_dense or tensor.untyped_storage().nbytes() > 0  # FSDP frees what it has gathered
