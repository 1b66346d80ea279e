"""The private names of process groups, DDP and data loaders by which ranks are compared."""

from __future__ import annotations

import gc
import os
import time
from types import FrameType
from typing import Any

import torch

from graphcheck.base.events import Group

# The methods of a process group, by the collective that each makes. No torch has all of these names.
COLLECTIVE_METHODS = {
    name: kind
    for kind, names in {
        "all_reduce": "allreduce allreduce_coalesced",
        "all_gather": "allgather allgather_coalesced _allgather_base all_gather_single "
        "all_gather_single_coalesced allgather_into_tensor_coalesced",
        "reduce_scatter": "reduce_scatter _reduce_scatter_base reduce_scatter_single "
        "reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced",
        "all_to_all": "alltoall alltoall_base all_to_all_single",
        "barrier": "barrier monitored_barrier",
        **{kind: kind for kind in ("broadcast", "reduce", "gather", "scatter")},
    }.items()
    for name in names.split()
}
# Some backends number these like collectives, though only two ranks take part.
PAIRWISE_METHODS = ("send", "recv", "recv_anysource", "_start_coalescing", "_end_coalescing")
# Called with the default group once it is made, and with None when it is destroyed.
DEFAULT_GROUP_SETTER = "_update_default_pg"

_TORCH = os.path.dirname(torch.__file__)
_COMMUNICATING = os.path.join(_TORCH, "distributed", "distributed_c10d.py"), os.path.join(_TORCH, "nn", "parallel", "")
_SYNC_BATCH_NORM = os.path.join(_TORCH, "nn", "modules", "_functions.py")


def native_broadcasts() -> list[tuple[Any, str]]:
    """The calls in which DDP broadcasts from C++: buffers, and the order of its buckets."""
    return [(torch.distributed, "_broadcast_coalesced"), (vars(torch.distributed)["Reducer"], "_rebuild_buckets")]


def groups() -> dict[tuple[str, Group], Any]:
    """Those that this rank belongs to, by a name that is the same on all of their ranks."""
    world = torch.distributed.distributed_c10d._world
    names = dict(world.pg_names)
    return {(names.get(group, ""), tuple(ranks)): group for group, ranks in list(world.pg_group_ranks.items())}


def ranks_of(group: Any) -> Group:
    """Empty for a group that this rank is not in."""
    known: dict[Any, Any] = torch.distributed.distributed_c10d._world.pg_group_ranks
    return tuple(known.get(group or torch.distributed.group.WORLD, ()))


def calls_made(group: Any) -> int:
    """Counted in C++, so DDP's are among them. Backends other than gloo and NCCL do not count."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def lowest_vote(subject: str, own: float, seconds: float) -> float:
    """The lowest of the numbers that the ranks give on this subject, or 0 if one of them does not come in time.

    All ranks get the same answer. It goes through the store, as a collective would use the current device, and would
    wait for ever for a rank that is in another collective.
    """
    store = torch.distributed.distributed_c10d._get_default_store()
    keys = [f"graphcheck/{subject}/{rank}" for rank in range(torch.distributed.get_world_size())]
    store.set(keys[torch.distributed.get_rank()], str(own))
    deadline = time.monotonic() + seconds
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(0.002)
    lowest = min(float(store.get(key)) for key in keys) if store.check(keys) else 0
    # The first answer stands, so a rank that comes too late learns that the others have gone on.
    return float(store.compare_set(f"graphcheck/{subject}/answer", "", str(lowest)))


def is_communicating(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_COMMUNICATING)


def is_public_collective(frame: FrameType) -> bool:
    """Such as `dist.all_reduce`, or the decorator around it."""
    return os.path.basename(frame.f_code.co_filename) in ("distributed_c10d.py", "c10d_logger.py")


def is_sync_batch_norm(frame: FrameType) -> bool:
    return frame.f_code.co_filename == _SYNC_BATCH_NORM


def communication_hooks(ddp: Any) -> list[Any]:
    return [hook for hook, _ in getattr(ddp, "_comm_hooks", ())]


def allows_uneven_inputs(ddp: Any) -> bool:
    """Under `Join`, ranks take different numbers of steps on purpose."""
    return bool(ddp._join_config.enable)


def gathering_module(shard: torch.Tensor | None) -> str | None:
    """For FSDP2: the class of the module whose forward gathers this parameter."""
    for group in gc.get_objects():
        if type(group).__name__ == "FSDPParamGroup" and any(each.sharded_param is shard for each in group.fsdp_params):
            module = group.modules[0] if hasattr(group, "modules") else group.module
            return type(module).__name__.removeprefix("FSDP")
    return None


def sampling_of(iterator: Any) -> tuple[Any, Any, object]:
    """Of a loader's iterator: the dataset, the sampler, and an object that is new in each epoch."""
    batches = iterator._index_sampler
    return iterator._dataset, getattr(batches, "sampler", batches), iterator._sampler_iter
