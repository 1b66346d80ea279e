"""Carries out each kind of `Intervention`.

All that one changes is put back when its `undo` closes, so it can hold for a whole script or for a single call.
"""

from __future__ import annotations

import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import singledispatch
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from graphcheck.agent.cpu_fallback import remapping
from graphcheck.agent.experiment import reference
from graphcheck.agent.experiment.live_modules import parameters_of
from graphcheck.agent.torch_api import internals
from graphcheck.agent.torch_api.wrappers import WholeCallMode
from graphcheck.base import torch_messages
from graphcheck.base.events import PACKAGE_FOLDER
from graphcheck.base.interventions import (
    AllowForbiddenWrites,
    ClearAfterStep,
    ClipAtStep,
    CopySavedTensors,
    CreateGraph,
    HoldWeights,
    Intervention,
    KeepGraphAtCut,
    KeepGraphs,
    Lines,
    NoAutocastCache,
    NoDdp,
    NoInferenceMode,
    RegisterParameter,
    RestoreGradients,
    ScaleClipBound,
    SkipBackward,
    SkipNoGrad,
)
from graphcheck.base.patching import after_method, in_new_threads, wrap

_CLIPS = ("clip_grad_norm_", "clip_grad_value_")


@singledispatch
def install(intervention: Intervention, undo: ExitStack) -> None:
    raise NotImplementedError(f"nothing carries out {intervention}")


@install.register
def _copy_saved_tensors(_: CopySavedTensors, undo: ExitStack) -> None:
    reference.copy_saved_tensors(undo)


@install.register
def _hold_weights(_: HoldWeights, undo: ExitStack) -> None:
    def set_rates_to_zero(optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * 0.0 if group.get("lr") else 0.0

    undo.enter_context(register_optimizer_step_pre_hook(set_rates_to_zero))
    undo.enter_context(_SameDraws())  # type: ignore[no-untyped-call]
    in_new_threads(undo, lambda _: _SameDraws())  # type: ignore[no-untyped-call]


@install.register
def _keep_graphs(_: KeepGraphs, undo: ExitStack) -> None:
    def run(engine: Any, outputs: Any, given: Any, _retains: bool, *rest: Any, **options: Any) -> Any:
        return engine(outputs, given, True, *rest, **options)

    _around_engine(undo, run)


@install.register
def _register_parameter(intervention: RegisterParameter, undo: ExitStack) -> None:
    made: list[torch.nn.Parameter] = []

    def construct(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        parameter = original(*args, **kwargs)
        made[:] = [parameter] if _is_at(intervention.at) else made
        return parameter

    def assign(original: Callable[..., None], module: torch.nn.Module, name: str, value: object) -> None:
        if made and _is_at(intervention.at):
            module.register_parameter(intervention.name, made.pop())
        original(module, name, value)

    _keep_graphs(intervention, undo)
    wrap(undo, torch.nn.Parameter, "__new__", construct)
    wrap(undo, torch.nn.Module, "__setattr__", assign)


@install.register
def _no_inference_mode(_: NoInferenceMode, undo: ExitStack) -> None:
    _other_block(undo, torch.inference_mode, lambda block: torch.no_grad() if block.mode else None)


@install.register
def _skip_no_grad(intervention: SkipNoGrad, undo: ExitStack) -> None:
    ((path, first, last),) = intervention.switch

    def instead(_: object) -> AbstractContextManager[object] | None:
        caller = next(frame for frame in _frames() if not frame.f_code.co_filename.startswith(PACKAGE_FOLDER))
        code, line = caller.f_code, caller.f_lineno
        if function := internals.decorated_in(caller):
            code = getattr(inspect.unwrap(function), "__code__", code)
            line = code.co_firstlineno
        is_blamed = os.path.abspath(code.co_filename) == path and first <= line <= last and _is_at(intervention.at)
        return _WithoutGradAt(intervention.except_at) if is_blamed else None

    for kind in (torch.no_grad, torch.inference_mode):
        _other_block(undo, kind, instead)


@install.register
def _create_graph(intervention: CreateGraph, undo: ExitStack) -> None:
    def run(engine: Any, outputs: Any, given: Any, retains: bool, creates: bool, *rest: Any, **options: Any) -> Any:
        is_blamed = _is_at(intervention.at)
        return engine(outputs, given, retains or is_blamed, creates or is_blamed, *rest, **options)

    _around_engine(undo, run)


@install.register
def _skip_backward(intervention: SkipBackward, undo: ExitStack) -> None:
    _around_engine(undo, lambda engine, *args, **kwargs: () if _is_at(intervention.at) else engine(*args, **kwargs))


@install.register
def _restore_gradients(intervention: RestoreGradients, undo: ExitStack) -> None:
    optimizers: list[Optimizer] = []
    after_method(undo, Optimizer, "__init__", optimizers.append)

    def run(engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_at(intervention.at) or internals.current_node() is not None:
            return engine(*args, **kwargs)
        shared = {id(each) for number in intervention.except_shared_with for each in parameters_of(optimizers[number])}
        own = [each for each in parameters_of(optimizers[intervention.optimizer]) if id(each) not in shared]
        gradients = [None if parameter.grad is None else parameter.grad.clone() for parameter in own]
        result = engine(*args, **kwargs)
        for parameter, gradient in zip(own, gradients, strict=True):
            parameter.grad = gradient
        return result

    _around_engine(undo, run)


@install.register
def _clear_after_step(intervention: ClearAfterStep, undo: ExitStack) -> None:
    def clear(optimizer: Optimizer, *_: object) -> None:
        if _is_at(intervention.step):
            for parameter in parameters_of(optimizer):
                parameter.grad = None

    def step_and_clear(step: Callable[..., Any], scaler: object, /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """After an overflow the scaler calls no step, and the inf would stay for ever."""
        result = step(scaler, optimizer, *args, **kwargs)
        clear(optimizer)
        return result

    undo.enter_context(register_optimizer_step_post_hook(clear))
    wrap(undo, torch.amp.GradScaler, "step", step_and_clear)
    if intervention.at:
        for owner in (Optimizer, torch.nn.Module):
            _instead(undo, owner, "zero_grad", intervention.at, _do_nothing)


@install.register
def _clip_at_step(intervention: ClipAtStep, undo: ExitStack) -> None:
    path, line, _ = intervention.at[0]

    def clip(*_: object) -> None:
        if _is_at(intervention.step):
            own = (frame for frame in _frames() if os.path.abspath(frame.f_code.co_filename) == path)
            frame = next(frame for frame in own if any(number == line for *_, number in frame.f_code.co_lines()))
            eval(intervention.code, frame.f_globals | frame.f_locals)

    undo.enter_context(register_optimizer_step_pre_hook(clip))
    for name in _CLIPS:
        _instead(undo, torch.nn.utils, name, intervention.at, _with_no_bound)


@install.register
def _scale_clip_bound(intervention: ScaleClipBound, undo: ExitStack) -> None:
    latest: dict[None, torch.amp.GradScaler] = {}
    after_method(undo, torch.amp.GradScaler, "scale", lambda scaler: latest.update({None: scaler}))

    def clip(original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        scale = latest[None].get_scale()
        kwargs = {key: value * scale if key in ("max_norm", "clip_value") else value for key, value in kwargs.items()}
        return original(parameters, *(bound * scale for bound in args[:1]), *args[1:], **kwargs)

    for name in _CLIPS:
        _instead(undo, torch.nn.utils, name, intervention.at, clip)


@install.register
def _no_autocast_cache(_: NoAutocastCache, undo: ExitStack) -> None:
    after_method(undo, torch.autocast, "__enter__", lambda _: torch.set_autocast_cache_enabled(False))


@install.register
def _no_ddp(_: NoDdp, undo: ExitStack) -> None:
    wrappers: list[torch.nn.Module] = []
    ddp = torch.nn.parallel.DistributedDataParallel
    after_method(undo, ddp, "__init__", wrappers.append)
    wrap(undo, ddp, "forward", lambda _, wrapper, /, *args, **kwargs: wrapper.module(*args, **kwargs))

    def run(engine: Any, *args: Any, **kwargs: Any) -> Any:
        result = engine(*args, **kwargs)
        if internals.rank() is not None and internals.current_node() is None:
            for wrapper in wrappers:
                for parameter in wrapper.parameters():
                    _average(parameter)
        return result

    _around_engine(undo, run)


@install.register
def _keep_graph_at_cut(intervention: KeepGraphAtCut, undo: ExitStack) -> None:
    undo.enter_context(_WithoutCut(intervention.at))


@install.register
def _allow_forbidden_writes(_: AllowForbiddenWrites, undo: ExitStack) -> None:
    undo.enter_context(_WritingThroughData())


def fall_back_to_cpu(undo: ExitStack) -> None:
    """For a run without the recorder, whose function mode otherwise does it."""
    undo.enter_context(_OnCpu())
    in_new_threads(undo, lambda _: _OnCpu())


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _is_at(lines: Lines) -> bool:
    running = [(os.path.abspath(frame.f_code.co_filename), frame.f_lineno) for frame in _frames()]
    return all(any(file == path and first <= n <= last for file, n in running) for path, first, last in lines)


def _around_engine(undo: ExitStack, run: Callable[..., Any]) -> None:
    """`run` gets the engine, and then its arguments: outputs, their gradients, retain_graph, create_graph and more."""
    internals.patch(undo, "engine", lambda engine: lambda *args, **kwargs: run(engine, *args, **kwargs))


def _instead(undo: ExitStack, owner: Any, name: str, at: Lines, replacement: Callable[..., Any]) -> None:
    """The replacement gets the original function first."""

    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if _is_at(at) else original(*args, **kwargs)

    wrap(undo, owner, name, call)


def _other_block(undo: ExitStack, kind: type, choose: Callable[[Any], AbstractContextManager[object] | None]) -> None:
    """A `with` of this kind enters the block that `choose` gives for it, if it gives one."""
    entered: dict[int, list[AbstractContextManager[object] | None]] = {}

    def enter(original: Callable[..., Any], block: object) -> Any:
        other = choose(block)
        entered.setdefault(id(block), []).append(other)
        return other.__enter__() if other else original(block)

    def leave(original: Callable[..., Any], block: object, *error: Any) -> Any:
        others = entered.get(id(block))
        other = others.pop() if others else None
        if not others:
            entered.pop(id(block), None)
        return other.__exit__(*error) if other else original(block, *error)

    wrap(undo, kind, "__enter__", enter)
    wrap(undo, kind, "__exit__", leave)


def _with_no_bound(clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    """It still gives the norm, which the script may log."""
    kwargs = {key: value for key, value in kwargs.items() if key not in ("max_norm", "clip_value")}
    return clip(parameters, math.inf, *args[1:], **kwargs)


def _do_nothing(*_: object, **__: object) -> None:
    pass


def _average(parameter: torch.Tensor) -> None:
    users = parameter.new_tensor(float(parameter.grad is not None))
    torch.distributed.all_reduce(users)
    if users:
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.grad = gradient / torch.distributed.get_world_size()
        torch.distributed.all_reduce(parameter.grad)


class _SameDraws(internals.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Makes random draws independent of their order. Initial weights are left alone, so that layers still differ."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags and not (args and isinstance(args[0], torch.nn.Parameter)):
            torch.default_generator.manual_seed(0)
            for generator in torch.cuda.default_generators:
                generator.manual_seed(0)
            if torch.backends.mps.is_available():
                torch.mps.manual_seed(0)
        return func(*args, **(kwargs or {}))


class _OnCpu(WholeCallMode):
    """Sends each request for CUDA to the CPU."""

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        func, args, kwargs = remapping.remap(func, args, kwargs)
        return func(*args, **kwargs)


class _WithoutCut(WholeCallMode):
    """On one line, has `detach()` and `item()` give the tensor itself."""

    def __init__(self, at: Lines) -> None:
        self._at = at

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_cut = func in (torch.Tensor.detach, torch.Tensor.item) and _is_at(self._at)
        return args[0] if is_cut else func(*args, **kwargs)


class _WithoutGradAt(WholeCallMode):
    """Switches gradients off for the calls that are made on any of some lines."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not any(_is_at((each,)) for each in self._lines):
            return func(*args, **kwargs)
        with torch.set_grad_enabled(False):
            return func(*args, **kwargs)


class _WritingThroughData(WholeCallMode):
    """Repeats a write that autograd has refused, on the tensor's `.data`."""

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not torch_messages.unwritable(str(error)):
                raise
        with torch.no_grad():
            func(args[0].data, *args[1:], **kwargs)
        return args[0]
