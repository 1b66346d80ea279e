"""The record of a saved tensor, and the collections of such records."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from graphcheck.agent.record.readers import nodes, stacks, values
from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.readers.values import Fingerprint, Region, storage_of
from graphcheck.agent.record.state.op import Op
from graphcheck.agent.torch_api.internals import version_of
from graphcheck.base.events import Backward, SavedVia, Write

# Stands for the old values of a parameter that FSDP had freed by the time its shard was stepped.
SHARD_STEPPED = Fingerprint(-1)

# `values.fingerprint`, or a cache of it for a moment in which many saves show the same bytes.
Take: TypeAlias = Callable[..., Fingerprint | None]


class Save:
    """A tensor as one op saved it for the backward, with the writes that have changed it since."""

    saved_via: SavedVia = "saved"
    tensor: torch.Tensor | None = None  # None where holding it would defeat offloading or checkpointing
    storage: weakref.ref[torch.UntypedStorage] | None = None  # with `region`, in place of the tensor
    region: Region | None = None
    is_alias = False  # `tensor` is a detached alias of what was saved
    was_view = False
    before: Fingerprint | None = None  # taken only once a write is about to happen, or may happen unseen
    is_unneeded = False  # its values do not enter the gradient
    version_writer: Write | None = None
    value_writer: Write | None = None
    sharer: Write | None = None
    writes_seen = 0
    group: SaveGroup | None = None
    stepped = False  # written by an optimizer, so that even a change as small as rounding counts
    made_at: Stack | None = None
    read_by: Backward | None = None
    segment: Segment | None = None
    late_hooks: tuple[Callable[[Any], torch.Tensor], Any] | None = None

    def __init__(self, op: Op, version: int) -> None:
        self.op = op
        self.version = version

    def place(self) -> tuple[torch.UntypedStorage, Region] | None:
        if (storage := self.lies_in()) is None:
            return None
        region = self.region if self.tensor is None else Region.of(self.tensor)
        return region and (storage, region)

    def lies_in(self) -> torch.UntypedStorage | None:
        if self.tensor is not None:
            return storage_of(self.tensor)
        return self.storage() if self.storage else None

    def fingerprint(self, tensor: torch.Tensor | None = None, take: Take = values.fingerprint) -> Fingerprint | None:
        """Of the saved bytes as they are now, or of a tensor that stands in for them."""
        storage = None if tensor is None else storage_of(tensor)
        place = self.place() if tensor is None or storage is None else (storage, Region.of(tensor))
        signs_only = self.op.name in nodes.READS_SIGNS and self.saved_via != "recompute"
        return place and take(*place, signs_only=signs_only, with_sums=not self.stepped)

    def is_outdated(self) -> bool:
        """Whether it would fail PyTorch's version check."""
        return self.saved_via == "saved" and self.tensor is not None and version_of(self.tensor) != self.version

    def unseen_write(self, clock: int) -> Write:
        return Write(stacks.site_of(self.op.stack), clock, "", seen=False)

    def silent_writer(self) -> Write | None:
        return self.value_writer or self.sharer or (self.group.suspect(self) if self.group else None)

    def differs(self, now: Fingerprint | None) -> bool:
        if self.before is None or now is None or now.checksum == self.before.checksum:
            return False
        return self.stepped or not (self.before.is_of_writes or now.is_of_writes or self.before.is_close(now))


class SaveGroup:
    """Saves in one storage that have each seen many writes, grouped so that a line's repeated writes skip them.

    Otherwise a loop that saves and writes one storage would cost the square of its length. Each save has its
    fingerprint by now, so a change is still found when the backward reads it.
    """

    def __init__(self) -> None:
        self.references: list[weakref.ref[Save]] = []
        self._last_met: dict[Stack, int] = {}  # the clock, for each line that writes
        self._skipped_by: dict[Stack, Write] = {}

    def add(self, save: Save) -> None:
        if not save.is_unneeded:
            save.before = save.before or save.fingerprint()
        save.group = self
        self.references.append(weakref.ref(save))

    def newest(self) -> Save | None:
        while self.references:
            if (save := self.references[-1]()) and not save.version_writer:
                return save
            self.references.pop()
        return None

    def is_skipped_by(self, stack: Stack, write: Write) -> bool:
        """Only a line's repeated writes skip the group, not its first since the last backward or step."""
        is_repeated = self._last_met.get(stack) == write.clock
        self._last_met[stack] = write.clock
        if is_repeated:
            self._skipped_by[stack] = write
        return is_repeated

    def suspect(self, save: Save) -> Write | None:
        """The skipped write that may have changed this save. If two lines may have, the writer is unknown."""
        writes = [write for write in self._skipped_by.values() if write.clock >= save.op.clock]
        return save.unseen_write(writes[0].clock) if writes[1:] else next(iter(writes), None)


class SegmentCall(NamedTuple):
    """One op of a checkpoint's forward, to compare with its recomputation."""

    name: str
    stack: stacks.Stack | None
    settings: tuple[object, ...]  # the numbers, flags and strings among its arguments
    weights: tuple[Save | None, ...]
    shapes: tuple[tuple[int, ...], ...]
    random_state: int | None  # a checksum, for dropout


class Divergence(NamedTuple):
    """The first op at which a recomputation is unlike its forward."""

    stack: stacks.Stack | None
    difference: str | None
    is_of_shapes: bool = False


class Rereads:
    """The tensors that the backward of one node reads again by itself, past PyTorch's version check.

    They are the inputs of a checkpoint's recomputation, or the attributes of a custom Function's `ctx`.
    """

    def __init__(self) -> None:
        self.saves: list[Save] = []
        self.calls: list[SegmentCall] = []


class Segment(Rereads):
    """The part of a forward inside one checkpoint: the tensors that it read, and the ops that it ran."""

    def __init__(self) -> None:
        super().__init__()
        self.open = True
        self.stack = stacks.capture()
        self.read: dict[tuple[int, Region], Save] = {}
        self.outside: set[int] = set()
        self.inside: set[int] = set()
        self._rewritten: set[int] = set()

    def saw_write(self, save: Save) -> None:
        place = save.place()
        if self.open and place and id(place[0]) not in self.outside:
            self._rewritten.add(id(save))

    def rewrote(self, save: Save) -> bool:
        """Whether the segment itself overwrote this activation, as its recomputation will too."""
        return id(save) in self._rewritten


class RereadCheck:
    """How far one backward has come in comparing what it reads again with what the forward read."""

    def __init__(self, rereads: Rereads) -> None:
        self.calls = iter(rereads.calls)
        self.divergence: Divergence | None = None
        self.changed: dict[int, tuple[object, list[Save]]] = {}  # by the id of a storage, which is held with it
        self.differences: dict[Save, str] = {}  # of ops outside the graph, whose results may yet enter it
        self.reported: set[Save] = set()
        self.unread: dict[int, list[Save]] = {}
        for save in rereads.saves:
            if place := save.place():
                self.unread.setdefault(id(place[0]), []).append(save)
