"""Leads one process through a fast-forward run: when it jumps, how far, and when it has seen everything."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from graphcheck.agent.fast_forward import planning
from graphcheck.agent.fast_forward.conditions import Condition, Period
from graphcheck.agent.fast_forward.counters import CounterPlaces
from graphcheck.agent.fast_forward.loops import Loop
from graphcheck.agent.protection import setup as protection
from graphcheck.base.events import Span
from graphcheck.base.settings import JumpPlan
from graphcheck.source.counter_conditions import Purpose

TO_THE_END = 10**15  # iterations, of a loop whose length is not known

_ITERATIONS_FOR_RATES = 2
ITERATIONS_FOR_RULES = 6  # after something new has begun; `growing-graph` needs the most
# A library's loop cannot be skipped. The run ends once it has spent this many steps, or backward calls, in one.
_STUCK = (24, 120)
_SECONDS_FOR_A_VOTE = 5.0


class PhaseStart(NamedTuple):
    """The start of a later phase: a condition has opened, or a loop has ended, beyond the first run's reach."""

    span: Span
    condition: Condition | None
    trained_iterations: int  # how many there had been by then


class _Running(threading.local):
    """The loops that a thread is in, outermost first, and the conditions that have fired in this iteration."""

    def __init__(self) -> None:
        self.loops: list[Loop] = []
        self.firing: set[Condition] = set()


class Controller:
    """Decides when a fast-forward run jumps, how far, and when it ends.

    Instrumented loops and conditions report to it. So does whatever watches the training (the collector, or an
    experiment's meter), which also sets the two callbacks.
    """

    def __init__(self, jump_plan: JumpPlan) -> None:
        self.on_jump: Callable[[], None] = lambda: None
        self.on_finish: Callable[[], None] = lambda: None
        self.counters = CounterPlaces()
        self.phase_starts: list[PhaseStart] = []
        self.trained_iterations = self.jumps = self.backwards = self._steps = 0
        self.goal: Span | None = None  # of the latest jump
        self.doubt: Span | None = None  # a condition that the jumps have left in another state than a real run would
        self.is_complete = False
        self.obstacle: str | None = None  # why it gave up, where the script is not at fault
        self._jump_plan = jump_plan
        self._last_use: Span | None = None  # the statement after which the run ends
        self._running = _Running()
        self._votes = count()
        self._waiting: set[Hashable] = set()  # optimizers that have yet to step
        self._stepped: set[Hashable] = set()
        self._last_trained = self._last_iteration = (0, 0)
        self._no_jump_before = self._no_end_before = _ITERATIONS_FOR_RATES

    @property
    def running(self) -> list[Loop]:
        return self._running.loops

    @property
    def _progress(self) -> tuple[int, int]:
        return self._steps, self.backwards

    def note_optimizer(self, optimizer: Hashable) -> None:
        self._waiting.add(optimizer)

    def note_step(self, optimizer: Hashable) -> None:
        self._steps += 1
        if optimizer not in self._stepped:
            self._stepped.add(optimizer)
            # As in training layer by layer, the next iteration may be the turn of another.
            if self._waiting - self._stepped:
                for loop in self.running[:-1]:
                    loop.wanted_until = max(loop.wanted_until, loop.iteration + 1)
        self._end_if_stuck()

    def note_backward(self) -> None:
        self.backwards += 1
        protection.seal()
        self._end_if_stuck()

    def _end_if_stuck(self) -> None:
        since = (now - then for now, then in zip(self._progress, self._last_iteration, strict=True))
        is_stuck = any(number > most for number, most in zip(since, _STUCK, strict=True))
        if (is_stuck and self._is_past_first_steps()) or self.backwards > self._jump_plan.most_backwards:
            self.on_finish()

    def _is_past_first_steps(self) -> bool:
        first_steps, first_backwards = self._jump_plan.first
        return self._steps >= first_steps and self.backwards >= first_backwards

    def observe(self, condition: Condition, measure: float, *, is_news: bool) -> None:
        """A condition has just been evaluated."""
        firing = self._running.firing
        always_firing = firing if condition.prerequisites is None else condition.prerequisites & firing
        condition.prerequisites = always_firing - {condition}
        if condition.is_firing:
            firing.add(condition)
        for loop in self.running:
            loop.conditions[condition].add(loop.position, measure)
        if is_news and condition.source.purpose is not Purpose.END and self.trained_iterations >= _ITERATIONS_FOR_RATES:
            self._opened(condition)

    def _opened(self, condition: Condition) -> None:
        self._note_phase_start(condition.source.span, condition)
        if self.running[-1].holds_long_loop:  # it may decide on what comes at the end of this epoch
            self.running[-1].wanted_until = self.running[-1].iteration + 1
        if isinstance(condition, Period):
            return
        self._no_end_before = self.trained_iterations + ITERATIONS_FOR_RULES
        for loop in self.running:
            # What comes now and then, and the end of an epoch, may go wrong only in the new phase.
            if loop is not self.running[-1]:
                loop.wanted_until = max(loop.wanted_until, loop.iteration + 1)
            for other in loop.conditions:
                if isinstance(other, Period) and other.source.purpose is Purpose.TRAINING:
                    other.reopen()

    def _note_phase_start(self, span: Span, condition: Condition | None) -> None:
        if self.jumps or self._is_past_first_steps():
            self.phase_starts.append(PhaseStart(span, condition, self.trained_iterations))
        self._no_jump_before = self.trained_iterations + _ITERATIONS_FOR_RATES
        extra = 1 if condition is None else 0
        self._no_end_before = max(self._no_end_before, self._no_jump_before + extra)

    @contextmanager
    def inside(self, loop: Loop, length: int | None) -> Iterator[None]:
        running = self.running
        loop.begin(length, self._progress)
        running.append(loop)
        if self.trained_iterations and not loop.was_entered and loop.has_steps:
            self._no_end_before = max(self._no_end_before, self.trained_iterations + ITERATIONS_FOR_RULES)
        loop.was_entered = True
        try:
            yield
        finally:
            running.remove(loop)
            self._running.firing.clear()
            if (
                loop.trained_iterations
                and not loop.has_ended
                and not loop.is_short
                and (running or loop.has_training_after)
            ):
                self._note_phase_start(loop.span, None)
            loop.has_ended |= loop.trained_iterations > 0

    def leave(self, loop: Loop) -> None:
        """The program goes on after the loop. After the last training, only its uses of the model are of interest."""
        if loop.trained_iterations and not self.running and not loop.has_training_after:
            if loop.last_use is None:
                self._finish()
            self._last_use = self.goal = loop.last_use

    def pass_statement(self, file: str, line: int) -> None:
        """One that evaluates, loads or saves a model has run."""
        if self._last_use and self._last_use[:2] == (file, line):
            self._finish()

    def iterations_to_skip(self, loop: Loop) -> int:
        """Call it before each iteration, and `skipped` if it gives any."""
        self._running.firing.clear()
        self._last_iteration = self._progress
        self.counters.sample(loop)
        # Right after a step, no gradient accumulation is under way.
        if not loop.has_trained(self._progress) or loop.is_short or loop is not self.running[-1]:
            return 0
        for outer in self.running[:-1]:
            outer.holds_long_loop = True
        if self._progress != self._last_trained:
            self.trained_iterations += 1
        self._last_trained = self._progress
        if self.trained_iterations == self._jump_plan.most_iterations:
            self.on_finish()
        self._note_doubt(planning.left_behind(self.running))
        skip = _agreed(self._plan(loop), next(self._votes))
        if skip == math.inf:
            self._finish()
        return int(skip)

    def _plan(self, loop: Loop) -> float:
        is_early = self._jump_plan.repeats_first and not self._is_past_first_steps()
        knows_rates = loop.trained_iterations >= _ITERATIONS_FOR_RATES
        if is_early or self.trained_iterations < self._no_jump_before or not knows_rates:
            return 0
        stop = planning.next_stop(self.running)
        if stop is None:
            return 0 if self.trained_iterations < self._no_end_before else math.inf
        if stop.iteration is None:
            self.goal = loop.span
            return TO_THE_END
        distance = max(stop.iteration - loop.iteration, 0)
        if skip := loop.keeping_order(distance) // loop.stride * loop.stride:
            self.goal = stop.condition.source.span if stop.condition else loop.span
            if stop.condition and not stop.condition.has_opened and not isinstance(stop.condition, Period):
                stop.condition.tries += 1
        return skip

    def skipped(self, loop: Loop, iterations: int, *, is_guess: bool = False) -> None:
        """With `is_guess`, the loop may really have ended before."""
        if is_guess:
            self._note_doubt(planning.overtaken(self.running))
        self.counters.advance(loop, iterations)
        loop.skip(iterations)
        self.jumps += 1
        self._note_doubt(planning.left_behind(self.running))
        self.on_jump()

    def _note_doubt(self, condition: Condition | None) -> None:
        if condition and not self.doubt:
            self.doubt = condition.source.span

    def give_up(self, obstacle: str) -> None:
        self.obstacle = obstacle
        self.on_finish()

    def _finish(self) -> None:
        self.is_complete = True
        self.on_finish()


def _agreed(skip: float, vote: int) -> float:
    """Ranks have to jump together, though a condition may run on only one of them. If one is missing, nobody jumps."""
    loaded = sys.modules.get("torch.distributed")
    if not loaded or not loaded.is_available() or not loaded.is_initialized():
        return skip
    from graphcheck.agent.torch_api import distributed  # it imports torch

    return distributed.lowest_vote(f"jump/{vote}", skip, _SECONDS_FOR_A_VOTE)
