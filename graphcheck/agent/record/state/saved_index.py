"""Finds the live saved tensors that lie in a storage."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from itertools import chain

import torch

from graphcheck.agent.record.state.saves import Save, SaveGroup

MAX_ALIVE = 2_000_000  # our records of them take about a gigabyte

_References = list[weakref.ref[Save]]


class SavedTensorIndex:
    """Weak references to every `Save`, by storage, so that a write can find the saves that it may change."""

    def __init__(self) -> None:
        # Most saves die before anything is written, so they are only sorted by storage when a write asks.
        self._unsorted: _References = []
        self._by_storage: dict[int, _References] = {}
        self._groups: dict[int, dict[object, SaveGroup]] = {}
        self._homes: dict[int, int] = {}  # by a weight's id, the storage under which its saves are
        self._prune_at = 1024
        self._count_in = 0  # saves until the next count

    def add(self, save: Save) -> int:
        """Now and then it counts the live saves, and gives their number. Otherwise 0."""
        self._unsorted.append(weakref.ref(save))
        self._count_in -= 1
        if self._count_in > 0:
            return 0
        self._unsorted = [reference for reference in self._unsorted if reference()]
        alive = len(self._unsorted) + sum(1 for _ in self._sorted())
        # When their number may have doubled or passed the limit, but not so often that counting would be the cost.
        self._count_in = max(min(alive, MAX_ALIVE + 1 - alive), MAX_ALIVE // 20)
        return alive

    def on(self, storage: torch.UntypedStorage) -> list[Save]:
        """The live saves that lie in a storage."""
        return self.ungrouped(storage) + [
            save for group in self.groups(storage) for save in self.in_group(group, storage)
        ]

    def ungrouped(self, storage: torch.UntypedStorage) -> list[Save]:
        self._sort()
        references = self._by_storage.get(id(storage))
        return _lying_in(storage, references, None) if references else []

    def groups(self, storage: torch.UntypedStorage) -> list[SaveGroup]:
        groups = self._groups.get(id(storage))
        return [group for group in list(groups.values()) if group.newest()] if groups else []

    def in_group(self, group: SaveGroup, storage: torch.UntypedStorage) -> list[Save]:
        return _lying_in(storage, group.references, group)

    def add_to_group(self, save: Save, storage: torch.UntypedStorage) -> None:
        """A weight that is saved as itself has a group of its own, which follows it to other memory."""
        tensor = save.tensor if save.saved_via == "saved" else None
        is_weight = isinstance(tensor, torch.nn.Parameter) or (
            tensor is not None and tensor.requires_grad and tensor.is_leaf
        )
        kind = id(tensor) if is_weight else save.saved_via
        groups = self._groups.setdefault(id(storage), {})
        if kind not in groups or not groups[kind].newest():
            groups[kind] = SaveGroup()
        groups[kind].add(save)

    def follow(self, tensor: torch.Tensor, saves: list[Save], old: torch.UntypedStorage, new: object) -> None:
        """After `tensor.data = ...` has given it another storage."""
        self._homes.pop(id(tensor), None)
        group = self._groups.get(id(old), {}).pop(id(tensor), None)
        if group:
            self._groups.setdefault(id(new), {})[id(tensor)] = group
        for save in saves:
            if save.tensor is tensor and not (group and save.group is group):
                save.group = None
                self._unsorted.append(weakref.ref(save))

    def catch_up(self, weight: torch.Tensor, storage: torch.UntypedStorage) -> None:
        """Native code may have given it another storage unseen, as cuDNN does in `flatten_parameters()`."""
        old = self._homes.get(id(weight), id(storage))
        if old == id(storage):
            return
        self._homes[id(weight)] = id(storage)
        if group := self._groups.get(old, {}).pop(id(weight), None):
            self._groups.setdefault(id(storage), {})[id(weight)] = group
        moved = [r for r in self._by_storage.get(old, ()) if (save := r()) and save.tensor is weight]
        self._by_storage.setdefault(id(storage), []).extend(moved)

    def any_alive(self) -> bool:
        self._sort()
        if (self._by_storage or self._groups) and any(self._sorted()):
            return True
        self._by_storage.clear()
        self._groups.clear()
        self._homes.clear()
        return False

    def alive(self) -> list[Save]:
        self._sort()
        return list(self._sorted())

    def _sorted(self) -> Iterable[Save]:
        grouped = (group.references for groups in list(self._groups.values()) for group in list(groups.values()))
        return filter(None, (reference() for reference in chain(*self._by_storage.values(), *grouped)))

    def _sort(self) -> None:
        if not self._unsorted:
            return
        unsorted = self._unsorted
        self._unsorted = []
        for reference in unsorted:
            if (save := reference()) is not None and (storage := save.lies_in()) is not None:
                if type(save.tensor) is torch.nn.Parameter:
                    self.catch_up(save.tensor, storage)
                    self._homes[id(save.tensor)] = id(storage)
                self._by_storage.setdefault(id(storage), []).append(reference)
                self._prune_at -= 1
        if self._prune_at < 0:
            living = {key: [r for r in references if r()] for key, references in list(self._by_storage.items())}
            self._by_storage = {key: references for key, references in living.items() if references}
            in_use = (key for key, groups in list(self._groups.items()) if any(map(SaveGroup.newest, groups.values())))
            self._groups = {key: self._groups[key] for key in in_use}
            known = self._by_storage.keys() | self._groups.keys()
            self._homes = {weight: home for weight, home in list(self._homes.items()) if home in known}
            self._prune_at = 1024 + sum(map(len, self._by_storage.values()))


def _lying_in(storage: torch.UntypedStorage, references: _References, group: SaveGroup | None) -> list[Save]:
    """Drops the others. Only the first write that raises a save's version is reported, so that ends it too."""
    saves = [save for r in references if (save := r()) and not save.version_writer and save.group is group]
    saves = [save for save in saves if save.lies_in() is storage]
    references[:] = map(weakref.ref, saves)
    return saves
