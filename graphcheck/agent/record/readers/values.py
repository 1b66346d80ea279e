"""Cheap, harmless looks at the values in a tensor."""

from __future__ import annotations

import ctypes
import math
import zlib
from typing import NamedTuple

import torch

from graphcheck.agent.record.readers import unknown
from graphcheck.agent.torch_api import internals

_STRETCHES = 64
_NO_ARRAYS = (torch.nn.Parameter, torch.nn.UninitializedBuffer)
_ARITHMETIC_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Fingerprint(NamedTuple):
    """Enough of a tensor's values to tell later whether they have changed."""

    checksum: int
    sums: tuple[float, ...] = ()  # of stretches of the values, each value weighted by its position
    tolerance: float = 0.0
    is_of_writes: bool = False  # the values are unknown, so it tells only whether they were written

    def is_close(self, other: Fingerprint) -> bool:
        """Whether the values differ by no more than rounding in float32, as after adding and subtracting an offset."""
        pairs = zip(self.sums, other.sums, strict=False)
        return bool(self.sums) and all(abs(mine - theirs) <= self.tolerance for mine, theirs in pairs)


class Region(NamedTuple):
    """Where a tensor lies in its storage."""

    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Region:
        return cls(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def bytes(self) -> range:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.stride, strict=True))
        length = last + 1 if all(self.shape) else 0
        return range(self.offset * self.dtype.itemsize, (self.offset + length) * self.dtype.itemsize)

    def rows(self, index: int | slice) -> Region:
        """Where `tensor[index]` lies, worked out without an op that a dispatch mode would count."""
        chosen = range(self.shape[0])[index]
        rows = chosen if isinstance(chosen, range) else range(chosen, chosen + 1)
        shape = (len(rows), *self.shape[1:])
        stride = (self.stride[0] * rows.step, *self.stride[1:])
        return Region(self.offset + rows.start * self.stride[0], shape, stride, self.dtype)

    def contains(self, other: Region) -> bool:
        return self.bytes.start <= other.bytes.start and other.bytes.stop <= self.bytes.stop

    def overlaps(self, other: Region) -> bool:
        mine = self.bytes
        theirs = other.bytes
        return mine.start < theirs.stop and theirs.start < mine.stop


def is_capturing() -> bool:
    """While a CUDA graph is being captured, nothing has values yet, and a wait for the device is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The storage of a dense tensor. PyTorch keeps one Python object for each, so identity tells them apart."""
    if internals.has_storage(tensor) and not tensor.is_nested:
        return tensor.untyped_storage()
    return None


def fingerprint(
    storage: torch.UntypedStorage, region: Region, *, signs_only: bool = False, with_sums: bool = False
) -> Fingerprint | None:
    """None where there is nothing to read: meta tensors, wrapper subclasses, and storages that were freed."""
    if is_capturing():
        return None
    if state := unknown.STORAGES.get(storage):
        return Fingerprint(state.write_id, is_of_writes=True)
    with internals.without_torch_dispatch(), torch.no_grad():
        try:
            if storage.nbytes() < region.bytes.stop or not storage.data_ptr():
                return None
            values = torch.empty(0, dtype=region.dtype, device=storage.device)
            values.set_(storage, region.offset, region.shape, region.stride)
        except RuntimeError:
            return None
        if signs_only:
            values = values > 0
        is_float = values.dtype in _ARITHMETIC_FLOATS
        # Adding zero turns -0.0 into 0.0, which is the same value in other bytes.
        values = (values + 0.0 if is_float else values).cpu().contiguous().view(-1)
        checksum = zlib.crc32((ctypes.c_char * values.nbytes).from_address(values.data_ptr()))
        if not with_sums or values.dtype not in (torch.float32, torch.float64) or not len(values):
            return Fingerprint(checksum)
        length = -(-len(values) // _STRETCHES)
        stretches = torch.nn.functional.pad(values, (0, -len(values) % length)).view(-1, length)
        sums = (stretches * (torch.arange(length, device="cpu").sin() + 2)).sum(1)
        rounding = 8 * torch.finfo(torch.float32).eps * values.abs().max().item() * math.sqrt(length)
        return Fingerprint(checksum, tuple(sums.tolist()), rounding if math.isfinite(rounding) else 0.0)


def checksum(tensor: torch.Tensor) -> int | None:
    tensor = internals.local_tensor(tensor)
    storage = storage_of(tensor)
    found = None if storage is None else fingerprint(storage, Region.of(tensor))
    return found.checksum if found else None


def magnitudes(tensors: list[torch.Tensor]) -> list[float]:
    """For each tensor: 0 if all of it is zero, NaN if some of it is not finite, and otherwise a positive number."""
    if is_capturing():
        return [1.0] * len(tensors)
    if not unknown.STORAGES:
        return _magnitudes(tensors)
    return [
        _placeholder_magnitude(state) if (state := unknown.of(tensor)) else _magnitudes([tensor])[0]
        for tensor in tensors
    ]


def norm(tensor: torch.Tensor) -> float | None:
    """None if it cannot be read, or if this rank has only a part of it."""
    plain = tensor if _is_ordinary(tensor) else _plain(tensor)
    if plain is None or internals.is_sharded(tensor) or unknown.of(plain):
        return None
    with internals.without_torch_dispatch(), internals.without_autograd():
        size: float = torch.linalg.vector_norm(plain, dtype=torch.promote_types(plain.dtype, torch.float32)).item()
        if size == 0 and plain.any():  # the squares have underflowed
            return plain.abs().max().item()
    return size


def is_array(value: object) -> bool:
    """A tensor, or a subclass that only adds Python to one, as MONAI's and fastai's do. A parameter is none."""
    kind = type(value)
    if kind is torch.Tensor:
        return True
    if not issubclass(kind, torch.Tensor) or issubclass(kind, _NO_ARRAYS):
        return False
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether plain ops give its values, and reading them is allowed now."""
    is_dense = tensor.layout is torch.strided and storage_of(tensor) is not None and not tensor.is_meta
    if is_dense and _is_freed(tensor):
        return False
    has_own_ops = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return (
        is_dense
        and not has_own_ops
        and not internals.is_sharded(tensor)
        and not unknown.of(tensor)
        and not is_capturing()
    )


def is_non_finite(tensor: torch.Tensor) -> bool:
    """A number, as each loss is, is read as it is. A norm costs far more."""
    is_number = type(tensor) is torch.Tensor and not tensor.is_nested and not tensor.ndim and tensor.is_cpu
    if is_number and not unknown.STORAGES and _is_ordinary(tensor) and not is_capturing():
        with internals.without_torch_dispatch():
            return not math.isfinite(tensor.item())
    return math.isnan(magnitudes([tensor])[0])


def _placeholder_magnitude(state: unknown.Unknown) -> float:
    """Two are equal only if nothing was written in between."""
    return 0.0 if state.is_zero else 1 + state.write_id * 1e-9


def _magnitudes(tensors: list[torch.Tensor]) -> list[float]:
    if all(map(_is_ordinary, tensors)):
        return _norms(tensors)
    plain = list(map(_plain, tensors))
    found = iter(_norms([tensor for tensor in plain if tensor is not None]))
    return [1.0 if tensor is None else next(found) for tensor in plain]


def _norms(readable: list[torch.Tensor]) -> list[float]:
    if not readable:
        return []
    with internals.without_torch_dispatch(), internals.without_autograd():
        norms = internals.gradient_norms(readable)
        if not readable[0].is_cpu and len({norm.device for norm in norms}) == 1:
            norms = list(torch.stack(norms).cpu())  # wait for the device once, not once a tensor
        sizes = [norm.item() for norm in norms]
        if not (all(sizes) and math.isfinite(sum(sizes))):
            sizes = list(map(_confirm, readable, sizes))
    return sizes


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.dtype in _ARITHMETIC_FLOATS
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested)
        and internals.has_storage(tensor)  # a batch of gradients has none
        and not _is_freed(tensor)
    )


def _is_freed(tensor: torch.Tensor) -> bool:
    """FSDP and offloading resize a storage to nothing. To read a tensor in it is then a segfault."""
    return not tensor.untyped_storage().nbytes() and tensor.numel() > 0


def _plain(tensor: torch.Tensor) -> torch.Tensor | None:
    if type(tensor) is not torch.Tensor:
        tensor = internals.local_tensor(tensor)
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
    if tensor.is_sparse:
        tensor = tensor.detach().coalesce().values()
    readable = tensor.dtype in _ARITHMETIC_FLOATS or tensor.is_complex()
    return tensor if readable and storage_of(tensor) is not None and not (tensor.is_meta or _is_freed(tensor)) else None


def _confirm(tensor: torch.Tensor, norm: float) -> float:
    """A norm can underflow or overflow where no element does."""
    if norm == 0:
        return float(tensor.any())
    if not math.isfinite(norm):
        return 1.0 if tensor.isfinite().all() else math.nan
    return norm
