"""What an observer consists of, and what it is shown."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from graphcheck.agent.record.readers import functions, stacks
from graphcheck.agent.record.state.graph import KEY, node_of
from graphcheck.base.events import Site


@dataclass(frozen=True, kw_only=True)
class Observer:
    """Looks at each call of some ops, and measures what a rule needs to know of it.

    `observe` runs right after the op. It gives None if there is nothing to tell, and otherwise its facts, as plain
    data: numbers, strings, tuples and sites, but no tensor. It must not change a tensor or draw a random number.
    """

    ops: Collection[str]  # the `__name__` of each function, such as "mse_loss" or "view"
    observe: Callable[[OpCall], Mapping[str, Any] | None]
    only_if_trained: bool = True  # the facts count once a backward has passed through the op, and not for a metric

    def __post_init__(self) -> None:
        if isinstance(self.ops, str):
            raise TypeError(f"ops takes several names, as in ops=[{self.ops!r}]")


class Producer(NamedTuple):
    """The op that made a tensor, and the user's line that called it."""

    name: str
    site: Site


class OpCall(NamedTuple):
    """One call of PyTorch, which has just returned."""

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: Any

    def argument(self, position: int, keyword: str) -> Any:
        """However it was passed. None if it was left out."""
        return functions.argument(self.args, self.kwargs, position, keyword)


def producer_of(tensor: torch.Tensor, *, skipping: Collection[str] = ()) -> Producer | None:
    """None if the tensor has no graph. The ops in `skipping` are passed through, by their first argument."""
    node = node_of(tensor)
    while node is not None:
        op = node.metadata.get(KEY)
        if op and op.name not in skipping:
            site = stacks.resolve(op.stack)
            return Producer(op.name, site) if site else None
        node = node.next_functions[0][0] if node.next_functions else None
    return None
