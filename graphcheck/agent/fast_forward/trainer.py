"""Lets a fast-forward run skip in the Trainer of Transformers, by way of the events that it sends to its callbacks."""

from __future__ import annotations

import math
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from graphcheck.agent.fast_forward import items
from graphcheck.agent.fast_forward.conditions import ConditionSource
from graphcheck.agent.fast_forward.controller import TO_THE_END
from graphcheck.agent.fast_forward.hooks import Hooks, LoopSource
from graphcheck.agent.fast_forward.loops import Loop
from graphcheck.base.patching import FOR_GOOD, wrap
from graphcheck.source.counter_conditions import Purpose


def adapt(hooks: Hooks, callbacks: ModuleType) -> None:
    adapter = _TrainerAdapter(hooks)

    def call_ours_too(
        call_event: Any, handler: Any, event: str, args: Any, state: Any, control: Any, **kwargs: Any
    ) -> Any:
        if ours := getattr(adapter, event, None):
            ours(handler, args, state, control)
        return call_event(handler, event, args, state, control, **kwargs)

    wrap(FOR_GOOD, callbacks.CallbackHandler, "call_event", call_ours_too)


class _TrainerAdapter:
    """Reports the Trainer's epochs and updates to the controller, and makes the jumps in them.

    The Trainer's own loops are not changed: a jump moves its `state`, and its `control` ends an epoch early.
    """

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._controller = hooks.controller
        self._training = ExitStack()
        self._epoch = ExitStack()

    def on_train_begin(self, handler: Any, args: Any, state: Any, control: Any) -> None:
        self._epoch.close()  # an earlier training may have raised
        self._training.close()
        epochs = self._epochs = self._hooks.loop(LoopSource(None))
        self._updates = Loop(epochs.span, has_steps=True, has_training_after=False, is_outermost=False)
        self._evaluation = self._hooks.add_condition(ConditionSource(epochs.span, Purpose.CHANGE))
        self._end = self._hooks.add_condition(ConditionSource(epochs.span, Purpose.END))
        batches = items.length_of(handler.train_dataloader)
        self._length = _updates_in_epoch(batches, args, state) if batches else state.max_steps
        self._first_epoch = int(state.epoch or 0)
        self._hooks.counters.add_attribute(state, "global_step")
        self._training.enter_context(
            self._controller.inside(epochs, math.ceil(state.max_steps / self._length) - self._first_epoch)
        )
        epochs.iteration = -1

    def on_epoch_begin(self, handler: Any, args: Any, state: Any, control: Any) -> None:
        self._skip_in(self._epochs)
        if self._epochs.jumps:
            state.epoch = float(self._first_epoch + self._epochs.iteration)
        self._epoch_began = False

    def on_step_begin(self, handler: Any, args: Any, state: Any, control: Any) -> None:
        if not self._epoch_began:  # only now, as the user's `on_epoch_begin` belongs to the outer loop
            self._epoch_began = True
            self._epoch.enter_context(
                self._controller.inside(self._updates, self._length - state.global_step % self._length)
            )
            self._updates.iteration = -1
        self._skip_in(self._updates)
        self._set_epoch(state)
        self._hooks.compare(self._end, ("GtE",), state.global_step + 1, state.max_steps)
        if getattr(args, "eval_strategy", None) == "steps":
            self._hooks.divide(self._evaluation, "Mod", state.global_step + 1, state.eval_steps)

    def on_step_end(self, handler: Any, args: Any, state: Any, control: Any) -> None:
        self._set_epoch(state)
        control.should_epoch_stop |= self._updates.iteration + 1 == self._updates.length

    def on_epoch_end(self, handler: Any, args: Any, state: Any, control: Any) -> None:
        self._epoch.close()

    def on_train_end(self, handler: Any, args: Any, state: Any, control: Any) -> None:
        self._training.close()
        self._controller.leave(self._epochs)

    def _set_epoch(self, state: Any) -> None:
        if self._controller.jumps:
            state.epoch = state.global_step / self._length

    def _skip_in(self, loop: Loop) -> None:
        loop.iteration += 1
        if 0 < (skip := self._controller.iterations_to_skip(loop)) < TO_THE_END:
            self._controller.skipped(loop, skip)


def _updates_in_epoch(batches: int, args: Any, state: Any) -> int:
    """Older versions, such as 4.46, round down. The totals that the Trainer has worked out tell which this one does."""
    updates: float = batches / args.gradient_accumulation_steps
    for length in (math.ceil(updates), max(math.floor(updates), 1)):
        if args.max_steps > 0 and math.ceil(state.max_steps / length) == state.num_train_epochs:
            return length
        if args.max_steps <= 0 and math.ceil(args.num_train_epochs * length) == state.max_steps:
            return length
    return math.ceil(updates)
