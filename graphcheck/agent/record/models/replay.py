"""Repeats the calls that lead from a batch to its loss, with some change, and gives what reaches the loss."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from graphcheck.agent.record.models import nested, ops, trace
from graphcheck.agent.record.models.tape import Call, PathToLoss, Slot
from graphcheck.agent.record.models.trace import Difference, Trace
from graphcheck.agent.record.readers import functions, stacks
from graphcheck.agent.record.readers.functions import Args, Kwargs, Role, tensors_in
from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.rerun.rerun import Refused, Rerun, Undo
from graphcheck.agent.torch_api import internals
from graphcheck.agent.torch_api.wrappers import WholeCallMode
from graphcheck.base import op_names

_MOST_LOOKUPS = 16
_MOST_NOISE = 0.02


class NoVerdict(Exception):
    """An experiment could not be made, or shows nothing. The text says why."""


@dataclass(frozen=True)
class Change:
    """What differs from the real call. Tokens are changed where they are looked up, so masks stay as they were."""

    inputs: dict[Slot, torch.Tensor] = field(default_factory=dict)
    lookup: int | None = None  # its number in the call
    tokens: torch.Tensor | None = None


class Lookup(NamedTuple):
    """A call that turns tokens into vectors."""

    tokens: torch.Tensor
    padding: int | None


class Outcome(NamedTuple):
    """What the loss was given in one call."""

    prediction: torch.Tensor
    target: torch.Tensor
    ignored: int | None  # the class that it leaves out
    lookups: list[Lookup]
    trace: Trace | None


class Replay:
    """Calls one model for the experiments. Dropout is off, and batch norm keeps the unchanged batch's statistics."""

    def __init__(self, path: PathToLoss, rerun: Rerun) -> None:
        self.path = path
        self._rerun = rerun
        self._statistics: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._trace: Trace | None = None
        self._buffers = _buffers_of(path)
        self.unchanged = self.run(Change())
        prediction = self.unchanged.prediction
        if not prediction.isfinite().any():
            raise NoVerdict("its output is not finite")
        self.largest = trace.largest(prediction)
        self.noise = trace.largest(self.distances(Change())) / (self.largest or 1.0)
        if self.noise > _MOST_NOISE:
            raise NoVerdict("two calls on one batch give different results")

    def distances(self, change: Change) -> torch.Tensor:
        return trace.distances(self.unchanged.prediction, self._prediction(change))

    def moves(self, change: Change) -> torch.Tensor:
        """By how much each element of the prediction moves. It is zero where that may be rounding."""
        before = self.unchanged.prediction
        after = self._prediction(change)
        return trace.distances(before, after) * trace.moved(before, after, self.noise)

    def difference(self, change: Change) -> Difference:
        """This keeps the result of each op, so it is for a model that has already shown something."""
        self._trace = self._trace or self.run(Change(), Trace()).trace
        changed = self.run(change, Trace()).trace
        assert self._trace and changed
        return Difference.of(self._trace, changed, self.noise)

    def _prediction(self, change: Change) -> torch.Tensor:
        prediction = self.run(change).prediction
        if prediction.shape != self.unchanged.prediction.shape:
            raise NoVerdict("the shape of its output depends on the batch's values")
        return prediction

    def run(self, change: Change, traced: Trace | None = None) -> Outcome:
        mode = _ReplayMode(self.path, change, self._statistics, traced)
        values = {slot: tensor.clone() for slot, tensor in {**self.path.inputs, **change.inputs}.items()}
        if traced:
            traced.add("", (), (), {}, list(values.values()))
        try:
            with self._rerun.undone() as undo, torch.no_grad():
                undo.keep(*self._buffers)  # native code may write them, as a quantiser's observer does
                for call in self.path.calls:
                    _repeat(call, values, mode, undo)
        except Refused as refusal:
            raise NoVerdict(f"it {refusal}") from None
        except Exception as error:
            raise NoVerdict(f"it raises {type(error).__name__} when it is called again") from None
        if mode.outcome is None:
            raise NoVerdict("it does not reach its loss with plain tensors when it is called again")
        return mode.outcome


def _buffers_of(path: PathToLoss) -> list[torch.Tensor]:
    """It refuses a model whose state lies where a rerun could not put it back."""
    buffers = {}
    outermost = {id(call.function): call.function for call in path.calls if not call.name}
    for model in outermost.values():
        for module in torch.nn.Module.modules(model):
            if isinstance(module, torch.jit.ScriptModule):
                raise NoVerdict("it is compiled by TorchScript")
            for tensor in tensors_in(internals.module_members(module)[1].values()):
                if torch.nn.parameter.is_lazy(tensor):
                    raise NoVerdict("one of its lazy layers has not run yet")
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                if internals.is_sharded(tensor) or tensor.is_meta or (is_parameter and not tensor.numel()):
                    raise NoVerdict("its weights are sharded or offloaded")
                if not is_parameter:
                    buffers[id(tensor)] = tensor
    return list(buffers.values())


def _repeat(call: Call, values: dict[Slot, torch.Tensor], mode: _ReplayMode, undo: Undo) -> None:
    def filled(leaf: Any) -> Any:
        return values[leaf] if type(leaf) is Slot else leaf

    args, kwargs = nested.mapped(call.arguments, filled)
    if not call.name:
        undo.keep(*(leaf for leaf in nested.leaves(call.arguments) if not isinstance(leaf, torch.Tensor)))  # a cache
    with ExitStack() as stack:
        # A cast that autocast cached here would have no graph, and the program's next forward would get it.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for device in {*internals.autocast_dtypes(), *call.autocast}:
            stack.enter_context(torch.autocast(device, call.autocast.get(device), enabled=device in call.autocast))
        mode.begin(call)
        with mode:
            result = call.function(*args, **kwargs)
    outputs = nested.tensors(result) or tensors_in(args[:1])  # `x[i] = y` returns nothing
    values.update(zip(call.results, outputs, strict=False))


class _ReplayMode(WholeCallMode):
    """Makes the change, holds still what may join samples, and takes what the loss is given."""

    def __init__(
        self,
        path: PathToLoss,
        change: Change,
        statistics: list[tuple[torch.Tensor, torch.Tensor]],
        traced: Trace | None,
    ) -> None:
        self.outcome: Outcome | None = None
        self._loss = path.loss
        self._change = change
        self._statistics = statistics
        self._trace = traced
        self._call = path.calls[0]
        self._lookups: list[Lookup] = []
        self._norms = self._losses = self._depth = 0

    def begin(self, call: Call) -> None:
        self._call = call
        self._losses = 0
        self._depth = len(stacks.capture())

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        function = functions.classify(func, args, kwargs)
        name = function.name
        if function.role is not Role.OP or self.outcome or internals.transforms_active():
            return func(*args, **kwargs)
        with internals.without_torch_function():
            if self._call is self._loss.call and (name in ops.LOSSES or self._call.name):
                if self._losses == self._loss.number and name == self._loss.name:
                    self._take(name, args, kwargs)
                self._losses += 1
            args, kwargs = self._changed(func, name, args, kwargs)
        result = func(*args, **kwargs)
        if self._trace and not self.outcome:
            with internals.without_torch_function():
                outputs = tensors_in((result,)) or functions.targets_of(function, args, kwargs)
                if outputs:
                    self._trace.add(name, self._stack(), args, kwargs, outputs)
        return result

    def _stack(self) -> Stack:
        """As it was in the real call: the frames of the backward, in which this runs, give way to the forward's."""
        stack = stacks.capture()
        return stack[: len(stack) - self._depth] + self._call.stack

    def _take(self, name: str, args: Args, kwargs: Kwargs) -> None:
        prediction, target = tensors_in((*args, *kwargs.values()))[:2]
        if self._loss.is_swapped:
            prediction, target = target, prediction
        if not (trace.is_plain(prediction) and trace.is_plain(target)):
            return
        if self._trace:
            self._trace.end_at(prediction)
        if name == ops.GATHER:
            prediction, target = prediction.flatten(0, -2), target.flatten()
        ignored = kwargs.get("ignore_index") if name in ops.CLASS_LOSSES else None
        self.outcome = Outcome(prediction.clone(), target.clone(), ignored, self._lookups, self._trace)

    def _changed(self, func: Any, name: str, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if name in ops.LOOKUPS and args and not args[0].is_floating_point() and len(self._lookups) < _MOST_LOOKUPS:
            is_changed = len(self._lookups) == self._change.lookup
            self._lookups.append(Lookup(args[0].clone(), kwargs.get("padding_idx")))
            return ((self._change.tokens, *args[1:]) if is_changed else args), kwargs
        if name in op_names.DROPOUTS:
            return ops.with_argument(args, kwargs, 1, "p", 0.0)
        if name == ops.MULTI_HEAD:
            return ops.with_argument(args, kwargs, 10, "dropout_p", 0.0)
        if name == ops.FUSED_ATTENTION:
            return ops.with_argument(args, kwargs, 4, "dropout_p", 0.0)
        if func is torch.nn.functional.batch_norm and kwargs.get("training"):
            return (args[0], *self._held_statistics(args[0], kwargs)), {**kwargs, "training": False}
        return args, kwargs

    def _held_statistics(self, values: torch.Tensor, kwargs: Kwargs) -> tuple[torch.Tensor, torch.Tensor]:
        """The running ones would not do, as after one step they are far from the batch's."""
        if self._norms == len(self._statistics):
            axes = [axis for axis in range(values.dim()) if axis != 1]
            wide = values.to(torch.promote_types(values.dtype, torch.float32))
            variance, mean = torch.var_mean(wide, axes, correction=0)
            dtype = values.dtype if kwargs.get("weight") is None else kwargs["weight"].dtype
            self._statistics.append((mean.to(dtype), variance.to(dtype)))
        self._norms += 1
        return self._statistics[self._norms - 1]
