"""Notes the calls that lead from a batch to its losses, so that they can be repeated.

A model may be one module, several in a row, or layers and ops in a plain function. So the tape holds the outermost
calls of modules, and the ops between them. It holds no tensor that has a graph.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from itertools import count
from threading import get_ident
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch

from graphcheck.agent.record.models import nested, ops
from graphcheck.agent.record.readers import stacks
from graphcheck.agent.record.readers.functions import Args, Kwargs, tensors_in
from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.readers.values import is_array, storage_of
from graphcheck.agent.record.state.graph import node_of, op_of
from graphcheck.agent.record.state.op import Mask, Op, union
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.torch_api import internals

_MOST_CALLS = 5000
_MOST_COPIED = 2**22  # elements of one input; a larger one is not copied
_MOST_HELD = 2**28


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor in a call on the tape."""

    __slots__ = ("number",)  # without a `__dict__`, it is not taken for a container
    number: int


@dataclass(eq=False)
class Call:
    """One call of a module or of an op."""

    function: Any
    name: str  # empty for a module
    arguments: tuple[Args, Kwargs]
    stack: Stack
    autocast: dict[str, torch.dtype]
    reads: set[int]  # storages, by which a write through a view is followed too
    writes: set[int] = field(default_factory=set)
    results: list[Slot] = field(default_factory=list)
    losses: int = 0  # how many loss functions it has called


@dataclass(eq=False)
class Loss:
    """A call that pairs predictions with targets."""

    name: str
    call: Call  # that is it, or that makes it
    number: int  # among the losses of that call
    stack: Stack
    behind: Mask
    size: int
    is_swapped: bool  # the target comes first
    is_trained: bool = False
    counted: torch.Tensor | None = None  # if it is not reduced: which of its elements got a gradient


class PathToLoss(NamedTuple):
    """The calls that lead to one loss, and the tensors that they start from."""

    calls: list[Call]
    inputs: dict[Slot, torch.Tensor]
    loss: Loss
    parameters: Mask  # not those behind a call that cannot be repeated, as that of a custom Function


class Storages:
    """Numbers the storages. An id would pass to another one once the first is freed."""

    def __init__(self) -> None:
        self._numbers: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._next = count()

    def of(self, tensors: list[torch.Tensor]) -> set[int]:
        found = set()
        for tensor in tensors:
            storage = storage_of(tensor)
            if storage is not None:
                found.add(self._numbers.setdefault(storage, next(self._next)))
        return found


class Tape:
    """Is shown the calls of one thread while `is_on`, which is for one step of each model."""

    def __init__(self, sink: Sink, tensors: TensorTable) -> None:
        self._sink = sink
        self._tensors = tensors
        self.is_on = False
        self.clear()

    def clear(self) -> None:
        self.losses: list[Loss] = []
        self.obstacle: str | None = None
        self.picked: set[int] = set()  # how many rows a shuffled index took from several tensors
        self._thread = get_ident()
        self._calls: list[Call] = []
        self._inputs: dict[Slot, torch.Tensor] = {}
        self._slots: dict[int, tuple[ref[torch.Tensor], Slot]] = {}
        self._differences: dict[Slot, Loss] = {}
        self._last_index: ref[torch.Tensor] | None = None
        self._storages = Storages()
        self._numbers = count()
        self._held = 0
        self._module_call: Call | None = None
        self.is_in_module = False

    @property
    def is_empty(self) -> bool:
        return not self._calls

    def is_listening(self) -> bool:
        return self.is_on and get_ident() == self._thread and self.obstacle is None

    def enter_module(self, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> None:
        self.is_in_module = True
        if torch.is_grad_enabled():
            self._module_call = self._begin(module, "", args, kwargs)

    def leave_module(self, result: Any) -> None:
        call = self._module_call
        self._module_call = None
        self.is_in_module = False
        if call is not None:
            self._end(call, nested.tensors(result))

    def before_op(self, func: Any, name: str, args: Args, kwargs: Kwargs, inputs: list[torch.Tensor]) -> Call | None:
        """The call that this op is, or is a part of."""
        if not self.is_listening():
            return None
        if self.is_in_module:
            return self._module_call if name in ops.LOSSES else None
        is_trained = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        if is_trained or any(map(self._slot_of, inputs)):
            return self._begin(func, name, args, kwargs)
        if name == "__getitem__" and len(inputs) == 2 and args[1] is inputs[1]:
            self._note_index(inputs[1])
        return None

    def after_op(self, call: Call, op: Op, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        if call is not self._module_call:
            self._end(call, outputs)
        if op.name in ops.LOSSES:
            call.losses += 1
        if not outputs or not inputs or not outputs[0].requires_grad:
            return
        if op.name in ops.LOSSES and len(inputs) > 1:
            self._follow(_loss(op, call, call.losses - 1, inputs), outputs[0])
        elif op.name == ops.GATHER and len(inputs) == 2 and _picks_classes(*inputs):
            self._follow(_loss(op, call, 0, inputs), outputs[0])
        elif op.name in ops.DIFFERENCES and len(inputs) == 2:
            first, second = inputs
            if first.shape == second.shape and first.requires_grad != second.requires_grad:
                self._differences[call.results[0]] = _loss(op, call, 0, inputs)
        elif op.name in ops.MAGNITUDES and (slot := self._slot_of(inputs[0])) in self._differences:
            self._follow(self._differences.pop(slot), outputs[0])

    def path_to(self, loss: Loss) -> PathToLoss:
        calls = [loss.call]
        needed = set(loss.call.reads)
        for call in reversed(self._calls[: self._calls.index(loss.call)]):
            if call.writes & needed:
                calls.append(call)
                needed |= call.reads
        calls.reverse()
        inputs = {}
        weights = []
        for call in calls:
            weights += nested.tensors(call.arguments)
            for leaf in nested.leaves(call.arguments):
                if type(leaf) is Slot and leaf in self._inputs:
                    inputs[leaf] = self._inputs[leaf]
        for module in {id(call.function): call.function for call in calls if not call.name}.values():
            for part in torch.nn.Module.modules(module):
                weights += tensors_in((*internals.module_members(part)[1].values(), *vars(part).values()))
        return PathToLoss(calls, inputs, loss, self._mask_of(weights) & loss.behind)

    def _follow(self, loss: Loss, result: torch.Tensor) -> None:
        if (node := node_of(result)) is not None:
            self.losses.append(loss)
            node.register_prehook(self._sink.guarded(partial(_note_gradient, loss)))

    def _note_index(self, index: torch.Tensor) -> None:
        """`inputs[rows], labels[rows]` draws a batch, if the rows are in no order."""
        is_repeated = self._last_index is not None and self._last_index() is index
        self._last_index = ref(index)
        if is_repeated and index.dtype == torch.int64 and index.dim() == 1 and len(index) > 3:
            steps = index.diff()
            if 0.2 < (steps < 0).float().mean() < 0.8:
                self.picked.add(len(index))

    def _begin(self, function: Any, name: str, args: Args, kwargs: Kwargs) -> Call | None:
        if len(self._calls) >= _MOST_CALLS or self._held > _MOST_HELD:
            is_in_module = self.is_in_module
            self.clear()  # a validation or a rollout with gradients on may come before the step
            self.is_in_module = is_in_module
        try:
            arguments = nested.mapped((args, kwargs), self._as_slot)
        except Exception:  # a container of the program's own refuses to be copied
            self.obstacle = "its input cannot be copied"
            return None
        reads = self._storages.of(nested.tensors((args, kwargs)))
        call = Call(function, name, arguments, stacks.capture(), internals.autocast_dtypes(), reads)
        self._calls.append(call)
        return call

    def _end(self, call: Call, outputs: list[torch.Tensor]) -> None:
        call.writes = self._storages.of(outputs)
        call.results = list(map(self._new_slot, outputs))

    def _as_slot(self, value: Any) -> Any:
        if not is_array(value) or self._mask_of([value]):
            return value
        slot = self._slot_of(value)
        if slot is None:
            slot = self._new_slot(value)
            self._inputs[slot] = value.detach().clone() if value.numel() <= _MOST_COPIED else value.detach()
            self._held += value.numel()
        return slot

    def _mask_of(self, tensors: list[torch.Tensor]) -> Mask:
        """The parameters among them, which may be plain tensors."""
        known = (self._tensors.by_id.get(id(tensor)) for tensor in tensors)
        return union(info.bit for info in known if info is not None) & self._tensors.parameters

    def _slot_of(self, tensor: torch.Tensor) -> Slot | None:
        known = self._slots.get(id(tensor))
        return known[1] if known and known[0]() is tensor else None

    def _new_slot(self, tensor: torch.Tensor) -> Slot:
        slot = Slot(next(self._numbers))
        if is_array(tensor):
            self._slots[id(tensor)] = ref(tensor), slot
        return slot


def _loss(op: Op, call: Call, number: int, inputs: list[torch.Tensor]) -> Loss:
    is_swapped = not inputs[0].requires_grad
    return Loss(op.name, call, number, stacks.capture(), op.upstream, inputs[0].numel(), is_swapped)


def _picks_classes(scores: torch.Tensor, index: torch.Tensor) -> bool:
    made_by = op_of(scores)
    is_one_for_each = scores.dim() > 1 and index.shape == (*scores.shape[:-1], 1)
    return is_one_for_each and made_by is not None and made_by.name == "log_softmax"


def _note_gradient(loss: Loss, gradients: tuple[Any, ...]) -> None:
    """A loss that no backward passes through is a metric, and an element without gradient is masked."""
    loss.is_trained = True
    for gradient in tensors_in(gradients[:1]):
        if gradient.dim() and is_array(gradient) and storage_of(gradient) is not None:
            counted = gradient != 0
            loss.counted = counted if loss.counted is None else loss.counted | counted
