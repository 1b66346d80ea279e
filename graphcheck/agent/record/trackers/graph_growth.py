"""How many old ops are still alive. Each op holds two tokens, so that reference counts do the counting."""

from __future__ import annotations

import gc
import sys
from dataclasses import dataclass

import torch

from graphcheck.agent.record.readers import stacks
from graphcheck.agent.record.readers.values import storage_of
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.graph import KEY, node_of, op_of, walk
from graphcheck.agent.record.state.op import Mask, Op
from graphcheck.agent.record.state.optimizers import OptimizerTable
from graphcheck.agent.record.state.saved_index import SavedTensorIndex
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.record.trackers.names import NameFinder
from graphcheck.base.events import GraphKeeper, GrowthCount

_LONGEST_ITERATION = 1000  # steps for each optimizer
_CANDIDATES = 64
_SETTLING = 3  # iterations after which what was left from the start has come to count as old


class _Token:
    """An object whose reference count is the number of live ops that hold it."""

    def __init__(self, clock: int) -> None:
        self.clock = clock


@dataclass(eq=False)
class GraphGrowth:
    """Counts the ops from earlier iterations that are still alive, and finds what holds them if they grow.

    An iteration ends when every optimizer in use has stepped, so a graph kept for a slower one does not look old.
    """

    _context: Context
    _sink: Sink
    _tensors: TensorTable
    _optimizers: OptimizerTable
    _index: SavedTensorIndex
    _names: NameFinder

    def __post_init__(self) -> None:
        self.all_iterations = _Token(0)
        self.this_iteration = _Token(0)
        self._last_iteration = _Token(0)
        self.waiting: Mask = 0  # parameters that have run forward since their last step
        self._steps = 0
        self._counts: list[int] = []
        self._iterations_until_search = 0
        self._searches = 0
        self._iteration = 0
        self._rises: list[tuple[int, int]] = []  # since the count last fell: each one's iteration and size

    def stepped(self, stepped: Mask) -> None:
        self.waiting &= ~stepped
        self._steps += 1
        optimizers = self._optimizers.all()
        in_use = any(tracked.mask & self.waiting for tracked in optimizers if not tracked.described.auxiliary)
        if in_use and self._steps < _LONGEST_ITERATION * len(optimizers):
            return
        self._steps = 0
        self._counts = [*self._counts[-3:], self._count_old()]
        self._iteration += 1
        change = self._counts[-1] - self._counts[-2] if self._counts[1:] else 0
        if change > 0:
            self._rises = [*self._rises[-2:], (self._iteration, change)]
            self._report()
        elif self._rises and (change < 0 or self._iteration - self._rises[-1][0] >= self._period()):
            self._rises = []
            self._report()
        self._last_iteration = self.this_iteration
        self.this_iteration = _Token(self._context.clock)

    def _report(self) -> None:
        self._iterations_until_search -= 1
        holder = None
        if self._is_rising() and self._iterations_until_search <= 0:
            self._searches += 1
            self._iterations_until_search = 8**self._searches  # a search reads the whole heap
            gc.collect()
            self._counts[-1] = self._count_old()
            holder = self._find_holder() if self._is_rising() else None
        period = self._period()
        gain = sum(size for _, size in self._rises) / len(self._rises) if self._is_rising() else 0
        undecided_for = period + 1 if self._rises and not gain and self._iteration > _SETTLING else 0
        self._sink.emit(GrowthCount(gain, holder, period, undecided_for))

    def _period(self) -> int:
        iterations = [0, *(number for number, _ in self._rises)][-2:]
        return iterations[-1] - iterations[0]

    def _is_rising(self) -> bool:
        """Three rises, equally far apart: in each iteration, or once an epoch."""
        if len(self._rises) < 3 or self._counts[-1] <= self._counts[-2]:
            return False
        first, second, third = (number for number, _ in self._rises)
        return second - first == third - second

    def _count_old(self) -> int:
        recent = sys.getrefcount(self._last_iteration) + sys.getrefcount(self.this_iteration)
        return sys.getrefcount(self.all_iterations) - recent + 2  # each count has our own reference and the argument's

    def _counts_in(self, op: Op) -> bool:
        """A graph may be left from an earlier recording, which had another clock."""
        return op.liveness_tokens is not None and op.liveness_tokens[0] is self.all_iterations

    def _find_holder(self) -> GraphKeeper | None:
        old = self._last_iteration.clock
        saves = self._index.alive()
        tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor) and item.requires_grad]
        names = self._names.of_tensors(tensors)
        saved = {id(save.tensor) for save in saves}
        # A saved input is alive because of the graph, not the other way round, unless a variable holds it too.
        held = [tensor for tensor in tensors if id(tensor) in names or id(tensor) not in saved]
        # What is left from before the first step, such as a test forward, is old but does not grow.
        made = [
            (tensor, op) for tensor in held if (op := op_of(tensor)) and op.stack and op.clock and self._counts_in(op)
        ]
        candidates = []
        for tensor, op in sorted(made, key=lambda pair: pair[1].clock)[:_CANDIDATES]:
            ops = (node.metadata.get(KEY) for node in walk([node_of(tensor)]))
            if olds := [other for other in ops if other and 0 < other.clock < old]:
                # Prefer a running total or a state, whose line recurs in its own graph, to what is computed from one.
                accumulates = any(other is not op and other.stack == op.stack for other in olds)
                order = op.clock >= old, not accumulates, id(tensor) not in names, op.clock
                candidates.append((order, names.get(id(tensor)), stacks.site_of(op.stack)))
        if not candidates:
            return None
        _, name, site = min(candidates, key=lambda candidate: candidate[0])
        storages = {
            id(storage): storage for save in saves if save.op.clock < old and (storage := save.lies_in()) is not None
        }
        for info in self._tensors.each(self._tensors.parameters):
            if (weight := info()) is not None:
                storages.pop(id(storage_of(weight)), None)
        return GraphKeeper(name, site, sum(storage.nbytes() for storage in storages.values()))
