"""The optimizers that are alive, and their parameters."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch

from graphcheck.agent.record.signals import uninterruptible
from graphcheck.agent.record.state.op import Mask, union
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import NewOptimizer, Optimizer


class ForeignOptimizer:
    """Stands for an optimizer that is no `torch.optim.Optimizer`, with as much of one as the recorder reads."""

    step = None

    def __init__(self, real: object, parameters: list[torch.Tensor]) -> None:
        self.real = weakref.ref(real, lambda _: self.param_groups.clear())
        self.param_groups = [{"params": parameters}]


def real_of(optimizer: object) -> object:
    return optimizer.real() if type(optimizer) is ForeignOptimizer else optimizer


class TrackedOptimizer:
    """A live optimizer, with the plain description of it that goes into events."""

    def __init__(self, live: torch.optim.Optimizer, described: Optimizer, gone: Callable[[Any], None]) -> None:
        self.live = weakref.ref(live)
        self.real = weakref.ref(real_of(live), gone)
        self.described = described
        self.mask: Mask = 0
        self.ids: list[int] = []
        self.steps = 0
        # By group. A warm-up that is written by hand leaves no other trace of the full rate.
        self.first_rates = {index: group.get("lr") for index, group in enumerate(live.param_groups)}
        self.unsharded: dict[int, torch.Tensor] | None = None

    @property
    def has_stepped(self) -> bool:
        return self.steps > 0


class OptimizerTable:
    """Knows each live optimizer, and which parameters belong to it."""

    def __init__(self, sink: Sink, tensors: TensorTable) -> None:
        self._sink = sink
        self._tensors = tensors
        self.by_id: dict[int, TrackedOptimizer] = {}
        self.unnamed: dict[int, TrackedOptimizer] = {}  # their variables have not been looked for yet
        self._searched_heap = False

    def all(self) -> list[TrackedOptimizer]:
        """A copy, as an optimizer may die at any moment."""
        return list(self.by_id.values())

    def owned(self) -> Mask:
        return union(tracked.mask for tracked in self.all())

    def sharing_groups(self, optimizer: torch.optim.Optimizer) -> list[TrackedOptimizer]:
        """A wrapper, such as SAM or Lightning's, has the very groups of the optimizer that steps for it."""
        groups = set(map(id, optimizer.param_groups))
        return [
            other for other in self.all() if groups.intersection(map(id, getattr(other.live(), "param_groups", ())))
        ]

    def find_earlier_ones(self) -> None:
        """Those that were made before the watch began, and have yet to step."""
        if not self._searched_heap:
            self._searched_heap = True
            for item in gc.get_objects():
                if issubclass(type(item), torch.optim.Optimizer) and "param_groups" in vars(item):
                    is_new = id(item) not in self.by_id
                    self.track(item).described.auxiliary |= is_new

    def track(self, optimizer: torch.optim.Optimizer) -> TrackedOptimizer:
        real = real_of(optimizer)
        key = id(real)
        if key not in self.by_id:
            described = Optimizer(type(real).__name__, created=None, is_foreign=real is not optimizer)
            described.auxiliary = bool(self.sharing_groups(optimizer))

            @uninterruptible
            def gone(_: object) -> None:
                described.alive = False
                self.by_id.pop(key, None)
                self.unnamed.pop(key, None)

            self.by_id[key] = self.unnamed[key] = TrackedOptimizer(optimizer, described, gone)
            self.refresh(self.by_id[key], parameters_of(optimizer))
            self._sink.emit(NewOptimizer(described))
        return self.by_id[key]

    def refresh(self, tracked: TrackedOptimizer, parameters: list[torch.Tensor]) -> None:
        """Groups can be added, and parameters replaced, at any time."""
        if (ids := list(map(id, parameters))) != tracked.ids:
            tracked.ids = ids
            tracked.mask = union(self._tensors.of_leaf(tensor, is_parameter=True).bit for tensor in parameters)
            tracked.described.parameters = self._tensors.leaves(tracked.mask)
            tracked.described.sharded = any(map(internals.is_sharded, parameters))


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group.get("params", ()) if isinstance(p, torch.Tensor)]
