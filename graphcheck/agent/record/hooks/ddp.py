"""DistributedDataParallel's constructor and forward."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch

from graphcheck.agent.record.hooks.after_call import after_call
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.trackers.ddp_reductions import Reductions
from graphcheck.agent.torch_api import internals
from graphcheck.base import torch_messages

__tracebackhide__ = True  # hides this file's frames from pytest's tracebacks


class DdpHooks:
    """Patches DDP, to tell `Reductions` of each wrapper, and of each iteration that begins or fails to."""

    def __init__(self, sink: Sink, reductions: Reductions) -> None:
        self._sink = sink
        self._reductions = reductions

    def install(self, undo: ExitStack) -> None:
        undo.enter_context(self._reductions.hook_handles)
        internals.patch(undo, "new_ddp", self._note_construction)
        internals.patch(undo, "ddp_forward", self._note_forward)
        if "announce_backward" in internals.PATCHES:
            announced = self._reductions.backward_announced
            after_call(undo, self._sink, "announce_backward", lambda reducer, _: announced(reducer))
            internals.patch(undo, "destroy_group", _after_a_pause)

    def _note_construction(self, construct: Callable[..., None]) -> Callable[..., None]:
        @wraps(construct)
        def __init__(ddp: Any, /, *args: Any, **kwargs: Any) -> None:
            construct(ddp, *args, **kwargs)
            with self._sink.guard():
                self._reductions.watch(ddp, is_new=True)

        return __init__

    def _note_forward(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(prepare)
        def pre_forward(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
            if internals.is_compiling():
                return prepare(ddp, *args, **kwargs)
            with self._sink.guard():
                self._reductions.watch(ddp)  # it may be older than the watch
            try:
                prepared = prepare(ddp, *args, **kwargs)
            except RuntimeError as error:
                if torch_messages.UNFINISHED_REDUCTION in str(error):
                    with self._sink.guard():
                        self._reductions.unfinished(torch_messages.first_line(error), ddp)
                    self._sink.raising(error)
                raise
            if torch.is_grad_enabled():
                with self._sink.guard():
                    self._reductions.iteration_begun(ddp, (args, kwargs))
            return prepared

        return pre_forward


def _after_a_pause(destroy: Callable[..., None]) -> Callable[..., None]:
    """Gloo's worker needs the GIL to let go of our hooks, and a dying group holds the GIL while it waits for it."""

    @wraps(destroy)
    def destroy_process_group(*args: Any, **kwargs: Any) -> None:
        time.sleep(0.1)
        destroy(*args, **kwargs)

    return destroy_process_group
