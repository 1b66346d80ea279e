"""The function mode: it sees every call of PyTorch, runs it unchanged, and tells the other parts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from graphcheck.record import functions, stacks, torch_api
from graphcheck.record.flow import Op, node_of
from graphcheck.record.functions import Args, Function, Kwargs, Role, tensors_in
from graphcheck.record.torch_api import is_tracing, transforms_active, without_torch_function

if TYPE_CHECKING:
    from graphcheck.record.recorder import Recorder, Rewrite

__tracebackhide__ = True  # from pytest

# Looking up a member of an enum is slow for something done at every op.
_INERT, _OP, _READS_GRAD, _SETS_GRAD = Role.INERT, Role.OP, Role.READS_GRAD, Role.SETS_GRAD


class Mode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.rewrite: Rewrite | None = None

    def install(self, undo: ExitStack) -> None:
        torch_api.patch(undo, "has_torch_function", self._hide)

    def _hide(self, original: Callable[[Iterable[Any]], bool]) -> Callable[[Iterable[Any]], bool]:
        def has_torch_function(values: Iterable[Any]) -> bool:
            if is_compiling() or torch_api.top_mode() is not self:
                return original(values)
            torch_api.pop_mode()
            try:
                return original(values)
            finally:
                torch_api.push_mode(self)

        stand_in = torch_api.StandIn(original, has_torch_function)
        torch_api.script_as(stand_in, "aten::has_torch_function")
        return stand_in

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if self.rewrite and (kwargs or func in self.rewrite[0]):
            func, args, kwargs = self.rewrite[1](func, args, kwargs)
        kwargs = kwargs or {}
        if is_compiling():  # dynamo traces into this method, and must find nothing else in it
            return func(*args, **kwargs)
        function = functions.lookup(func) or functions.describe(func)
        if not self.recorder.active:
            self.recorder.leave_hooks()
            return func(*args, **kwargs)
        if function.role is _INERT or transforms_active() or is_tracing():  # a trace would record our ops too
            return func(*args, **kwargs)
        if function.role is _OP:
            return self._run_op(function, func, args, kwargs)
        return self._run_other(function, func, args, kwargs)

    def _run_op(self, function: Function, func: Any, args: Args, kwargs: Kwargs) -> Any:
        recorder = self.recorder
        thread = recorder.thread
        op = Op(function.name, recorder.clock)
        inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
        targets = functions.targets_of(function, args, kwargs) if kwargs or function.targets else None
        writing = None
        try:
            with without_torch_function():
                recorder.flow.join(
                    op,
                    function.carriers(inputs) if function.carriers else inputs,
                    is_forward=not targets or op.name == "embedding",
                )
                if thread.segments or recorder.backwards.running:
                    recorder.replays.saw(op, inputs, targets or [], args, kwargs)
                if targets:
                    writing = recorder.writes.begin(op, targets, args, has_operands=len(inputs) > 1)
        except Exception:
            recorder.fault()
        outer, thread.call = thread.call, (op, () if targets else inputs, targets)
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if targets:
                recorder.refusals.write_failed(error, op, targets[0])
            raise
        finally:
            thread.call = outer
        try:
            with without_torch_function():
                outputs = tensors_in((result,))
                if writing:
                    recorder.writes.end(writing)
                if targets:
                    outputs = outputs or targets
                    self._tag_bases(op, targets)
                recorder.flow.spread(op, outputs, inputs)
                if function.escapes or function.rebuilds:
                    self._cross_border(function, op, args, result)
                if kwargs and kwargs.get("requires_grad") and outputs:
                    recorder.notes.of_leaf(outputs[0]).made_at = stacks.capture()
                if thread.segments or thread.spreading:
                    recorder.replays.made(outputs, inputs)
                if op.uses & recorder.casts.suspects:
                    recorder.casts.check(op, outputs)
        except Exception:
            recorder.fault()
        return result

    def _tag_bases(self, op: Op, targets: list[torch.Tensor]) -> None:
        """A write through a view gives its base a new node too."""
        for target in targets:
            if target.requires_grad and target._base is not None and (node := node_of(target._base)) is not None:
                self.recorder.flow.tag(node, op)

    def _cross_border(self, function: Function, op: Op, args: Args, result: Any) -> None:
        if function.escapes:
            self.recorder.flow.escape(op, result)
        elif args and not isinstance(args[-1], torch.Tensor):
            self.recorder.flow.rebuild(result, args[-1])
            self.recorder.sharing.borrowed(result)

    def _run_other(self, function: Function, func: Any, args: Args, kwargs: Kwargs) -> Any:
        recorder, role = self.recorder, function.role
        if role is _READS_GRAD:
            gradient = func(*args)
            if gradient is not None:
                try:
                    recorder.gradients.reading(args[0])
                except Exception:
                    recorder.fault()
            return gradient
        if role is _SETS_GRAD:
            try:
                with without_torch_function():
                    recorder.gradients.assigning(args[0], args[1] if args[1:] else None)
            except Exception:
                recorder.fault()
            return func(*args)
        if role is Role.SETS_GRAD_MODE:
            recorder.thread.no_grad_cuts = set()
            if not args[0] and torch.is_grad_enabled():
                recorder.thread.grad_mode_set = stacks.capture()
            return func(*args, **kwargs)
        result = self._run_op(function, func, args, kwargs) if function.escapes else func(*args, **kwargs)
        with recorder.looking():
            if role is not Role.SETS_FLAG:
                recorder.sharing.exposed(args[0], function.name, lasting=role is Role.SHARES_MEMORY)
            elif args[0].is_leaf and (args[0].requires_grad or isinstance(args[0], torch.nn.Parameter)):
                note = recorder.notes.of_leaf(args[0])
                note.flag_set = stacks.capture()
                recorder.notes.flagged |= note.bit
        return result
