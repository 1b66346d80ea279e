"""What a trial measures, and how two trials are compared. Plain data: the parent has no torch."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

# Relative, in the L2 norm. Most exact repairs agree to the bit; a clone can change the order of a sum.
TOLERANCE = 2e-5

Key: TypeAlias = tuple[int, int]  # the rank, and the optimizer's number in order of construction


class Update(NamedTuple):
    """One step of an optimizer; in a program that has none, one backward."""

    key: Key
    label: str
    gradient: Sequence[float]  # a sketch
    trained: tuple[bool, ...]  # for each parameter, whether its gradient is not all zero
    schedule: tuple[float, ...]  # the learning rates, and how far each scheduler has got
    state: Sequence[float]  # a sketch of buffers, and of weights that are in no optimizer


class Loss(NamedTuple):
    """The value that one backward started from."""

    value: float


@dataclass
class Measurements:
    """All that the meter saw in one trial, in order."""

    updates: list[Update] = field(default_factory=list)
    by_optimizer: dict[Key, list[Update]] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    finished: bool = False
    failure: str | None = None

    def add(self, observation: Update | Loss) -> None:
        if isinstance(observation, Loss):
            self.losses.append(observation.value)
        else:
            self.updates.append(observation)
            self.by_optimizer.setdefault(observation.key, []).append(observation)


def distance(expected: Sequence[float], actual: Sequence[float]) -> float:
    apart = math.dist(expected, actual)
    size = math.hypot(*expected)
    if not apart:
        return 0.0
    return apart / size if size and math.isfinite(apart) else math.inf


def percent(error: float) -> str:
    return f"{error:.0%}" if error >= 0.1 else f"{100 * error:.2g}%"


class Comparison:
    """Each method gives the first difference of its kind, in words, or None."""

    def __init__(self, expected: Measurements, actual: Measurements, names: dict[int, str]) -> None:
        self.expected = expected
        self.actual = actual
        self._names = names

    def _name(self, key: Key) -> str:
        return self._names.get(key[1]) or self.expected.by_optimizer[key][0].label

    def _pairs(self) -> list[tuple[int, Update, Update]]:
        pairs = [
            (number, *pair)
            for key, updates in self.expected.by_optimizer.items()
            for number, pair in enumerate(zip(updates, self.actual.by_optimizer.get(key, ()), strict=False), 1)
        ]
        return sorted(pairs, key=lambda pair: pair[0])

    def errors(self) -> dict[str, float]:
        """The largest for each optimizer."""
        largest: dict[str, float] = {}
        for _, expected, actual in self._pairs():
            name = self._name(expected.key)
            largest[name] = max(largest.get(name, 0.0), distance(expected.gradient, actual.gradient))
        return largest

    def gradients(self, steps: int | None = None) -> str | None:
        for number, expected, actual in self._pairs():
            if steps is not None and number > steps:
                break
            name = self._name(expected.key)
            error = distance(expected.gradient, actual.gradient)
            if error == math.inf:
                return f"{name} gets a gradient at step {number} where it should get none"
            if error > TOLERANCE:
                return f"the gradient of {name} is {percent(error)} off at step {number}"
        return None

    def steps(self) -> str | None:
        for key, updates in self.expected.by_optimizer.items():
            taken = len(self.actual.by_optimizer.get(key, ()))
            if taken < len(updates) or (self.expected.finished and taken > len(updates)):
                return f"{self._name(key)} steps {taken} times instead of {len(updates)}"
        return None

    def schedules(self) -> str | None:
        for number, expected, actual in self._pairs():
            if expected.schedule != actual.schedule:
                return f"the learning rate or scheduler of {self._name(expected.key)} differs at step {number}"
        return None

    def trained(self) -> str | None:
        for key, updates in self.expected.by_optimizer.items():
            before, after = (
                {index for update in each for index, trained in enumerate(update.trained) if trained}
                for each in (updates, self.actual.by_optimizer.get(key, []))
            )
            if lost := len(before - after):
                return f"{lost} of the parameters of {self._name(key)} no longer get a gradient"
        return None

    def losses(self) -> str | None:
        """In any order, since a repair may reorder the backward calls."""
        values = sorted(filter(math.isfinite, self.actual.losses))
        for value in filter(math.isfinite, self.expected.losses):
            index = bisect_left(values, value)
            if not any(math.isclose(value, near, rel_tol=TOLERANCE) for near in values[max(0, index - 1) : index + 1]):
                return "a loss has another value"
        return None

    def state(self) -> str | None:
        """A moved step sees the buffers at another moment, so the runs need only meet once in the last round."""
        for rank in {rank for rank, _ in self.expected.by_optimizer}:
            expected, actual = (
                [update.state for update in run.updates if update.key[0] == rank]
                for run in (self.expected, self.actual)
            )
            last_round = expected[-1 - sum(key[0] == rank for key in self.expected.by_optimizer) :]
            if not any(distance(one, other) <= TOLERANCE for other in reversed(actual) for one in last_round):
                return "buffers, or weights outside the optimizers, end up with other values"
        return None

    def training(self) -> str | None:
        return self.gradients() or self.steps() or self.schedules() or self.trained() or self.losses()
