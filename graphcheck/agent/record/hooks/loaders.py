"""Data loaders: where each is made, which indices it draws, and the batches that it gives."""

from __future__ import annotations

from contextlib import ExitStack

from graphcheck.agent.record.hooks.after_call import after_call
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.trackers.batches import Batches


class LoaderHooks:
    """Patches `DataLoader` and its iterators for `Batches`."""

    def __init__(self, sink: Sink, batches: Batches) -> None:
        self._sink = sink
        self._batches = batches

    def install(self, undo: ExitStack) -> None:
        after_call(undo, self._sink, "new_loader", lambda loader, _: self._batches.loader_made(loader))
        after_call(undo, self._sink, "next_indices", self._batches.indices_drawn)
        after_call(undo, self._sink, "next_batch", self._batches.batch_loaded)
