"""The record of one saved tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from graphcheck.record import functions, values
from graphcheck.record.flow import Op
from graphcheck.record.stacks import Stack
from graphcheck.record.values import Fingerprint, Region, storage_of
from graphcheck.trace import Backward, Holding, Write

if TYPE_CHECKING:
    from graphcheck.record.replays import Segment

# Stands for the old values of a parameter that FSDP had freed by the time its shard was stepped.
SHARD_STEPPED = Fingerprint(-1)


class Save:
    """A tensor as one op saw it."""

    holding: Holding = "saved"
    tensor: torch.Tensor | None = None  # None where holding it would defeat offloading or checkpointing
    storage: weakref.ref[torch.UntypedStorage] | None = None  # with `region`, in place of the tensor
    region: Region | None = None
    is_alias = was_view = False
    before: Fingerprint | None = None  # taken only once a write is about to happen, or may happen unseen
    exempt = False  # its values do not enter the gradient
    version_writer: Write | None = None
    value_writer: Write | None = None
    sharer: Write | None = None
    stepped = False  # by an optimizer: however little that changes, the next step may change more
    made_at: Stack | None = None
    read_by: Backward | None = None
    segment: Segment | None = None
    late_hooks: tuple[Callable[[Any], torch.Tensor], Any] | None = None

    def __init__(self, op: Op, version: int) -> None:
        self.op, self.version = op, version

    def place(self) -> tuple[torch.UntypedStorage, Region] | None:
        if (storage := self.lies_in()) is None:
            return None
        region = self.region if self.tensor is None else Region.of(self.tensor)
        return region and (storage, region)

    def lies_in(self) -> torch.UntypedStorage | None:
        if self.tensor is not None:
            return storage_of(self.tensor)
        return self.storage() if self.storage else None

    def fingerprint(self, tensor: torch.Tensor | None = None) -> Fingerprint | None:
        """Of the saved bytes as they are now, or of a tensor that stands in for them."""
        storage = None if tensor is None else storage_of(tensor)
        place = self.place() if tensor is None or storage is None else (storage, Region.of(tensor))
        signs_only = self.op.name in functions.READS_SIGNS and self.holding != "recompute"
        return place and values.fingerprint(*place, signs_only=signs_only, with_sums=not self.stepped)

    def differs(self, now: Fingerprint | None) -> bool:
        if self.before is None or now is None or now.checksum == self.before.checksum:
            return False
        return self.stepped or not self.before.is_close(now)
