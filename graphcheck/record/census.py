"""How many old ops are still alive. Each op holds two tokens, so that reference counts do the counting."""

from __future__ import annotations

import gc
import sys
from itertools import pairwise
from typing import TYPE_CHECKING

import torch

from graphcheck.record import stacks
from graphcheck.record.flow import KEY, node_of, op_of, walk
from graphcheck.trace import Census, Holder, Optimizer

if TYPE_CHECKING:
    from graphcheck.record.recorder import Recorder


class Token:
    def __init__(self, clock: int) -> None:
        self.clock = clock


class CensusTaker:
    """A round ends when every optimizer has stepped, so a graph kept for a slower optimizer never looks old."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.all = Token(0)
        self.rounds = [Token(0), Token(0)]  # the last and this one
        self._stepped: set[Optimizer] = set()
        self._counts: list[int] = []
        self._rounds_until_search = 0
        self._searches = 0

    def stepped(self, optimizer: Optimizer) -> None:
        self._stepped.add(optimizer)
        optimizers = (tracked.described for tracked in list(self.recorder.steps.tracked.values()))
        if any(other not in self._stepped and not other.auxiliary for other in optimizers):
            return
        self._stepped.clear()
        self._counts = [*self._counts[-3:], self._count_old()]
        self._rounds_until_search -= 1
        holder = None
        if self._is_rising() and self._rounds_until_search <= 0:
            self._searches += 1
            self._rounds_until_search = 8**self._searches  # a search reads the whole heap
            gc.collect()
            self._counts[-1] = self._count_old()
            holder = self._find_holder() if self._is_rising() else None
        self.recorder.emit(Census(self._counts[-1], holder))
        self.rounds = [self.rounds[1], Token(self.recorder.clock)]

    def _is_rising(self) -> bool:
        return len(self._counts) == 4 and all(a < b for a, b in pairwise(self._counts))

    def _count_old(self) -> int:
        # Each count includes our own reference and the argument's.
        return sys.getrefcount(self.all) - sys.getrefcount(self.rounds[0]) - sys.getrefcount(self.rounds[1]) + 2

    def _find_holder(self) -> Holder | None:
        old = self.rounds[0].clock
        tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor) and item.requires_grad]
        made = [(tensor, op) for tensor in tensors if (op := op_of(tensor)) and op.stack and tensor._base is None]
        # The graph holds the inputs that it saved. Those are no cause, unless a variable holds them too.
        saves = self.recorder.saves.alive()
        saved = {id(save.tensor) for save in saves}
        names = self.recorder.names.of_tensors([tensor for tensor, _ in made])
        made = [(tensor, op) for tensor, op in made if id(tensor) in names or id(tensor) not in saved]
        # What is left from before the first step, such as a test forward, is old but does not grow.
        made.sort(key=lambda pair: (pair[1].clock == 0, pair[1].clock, -node_of(pair[0])._sequence_nr()))
        for tensor, op in made:
            ops = (node.metadata.get(KEY) for node in walk([node_of(tensor)]))
            if any(other and 0 < other.clock < old for other in ops) and (site := stacks.resolve(op.stack)):
                places = [place for save in saves if save.op.clock < old and (place := save.place())]
                activations = {id(storage): storage.nbytes() for storage, _ in places}
                for note in self.recorder.notes.each(self.recorder.notes.parameters):
                    if (weight := note()) is not None and not weight.is_sparse:
                        activations.pop(id(weight.untyped_storage()), None)
                return Holder(names.get(id(tensor)), site, sum(activations.values()))
        return None
