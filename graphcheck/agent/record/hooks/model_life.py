"""What the program does with a model between its forwards: build it, switch its mode, load it and save it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch

from graphcheck.agent.record.readers import constructors, stacks
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.trackers import activations
from graphcheck.agent.record.trackers.op_checks import OpChecks
from graphcheck.agent.torch_api import internals
from graphcheck.base import patching

__tracebackhide__ = True  # hides this file's frames from pytest's tracebacks


def _noting_line(construct: Callable[..., None]) -> Callable[..., None]:
    @wraps(construct)
    def __init__(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
        construct(module, *args, **kwargs)
        if not internals.is_compiling():
            _note_line(module)

    return __init__


def _note_line(module: torch.nn.Module) -> None:
    if id(module) not in stacks.built_at and (entry := stacks.own_frame(constructors.calling_stack(module))):
        stacks.built_at[id(module)] = entry
        weakref.finalize(module, stacks.built_at.pop, id(module), None).atexit = False


@dataclass(eq=False)
class ModelLifeHooks:
    """Wraps public functions of PyTorch, and tells the trackers of `OpChecks`."""

    _context: Context
    _sink: Sink
    _op_checks: OpChecks

    def install(self, undo: ExitStack) -> None:
        for name in activations.LAYERS:
            kind = getattr(torch.nn, name)
            patching.patch(undo, kind, "__init__", self._noting_construction(kind))
        internals.patch(undo, "new_module", _noting_line)
        patching.wrap(undo, torch.nn.Module, "load_state_dict", self._load_state)
        patching.wrap(undo, torch.nn.Module, "state_dict", self._take_state)
        for name, around in (("load", self._load), ("save", self._save)):
            is_same = getattr(torch, name) is getattr(torch.serialization, name)
            patching.wrap(undo, torch, name, around)
            if is_same:  # pickle looks for the function there
                patching.patch(undo, torch.serialization, name, getattr(torch, name))

    def _is_watching(self) -> bool:
        return not internals.is_compiling() and self._context.active and self._context.watches_this_thread()

    def _noting_construction(self, kind: Any) -> Callable[..., None]:
        construct = vars(kind).get("__init__")

        def note(layer: torch.nn.Module) -> None:
            if self._is_watching():
                with self._sink.guard():
                    self._op_checks.activations.built(layer)

        # Dynamo traces this for a layer that is made in a forward, and fails if the closure holds an object of ours.
        @wraps(kind.__init__)
        def __init__(layer: Any, /, *args: Any, **kwargs: Any) -> None:
            if construct is None:
                super(kind, layer).__init__(*args, **kwargs)
            else:
                construct(layer, *args, **kwargs)
            if not internals.is_compiling():
                note(layer)

        return __init__

    def setting_mode(self, module: object, training: bool) -> None:
        if isinstance(module, torch.nn.Module) and vars(module).get("training") is not training and self._is_watching():
            with self._sink.guard():
                self._op_checks.modes.switching(module, training)

    def parameter_set(self, parameter: torch.Tensor) -> None:
        if self._is_watching():
            with self._sink.guard():
                self._op_checks.loads.parameter_set(parameter)
                self._op_checks.is_on |= bool(self._op_checks.loads.untrained)

    def _load_state(self, load: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = load(module, *args, **kwargs)
        given = args[0] if args else kwargs.get("state_dict")
        if self._is_watching() and isinstance(given, Mapping):
            with self._sink.guard():
                assigns = bool(args[2] if args[2:] else kwargs.get("assign"))
                missing, unused = set(result.missing_keys), set(result.unexpected_keys)
                self._op_checks.loads.loaded(module, given, missing, unused, assigns=assigns)
                self._op_checks.is_on |= bool(self._op_checks.loads.untrained)
        return result

    def _take_state(self, take: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("prefix") and self._is_watching():  # a child is asked with its name as the prefix
            with self._sink.guard():
                self._op_checks.saves.state_taken()
        return take(module, *args, **kwargs)

    def _load(self, load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        content = load(*args, **kwargs)
        if self._is_watching():
            with self._sink.guard():
                self._op_checks.loads.file_read(content)
        return content

    def _save(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = save(*args, **kwargs)
        if self._is_watching():
            with self._sink.guard():
                self._op_checks.saves.saving(args[0] if args else kwargs.get("obj"))
        return result
