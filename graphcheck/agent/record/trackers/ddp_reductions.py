"""DistributedDataParallel expects each parameter's gradient exactly once an iteration. This counts them."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from graphcheck.agent.record.readers import stacks
from graphcheck.agent.record.readers.stacks import Owner
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.op import GRADIENT, Mask, Op
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.record.trackers.batches import Batches
from graphcheck.agent.record.trackers.names import NameFinder
from graphcheck.agent.record.trackers.replicas import ReplicaTracker
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import AllReduce, AllReduceOutcome, Backward, FailedReduction, ManualSync, Site


class _Reducer:
    """One DDP wrapper: the gradients that it expects, and those that have come in this iteration."""

    def __init__(self, site: Site, finds_unused: bool, methods: frozenset[tuple[str, str]]) -> None:
        self.site = site
        self.methods = methods
        self.finds_unused = finds_unused
        self.expected: Mask = 0
        self.fired: Mask = 0
        self.sizes: list[int] = []
        self.next_outcome: AllReduceOutcome = "bypassed"
        self.has_missed = False  # a backward has not been averaged


@dataclass(eq=False)
class Reductions:
    """Follows whether DDP averages each backward's gradient, and which parameters are to blame if it raises.

    It emits `AllReduce`, `ManualSync` and `FailedReduction`.
    """

    _context: Context
    _sink: Sink
    _tensors: TensorTable
    _names: NameFinder
    _replicas: ReplicaTracker
    _batches: Batches

    def __post_init__(self) -> None:
        self._reducers: WeakKeyDictionary[Any, _Reducer] = WeakKeyDictionary()
        self._last: tuple[_Reducer, Mask, bool] | None = None
        self.hook_handles = ExitStack()

    def watch(self, ddp: Any, *, is_new: bool = False) -> None:
        if ddp not in self._reducers:
            self._replicas.wrapped(ddp, self._reducer_of(ddp).site, is_new=is_new)
            self._batches.model_wrapped(self._replicas.model_key(ddp))

    def iteration_begun(self, ddp: Any, inputs: object) -> None:
        self._replicas.forward_begins()
        if (model := self._replicas.model_key(ddp)) is not None:
            self._batches.model_called(ddp, model, inputs)
        reducer = self._reducer_of(ddp)
        reducer.fired = 0
        if reducer.next_outcome != "averaged":
            reducer.next_outcome = "no_sync"

    def backward_announced(self, native: object) -> None:
        for ddp, reducer in list(self._reducers.items()):
            if getattr(ddp, "reducer", None) is native:
                reducer.next_outcome = "averaged"

    def backward_ended(self, backward: Backward, filled: Mask) -> None:
        for ddp, reducer in list(self._reducers.items()) if self._reducers else ():
            if not filled & reducer.expected or not internals.has_native_reducer(ddp):
                continue
            outcome = reducer.next_outcome
            reducer.has_missed |= outcome != "averaged"
            leaves = reducer.expected if outcome == "averaged" else reducer.expected & filled
            if internals.COLLECTIVES_REACH_MODES:
                self._sink.emit(AllReduce(outcome, backward, self._tensors.leaves(leaves), reducer.methods))
            if outcome == "averaged":
                self._replicas.averaged(ddp)
                self._batches.averaged(ddp, self._replicas.model_key(ddp))
            if outcome == "averaged" and (
                reducer.finds_unused or ddp.static_graph or not reducer.expected & ~reducer.fired
            ):
                reducer.next_outcome = "spent"

    def stepped(self, mask: Mask) -> None:
        for reducer in list(self._reducers.values()) if self._reducers else ():
            if reducer.expected & mask and reducer.next_outcome != "averaged":
                reducer.next_outcome = "bypassed"

    def collective(self, op: Op, targets: list[torch.Tensor]) -> None:
        """A flattened copy of the weights has only its size to tell it from a metric."""
        for reducer in list(self._reducers.values()):
            sizes = [target.numel() for target in targets if target.is_floating_point()]
            is_like_weights = any(
                size > 1 and (size in reducer.sizes or size >= max(reducer.sizes, default=0)) for size in sizes
            )
            if reducer.has_missed and (is_like_weights or (GRADIENT in op.cuts and max(sizes, default=0) > 1)):
                self._sink.emit(ManualSync())

    def unfinished(self, message: str, ddp: Any) -> None:
        reducer = self._reducer_of(ddp)
        self._report(message, reducer, idle=reducer.expected & ~reducer.fired)

    def _reducer_of(self, ddp: Any) -> _Reducer:
        if ddp not in self._reducers:
            reducer = self._reducers[ddp] = _Reducer(stacks.here(), ddp.find_unused_parameters, _methods_of(ddp.module))
            for name, parameter in ddp.module.named_parameters():
                if parameter.requires_grad and name not in ddp.parameters_to_ignore:
                    bit = self._tensors.of_leaf(parameter).bit
                    reducer.expected |= bit
                    reducer.sizes.append(parameter.numel())
                    hook = partial(self._fire, reducer, bit)
                    self.hook_handles.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        return self._reducers[ddp]

    def _fire(self, reducer: _Reducer, bit: Mask, _: object) -> None:
        run = self._context.backward()
        again = self._last is not None and self._last[2] and bool(reducer.fired & bit)
        self._last = reducer, bit, again or (run is not None and run.depth > 1)
        reducer.fired |= bit

    def marked_twice(self, message: str, backward: Backward) -> None:
        """DDP raises in the hook that follows ours, so the last parameter to fire is the one."""
        if self._last:
            reducer, bit, reentrant = self._last
            idle = sum(info.bit for info in self._tensors.each(reducer.expected) if info.leaf not in backward.reaches)
            self._report(message, reducer, idle=idle, twice=bit, reentrant=reentrant)

    def _report(self, message: str, reducer: _Reducer, *, idle: Mask, twice: Mask = 0, reentrant: bool = False) -> None:
        leaves = self._tensors.leaves
        self._names.name_new(idle | twice)
        self._sink.emit(
            FailedReduction(message, reducer.site, leaves(idle), leaves(twice), reducer.finds_unused, reentrant)
        )


def _methods_of(module: torch.nn.Module) -> frozenset[tuple[str, str]]:
    classes = {kind for layer in module.modules() for kind in type(layer).__mro__}
    functions = (
        inspect.unwrap(member) for kind in classes for member in vars(kind).values() if inspect.isfunction(member)
    )
    codes = (function.__code__ for function in functions if inspect.isfunction(function))
    return frozenset(
        (stacks.file_of(code), code.co_name) for code in codes if stacks.owner(code.co_filename) is Owner.USER
    )
