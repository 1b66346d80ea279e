"""What we know of live tensors, kept beside them: an attribute set on a tensor would be pickled with it."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache, wraps
from typing import Any, TypeAlias

import torch

from graphcheck.record import torch_api
from graphcheck.record.signals import cannot_raise
from graphcheck.record.stacks import Stack
from graphcheck.trace import Leaf, Leaves

# A set of leaves, one bit each, so that an op can join the sets of its inputs in one instruction.
Mask: TypeAlias = int
# The kind and stack of each cut that a value passed through, with the leaves behind it. Never changed in place.
Cuts: TypeAlias = dict[tuple[str, Stack | None], Mask]
NO_CUTS: Cuts = {}

# A cut may still name the bit of a dead leaf, so a bit rests for this many deaths before it is used again.
_RESTING_BITS = 1024


class Note(weakref.ref[torch.Tensor]):
    key: int
    cuts: Cuts = NO_CUTS
    bit: Mask = 0  # the rest is for leaves only
    leaf: Leaf
    made_at: Stack | None = None  # where a call made it with requires_grad=True
    flag_set: Stack | None = None  # where requires_grad was last set


class Notes:
    def __init__(self, on_reuse: Callable[[Mask], None]) -> None:
        self._on_reuse = on_reuse
        self.by_id: dict[int, Note] = {}
        self.parameters: Mask = 0
        self.flagged: Mask = 0  # leaves whose requires_grad has been set
        self._by_bit: dict[Mask, Note] = {}
        self._free_bits: deque[Mask] = deque()
        self._next_bit: Mask = 1
        self._sets: dict[Mask, Leaves] = {}

    def install(self, undo: ExitStack) -> None:
        torch_api.patch(undo, "swap_tensors", self._allow_swap)
        undo.callback(self._release)

    def of(self, tensor: torch.Tensor) -> Note:
        note = self.by_id.get(id(tensor))
        if note is None:
            note = self.by_id[id(tensor)] = Note(tensor, self._forget)
            note.key = id(tensor)
        return note

    def of_leaf(self, tensor: torch.Tensor, *, is_parameter: bool = False) -> Note:
        note = self.of(tensor)
        if not note.bit:
            if len(self._free_bits) > _RESTING_BITS:
                note.bit = self._free_bits.popleft()
                self._sets.clear()
                self._on_reuse(note.bit)
            else:
                note.bit, self._next_bit = self._next_bit, self._next_bit << 1
            note.leaf = Leaf(shape_of(tensor), is_parameter=False)
            self._by_bit[note.bit] = note
            self.parameters &= ~note.bit
        if is_parameter or isinstance(tensor, torch.nn.Parameter):
            note.leaf.is_parameter = True
            self.parameters |= note.bit
        return note

    def each(self, mask: Mask) -> list[Note]:
        return [note for note in map(self._by_bit.get, _bits(mask)) if note is not None]

    def leaves(self, mask: Mask) -> Leaves:
        if mask not in self._sets:
            if len(self._sets) > 4096:
                self._sets.clear()
            self._sets[mask] = frozenset(note.leaf for note in self.each(mask))
        return self._sets[mask]

    @cannot_raise
    def _forget(self, note: Any) -> None:
        self.by_id.pop(note.key, None)
        if note.bit:
            self._by_bit.pop(note.bit, None)
            self._free_bits.append(note.bit)

    def _release(self) -> None:
        self.by_id.clear()
        self._by_bit.clear()

    def _allow_swap(self, swap: Callable[..., None]) -> Callable[..., None]:
        @wraps(swap)
        def swap_tensors(t1: torch.Tensor, t2: torch.Tensor) -> None:
            kept = [(tensor, self._lift(tensor)) for tensor in (t1, t2)]
            try:
                swap(t1, t2)
            finally:
                for tensor, state in kept:
                    if state:
                        vars(note := self.of(tensor)).update(state)
                        if note.bit:
                            self._by_bit[note.bit] = note

        return swap_tensors

    def _lift(self, tensor: torch.Tensor) -> dict[str, Any]:
        """Drop the weak reference to a tensor. This is why others keep a leaf's bit and not its note."""
        note = self.by_id.pop(id(tensor), None)
        if note is None:
            return {}
        self._by_bit.pop(note.bit, None)
        return vars(note)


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
