"""A few thousand numbers that stand for any amount of tensors, so that no trial has to keep a gradient.

Each element is added, with a fixed random sign, to one of the buckets. That is linear and keeps lengths on average, so
the distance between two sketches estimates the distance between the tensors, and is zero where they are equal.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable

import torch

BUCKETS = 2048
_CHUNK = BUCKETS * 512


def sketch(tensors: Iterable[tuple[int, torch.Tensor]]) -> array[float]:
    """Each tensor comes with a number, by which it is matched with its counterpart in another trial."""
    total = torch.zeros(BUCKETS, dtype=torch.float64, device="cpu")
    for number, tensor in tensors:
        generator = torch.Generator().manual_seed(number)
        shift = int(torch.randint(BUCKETS, (), generator=generator, device="cpu"))
        for chunk in torch.split(plain(tensor).flatten(), _CHUNK):
            values = chunk.to("cpu", torch.float64).nan_to_num(0.0, 0.0, 0.0)
            values *= torch.randint(2, values.shape, generator=generator, device="cpu", dtype=torch.int8) * 2 - 1
            rows = torch.nn.functional.pad(values, (0, -len(values) % BUCKETS)).view(-1, BUCKETS)
            total += rows.sum(0).roll(shift)
    return array("f", total.tolist())


def plain(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # a shard
        tensor = tensor.to_local()
    tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
