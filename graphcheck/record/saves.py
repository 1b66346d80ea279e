"""Saved-tensor hooks: a record for every tensor that a graph keeps, checked when a backward reads it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch

from graphcheck.errors import GraphcheckError
from graphcheck.record import functions, stacks, torch_api, values
from graphcheck.record.flow import KEY, Op
from graphcheck.record.stacks import Stack
from graphcheck.record.torch_api import without_torch_function
from graphcheck.record.values import Fingerprint, Region, storage_of
from graphcheck.record.version_error import version_error
from graphcheck.trace import Backward, Holding, Write

if TYPE_CHECKING:
    from graphcheck.record.recorder import Recorder
    from graphcheck.record.replays import Segment

__tracebackhide__ = True  # from pytest

MAX_ALIVE = 2_000_000  # our records of them take about a gigabyte


class Save:
    """A tensor as one op saw it."""

    holding: Holding = "saved"
    tensor: torch.Tensor | None = None  # None where holding it would defeat offloading or checkpointing
    storage: weakref.ref[torch.UntypedStorage] | None = None  # with `region`, in place of the tensor
    region: Region | None = None
    was_view = False
    before: Fingerprint | None = None  # taken only once a write is about to happen, or may happen unseen
    exempt = False  # its values do not enter the gradient
    version_writer: Write | None = None
    value_writer: Write | None = None
    sharer: Write | None = None
    drifted = False  # a write has changed the values by more than rounding
    made_at: Stack | None = None
    read_by: Backward | None = None
    segment: Segment | None = None
    late_hooks: tuple[Callable[[Any], torch.Tensor], Any] | None = None

    def __init__(self, op: Op, version: int) -> None:
        self.op, self.version = op, version

    def place(self) -> tuple[torch.UntypedStorage, Region] | None:
        if (storage := self.lies_in()) is None:
            return None
        region = self.region if self.tensor is None else Region.of(self.tensor)
        return region and (storage, region)

    def lies_in(self) -> torch.UntypedStorage | None:
        if self.tensor is not None:
            return storage_of(self.tensor)
        return self.storage() if self.storage else None

    def fingerprint(self, tensor: torch.Tensor | None = None) -> Fingerprint | None:
        """Of the saved bytes as they are now, or of a tensor that stands in for them."""
        storage = None if tensor is None else storage_of(tensor)
        place = self.place() if tensor is None or storage is None else (storage, Region.of(tensor))
        signs_only = self.op.name in functions.READS_SIGNS and self.holding != "recompute"
        return place and values.fingerprint(*place, signs_only=signs_only)

    def differs(self, now: Fingerprint | None) -> bool:
        if self.before is None or now is None or now.checksum == self.before.checksum:
            return False
        return not (self.drifted and self.before.is_close(now))  # moved and moved back, up to rounding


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

    def install(self, undo: ExitStack) -> None:
        torch_api.patch(undo, "enter_hooks", self._compose)
        torch_api.patch(undo, "exit_hooks", self._decompose)
        torch_api.patch(undo, "slot_hooks", self._chain)
        torch_api.patch(undo, "disable_hooks", self._stand_aside)
        torch_api.patch(undo, "enable_hooks", self._come_back)

    def pack(self, tensor: torch.Tensor) -> Save:
        with without_torch_function():
            op, inputs, targets = self.recorder.thread.call or self._unseen_call()
            if op.stack is None:
                op.stack = stacks.capture()
            save = Save(op, tensor._version)
            # Holding an op's own output would tie a cycle that no collector can see. An input is held as it
            # is, as PyTorch holds it, because `.data = ...` would pass a detached alias by.
            if not tensor.is_leaf:
                for given in inputs:
                    if given is tensor:
                        break
                else:
                    save.was_view = tensor._base is not None
                    tensor = tensor.detach()
            save.tensor = tensor
            self._enlist(save, tensor, targets)
        return save

    def unpack(self, save: Save) -> torch.Tensor:
        if self._peeking and get_ident() in self._peeking:
            raise _Peeked(save)
        tensor = save.tensor
        assert tensor is not None
        if type(tensor) is not torch.Tensor and (unpacked := self.recorder.thread.unpacked) is not None:
            unpacked.append(tensor)
        run = self.recorder.backwards.current()
        with without_torch_function():
            if save.late_hooks:
                unpack, packed = save.late_hooks
            elif tensor._version != save.version:
                self._fail_version_check(save, tensor)
            elif save.before is not None:
                self._check_values(save, tensor)
        if run:
            run.read(save)
        return unpack(packed) if save.late_hooks else tensor

    def watch(self, tensor: torch.Tensor, op: Op, holding: Holding) -> Save:
        """A record for a tensor that reaches the backward by a way that PyTorch does not check."""
        save = Save(op, 0 if tensor.is_inference() else tensor._version)
        save.holding = holding
        if op.stack is None:
            op.stack = stacks.capture()
        if isinstance(tensor, torch.nn.Parameter) or holding == "attribute":
            save.tensor = tensor if tensor.is_leaf else tensor.detach()
        elif (storage := storage_of(tensor)) is not None:
            save.storage, save.region = weakref.ref(storage), Region.of(tensor)
        call = self.recorder.thread.call
        self._enlist(save, tensor, call[2] if call else None)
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

    def _unseen_call(self) -> tuple[Op, tuple[()], None]:
        self.recorder.steps.recover()
        return Op("", self.recorder.clock), (), None

    def _enlist(self, save: Save, tensor: torch.Tensor, targets: list[torch.Tensor] | None) -> None:
        if not self.recorder.active:  # a thread can outlive the watch
            return
        self._unsorted.append(weakref.ref(save))
        if len(self._unsorted) > MAX_ALIVE // 20 and len(self.alive()) > MAX_ALIVE:
            self.recorder.give_up(f"more than {MAX_ALIVE:,} saved tensors are alive at once, which is the limit")
        if targets and save.op.name.endswith("_norm"):  # in training mode it updates its statistics, and needs none
            save.exempt = any(tensor is target for target in targets)
        if torch_api.has_storage(tensor):
            storage = tensor.untyped_storage()
            if not storage.resizable() or self.recorder.writes.lends_any:
                self.recorder.writes.guard_shared(save, tensor, storage)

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

    def _check_values(self, save: Save, tensor: torch.Tensor) -> None:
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

    def _compose(self, enter: Callable[[Any], None]) -> Callable[[Any], None]:
        recorder = self.recorder

        @wraps(enter)
        def __enter__(hooks: Any) -> None:
            if torch.compiler.is_compiling() or not recorder.watches_this_thread():
                return enter(hooks)
            their_pack, their_unpack = hooks.pack_hook, hooks.unpack_hook
            segment = recorder.replays.begin_segment() if torch_api.is_checkpoint_hook(hooks) else None

            def pack(tensor: torch.Tensor) -> tuple[Save, Any]:
                with without_torch_function():
                    save = self.watch(tensor, (recorder.thread.call or self._unseen_call())[0], "hooks")
                    save.segment = segment
                with recorder.unwatched():
                    return save, their_pack(tensor)

            def unpack(packed: tuple[Save, Any]) -> torch.Tensor:
                save, theirs = packed
                if get_ident() in self._peeking:
                    raise _Peeked(save)
                with recorder.replays.recomputing(segment) if segment else recorder.unwatched():
                    tensor: torch.Tensor = their_unpack(theirs)
                self._check_stand_in(save, tensor)
                return tensor

            recorder.thread.their_hooks.append((hooks, segment))
            return torch_api.push_hooks(pack, unpack)  # type: ignore[no-any-return]

        return __enter__

    def _check_stand_in(self, save: Save, tensor: torch.Tensor) -> None:
        """Their hooks may have kept a copy, which is safe, or an alias; a checkpoint repeats its own writes."""
        if save.before is not None:
            with without_torch_function():
                place = save.place()
                if save.segment.rewrote(save) if save.segment else place and place[0] is storage_of(tensor):
                    self._check_values(save, tensor)
        if run := self.recorder.backwards.current():
            run.read(save)

    def _decompose(self, leave: Callable[..., None]) -> Callable[..., None]:
        @wraps(leave)
        def __exit__(hooks: Any, *exception: object) -> None:
            leave(hooks, *exception)
            if torch.compiler.is_compiling():
                return
            entered = self.recorder.thread.their_hooks
            if entered and entered[-1][0] is hooks and (segment := entered.pop()[1]):
                self.recorder.replays.end_segment(segment)

        return __exit__

    def _chain(self, register: Callable[..., None]) -> Callable[..., None]:
        def register_hooks(slot: Any, pack: Callable[[torch.Tensor], Any], unpack: Callable[[Any], Any]) -> None:
            if not torch_api.SLOTS_SHOW_CONTENT and self.recorder.thread.entered:
                raise GraphcheckError(f"with torch {torch.__version__}, graphcheck cannot share a slot with your hooks")
            save = getattr(slot, "data", None)
            if not isinstance(save, Save) or save.late_hooks or save.tensor is None:
                return register(slot, pack, unpack)
            with torch.no_grad():
                save.late_hooks = unpack, pack(save.tensor.detach())
            save.tensor = torch.empty(0)
            return None

        return register_hooks

    def _stand_aside(self, disable: Callable[..., None]) -> Callable[..., None]:
        @wraps(disable)
        def disable_hooks(message: str, fail_if_non_empty: bool = True) -> None:
            thread = self.recorder.thread
            if fail_if_non_empty and thread.entered and not thread.their_hooks and not thread.stands_aside:
                self.recorder.remark("graphs inside torch.func transforms were left to PyTorch's own checks")
                torch_api.pop_hooks()
                thread.stands_aside = True
            return disable(message) if fail_if_non_empty else disable(message, False)

        return disable_hooks

    def _come_back(self, enable: Callable[[], None]) -> Callable[[], None]:
        @wraps(enable)
        def enable_hooks() -> None:
            enable()
            if self.recorder.thread.stands_aside:
                self.recorder.thread.stands_aside = False
                torch_api.push_hooks(self.pack, self.unpack)

        return enable_hooks


# Stands for the old values of a parameter that FSDP had freed by the time its shard was stepped.
SHARD_STEPPED = Fingerprint(-1, (), 0.0)


def tie_to_node(save: Save) -> None:
    """Give its line to the running node, if no function mode saw that node being made."""
    if (node := torch_api.current_node()) is not None:
        op = node.metadata.get(KEY)
        if op is not None and op.stack is None:
            op.stack = save.op.stack
        if op is not None:
            op.freed_by = op.freed_by or save.op.freed_by
