"""Saved-tensor hooks: a record for every tensor that a graph keeps, checked when a backward reads it."""

from __future__ import annotations

import weakref
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch

from graphcheck.record import functions, stacks, torch_api
from graphcheck.record.flow import KEY, Op
from graphcheck.record.save import SHARD_STEPPED, Save
from graphcheck.record.torch_api import without_torch_function
from graphcheck.record.values import Region, storage_of
from graphcheck.record.version_error import version_error
from graphcheck.trace import Holding

if TYPE_CHECKING:
    from graphcheck.record.recorder import Recorder

__tracebackhide__ = True  # from pytest

MAX_ALIVE = 2_000_000  # our records of them take about a gigabyte


class _Peeked(Exception):
    pass


class Saves:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        # Most saves die before anything is written, so they are only sorted by storage when a write asks.
        self._unsorted: list[weakref.ref[Save]] = []
        self._by_storage: dict[int, list[weakref.ref[Save]]] = {}
        self._prune_at = 1024
        self._peeking: set[int] = set()
        self.fetching: dict[int, list[Save]] = {}  # by thread: what ctx.saved_tensors has unpacked so far

    def pack(self, tensor: torch.Tensor) -> Save:
        with without_torch_function():
            op, inputs, targets = self.recorder.thread.call or self.unseen_call()
            if not op.has_saves:
                op.has_saves, op.stack = True, op.stack or stacks.capture()
            save, is_data = Save(op, tensor._version), not tensor.requires_grad
            # Holding an op's own output would tie a cycle that no collector can see. An input is held as it
            # is, as PyTorch holds it, because `.data = ...` would pass a detached alias by.
            if not tensor.is_leaf:
                for given in inputs:
                    if given is tensor:
                        break
                else:
                    save.is_alias, save.was_view = True, tensor._base is not None
                    tensor = tensor.detach()
            save.tensor = tensor
            self._enlist(save, tensor, targets, is_data)
        return save

    def unpack(self, save: Save) -> torch.Tensor:
        if self._peeking:
            self.answer_peek(save)
        tensor = save.tensor
        assert tensor is not None
        if self.fetching and (fetched := self.fetching.get(get_ident())) is not None:
            fetched.append(save)
        run = self.recorder.backwards.current()
        with without_torch_function():
            if save.late_hooks:
                unpack, packed = save.late_hooks
            elif tensor._version != save.version:
                self._fail_version_check(save, tensor)
            elif save.before is not None:
                self.check_values(save, tensor)
        if run:
            run.read(save)
        return unpack(packed) if save.late_hooks else tensor

    def watch(self, tensor: torch.Tensor, op: Op, holding: Holding) -> Save:
        """A record for a tensor that reaches the backward by a way that PyTorch does not check."""
        save = Save(op, 0 if tensor.is_inference() else tensor._version)
        save.holding = holding
        op.has_saves, op.stack = True, op.stack or stacks.capture()
        if isinstance(tensor, torch.nn.Parameter) or holding == "attribute":
            save.tensor = tensor if tensor.is_leaf else tensor.detach()
        elif (storage := storage_of(tensor)) is not None:
            save.storage, save.region = weakref.ref(storage), Region.of(tensor)
        call = self.recorder.thread.call
        self._enlist(save, tensor, call[2] if call else None, is_data=not tensor.requires_grad)
        return save

    def on(self, storage: torch.UntypedStorage, *, exempt_too: bool = True) -> list[Save]:
        """The live saves that lie in a storage."""
        self.sort()
        references = self._by_storage.get(id(storage))
        if not references:
            return []
        # A save that is known to be stale has nothing more to learn.
        references[:] = [r for r in references if (save := r()) and not save.version_writer]
        saves = (save for r in references if (save := r()) and (exempt_too or not save.exempt))
        return [save for save in saves if save.lies_in() is storage]

    def any_alive(self) -> bool:
        self.sort()
        if any(r() for references in list(self._by_storage.values()) for r in references):
            return True
        self._by_storage.clear()
        return False

    def alive(self) -> list[Save]:
        self.sort()
        return [save for references in self._by_storage.values() for r in references if (save := r())]

    def moved(self, save: Save) -> None:
        self._unsorted.append(weakref.ref(save))

    def sort(self) -> None:
        if not self._unsorted:
            return
        unsorted, self._unsorted = self._unsorted, []
        for reference in unsorted:
            if (save := reference()) is not None and (storage := save.lies_in()) is not None:
                self._by_storage.setdefault(id(storage), []).append(reference)
                self._prune_at -= 1
        if self._prune_at < 0:
            living = {key: [r for r in references if r()] for key, references in list(self._by_storage.items())}
            self._by_storage = {key: references for key, references in living.items() if references}
            self._prune_at = 1024 + sum(map(len, self._by_storage.values()))

    def unseen_call(self) -> tuple[Op, tuple[()], None]:
        self.recorder.steps.recover()
        return Op("", self.recorder.clock), (), None

    def _enlist(self, save: Save, tensor: torch.Tensor, targets: list[torch.Tensor] | None, is_data: bool) -> None:
        if not self.recorder.active:  # a thread can outlive the watch
            return
        self._unsorted.append(weakref.ref(save))
        if len(self._unsorted) > MAX_ALIVE // 20 and len(self.alive()) > MAX_ALIVE:
            self.recorder.give_up(f"more than {MAX_ALIVE:,} saved tensors are alive at once, which is the limit")
        if targets and save.op.name.endswith("_norm"):  # in training mode it updates its statistics, and needs none
            save.exempt = any(tensor is target for target in targets)
        # Memory from outside torch comes in as data, or through a call that we have seen.
        if is_data or self.recorder.sharing.shares_any:
            self.recorder.sharing.guard_if_shared(save, tensor)

    def _fail_version_check(self, save: Save, tensor: torch.Tensor) -> None:
        run, node = self.recorder.backwards.current(), torch_api.current_node()
        if run and node:
            run.stale(save, node, raises=True)
            if not self.recorder.strict:
                return
        if tensor.grad_fn is not None:
            raise version_error(tensor, tensor.grad_fn.name(), tensor.output_nr, save.version)
        maker = None
        if node and (save.was_view or save.made_at or self._slot_of(node, save).startswith(("result", "output"))):
            is_input = save.was_view and not self._slot_of(node, save).startswith("result")
            maker = "AsStridedBackward0" if is_input else node.name()
        raise version_error(tensor, maker, 0, save.version)

    def check_values(self, save: Save, tensor: torch.Tensor) -> None:
        run, node = self.recorder.backwards.current(), torch_api.current_node()
        if run and node and not save.exempt:
            with self.recorder.looking():
                stepped_shard = save.before is SHARD_STEPPED
                if (stepped_shard or save.differs(save.fingerprint(tensor))) and self._is_needed(node, save):
                    run.stale(save, node, raises=False)

    def _is_needed(self, node: Any, save: Save) -> bool:
        slots = functions.NEEDED_FOR.get(node.name().rpartition("Backward")[0])
        needed_for = slots.get(self._slot_of(node, save)) if slots else None
        return needed_for is None or any(torch_api.will_execute(node.next_functions[i][0]) for i in needed_for)

    def answer_peek(self, save: Save) -> None:
        if get_ident() in self._peeking:
            raise _Peeked(save)

    def _slot_of(self, node: Any, save: Save) -> str:
        """Begin to unpack each slot, and see which save our hook is given."""
        self._peeking.add(thread := get_ident())
        try:
            for slot in torch_api.slot_names(node):
                try:
                    torch_api.unpack_slot(node, slot)
                except _Peeked as peeked:
                    if peeked.args[0] is save:
                        return slot
                except (AttributeError, RuntimeError):  # a custom Function's, or freed
                    continue
            return ""
        finally:
            self._peeking.discard(thread)


torch_api.hide_from_checkpoint(Saves.pack, None)


def tie_to_node(save: Save) -> None:
    """Give its line to the running node, if no function mode saw that node being made."""
    if (node := torch_api.current_node()) is not None:
        op = node.metadata.get(KEY)
        if op is not None and op.stack is None:
            op.stack = save.op.stack
        if op is not None:
            op.freed_by = op.freed_by or save.op.freed_by
