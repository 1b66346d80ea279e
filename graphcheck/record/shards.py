"""FSDP2 steps shards, and refills the saved parameters from them during the backward, unseen by any version check."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from graphcheck.record import torch_api, values
from graphcheck.record.save import SHARD_STEPPED
from graphcheck.trace import Write

if TYPE_CHECKING:
    from graphcheck.record.recorder import Recorder
    from graphcheck.record.steps import Tracked


def is_sharded(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ == "DTensor" or hasattr(tensor, "_is_flat_param") or hasattr(tensor, "_fsdp_flattened")


class ShardStep:
    def __init__(self, recorder: Recorder, tracked: Tracked, shards: list[torch.Tensor]) -> None:
        recorder.remark("the gradient-flow rules cannot judge sharded parameters, and said nothing about them")
        if not tracked.unsharded:
            tracked.unsharded = torch_api.unsharded_parameters()
        self._watched = []
        for shard in shards:
            whole = tracked.unsharded.get(id(shard))
            storage = None if whole is None else values.storage_of(whole)
            if whole is not None and storage is not None:
                recorder.names.alias(whole, shard)
                if saves := recorder.saves.on(storage):
                    self._watched.append((shard, values.checksum(shard), saves))

    def end(self, write: Write) -> None:
        for shard, before, saves in self._watched:
            if values.checksum(shard) != before:
                for save in saves:
                    save.before, save.value_writer = SHARD_STEPPED, save.value_writer or write
