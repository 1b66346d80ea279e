"""Recognises an optimizer that is no `torch.optim.Optimizer`, as those of Keras and fastai, by what it does."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from graphcheck.agent.record.readers import stacks, variables
from graphcheck.agent.record.readers.stacks import Owner
from graphcheck.agent.record.state.optimizers import ForeignOptimizer, OptimizerTable
from graphcheck.agent.record.state.tensors import TensorTable

_NO_PLAIN_CALL = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MOST_REFUSALS = 256


class ForeignStep(NamedTuple):
    """A running call of a method, which is updating weights."""

    optimizer: Any
    frame: FrameType


class ForeignOptimizers:
    """An optimizer is an object that keeps parameters in one container and holds no module, as a trainer would.

    Its step is the outermost call of its methods that writes one of them, while that has gradient to be applied.
    """

    def __init__(self, tensors: TensorTable, optimizers: OptimizerTable) -> None:
        self._tensors = tensors
        self._optimizers = optimizers
        self._known: dict[int, ForeignOptimizer] = {}
        self._refused: set[tuple[type, CodeType]] = set()
        self._around_backward: dict[int, CodeType] = {}  # by the id of its frame

    def backward_begins(self) -> None:
        """A call that runs the backward too is a training loop, and no step."""
        self._around_backward = {id(frame): frame.f_code for frame in stacks.frames()}

    def step_that_writes(self, parameter: torch.Tensor) -> ForeignStep | None:
        if not isinstance(parameter, torch.nn.Parameter) or len(self._refused) > _MOST_REFUSALS:
            return None
        for frame, receiver in reversed(list(self._method_calls())):
            known = self._known.get(id(receiver))
            if known and known.real() is receiver and _holds(known, parameter):
                return ForeignStep(known, frame)
            if (type(receiver), frame.f_code) not in self._refused:
                if optimizer := self._adopted(receiver, parameter):
                    return ForeignStep(optimizer, frame)
                self._refused.add((type(receiver), frame.f_code))
        return None

    def _method_calls(self) -> Iterator[tuple[FrameType, object]]:
        """Those that began after the backward, innermost first."""
        for frame in stacks.frames():
            code = frame.f_code
            if self._around_backward.get(id(frame)) is code:
                continue
            is_plain_call = code.co_argcount and not code.co_flags & _NO_PLAIN_CALL
            if is_plain_call and stacks.owner(code.co_filename) is not Owner.PLATFORM:
                receiver = variables.locals_of(frame).get(code.co_varnames[0])
                if _is_method_of(code, type(receiver)):
                    yield frame, receiver

    def _adopted(self, receiver: object, written: torch.Tensor) -> ForeignOptimizer | None:
        if issubclass(type(receiver), (torch.optim.Optimizer, torch.nn.Module)) or not type(receiver).__weakrefoffset__:
            return None
        parameters = _parameters_kept_by(receiver)
        if not any(each is written for each in parameters):
            return None
        self._optimizers.find_earlier_ones()
        bit = self._tensors.of_leaf(written).bit
        if any(each.mask & bit and not each.described.is_foreign for each in self._optimizers.all()):
            return None  # it perturbs, prunes or averages what another optimizer trains
        known = self._known.get(id(receiver))
        if known and known.real() is receiver:  # it has been given more parameters
            known.param_groups = [{"params": parameters}]
            return known
        optimizer = self._known[id(receiver)] = ForeignOptimizer(receiver, parameters)
        return optimizer


def _holds(optimizer: ForeignOptimizer, parameter: torch.Tensor) -> bool:
    return any(each is parameter for group in optimizer.param_groups for each in group["params"])


def _is_method_of(code: CodeType, kind: type) -> bool:
    return any(code.co_name in vars(base) for base in kind.__mro__)


def _parameters_kept_by(receiver: object) -> list[torch.Tensor]:
    """Empty unless one container has all that train. With several, a call may be a step for only some of them."""
    held: list[dict[int, torch.Tensor]] = []
    for member in list(variables.attributes_of(receiver).values()):
        reached = list(variables.reachable(member, apart_from=receiver))
        if any(issubclass(type(each), torch.nn.Module) for each in reached):
            return []
        if not issubclass(type(member), torch.Tensor):
            held.append({id(each): each for each in reached if issubclass(type(each), torch.nn.Parameter)})
        elif issubclass(type(member), torch.nn.Parameter) and member.requires_grad:
            return []  # a layer, or the wrapper of one weight
    trainable = {key for parameters in held for key, each in parameters.items() if each.requires_grad}
    complete = [parameters for parameters in held if trainable <= parameters.keys()]
    return list(min(complete, key=len, default={}).values())
