"""Living with other saved-tensor hooks: the user's, a checkpoint's, and torch.func's ban on all of them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import TYPE_CHECKING, Any

import torch

from graphcheck.errors import GraphcheckError
from graphcheck.record import torch_api
from graphcheck.record.save import Save
from graphcheck.record.signals import cannot_raise
from graphcheck.record.torch_api import without_torch_function
from graphcheck.record.values import storage_of

if TYPE_CHECKING:
    from graphcheck.record.recorder import Recorder
    from graphcheck.record.replays import Segment


class TheirHooks:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.saves = recorder, recorder.saves

    def install(self, undo: ExitStack) -> None:
        torch_api.patch(undo, "enter_hooks", self._compose)
        torch_api.patch(undo, "exit_hooks", self._decompose)
        torch_api.patch(undo, "slot_hooks", self._chain)
        torch_api.patch(undo, "disable_hooks", self._stand_aside)
        torch_api.patch(undo, "enable_hooks", self._come_back)

    def _compose(self, enter: Callable[[Any], None]) -> Callable[[Any], None]:
        recorder = self.recorder

        @wraps(enter)
        @cannot_raise
        def __enter__(hooks: Any) -> None:
            if torch.compiler.is_compiling() or not recorder.watches_this_thread():
                return enter(hooks)
            segment = recorder.replays.begin_segment() if torch_api.is_checkpoint_hook(hooks) else None
            recorder.thread.their_hooks.append((hooks, segment))
            return self.push_around(hooks.pack_hook, hooks.unpack_hook, segment)

        return __enter__

    def push_around(
        self, their_pack: Callable[[Any], Any], their_unpack: Callable[[Any], Any], segment: Segment | None = None
    ) -> None:
        recorder = self.recorder

        def pack(tensor: torch.Tensor) -> tuple[Save, Any]:
            with without_torch_function():
                save = self.saves.watch(tensor, (recorder.thread.call or self.saves.unseen_call())[0], "hooks")
                save.segment = segment
            with recorder.unwatched():
                return save, their_pack(tensor)

        def unpack(packed: tuple[Save, Any]) -> torch.Tensor:
            save, theirs = packed
            self.saves.answer_peek(save)
            with recorder.replays.recomputing(segment) if segment else recorder.unwatched():
                tensor: torch.Tensor = their_unpack(theirs)
            self._check_stand_in(save, tensor)
            return tensor

        torch_api.hide_from_checkpoint(pack, (their_pack, their_unpack))
        torch_api.push_hooks(pack, unpack)

    def _check_stand_in(self, save: Save, tensor: torch.Tensor) -> None:
        """Their hooks may have kept a copy, which is safe, or an alias; a checkpoint repeats its own writes."""
        if save.before is not None:
            with without_torch_function():
                place = save.place()
                if save.segment.rewrote(save) if save.segment else place and place[0] is storage_of(tensor):
                    self.saves.check_values(save, tensor)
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
            if fail_if_non_empty and self._ours_are_on_top():
                self.recorder.remark("graphs inside torch.func transforms were left to PyTorch's own checks")
                torch_api.pop_hooks()
                thread.stands_aside = True
            return disable(message) if fail_if_non_empty else disable(message, False)

        return disable_hooks

    def _ours_are_on_top(self) -> bool:
        """The engine's threads inherit the hooks of the thread that called backward, but none of our state."""
        if torch_api.SHOWS_ACTIVE_HOOKS:
            return torch_api.active_hooks() == (self.saves.pack, self.saves.unpack)
        thread = self.recorder.thread
        return self.recorder.watches_this_thread() and not thread.their_hooks and not thread.stands_aside

    def _come_back(self, enable: Callable[[], None]) -> Callable[[], None]:
        @wraps(enable)
        def enable_hooks() -> None:
            enable()
            if self.recorder.thread.stands_aside:
                self.recorder.thread.stands_aside = False
                torch_api.push_hooks(self.saves.pack, self.saves.unpack)

        return enable_hooks
