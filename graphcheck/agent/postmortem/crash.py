"""What an error has left behind: its frames, their variables, and the call that failed."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from types import FrameType
from typing import Any, NamedTuple

import torch

from graphcheck.agent.record.readers import stacks, variables
from graphcheck.agent.record.readers.stacks import Owner
from graphcheck.agent.record.readers.variables import Variable
from graphcheck.agent.record.state.optimizers import OptimizerTable, TrackedOptimizer
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.record.trackers.names import NameFinder, search_frames
from graphcheck.agent.torch_api import internals
from graphcheck.base import torch_messages
from graphcheck.base.events import Span


class EngineCall(NamedTuple):
    """The arguments of the backward that raised."""

    outputs: Any
    retains: bool
    creates_graph: bool
    inputs: Any
    accumulates: bool


class CrashContext:
    """The frames, variables and optimizers that an error has left behind, for the post-mortem to search.

    It only reads, and runs none of the program's code.
    """

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self.message = torch_messages.first_line(error)
        positions = list(_positions(error))
        engine = next((index for index, (frame, _) in enumerate(positions) if internals.is_engine_frame(frame)), 0)
        self._positions = positions[engine:]
        self.is_nested = sum(internals.is_engine_frame(frame) for frame, _ in positions) > 1
        self.called_by_engine = [frame for frame, _ in positions[:engine]]
        self.site = stacks.site_of(stacks.of(self._positions))
        frames = [frame for frame, _ in self._positions]
        self.tensors = TensorTable()
        self._optimizers = OptimizerTable(Sink(), self.tensors)
        self.names = NameFinder(self.tensors, self._optimizers, lambda: frames)
        self.variables: list[Variable] = search_frames(frames)
        for value in self.values_of_type(torch.optim.Optimizer):
            if "param_groups" in variables.attributes_of(inner := variables.unwrapped(value)):
                self._optimizers.track(inner)

    @property
    def optimizers(self) -> list[TrackedOptimizer]:
        return self._optimizers.all()

    def values_of_type(self, kind: type) -> list[Any]:
        return [each.value for each in self.variables if issubclass(type(each.value), kind)]

    def innermost_values(self) -> list[Any]:
        """The variables of the frames below the user's own line, innermost first."""
        values: list[Any] = []
        for frame, _ in self._positions:
            if stacks.owner(frame.f_code.co_filename) is Owner.USER:
                break
            values += variables.locals_of(frame).values()
        return values

    def name_of(self, value: object) -> str | None:
        return next((each.name for each in self.variables if each.value is value), None)

    @cached_property
    def own_frames(self) -> list[tuple[FrameType, Span]]:
        """The user's, innermost first."""
        own = [position for position in self._positions if stacks.owner(position[0].f_code.co_filename) is Owner.USER]
        return list(zip((frame for frame, _ in own), self.site.frames, strict=False))

    @cached_property
    def call(self) -> EngineCall | None:
        """None if the error is from elsewhere, or if its frames have been cleared."""
        engine = next((frame for frame, _ in self._positions if internals.is_engine_frame(frame)), None)
        found = variables.locals_of(engine) if engine else None
        return EngineCall(*internals.engine_arguments(found)) if found else None


def _positions(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    """Innermost first. A traceback ends where the error was caught, and the callers of that frame may still run."""
    caught = []
    trace = error.__traceback__
    while trace:
        caught.append((trace.tb_frame, trace.tb_lasti))
        trace = trace.tb_next
    yield from reversed(caught)
    running = list(stacks.frames())
    if caught and caught[0][0] in running:
        yield from ((frame, frame.f_lasti) for frame in running[running.index(caught[0][0]) + 1 :])
