"""What we know of live tensors, kept beside them: an attribute set on a tensor would be pickled with it."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch

from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.signals import uninterruptible
from graphcheck.agent.record.state.marks import Activation, Crossing
from graphcheck.agent.record.state.op import NO_CUTS, Cuts, Mask
from graphcheck.base.events import FirstNonFinite, Leaf, Leaves

# An old cut may still name the bit of a dead leaf, so a bit is used again only once this many others are free.
_FREE_BITS_KEPT = 1024


class TensorInfo(weakref.ref[torch.Tensor]):
    """A weak reference to a tensor, with what we know of it."""

    key: int
    cuts: Cuts = NO_CUTS
    constant_at: Stack | None = None  # where a scalar was made from plain numbers
    non_finite: tuple[FirstNonFinite, bool] | None = None  # and whether that looks like a mask of infinities
    activation: Activation | None = None  # whose result it is
    crossings: tuple[Crossing, ...] = ()  # that it was computed from
    has_added_axis = False
    is_count = False  # a sum of data, such as that of a mask
    bit: Mask = 0  # the rest is for leaves only
    leaf: Leaf
    made_at: Stack | None = None  # where a call made it with requires_grad=True
    flag_set: Stack | None = None  # where requires_grad was last set


class TensorTable:
    """Gives each leaf its bit, and turns masks back into leaves. Nearly every tracker uses it."""

    def __init__(self) -> None:
        self.on_reuse: list[Callable[[Mask], None]] = []  # told when a dead leaf's bit passes to a new one
        self.by_id: dict[int, TensorInfo] = {}
        self.parameters: Mask = 0
        self.flagged: Mask = 0  # leaves whose requires_grad has been set
        self.plain_weights: Mask = 0  # leaves that are no parameters, and have been used as a layer uses its weight
        self.differentiated: Mask = 0  # those that have been an input of `autograd.grad`
        self._by_bit: dict[Mask, TensorInfo] = {}
        self._free_bits: deque[Mask] = deque()
        self._next_bit: Mask = 1
        self._sets: dict[Mask, Leaves] = {}

    def of(self, tensor: torch.Tensor) -> TensorInfo:
        info = self.by_id.get(id(tensor))
        if info is None:
            info = self.by_id[id(tensor)] = TensorInfo(tensor, self._forget)
            info.key = id(tensor)
        return info

    def of_leaf(self, tensor: torch.Tensor, *, is_parameter: bool = False) -> TensorInfo:
        info = self.of(tensor)
        if not info.bit:
            if len(self._free_bits) > _FREE_BITS_KEPT:
                info.bit = self._free_bits.popleft()
                self._sets.clear()
                for forget in self.on_reuse:
                    forget(info.bit)
            else:
                info.bit = self._next_bit
                self._next_bit = self._next_bit << 1
            info.leaf = Leaf(shape_of(tensor), is_parameter=False)
            self._by_bit[info.bit] = info
            self.parameters &= ~info.bit
            self.plain_weights &= ~info.bit
            self.differentiated &= ~info.bit
        if is_parameter or isinstance(tensor, torch.nn.Parameter):
            info.leaf.is_parameter = True
            self.parameters |= info.bit
        return info

    def each(self, mask: Mask) -> list[TensorInfo]:
        return list(filter(None, map(self._by_bit.get, _bits(mask)))) if mask else []

    def live_leaves(self, mask: Mask) -> list[tuple[Mask, torch.Tensor]]:
        """Each with its bit. A write in place may have made a leaf the result of an op."""
        known = self._by_bit.get
        return [(bit, t) for bit in _bits(mask) if (info := known(bit)) and (t := info()) is not None and t.is_leaf]

    def leaves(self, mask: Mask) -> Leaves:
        if mask not in self._sets:
            if len(self._sets) > 4096:
                self._sets.clear()
            self._sets[mask] = frozenset(info.leaf for info in self.each(mask))
        return self._sets[mask]

    @uninterruptible
    def _forget(self, info: Any) -> None:
        self.by_id.pop(info.key, None)
        if info.bit:
            self._by_bit.pop(info.bit, None)
            self._free_bits.append(info.bit)

    def clear(self) -> None:
        self.by_id.clear()
        self._by_bit.clear()

    @contextmanager
    def without_references_to(self, *tensors: torch.Tensor) -> Iterator[None]:
        kept = [(tensor, self._lift(tensor)) for tensor in tensors]
        try:
            yield
        finally:
            for tensor, state in kept:
                if state:
                    vars(info := self.of(tensor)).update(state)
                    if info.bit:
                        self._by_bit[info.bit] = info

    def _lift(self, tensor: torch.Tensor) -> dict[str, Any]:
        """Drop the weak reference to a tensor. This is why others keep a leaf's bit and not its info."""
        info = self.by_id.pop(id(tensor), None)
        if info is None:
            return {}
        self._by_bit.pop(info.bit, None)
        return vars(info)


@lru_cache(maxsize=256)
def _bits(mask: Mask) -> tuple[Mask, ...]:
    bits = []
    while mask:
        bits.append(mask & -mask)
        mask ^= bits[-1]
    return tuple(bits)


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    if tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
        return ()
    return tuple(int(size) for size in tensor.shape)
