"""The two hooks that stay on for the whole run. They touch no tensor, so they never wait for a device.

They are nearly all that a run pays between windows, and on a small model each Python call in them shows. So each
recognises the known calls by itself.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from sys import _getframe
from time import monotonic
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_pre_hook

from graphcheck.agent.monitor.known_calls import KnownCalls
from graphcheck.agent.torch_api import internals
from graphcheck.agent.torch_api.internals import next_sequence_number
from graphcheck.base.patching import FOR_GOOD

__tracebackhide__ = True

_CALLS_PER_CLOCK_READ = 32  # windows are thousands of calls apart

OnCall = Callable[[torch.optim.Optimizer | None], None]


def install(known_calls: KnownCalls, on_call: OnCall, on_error: Callable[[RuntimeError], None]) -> None:
    """`on_call` hears of each call that is not known: of a step with its optimizer, of a backward with None."""

    def before_call(optimizer: torch.optim.Optimizer | None, args: object = None, kwargs: object = None) -> None:
        if optimizer is not None and is_dynamo_compiling():
            return
        if known_calls.until and (known_calls.calls % _CALLS_PER_CLOCK_READ or monotonic() < known_calls.until):
            for stack, positions in known_calls.call_paths[optimizer is None]:
                try:
                    for depth, code, offset in positions:
                        frame = _getframe(depth)
                        if frame.f_lasti != offset or frame.f_code is not code:
                            break
                    else:
                        known_calls.calls += 1
                        if optimizer is None:
                            known_calls.backwards += 1
                        else:
                            known_calls.steps.append((id(optimizer), stack, next_sequence_number()))
                        return
                except ValueError:  # this stack is not as deep
                    continue
        if not (is_compiling() or (optimizer is None and _is_inner_backward())):
            on_call(optimizer)

    def wrap_engine(engine: Callable[..., Any]) -> Callable[..., Any]:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            before_call(None)
            try:
                return engine(*args, **kwargs)
            except RuntimeError as error:
                if not (is_compiling() or _is_inner_backward()):
                    on_error(error)
                raise

        internals.never_compile(run_backward.__code__)
        return wraps(engine)(run_backward)

    internals.never_compile(before_call.__code__)
    internals.patch(FOR_GOOD, "engine", wrap_engine)
    register_optimizer_step_pre_hook(before_call)


def _is_inner_backward() -> bool:
    return internals.current_node() is not None or internals.transforms_active()
