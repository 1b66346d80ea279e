"""An op that has just run, as the checks of a model and its loss are shown it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from graphcheck.agent.record.readers import functions, stacks
from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.graph import node_of
from graphcheck.agent.record.state.op import Op
from graphcheck.agent.record.state.sink import Sink
from graphcheck.base.events import Site


class SeenOp(NamedTuple):
    """It holds tensors, so it must not be kept."""

    op: Op
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    inputs: list[torch.Tensor]
    result: torch.Tensor  # the first, if there are several

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return functions.argument(self.args, self.kwargs, position, keyword, default)

    @property
    def has_graph(self) -> bool:
        return self.result.requires_grad and node_of(self.result) is not None

    @property
    def stack(self) -> Stack:
        return self.op.stack or stacks.capture()

    @property
    def site(self) -> Site:
        return stacks.site_of(self.stack)


def when_trained(context: Context, sink: Sink, result: torch.Tensor, then: Callable[[Any], None]) -> None:
    """Calls `then` with the result's gradient, in each backward that passes through it and fills `.grad`."""
    number = result.output_nr

    def hook(gradients: tuple[Any, ...]) -> None:
        run = context.backward()
        if context.active and run is not None and run.backward.accumulates:
            with sink.guard():
                then(gradients[number])

    if (node := node_of(result)) is not None:
        node.register_prehook(hook)
