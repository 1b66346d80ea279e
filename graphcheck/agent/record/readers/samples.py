"""Small parts of a tensor, so that a look at a large one costs little time and memory.

Those that are given as Python numbers wait for the device, so they must not be taken in every step.
"""

from __future__ import annotations

import math

import torch

from graphcheck.agent.record.readers import unknown, values
from graphcheck.agent.torch_api import internals

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LINES = 4  # along each other axis


def is_plain(tensor: torch.Tensor) -> bool:
    """A dense tensor or parameter of real numbers, on which PyTorch's own kernels run."""
    if not (values.is_array(tensor) or type(tensor) is torch.nn.Parameter) or values.storage_of(tensor) is None:
        return False
    return not (tensor.is_meta or tensor.is_quantized or tensor.is_complex())


def has_values(tensor: torch.Tensor) -> bool:
    """Whether it is plain, and has elements that may be read now."""
    if not is_plain(tensor) or unknown.of(tensor) or values.is_capturing():
        return False
    return bool(tensor.numel() and tensor.untyped_storage().nbytes())


def spacing(count: int, most: int) -> int:
    """It is odd, so that a sample does not keep to one column."""
    return count // most | 1


def take(tensor: torch.Tensor | None, most: int) -> torch.Tensor | None:
    """A flat copy of about `most` elements. None where there are no values to read."""
    if tensor is None or type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.dtype not in _FLOATS:
        return None
    if not has_values(tensor):
        return None
    step = spacing(tensor.numel(), most)
    with internals.without_torch_dispatch():
        if tensor.is_contiguous():
            return tensor.detach().view(-1)[::step].clone()
        return tensor.detach().take(torch.arange(0, tensor.numel(), step, device=tensor.device))


def elements(tensor: torch.Tensor, most: int = 2048) -> list[float]:
    """Evenly spaced. Empty where there is nothing to read."""
    if not has_values(tensor):
        return []
    with internals.without_torch_dispatch():
        flat = tensor.detach().reshape(-1)
        found: list[float] = flat[:: spacing(len(flat), most)].tolist()
    return found


def count_other_than(tensor: torch.Tensor, value: int) -> int:
    with internals.without_torch_dispatch():
        return int((tensor != value).sum())


def is_distribution(tensor: torch.Tensor, axis: int, *, in_logs: bool = False) -> bool:
    """Whether its first lines along the axis are probabilities that add up to 1, or the logarithms of such."""
    if not has_values(tensor) or not tensor.is_floating_point() or tensor.shape[axis] < 2:
        return False
    index = [slice(_LINES)] * tensor.ndim
    index[axis] = slice(None)
    tolerance = 0.02 if tensor.element_size() < 4 else 1e-3
    with internals.without_torch_dispatch():
        lines = tensor.detach()[tuple(index)].float()
        if in_logs:
            lines = lines.exp()
        error = (lines.sum(axis) - 1).abs().max().item()
        return math.isfinite(error) and error < tolerance and lines.min().item() >= 0


def distribution_axes(tensor: torch.Tensor, *, in_logs: bool = False) -> list[int]:
    return [axis for axis in range(tensor.ndim) if is_distribution(tensor, axis, in_logs=in_logs)]
