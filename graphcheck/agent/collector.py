"""Watches one process of a dry run, keeps its latest result where the parent can read it, and stops it when done."""

from __future__ import annotations

import _thread
import atexit
import os
import pickle
import sys
import threading
import time
from types import ModuleType
from typing import TYPE_CHECKING

from graphcheck.agent.check import LOCATING_RULES, MODEL_RULES, Check
from graphcheck.agent.extra_steps import ExtraSteps
from graphcheck.agent.record.readers import loaded_files
from graphcheck.agent.stopping import wait_to_be_killed, when_torch_is_imported, when_worker_ends
from graphcheck.base.channel import Channel
from graphcheck.base.events import (
    Backward,
    BackwardEnd,
    Event,
    InternalError,
    Jump,
    LargeGraph,
    MissedLeaf,
    NewOptimizer,
    RunNote,
    Step,
    ThreadCrash,
    TorchError,
    WorkDone,
)
from graphcheck.base.patching import FOR_GOOD
from graphcheck.base.settings import MOST_STEPS, Settings
from graphcheck.lint.analysis.budget import PATIENCE
from graphcheck.lint.findings import Result
from graphcheck.lint.selection import Selection

if TYPE_CHECKING:
    from graphcheck.agent.fast_forward.controller import Controller

# A process can be killed at any moment. The first events are each published at once, and later ones in batches.
_AT_ONCE_IN_A_DRY_RUN = 300
_AT_ONCE_TO_THE_END = 12
_SECONDS_BETWEEN_BATCHES = 0.5
# The result is brought up to date after these events. What the others show can wait until a backward or a step ends.
_PUBLISHED = BackwardEnd | Step | Jump | TorchError | MissedLeaf | ThreadCrash | RunNote | InternalError


def start(channel: Channel, settings: Settings, controller: Controller | None) -> None:
    def begin(_: ModuleType) -> None:
        (FastForwardCollector(channel, settings, controller) if controller else Collector(channel, settings)).begin()

    when_torch_is_imported(channel, begin)


def _vital_steps(settings: Settings) -> int:
    if settings.no_weights or settings.jump_plan or settings.experiment:
        return 0
    return PATIENCE * max(settings.steps, MOST_STEPS) if settings.steps else MOST_STEPS


class Collector:
    """Runs a `Check` in one process of a dry run, and sends its results to the parent.

    Each process that imports torch has one. When it has seen enough, it waits to be killed.
    """

    def __init__(self, channel: Channel, settings: Settings) -> None:
        self._channel = channel
        self._settings = settings
        self._selection = Selection.of_settings(settings)
        self._published_at_once = _AT_ONCE_IN_A_DRY_RUN if settings.steps else _AT_ONCE_TO_THE_END
        self._check = Check(loaded_files.of_this_process)
        self._reset()

    def _reset(self) -> None:
        self._check.restart()
        self._budget = self._check.budget(self._settings.steps, fast_forward_follows=self._settings.may_jump)
        self._publishing = threading.Lock()
        self._events = self._published = self._conflicts = 0
        self._awaited: str | None = None
        self._extra_steps: ExtraSteps | None = None
        self._rank: int | None = None
        self._batching = self._is_training = False

    def begin(self) -> None:
        from graphcheck.agent import collectives, replays  # these import torch
        from graphcheck.agent.cpu_fallback import remapping

        settings = self._settings
        selection = self._selection
        if selection.allows("collective-mismatch"):
            collectives.watch(self._channel)
        self._recording = self._check.recording(
            strict=settings.raises,
            locates_non_finite=any(map(selection.allows, LOCATING_RULES)),
            is_short=bool(settings.steps),
            checks_functions=selection.allows("wrong-backward"),
            checks_models=any(map(selection.allows, MODEL_RULES)),
            draws_graphs=settings.draws_graphs,
            measures=not settings.no_weights,
            reruns=not (settings.no_weights or settings.has_real_files),
            vital_steps=_vital_steps(settings),
            after_event=self._after_event,
            rewrite=remapping.remap,
        )
        self._recording.__enter__()
        if settings.steps:
            replays.after_replayed_steps(FOR_GOOD, settings.steps, self._steps_seen, self._stop_replaying)
        atexit.register(self._end)
        if hasattr(os, "fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _steps_seen(self) -> int:
        return sum(self._check.analysis.history.steps.values())

    def _stop_replaying(self) -> None:
        self._stop()

    def _end(self) -> None:
        self._recording.__exit__(None, None, None)
        if self._events:
            self._publish()

    def _after_event(self, event: Event) -> None:
        if not self._is_training and type(event) is Backward:
            self._begin_training()
        elif type(event) is LargeGraph:
            self._channel.send("large-graph", event.text.encode(errors="replace"))
        elif type(event) is WorkDone and self._extra_steps and self._extra_steps.is_far_over_budget:
            self._stop()
        can_stop = self._budget.can_stop(event)
        if not isinstance(event, _PUBLISHED):
            return
        self._events += 1
        conflicts = len(self._check.analysis.overwrites.conflicts)
        is_spent = can_stop and self._is_spent(event)
        if self._awaited != self._budget.awaited:
            self._awaited = self._budget.awaited
            self._channel.send("awaited", (self._awaited or "").encode(errors="replace"))
        if is_spent or not can_stop or conflicts != self._conflicts or self._is_early():
            self._conflicts = conflicts
            self._publish()
        elif not self._batching:
            self._batching = True
            _thread.start_new_thread(self._publish_batches, ())
        hit_limit = type(event) is InternalError and event.is_limit
        if is_spent or hit_limit or (can_stop and self._settings.fail_fast and self._has_failed()):
            self._stop()

    def _is_spent(self, event: Event) -> bool:
        if self._extra_steps:
            return self._extra_steps.ends_iteration(event) and not self._may_take_more(self._extra_steps)
        if not self._budget.is_spent():
            return False
        extra_steps = ExtraSteps(self._check.analysis, event, self._stop)
        if not self._settings.takes_extra_steps or not self._may_take_more(extra_steps):
            return True
        self._extra_steps = extra_steps
        self._publish()
        self._published_at_once = 0
        self._channel.send("extra-steps")
        extra_steps.stop_when_silent()
        return False

    def _may_take_more(self, extra_steps: ExtraSteps) -> bool:
        """Ranks would have to agree on where to stop. And a user with a finding has the answer already."""
        from graphcheck.agent.torch_api import internals

        if (
            internals.rank() is not None
            or not self._check.analysis.history.backwards
            or not extra_steps.can_afford_more()
        ):
            return False
        return self._settings.has_baseline or not self._has_failed()

    def _is_early(self) -> bool:
        """A result takes longer with each optimizer, so with many of them the batches begin sooner."""
        return self._events * (1 + len(self._check.analysis.history.optimizers) // 8) <= self._published_at_once

    def _stop(self) -> None:
        self._publish()
        wait_to_be_killed(self._channel)

    def _result(self) -> Result:
        return self._check.result(self._settings.steps or 1)

    def _begin_training(self) -> None:
        self._is_training = True
        self._channel.send("training")
        when_worker_ends(self._publish)

    def _has_failed(self) -> bool:
        findings = self._selection.apply(self._result()).findings
        return any(finding.fails and not finding.only_if_fatal for finding in findings)

    def _publish_batches(self) -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_BATCHES)
            if self._published != self._events:
                self._publish()

    def _publish(self) -> None:
        from graphcheck.agent.torch_api import internals

        if self._rank is None:  # kept, as the process group may be gone by the last time
            self._rank = internals.rank()
        with self._publishing, self._check.lock:
            self._published = self._events
            self._channel.send("result", pickle.dumps((self._rank, self._result())))


class FastForwardCollector(Collector):
    """The collector of a fast-forward run, where the controller and not the budget decides when to stop."""

    def __init__(self, channel: Channel, settings: Settings, controller: Controller) -> None:
        from graphcheck.agent.fast_forward.attribution import Attribution  # a plain dry run need not wait for it

        super().__init__(channel, settings)
        self._controller = controller
        self._attribution = Attribution(controller)
        self._published_at_once = sys.maxsize  # a finding gets its phase when it is first published
        controller.on_jump = self._note_jump
        controller.on_finish = self._stop

    def _reset(self) -> None:
        super()._reset()
        self._budget = self._check.budget(None)

    def _stop_replaying(self) -> None:
        self._controller.give_up("the steps are replays of a CUDA graph")

    def _note_jump(self) -> None:
        self._check.observe(Jump())
        self._publish()

    def _after_event(self, event: Event) -> None:
        match event:
            case NewOptimizer(optimizer) if not (optimizer.auxiliary or optimizer.is_foreign):
                self._controller.note_optimizer(optimizer)
            case Backward():
                self._controller.note_backward()
            case Step() if not event.optimizer.is_foreign:
                self._controller.note_step(event.optimizer)
        super()._after_event(event)

    def _result(self) -> Result:
        return self._attribution.apply(super()._result())
