"""Memory that something outside torch can write. No write is seen there, so values are compared regardless."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch

from graphcheck.agent.record.readers import stacks
from graphcheck.agent.record.readers.stacks import Owner, Stack
from graphcheck.agent.record.readers.values import storage_of
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.saved_index import SavedTensorIndex
from graphcheck.agent.record.state.saves import Save
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import Write


class SharedMemory:
    """Knows the storages that NumPy or other code can write, and fingerprints the saves in them early."""

    def __init__(self, context: Context, index: SavedTensorIndex) -> None:
        self._context = context
        self._index = index
        self._shared: WeakKeyDictionary[torch.UntypedStorage, tuple[str, Stack]] = WeakKeyDictionary()
        self.shares_any = False

    def exposed(self, tensor: torch.Tensor, how: str, *, lasting: bool) -> None:
        if not lasting and stacks.owner(stacks.caller()) is Owner.PLATFORM:
            return
        if (storage := storage_of(tensor)) is None or (how != "__dlpack__" and lasting and not tensor.is_cpu):
            return
        sharing = how, stacks.capture()
        if lasting:
            self._shared[storage] = sharing
            self.shares_any = True
        for save in self._index.on(storage):
            self._guard(save, *sharing)

    def borrowed(self, tensor: torch.Tensor, how: str = "as_tensor") -> None:
        if (storage := storage_of(tensor)) is not None and not storage.resizable():
            self._shared[storage] = (how, stacks.capture())
            self.shares_any = True

    def guard_if_shared(self, save: Save, tensor: torch.Tensor) -> None:
        """NumPy marks a storage as not resizable, also where no call that we see has shared it."""
        if not internals.has_storage(tensor):
            return
        storage = tensor.untyped_storage()
        if self.shares_any and (sharing := self._shared.get(storage)):
            self._guard(save, *sharing)
        elif not storage.resizable() and not storage.is_shared() and not self._is_weight(tensor):
            self._guard(save, "foreign", save.op.stack)

    def _is_weight(self, tensor: torch.Tensor) -> bool:
        """Weights mapped from a file look foreign too, and are too large to check without a reason."""
        call = self._context.thread.call
        storage = storage_of(tensor)
        candidates = (tensor, *(call[1] if call else ()))
        return any(isinstance(other, torch.nn.Parameter) and storage_of(other) is storage for other in candidates)

    def _guard(self, save: Save, how: str, stack: Stack | None) -> None:
        if not save.is_unneeded and save.sharer is None:
            save.before = save.before or save.fingerprint()
            site = stacks.site_of(stack)
            save.sharer = Write(site, self._context.clock, how, seen=False)
