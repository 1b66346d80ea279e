"""A sketch is a few numbers that stand for a tensor of any size, so that no experiment has to keep a gradient.

Each element is added, with a fixed random sign, to one of the buckets. That is linear and keeps lengths on average, so
the distance between two sketches estimates the distance between the tensors, and is zero where they are equal.
"""

from __future__ import annotations

from array import array
from functools import cache

import torch

from graphcheck.agent.torch_api import internals

BUCKETS = 128
_CHUNK = BUCKETS * 8192


def sketch(tensor: torch.Tensor) -> array[float]:
    """A tensor of up to `BUCKETS` elements stands for itself. Only the sketch leaves a CUDA device."""
    values = plain(tensor).flatten()
    with internals.without_torch_function(), internals.without_torch_dispatch():
        if len(values) <= BUCKETS:
            return array("d", values.cpu().double().nan_to_num(0.0, 0.0, 0.0).tolist())
        device = values.device if values.is_cuda else torch.device("cpu")  # MPS has no float64
        total = torch.zeros(BUCKETS, dtype=torch.float64, device=device)
        for number, chunk in enumerate(torch.split(values, _CHUNK)):
            signed = chunk.to(device).to(torch.float64, copy=True).nan_to_num_(0.0, 0.0, 0.0)
            signed *= _signs(device)[number % _CHUNK :][: len(chunk)]
            rest = len(signed) % BUCKETS
            total += signed[: len(signed) - rest].view(-1, BUCKETS).sum(0)
            total[:rest] += signed[len(signed) - rest :]
        return array("d", total.tolist())


@cache
def _signs(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2, (2 * _CHUNK,), generator=generator, device="cpu", dtype=torch.int8)
    return (bits * 2 - 1).to(device, torch.float64)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # a shard
        tensor = tensor.to_local()
    tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
