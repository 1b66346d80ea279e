"""Finds the live saves that lie in a storage."""

from __future__ import annotations

import weakref

import torch

from graphcheck.record.state.saves import Save

MAX_ALIVE = 2_000_000  # our records of them take about a gigabyte


class SavedTensorIndex:
    """Weak references to all saves. `Saves` adds to it; whatever writes or shares memory looks its storage up."""

    def __init__(self) -> None:
        # Most saves die before anything is written, so they are only sorted by storage when a write asks.
        self._unsorted: list[weakref.ref[Save]] = []
        self._by_storage: dict[int, list[weakref.ref[Save]]] = {}
        self._prune_at = 1024

    def add(self, save: Save) -> bool:
        """Also for a save that has moved to another storage. False once there are too many."""
        self._unsorted.append(weakref.ref(save))
        return len(self._unsorted) <= MAX_ALIVE // 20 or len(self.alive()) <= MAX_ALIVE

    def on(self, storage: torch.UntypedStorage, *, unneeded_too: bool = True) -> list[Save]:
        """The live saves that lie in a storage."""
        self._sort()
        references = self._by_storage.get(id(storage))
        if not references:
            return []
        # Only the first write that raises a save's version is reported, so such a save can be dropped here.
        references[:] = [r for r in references if (save := r()) and not save.version_writer]
        saves = (save for r in references if (save := r()) and (unneeded_too or not save.is_unneeded))
        return [save for save in saves if save.lies_in() is storage]

    def any_alive(self) -> bool:
        self._sort()
        if any(r() for references in list(self._by_storage.values()) for r in references):
            return True
        self._by_storage.clear()
        return False

    def alive(self) -> list[Save]:
        self._sort()
        return [save for references in self._by_storage.values() for r in references if (save := r())]

    def _sort(self) -> None:
        if not self._unsorted:
            return
        unsorted = self._unsorted
        self._unsorted = []
        for reference in unsorted:
            if (save := reference()) is not None and (storage := save.lies_in()) is not None:
                self._by_storage.setdefault(id(storage), []).append(reference)
                self._prune_at -= 1
        if self._prune_at < 0:
            living = {key: [r for r in references if r()] for key, references in list(self._by_storage.items())}
            self._by_storage = {key: references for key, references in living.items() if references}
            self._prune_at = 1024 + sum(map(len, self._by_storage.values()))
