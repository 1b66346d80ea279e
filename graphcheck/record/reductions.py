"""DistributedDataParallel expects each parameter's gradient exactly once an iteration. This counts them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch

from graphcheck.record import stacks, torch_api
from graphcheck.record.notes import Mask
from graphcheck.record.refusals import first_line
from graphcheck.trace import Backward, FailedReduction, Site

if TYPE_CHECKING:
    from graphcheck.record.recorder import Recorder

__tracebackhide__ = True  # from pytest


class Reducer:
    def __init__(self, site: Site, finds_unused: bool) -> None:
        self.site, self.finds_unused = site, finds_unused
        self.expected: Mask = 0
        self.fired: Mask = 0


class Reductions:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._reducers: WeakKeyDictionary[Any, Reducer] = WeakKeyDictionary()
        self._last: tuple[Reducer, Mask, bool] | None = None
        self._undo = ExitStack()

    def install(self, undo: ExitStack) -> None:
        undo.enter_context(self._undo)
        torch_api.patch(undo, "new_ddp", self._note_construction)
        torch_api.patch(undo, "ddp_forward", self._note_forward)

    def _note_construction(self, construct: Callable[..., None]) -> Callable[..., None]:
        @wraps(construct)
        def __init__(ddp: Any, /, *args: Any, **kwargs: Any) -> None:
            construct(ddp, *args, **kwargs)
            with self.recorder.looking():
                self._reducer_of(ddp)

        return __init__

    def _note_forward(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(prepare)
        def pre_forward(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return prepare(ddp, *args, **kwargs)
            with self.recorder.looking():
                reducer = self._reducer_of(ddp)
            try:
                prepared = prepare(ddp, *args, **kwargs)
            except RuntimeError as error:
                if "Expected to have finished reduction" in str(error):
                    with self.recorder.looking():
                        self._report(first_line(error), reducer, idle=reducer.expected & ~reducer.fired)
                    self.recorder.raising(error)
                raise
            if torch.is_grad_enabled():
                reducer.fired = 0
            return prepared

        return pre_forward

    def _reducer_of(self, ddp: Any) -> Reducer:
        if ddp not in self._reducers:
            reducer = self._reducers[ddp] = Reducer(stacks.here(), ddp.find_unused_parameters)
            for name, parameter in ddp.module.named_parameters():
                if parameter.requires_grad and name not in ddp.parameters_to_ignore:
                    bit = self.recorder.notes.of_leaf(parameter).bit
                    reducer.expected |= bit
                    hook = partial(self._fire, reducer, bit)
                    self._undo.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        return self._reducers[ddp]

    def _fire(self, reducer: Reducer, bit: Mask, _: object) -> None:
        run = self.recorder.backwards.current()
        again = self._last is not None and self._last[2] and bool(reducer.fired & bit)
        self._last = reducer, bit, again or (run is not None and run.depth > 1)
        reducer.fired |= bit

    def marked_twice(self, message: str, backward: Backward) -> None:
        """DDP raises in the hook that follows ours, so the last parameter to fire is the one."""
        if self._last:
            reducer, bit, reentrant = self._last
            idle = sum(
                note.bit for note in self.recorder.notes.each(reducer.expected) if note.leaf not in backward.reaches
            )
            self._report(message, reducer, idle=idle, twice=bit, reentrant=reentrant)

    def _report(self, message: str, reducer: Reducer, *, idle: Mask, twice: Mask = 0, reentrant: bool = False) -> None:
        leaves = self.recorder.notes.leaves
        self.recorder.names.name_new(idle | twice)
        self.recorder.emit(
            FailedReduction(message, reducer.site, leaves(idle), leaves(twice), reducer.finds_unused, reentrant)
        )
