"""Copies the first calls of each custom Function of the user's, and has them compared once their backward is over."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import Any

import torch

from graphcheck.agent.record.derivatives import comparison
from graphcheck.agent.record.derivatives.calls import RealCall
from graphcheck.agent.record.readers import custom_functions, samples, values
from graphcheck.agent.record.readers.functions import Args, Kwargs, tensors_in
from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.rerun.rerun import Refused, Rerun
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.graph import node_of, walk
from graphcheck.agent.record.state.op import Mask
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.record.trackers.dependencies import Dependencies
from graphcheck.agent.record.trackers.second_order import derived_from
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import Backward, WrongGradient

_CHECKS_OF_A_LINE = 3  # at first, weights of zero may hide a fault
_COPIES_OF_A_LINE = 8  # not every call gets a backward
_COPIES_OF_A_CLASS = 32
_MOST_ELEMENTS = 2**25
_SECONDS_FOR_ONE = 10
_SECONDS_IN_ALL = 30


@dataclass(eq=False)
class CopiedCall:
    """A call that waits for its backward. The hooks of its node hold it, so it dies with the graph."""

    real: RealCall
    stack: Stack
    behind: dict[int, Mask]  # by position, the leaves that an argument depends on
    has_run: bool = False


@dataclass(eq=False)
class FunctionChecks:
    """Emits `WrongGradient` where a backward is not the derivative of its forward."""

    _context: Context
    _sink: Sink
    _tensors: TensorTable
    _dependencies: Dependencies
    _rerun: Rerun

    def __post_init__(self) -> None:
        self._copies: Counter[object] = Counter()  # by line, and by class
        self._checks: Counter[Stack] = Counter()
        self._copied_at: dict[Stack, int] = {}  # the clock
        self._due: list[CopiedCall] = []
        self._judged: set[type] = set()
        self._if_differentiated: list[WrongGradient] = []  # wrong second derivatives that no backward has needed yet
        self._seconds = 0.0

    def before_forward(self, function: type, args: Args, kwargs: Kwargs, stack: Stack) -> CopiedCall | None:
        """The forward may overwrite its inputs, so they are copied first."""
        context = self._context
        if not context.checks_functions or not torch.is_grad_enabled() or self._copied_at.get(stack) == context.clock:
            return None
        if get_ident() in context.rerunning:
            return None
        is_done = self._checks[stack] >= _CHECKS_OF_A_LINE or self._copies[stack] >= _COPIES_OF_A_LINE
        if is_done or self._copies[function] >= _COPIES_OF_A_CLASS:
            return None
        positions = [
            index for index, value in enumerate(args) if isinstance(value, torch.Tensor) and value.requires_grad
        ]
        if not positions or any(map(_is_code, args)):  # a checkpoint, or another Function that runs a network
            return None
        self._copied_at[stack] = context.clock
        self._copies.update((stack, function))
        if custom_functions.backward_of(function) is None:
            return None
        if obstacle := self._obstacle(args, kwargs):
            self._not_judged(function, obstacle)
            return None
        real = RealCall(function, tuple(map(_copy, args)), kwargs, positions)
        behind = {position: self._dependencies.joined([args[position]]).upstream for position in positions}
        return CopiedCall(real, stack, behind)

    def _obstacle(self, args: Args, kwargs: Kwargs) -> str | None:
        tensors = tensors_in(args)
        if not self._context.reruns:
            return "would have to run again, which only a dry run with weights and no real files allows"
        if tensors_in(kwargs.values()) or not all(map(samples.is_plain, tensors)) or values.is_capturing():
            return "is given tensors that cannot be varied"
        if sum(tensor.numel() for tensor in tensors) > _MOST_ELEMENTS:
            return "is given too much to copy"
        return None

    def after_forward(self, call: CopiedCall, result: Any, node: Any) -> None:
        outputs = result if isinstance(result, tuple) else (result,)
        own = [each if isinstance(each, torch.Tensor) and node_of(each) is node else None for each in outputs]
        tensors = tensors_in(own)
        if not all(map(samples.is_plain, tensors)) or sum(tensor.numel() for tensor in tensors) > _MOST_ELEMENTS:
            self._not_judged(call.real.function, "returns too much to copy, or tensors that are not plain")
            return
        call.real.outputs = list(map(_copy, own))
        node.register_prehook(partial(self._before_backward, call))
        node.register_hook(partial(self._after_backward, call))

    def _before_backward(self, call: CopiedCall, upstream: tuple[Any, ...]) -> None:
        if call.has_run or not self._context.active or get_ident() in self._context.rerunning:
            return
        has_second_order = torch.is_grad_enabled()
        with self._sink.guard():
            if all(each is None or samples.is_plain(each) for each in upstream):  # a batch of gradients is not
                call.real.upstream = list(map(_copy, upstream))
                call.real.has_second_order = has_second_order
                call.real.upstream_has_graph = any(each.requires_grad for each in tensors_in(upstream))

    def _after_backward(self, call: CopiedCall, gradients: tuple[Any, ...], upstream: tuple[Any, ...]) -> None:
        if call.has_run or not call.real.upstream or get_ident() in self._context.rerunning:
            return
        call.has_run = True
        with self._sink.guard():
            real = call.real
            edges = [index for index, value in enumerate(real.args) if isinstance(value, torch.Tensor)]
            by_position = dict(zip(edges, gradients, strict=False))
            real.gradients = [_copy(by_position.get(position)) for position in real.positions]
            self._due.append(call)

    def backward_ended(self, backward: Backward, roots: list[Any], *, completed: bool) -> None:
        due = self._due
        self._due = []
        if not completed:
            return
        if self._if_differentiated:
            self._report_differentiated(backward, roots)
        for call in due:
            if call.real.used and not any(map(values.is_non_finite, tensors_in(call.real.upstream))):
                self._check(call, backward)
            call.real = RealCall(call.real.function, (), {}, [])  # the graph may live on

    def _check(self, call: CopiedCall, backward: Backward) -> None:
        function = call.real.function
        self._checks[call.stack] += 1
        began = time.monotonic()
        try:
            allowed = min(_SECONDS_FOR_ONE, _SECONDS_IN_ALL - self._seconds)
            mismatches = comparison.compare(call.real, self._rerun, began + allowed)
        except Refused as refusal:
            self._checks[call.stack] = _CHECKS_OF_A_LINE
            self._not_judged(function, str(refusal))
            return
        finally:
            self._seconds += time.monotonic() - began
        self._judged.add(function)
        # Later calls can add nothing to a clear verdict.
        if mismatches is None or any(not (each.needs_other_upstream or each.is_bounded) for each in mismatches):
            self._checks[call.stack] = _CHECKS_OF_A_LINE
        for mismatch in mismatches or ():
            behind = 0 if mismatch.position is None else call.behind[mismatch.position] & self._tensors.parameters
            event = WrongGradient(
                custom_functions.describe(function),
                self._context.site_of(call.stack),
                backward.site,
                mismatch,
                self._tensors.leaves(behind),
                self._tensors.leaves(self._without_gradient(behind) if backward.accumulates else behind),
            )
            if mismatch.order == 1:
                self._sink.emit(event)
            else:
                self._if_differentiated.append(event)

    def _without_gradient(self, mask: Mask) -> Mask:
        found = 0
        for info in self._tensors.each(mask):
            leaf = info()
            if leaf is not None and (leaf.grad is None or values.magnitudes([leaf.grad]) == [0]):
                found |= info.bit
        return found

    def _report_differentiated(self, backward: Backward, roots: list[Any]) -> None:
        asked_at = {derived.asked_at for derived in map(derived_from, walk(roots)) if derived}
        waiting = []
        for event in self._if_differentiated:
            if event.backward in asked_at:
                self._sink.emit(event._replace(differentiated_at=backward.site))
            else:
                waiting.append(event)
        self._if_differentiated = waiting

    def _not_judged(self, function: type, reason: str) -> None:
        if function not in self._judged:
            self._judged.add(function)
            self._sink.note(f"the backward of {function.__name__} was not compared with its forward: it {reason}")


def _is_code(value: object) -> bool:
    return callable(value) or (isinstance(value, (list, tuple)) and any(map(callable, value)))


def _copy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    with internals.without_torch_dispatch():
        return value.detach().to_dense().clone()
