"""Optimizers and their steps."""

from __future__ import annotations

import gc
import math
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from graphcheck.record import stacks, torch_api, values
from graphcheck.record.flow import Op, union
from graphcheck.record.notes import Mask
from graphcheck.record.shards import ShardStep, is_sharded
from graphcheck.record.signals import cannot_raise
from graphcheck.record.strays import StrayWatch
from graphcheck.record.writes import Writing
from graphcheck.trace import NewOptimizer, Optimizer, Step

if TYPE_CHECKING:
    from graphcheck.record.recorder import Recorder


class Tracked:
    """A live optimizer."""

    def __init__(self, live: torch.optim.Optimizer, described: Optimizer, gone: Callable[[Any], None]) -> None:
        self.live, self.described = weakref.ref(live, gone), described
        self.mask: Mask = 0
        self.ids: list[int] = []
        self.named = False
        self.has_stepped = False
        self.unsharded: dict[int, torch.Tensor] | None = None


class Stepping:
    """A step while it runs."""

    def __init__(self, tracked: Tracked, tensors: list[torch.Tensor], frame: int, has_closure: bool) -> None:
        self.tracked, self.tensors, self.frame, self.has_closure = tracked, tensors, frame, has_closure
        self.op = Op("step", 0)
        self.magnitudes: dict[Mask, float] = {}
        self.writing: Writing | None = None
        self.shards: ShardStep | None = None
        self.mode_is_off = False


class Steps:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.tracked: dict[int, Tracked] = {}
        self.strays = StrayWatch(recorder.notes)
        self.has_unnamed = False
        self._searched_heap = False

    def install(self, undo: ExitStack) -> None:
        torch_api.patch(undo, "new_optimizer", self._note_construction)
        torch_api.patch(undo, "zero_grad", self._clear_at_once)
        undo.enter_context(register_optimizer_step_pre_hook(self._before))
        undo.enter_context(register_optimizer_step_post_hook(self._after))

    def _note_construction(self, construct: Callable[..., None]) -> Callable[..., None]:
        @wraps(construct)
        def __init__(optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> None:
            construct(optimizer, *args, **kwargs)
            with self.recorder.looking():
                # A subclass of the user's comes here through its own constructor, which is not the line to show.
                own = {f"{kind.__qualname__}.__init__" for kind in type(optimizer).__mro__}
                self.track(optimizer).described.created = stacks.resolve(stacks.outside(own, stacks.capture()))

        return __init__

    def _clear_at_once(self, clear: Callable[..., None]) -> Callable[..., None]:
        recorder = self.recorder

        @wraps(clear)
        def zero_grad(optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> None:
            if torch.compiler.is_compiling() or torch_api.top_mode() is not recorder.mode or not recorder.active:
                return clear(optimizer, *args, **kwargs)
            with recorder.looking():
                tracked = self.track(optimizer)
                self._refresh(tracked, parameters_of(optimizer))
                recorder.gradients.clearing(tracked.mask, stacks.capture())
            torch_api.pop_mode()
            try:
                return clear(optimizer, *args, **kwargs)
            finally:
                torch_api.push_mode(recorder.mode)

        return zero_grad

    def track(self, optimizer: torch.optim.Optimizer) -> Tracked:
        key = id(optimizer)
        if key not in self.tracked:
            described = Optimizer(type(optimizer).__name__, created=None)

            @cannot_raise
            def gone(_: object) -> None:
                described.alive = False
                self.tracked.pop(key, None)

            self.tracked[key], self.has_unnamed = Tracked(optimizer, described, gone), True
            self._refresh(self.tracked[key], parameters_of(optimizer))
            self.recorder.emit(NewOptimizer(described))
        return self.tracked[key]

    def _refresh(self, tracked: Tracked, tensors: list[torch.Tensor]) -> None:
        """Groups can be added, and parameters replaced, at any time."""
        if (ids := [id(tensor) for tensor in tensors]) != tracked.ids:
            notes = self.recorder.notes
            tracked.ids, tracked.mask = ids, sum({notes.of_leaf(tensor, is_parameter=True).bit for tensor in tensors})
            tracked.described.parameters = notes.leaves(tracked.mask)
            tracked.described.sharded = any(map(is_sharded, tensors))

    def stepping(self, targets: list[torch.Tensor]) -> Optimizer | None:
        """The optimizer whose step is making this write. A closure's forward, inside the step, writes other things."""
        if (step := self.recorder.thread.step) is None:
            return None
        storages = {id(values.storage_of(tensor)) for tensor in step.tensors}
        return step.tracked.described if id(values.storage_of(targets[0])) in storages else None

    def recover(self) -> None:
        """No hook runs after a step that raises, so the next event has to notice that it is over."""
        step = self.recorder.thread.step
        if step and not any(
            id(frame) == step.frame and "pre_hook" in frame.f_code.co_varnames for frame in stacks.frames()
        ):
            self._leave(step)

    def _leave(self, step: Stepping) -> None:
        self.recorder.thread.step = None
        if step.mode_is_off:
            torch_api.push_mode(self.recorder.mode)

    def _before(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        recorder, frame = self.recorder, id(sys._getframe(1))
        with recorder.looking():
            if (outer := recorder.thread.step) and outer.frame == frame:
                self._leave(outer)
            self.recover()
            tracked = self.track(optimizer)
            if outer := recorder.thread.step:  # super().step(), or an optimizer inside another
                tracked.described.auxiliary |= tracked is not outer.tracked and not tracked.has_stepped
                return
            tensors = parameters_of(optimizer)
            self._refresh(tracked, tensors)
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            step = Stepping(tracked, tensors, frame, has_closure)
            step.op.stack = stacks.capture()
            recorder.names.name_new(tracked.mask)
            if not has_closure:
                self._take_gradients(step)
            step.writing = recorder.writes.begin_step(step.op, tensors, tracked.described)
            step.shards = ShardStep(recorder, tracked, tensors) if tracked.described.sharded else None
            recorder.thread.step = step
            # The step counts as one write to all its parameters, so its many small ops need not be seen.
            if not has_closure and torch_api.top_mode() is recorder.mode:
                step.mode_is_off = bool(torch_api.pop_mode())

    def _take_gradients(self, step: Stepping) -> None:
        self.recorder.gradients.claim(step.tracked.mask)
        if run := self.recorder.backwards.current():
            run.settle(step.tracked.mask)
        step.magnitudes = self.recorder.gradients.sweep(step.tracked.mask, measure=step.tracked.mask)
        self.recorder.flush()
        self.recorder.clock += 1

    def _after(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        recorder, step = self.recorder, self.recorder.thread.step
        if step is None or step.frame != id(sys._getframe(1)):
            return
        with recorder.looking():
            if step.has_closure:
                self._take_gradients(step)
            self._leave(step)
            assert step.writing is not None
            recorder.writes.end(step.writing)
            if step.shards:
                step.shards.end(recorder.writes.describe(step.writing))
            event = self._describe(optimizer, step)
            recorder.gradients.stepped(step.tracked.mask)
            self._note_first_step(optimizer, step.tracked)
            self._look_at_strays()
            recorder.census.stepped(step.tracked.mask)
            recorder.emit(event)

    def _describe(self, optimizer: torch.optim.Optimizer, step: Stepping) -> Step:
        recorder, notes = self.recorder, self.recorder.notes
        suspects = [note for bit, size in step.magnitudes.items() if math.isnan(size) for note in notes.each(bit)]
        spoiled = [
            n.leaf for n in suspects if (t := n()) is not None and math.isnan(values.magnitudes([t.detach()])[0])
        ]
        overflow = getattr(optimizer, "found_inf", None)
        return Step(
            clock=recorder.clock,
            site=stacks.resolve(step.op.stack) or recorder.backwards.site(),
            optimizer=step.tracked.described,
            trainable=notes.leaves(sum({notes.of(tensor).bit for tensor in step.tensors if tensor.requires_grad})),
            with_gradient=notes.leaves(sum(bit for bit, size in step.magnitudes.items() if size != 0)),
            spoiled=frozenset(spoiled),
            forwarded=notes.leaves(recorder.flow.take_forwarded()),
            skipped=isinstance(overflow, torch.Tensor) and bool(overflow.any()),
        )

    def _note_first_step(self, optimizer: torch.optim.Optimizer, tracked: Tracked) -> None:
        if tracked.has_stepped:
            return
        tracked.has_stepped, tracked.described.auxiliary = True, False
        groups = {id(group) for group in optimizer.param_groups}
        for other in list(self.tracked.values()):  # a wrapper such as SAM shares its groups, and never steps itself
            if not other.has_stepped and any(
                id(group) in groups for group in getattr(other.live(), "param_groups", ())
            ):
                other.described.auxiliary = True

    def _look_at_strays(self) -> None:
        candidates = self.recorder.gradients.deposited & ~self.strays.changed
        if not candidates & ~self._owned():
            return
        if not self._searched_heap:  # for optimizers that were made before the watch began, and have yet to step
            self._searched_heap = True
            for candidate in gc.get_objects():
                if issubclass(type(candidate), torch.optim.Optimizer) and "param_groups" in vars(candidate):
                    known = id(candidate) in self.tracked
                    self.track(candidate).described.auxiliary |= not known
        for tracked in list(self.tracked.values()):
            if (live := tracked.live()) is not None:
                self._refresh(tracked, parameters_of(live))
        if event := self.strays.look(candidates & ~self._owned()):
            self.recorder.emit(event)

    def _owned(self) -> Mask:
        return union(tracked.mask for tracked in list(self.tracked.values()))


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group.get("params", ()) if isinstance(p, torch.Tensor)]
