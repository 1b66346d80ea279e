"""Custom Functions that gather from all ranks in their forward, and send nothing back in their backward."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from graphcheck.agent.record.readers import custom_functions
from graphcheck.agent.record.readers.digests import digest
from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.torch_api import distributed
from graphcheck.base.events import GatherGradient, Group

_CALLS_OF_A_LINE = 3


@dataclass(eq=False)
class Gathers:
    """Emits `GatherGradient`. To keep one's own slice is right only if all ranks are given the same gradient."""

    _context: Context
    _sink: Sink

    def __post_init__(self) -> None:
        self.latest: Group | None = None  # of the gather that the running forward has made
        self._calls = Counter[Stack]()

    def after_forward(self, function: type, node: Any, stack: Stack) -> None:
        group, self.latest = self.latest, None
        if not group or self._calls[stack] >= _CALLS_OF_A_LINE or custom_functions.backward_of(function) is None:
            return
        self._calls[stack] += 1
        number = self._calls[stack]
        began: list[Any] = []

        def before(upstream: tuple[Any, ...]) -> None:
            began[:] = _collectives_so_far(), tuple(map(digest, upstream))

        def after(gradients: tuple[Any, ...], _: object) -> None:
            count, upstream = began
            if count and count == _collectives_so_far() and any(each is not None for each in gradients):
                described = custom_functions.describe(function)
                self._sink.emit(GatherGradient(described, self._context.site_of(stack), group, number, upstream))

        node.register_prehook(self._sink.guarded(before))
        node.register_hook(self._sink.guarded(after))


def _collectives_so_far() -> int:
    return sum(map(distributed.calls_made, distributed.groups().values()))
