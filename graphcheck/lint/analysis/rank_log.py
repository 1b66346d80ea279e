"""What one rank hands on, to be compared with the other ranks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from graphcheck.base.events import (
    Batch,
    Change,
    Digest,
    Exchange,
    GatherGradient,
    Group,
    Jump,
    Leaf,
    RateStep,
    Replica,
    ReplicasChanged,
    RoundBegun,
    Site,
)

_FIRST_ROUNDS = 16
_LAST_ROUNDS = 8
_MOST_CHANGES = 32  # in one round


@dataclass
class Round:
    """One replica, from one averaging of its gradient to the next."""

    weight: Digest | None
    gradient: Digest | None
    steps_before: int
    changes: list[Change] = field(default_factory=list)


@dataclass
class ReplicaLog:
    """The first and the latest rounds of one replica, and ever fewer in between. Round 0 begins when DDP wraps it."""

    replica: Replica
    rounds: dict[int, Round] = field(default_factory=dict)
    count: int = 0
    steps: int = 0
    steps_before_jump: int | None = None  # later steps have other numbers than in a real run

    def begin(self, weight: Digest | None, gradient: Digest | None, *, is_start: bool) -> None:
        self.count += not is_start
        self.rounds[self.count] = Round(weight, gradient, self.steps)
        old = self.count - _LAST_ROUNDS
        if old > _FIRST_ROUNDS and old % (1 << old.bit_length() - 3):
            self._drop(old)

    def _drop(self, number: int) -> None:
        """Its lines stay known, as one that only some ranks run is a likely cause."""
        dropped = self.rounds.pop(number)
        kept = self.rounds[max(each for each in self.rounds if each < number)].changes
        known = {change[:2] for change in kept}
        kept += [change._replace(result=None) for change in dropped.changes if change[:2] not in known]

    def note(self, change: Change) -> None:
        self.steps += change.kind == "step"
        if (current := self.rounds.get(self.count)) and len(current.changes) < _MOST_CHANGES:
            current.changes.append(change)


class WeightSample(NamedTuple):
    """The weights of a DDP model at one iteration of a monitored run."""

    group: Group
    model: int
    moment: tuple[int, int]  # how many forwards it has begun, and how many collectives its group
    site: Site
    weights: Mapping[str, tuple[tuple[int, ...], Digest]]  # with their shapes


@dataclass
class RankLog:
    """Sums up the events about replicas and batches. It is empty in a process that trains alone."""

    replicas: dict[Hashable, ReplicaLog] = field(default_factory=dict)
    batches: dict[Hashable, list[Batch]] = field(default_factory=lambda: defaultdict(list))  # by model
    rate_steps: dict[int | None, Counter[Site]] = field(default_factory=lambda: defaultdict(Counter))  # by optimizer
    exchanged: set[Leaf] = field(default_factory=set)  # by a collective of the script's own
    splits_model: bool = False  # ranks exchange the results of forwards, so they may each hold a part of it
    gathers: list[GatherGradient] = field(default_factory=list)
    samples: list[WeightSample] = field(default_factory=list)

    def observe(
        self, event: RoundBegun | ReplicasChanged | Jump | GatherGradient | Batch | RateStep | Exchange
    ) -> None:
        match event:
            case RoundBegun(values, is_start):
                for replica, (weight, gradient) in values.items():
                    log = self.replicas.setdefault(replica.key, ReplicaLog(replica, steps=replica.steps_before))
                    log.replica = replica
                    log.begin(weight, gradient, is_start=is_start)
            case ReplicasChanged(changes):
                for replica, change in changes.items():
                    if replica.key in self.replicas:
                        self.replicas[replica.key].note(change)
            case Jump():
                for log in self.replicas.values():
                    log.steps_before_jump = log.steps if log.steps_before_jump is None else log.steps_before_jump
            case GatherGradient():
                self.gathers.append(event)
            case Batch():
                self.batches[event.model].append(event)
            case RateStep(optimizer, site):
                self.rate_steps[optimizer.number][site] += 1
            case Exchange(_, leaves, is_in_forward):
                self.exchanged |= leaves
                self.splits_model |= is_in_forward

    def __bool__(self) -> bool:
        return bool(self.replicas or self.gathers or self.samples)
