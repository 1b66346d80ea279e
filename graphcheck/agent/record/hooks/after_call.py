"""The patch for a method of which only the end is of interest."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.torch_api import internals

__tracebackhide__ = True  # hides this file's frames from pytest's tracebacks


def after_call(undo: ExitStack, sink: Sink, name: str, note: Callable[[Any, Any], None]) -> None:
    """Each time that this method of `internals.PATCHES` returns, `note` is shown its object and its result."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def method(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            result = original(instance, *args, **kwargs)
            if not internals.is_compiling():
                with sink.guard():
                    note(instance, result)
            return result

        return method

    internals.patch(undo, name, wrap)
