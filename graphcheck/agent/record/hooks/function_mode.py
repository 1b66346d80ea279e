"""The function mode: it sees every call of PyTorch, runs it unchanged, and tells the other parts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphcheck.agent.record.models.tape import Tape
from graphcheck.agent.record.observers._observer import OpCall
from graphcheck.agent.record.readers import functions, stacks
from graphcheck.agent.record.readers.functions import (
    ALIASING,
    COLLECTIVES,
    Args,
    Kwargs,
    Role,
    TorchFunction,
    tensors_in,
)
from graphcheck.agent.record.state import sums
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.graph import HOOKS_KEY, node_of
from graphcheck.agent.record.state.op import Op
from graphcheck.agent.record.state.sink import Rewrite, Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.record.trackers.autocast_cache import AutocastCache
from graphcheck.agent.record.trackers.ddp_reductions import Reductions
from graphcheck.agent.record.trackers.dependencies import Dependencies
from graphcheck.agent.record.trackers.gradient_masks import GradientMasks
from graphcheck.agent.record.trackers.gradients import Gradients
from graphcheck.agent.record.trackers.masked_weights import MaskedWeights
from graphcheck.agent.record.trackers.non_finite_values import NonFiniteValues
from graphcheck.agent.record.trackers.observations import Observations
from graphcheck.agent.record.trackers.op_checks import OpChecks
from graphcheck.agent.record.trackers.origins import Origins
from graphcheck.agent.record.trackers.recomputation import Recomputation
from graphcheck.agent.record.trackers.replicas import ReplicaTracker
from graphcheck.agent.record.trackers.shared_memory import SharedMemory
from graphcheck.agent.record.trackers.terms import LossTerms
from graphcheck.agent.record.trackers.torch_errors import TorchErrors
from graphcheck.agent.record.trackers.unoptimized import Unoptimized
from graphcheck.agent.record.trackers.vitals.signs import VitalSigns
from graphcheck.agent.record.trackers.weight_writes import WeightWrites
from graphcheck.agent.record.trackers.writes import Writes
from graphcheck.agent.torch_api import internals, wrappers
from graphcheck.agent.torch_api.internals import (
    base_of,
    is_compiling,
    is_tracing,
    transforms_active,
    without_torch_function,
)
from graphcheck.base import op_names
from graphcheck.base.patching import FunctionStandIn

__tracebackhide__ = True  # hides this file's frames from pytest's tracebacks

# Looking up a member of an enum is slow for something done at every op.
_INERT = Role.INERT
_OP = Role.OP
_OBSERVED_OP = Role.OBSERVED_OP
_READS_GRAD = Role.READS_GRAD
_SETS_GRAD = Role.SETS_GRAD


@dataclass(eq=False)
class FunctionMode(TorchFunctionMode):
    """Sees every call of PyTorch on the threads that have entered it, and passes it to the trackers.

    Most of the recorder's cost is here.
    """

    _context: Context
    _vitals: VitalSigns
    _sink: Sink
    _tensors: TensorTable
    _dependencies: Dependencies
    _writes: Writes
    _recomputation: Recomputation
    _autocast_cache: AutocastCache
    _gradients: Gradients
    _torch_errors: TorchErrors
    _shared_memory: SharedMemory
    _terms: LossTerms
    _origins: Origins
    _non_finite_values: NonFiniteValues
    _weight_writes: WeightWrites
    _reductions: Reductions
    _replicas: ReplicaTracker
    _unoptimized: Unoptimized
    _observations: Observations
    _tape: Tape
    _masks: GradientMasks
    _masked_weights: MaskedWeights
    _op_checks: OpChecks

    def __post_init__(self) -> None:
        self.rewrite: Rewrite | None = None
        self.before_update: Callable[[torch.Tensor], None] = lambda parameter: None  # by a write outside any step

    def install(self, undo: ExitStack) -> None:
        internals.patch(undo, "has_torch_function", self._hide)
        internals.patch(undo, "as_subclass", lambda native: self._bring_here(self._keeping_cuts(native)))
        if not internals.MODES_SEE_INDEXING:
            internals.patch(undo, "assignment", self._bring_here)

    def _bring_here(self, native: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(native)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or internals.top_mode() is not self or not internals.modes_are_on():
                return native(*args, **kwargs)
            internals.pop_mode()
            try:
                return self.__torch_function__(native, (), args, kwargs)
            finally:
                internals.push_mode(self)

        return call

    def _keeping_cuts(self, native: Callable[..., Any]) -> Callable[..., Any]:
        """A subclass wraps the results of `autograd.grad` too, where the mode is off."""

        @wraps(native)
        def as_subclass(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            result = native(tensor, *args, **kwargs)
            if not is_compiling() and (info := self._tensors.by_id.get(id(tensor))) and info.cuts:
                self._tensors.of(result).cuts = info.cuts
            return result

        return as_subclass

    def _hide(self, original: Callable[[Iterable[Any]], bool]) -> Callable[[Iterable[Any]], bool]:
        def has_torch_function(values: Iterable[Any]) -> bool:
            if is_compiling() or internals.top_mode() is not self:
                return original(values)
            internals.pop_mode()
            try:
                return original(values)
            finally:
                internals.push_mode(self)

        replacement = FunctionStandIn(original, has_torch_function)
        internals.script_as(replacement, "aten::has_torch_function")
        return replacement

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling():  # dynamo traces into this method, and must find nothing else in it
            if self.rewrite is not None:
                func, args, kwargs = self.rewrite(func, args, kwargs)
            return func(*args, **kwargs)
        function = functions.lookup(func) or functions.describe(func, args, kwargs, self._observations.ops)
        if function.omission:
            kwargs = wrappers.restored(function.omission, kwargs)
        if self.rewrite is not None:
            func, args, kwargs = self.rewrite(func, args, kwargs)
        if not self._context.active:
            self._context.leave_thread()
            return func(*args, **kwargs)
        if function.role is _INERT or transforms_active() or is_tracing():  # a trace would record our ops too
            return func(*args, **kwargs)
        if function.role is _OP:
            return self._run_op(function, func, args, kwargs)
        return self._run_other(function, func, args, kwargs)

    def _run_op(self, function: TorchFunction, func: Any, args: Args, kwargs: Kwargs) -> Any:
        thread = self._context.thread
        op = Op(function.name, self._context.clock)
        inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
        targets = functions.targets_of(function, args, kwargs) if kwargs or function.targets else None
        writing = masking = taped = None
        try:
            with without_torch_function():
                if self._tape.is_on and not self._context.running:
                    taped = self._tape.before_op(func, op.name, args, kwargs, inputs)
                if function.rebuilds:
                    inputs = functions.tensors_in_nested((*args, *kwargs.values()))
                self._dependencies.join(
                    op,
                    function.carriers(inputs) if function.carriers else inputs,
                    is_forward=op.name in op_names.RENORM_WEIGHT if targets else op.name not in ALIASING,
                )
                if thread.segments or self._context.running:
                    self._recomputation.saw(op, inputs, targets or [], args, kwargs)
                if function.adds and (op.cuts or len(inputs) == 1):
                    self._terms.adding(op, args)
                elif function.weighs and op.behind and not op.uses:
                    self._note_plain_weights(inputs)
                elif function.compares and len(inputs) > 1:
                    self._terms.comparing(op, inputs)
                if targets:
                    if self._gradients.unstepped and not thread.step and not self._context.running:
                        self._note_update(targets)
                    if self._masks.fetched or self._masks.in_hook:
                        masking = self._masks.before_write(targets)
                    writing = self._writes.begin(op, targets, args, has_operands=len(inputs) > 1)
                    if op.name == "data.__set__":
                        self._origins.replacing(*args)
                    if op.name in COLLECTIVES:
                        self._reductions.collective(op, targets)
                        self._replicas.collective(op, args, kwargs)
                    elif (op.cuts or op.uses) and len(inputs) > 1 and not thread.step:
                        self._weight_writes.writing(op, targets, inputs)
        except Exception as error:
            self._sink.fail(error)
        outer = thread.call
        thread.call = (op, () if targets else inputs, targets)
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            self._torch_errors.op_failed(error, op, inputs, targets)
            raise
        finally:
            thread.call = outer
        try:
            with without_torch_function():
                outputs = [result] if type(result) is torch.Tensor else tensors_in((result,))
                if writing:
                    self._writes.end(writing)
                if targets:
                    outputs = outputs or targets
                    self._tag_bases(op, targets)
                    if masking:
                        self._masks.after_write(masking)
                    if self._masked_weights.followed and not thread.step:
                        self._masked_weights.written(targets)
                    if self._replicas.followed:
                        self._replicas.written(op, targets, kwargs)
                self._dependencies.spread(op, outputs, inputs)
                if taped:
                    self._tape.after_op(taped, op, inputs, outputs)
                if op.liveness_tokens is None:  # it made no node
                    self._origins.made(outputs, inputs)
                elif outputs[0].numel() == 1:
                    sums.note_scalar(op, args, kwargs)
                    self._terms.made_scalar(op, outputs[0])
                if function.converts_to_python or function.rebuilds:
                    self._note_conversion(function, op, args, result)
                if op.cut_as:
                    self._terms.cut(op.cut_as, inputs)
                if self._context.vital_steps:
                    self._vitals.saw(op, outputs, inputs, args, kwargs)
                if op.clock < self._context.reads_until:
                    self._non_finite_values.made(op, outputs, inputs, args, kwargs)
                elif function.may_make_nan and self._context.locates_non_finite:
                    self._non_finite_values.made_by_risky_op(op, outputs, inputs, args, kwargs)
                if kwargs and kwargs.get("requires_grad") and outputs:
                    self._tensors.of_leaf(outputs[0]).made_at = stacks.capture()
                if thread.segments or thread.changed_inputs:
                    self._recomputation.made(outputs, inputs)
                if self._op_checks.is_on or function.has_mode:
                    self._op_checks.saw(function, op, args, kwargs, inputs, outputs)
                if op.uses & self._autocast_cache.suspects:
                    self._autocast_cache.check(op, outputs)
        except Exception as error:
            self._sink.fail(error)
        return result

    def _note_update(self, targets: list[torch.Tensor]) -> None:
        for info in map(self._weight_writes.leaf_at, targets):
            if info and info.bit & self._gradients.unstepped and (parameter := info()) is not None:
                self.before_update(parameter)
                return

    def _note_plain_weights(self, inputs: list[torch.Tensor]) -> None:
        """Data that requires grad meets a parameter in such an op. A leaf that meets none has to be the weight."""
        if not any(isinstance(tensor, torch.nn.Parameter) for tensor in inputs):
            for tensor in inputs:
                if tensor.requires_grad and tensor.is_leaf:
                    self._tensors.plain_weights |= self._tensors.of_leaf(tensor).bit

    def _tag_bases(self, op: Op, targets: list[torch.Tensor]) -> None:
        """A write through a view gives its base a new node too."""
        for target in targets:
            if target.requires_grad and (base := base_of(target)) is not None and (node := node_of(base)) is not None:
                self._dependencies.tag(node, op)

    def _note_conversion(self, function: TorchFunction, op: Op, args: Args, result: Any) -> None:
        if function.converts_to_python:
            self._dependencies.note_conversion(op, result)
            self._terms.converted(op)
        elif args and not isinstance(args[-1], torch.Tensor):
            self._dependencies.rebuild(result, args[-1])
            self._shared_memory.borrowed(result)

    def _run_other(self, function: TorchFunction, func: Any, args: Args, kwargs: Kwargs) -> Any:
        role = function.role
        if role is _OBSERVED_OP:
            result = self._run_op(function, func, args, kwargs)
            with self._sink.guard():
                self._observations.saw(OpCall(function.name, args, kwargs, result))
            return result
        if role is _READS_GRAD:
            gradient = func(*args)
            try:
                if gradient is not None:
                    self._gradients.reading(args[0], gradient)
                    self._masks.reading(args[0])
                elif not args[0].is_leaf:
                    with without_torch_function():
                        self._unoptimized.gradient_missed(args[0], self._gradients.unstepped)
            except Exception as error:
                self._sink.fail(error)
            return gradient
        if role is _SETS_GRAD:
            try:
                with without_torch_function():
                    self._gradients.assigning(args[0], args[1] if args[1:] else None)
                    self._masks.assigning(args[0], args[1] if args[1:] else None)
                    if self._replicas.followed and args[1:]:
                        self._replicas.gradient_assigned(args[0], args[1])
            except Exception as error:
                self._sink.fail(error)
            return func(*args)
        if role is Role.ADDS_HOOK:
            handle = func(*args, **kwargs)
            with self._sink.guard():
                if self._context.measures and (node := node_of(args[0])) is not None:
                    node.metadata.setdefault(HOOKS_KEY, {})[args[0].output_nr] = internals.hooks_of(args[0])
            return handle
        if role is Role.SETS_GRAD_MODE:
            self._context.thread.no_grad_cuts = set()
            if not args[0] and torch.is_grad_enabled():
                self._context.thread.grad_mode_set = stacks.capture()
                self._context.thread.no_grad_kind = "sample" if stacks.inside_distributions() else "no_grad"
            return func(*args, **kwargs)
        try:
            result = (
                self._run_op(function, func, args, kwargs) if function.converts_to_python else func(*args, **kwargs)
            )
        except RuntimeError as error:
            self._torch_errors.op_failed(error, Op(function.name, 0), tensors_in(args), None)
            raise
        with self._sink.guard():
            if role is not Role.SETS_FLAG:
                self._shared_memory.exposed(args[0], function.name, lasting=role is Role.SHARES_MEMORY)
            elif args[0].is_leaf and (args[0].requires_grad or isinstance(args[0], torch.nn.Parameter)):
                info = self._tensors.of_leaf(args[0])
                info.flag_set = stacks.capture()
                self._tensors.flagged |= info.bit
        return result
