"""Where the copies of a weight on two ranks first differ, and why."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from graphcheck.base.events import SAMPLED, Change, Digest, Replica
from graphcheck.lint.analysis.rank_log import ReplicaLog, Round

_ROUNDING = 1e-5  # of the largest element. Unlike devices may differ by that much after the same step.
_LEFT_OVER = 0.01  # of a move that was taken back by subtracting it


class Cause(Enum):
    """What first differed between the ranks."""

    START = auto()
    WRITE = auto()  # to the weight
    GRADIENT = auto()  # an edit after the averaging
    SETTINGS = auto()  # of the optimizer
    STEP = auto()  # it was left out, or had another state
    NOT_AVERAGED = auto()
    UNSEEN = auto()


class Difference(NamedTuple):
    """One element that differs."""

    position: tuple[int, ...]
    values: tuple[float, float]


class Divergence(NamedTuple):
    """Two ranks' copies of one replica differ, and have not become equal again."""

    replica: Replica
    ranks: tuple[int, int]
    cause: Cause
    changes: tuple[Change | None, Change | None]  # the blamed one on each rank; None where that rank made none
    steps: range  # in or after one of these it began; 0 is before any
    difference: Difference | None  # None where it lies between the sampled elements
    is_after_jump: bool = False


def among(copies: Mapping[int, ReplicaLog]) -> Iterator[Divergence]:
    """For the logs of one replica, in the order of their ranks. Each is compared with that of the lowest."""
    (lowest, reference), *others = copies.items()
    jumped_at = reference.steps_before_jump
    for rank, log in others:
        if found := _between(reference, log, (lowest, rank)):
            yield found._replace(is_after_jump=jumped_at is not None and found.steps[-1] > jumped_at)


def _between(one: ReplicaLog, other: ReplicaLog, ranks: tuple[int, int]) -> Divergence | None:
    replica = one.replica
    pairs = {number: (each, other.rounds[number]) for number, each in one.rounds.items() if number in other.rounds}
    pairs = {number: pair for number, pair in pairs.items() if pair[0].weight and pair[1].weight}
    if pairs and not any(map(_after_step, pairs[max(pairs)])):  # what it shows may yet be undone before the step
        del pairs[max(pairs)]
    equal = max((number for number, (a, b) in pairs.items() if a.weight == b.weight or _is_undone(a, b)), default=None)
    unequal = [number for number in pairs if number and (equal is None or number > equal)]
    if not unequal:
        return None
    latest = pairs[unequal[-1]]
    before = None if equal is None else pairs[equal]
    difference = difference_of(replica.leaf.shape, latest[0].weight, latest[1].weight)
    start = before[0].steps_before if before else 0
    is_next = equal is None or unequal[0] == equal + 1
    steps = range(start + 1, max(start + 2, 0 if is_next else pairs[unequal[0]][0].steps_before + 1))
    # Equal gradients also prove that the ranks have counted their rounds alike.
    if not any(_share_gradient(replica, *pairs[number]) for number in unequal):
        is_due = replica.averaged_by == "nothing" or (replica.averaged_by == "DDP" and 0 in pairs)
        if is_due and one.steps and other.steps and difference and _has_moved(one) and _has_moved(other):
            conversions = (each for log in one.rounds.values() for each in log.changes if each.kind == "conversion")
            return Divergence(replica, ranks, Cause.NOT_AVERAGED, (next(conversions, None), None), steps, difference)
        return None
    if before is None:
        is_shard = replica.averaged_by == "nothing"  # such as the bias of a layer whose results are added up
        return None if is_shard else Divergence(replica, ranks, Cause.START, (None, None), range(1), difference)
    cause, changes = _cause(*before)
    is_alike = changes[0] and changes[1] and changes[0].site == changes[1].site and cause is not Cause.SETTINGS
    if (is_alike or cause is Cause.UNSEEN) and not exceeds_rounding(latest[0].weight, latest[1].weight):
        return None
    if cause is Cause.WRITE and is_next:
        rank = 0 if changes[0] else 1
        earlier = before[rank].changes[: before[rank].changes.index(changes[rank])]  # type: ignore[arg-type]
        done = start + sum(change.kind == "step" for change in earlier)
        steps = range(done, done + 1)
    return Divergence(replica, ranks, cause, changes, steps, difference)


def _after_step(each: Round) -> Digest | None:
    return next((change.result for change in reversed(each.changes) if change.kind == "step"), None)


def _is_undone(one: Round, other: Round) -> bool:
    """SAM and weight noise move each rank's weights for one backward, and put them back before the step."""
    first, second = _after_step(one), _after_step(other)
    if first is None or second is None:
        return False
    return first == second or _distance(first, second) < _LEFT_OVER * _distance(one.weight, other.weight)


def _distance(one: Digest | None, other: Digest | None) -> float:
    return max(abs(a - b) for a, b in zip(one.sample, other.sample, strict=False)) if one and other else 0.0


def _has_moved(log: ReplicaLog) -> bool:
    return len({each.weight for each in log.rounds.values()}) > 1


def _share_gradient(replica: Replica, one: Round, other: Round) -> bool:
    if replica.averaged_by != "the script":
        return one.gradient == other.gradient
    results = [{change.result for change in each.changes if change.kind == "gradient"} for each in (one, other)]
    return any(each and each.checksum for each in results[0] & results[1])


def _cause(one: Round, other: Round) -> tuple[Cause, tuple[Change | None, Change | None]]:
    """In a round that the ranks began with equal weights."""
    rounds = one, other
    changes = _first_unlike([(each.weight, [c for c in each.changes if c.kind != "gradient"]) for each in rounds])
    first, second = changes
    if first is None or second is None or (first.kind, second.kind) != ("step", "step"):
        blamed = first or second
        if blamed is None:
            return _by_lines(one, other)
        return Cause.STEP if blamed.kind == "step" else Cause.WRITE, changes
    edits = [
        (each.gradient, [change for change in each.changes[: each.changes.index(step)] if change.kind == "gradient"])
        for each, step in zip(rounds, (first, second), strict=True)
    ]
    if any(edited := _first_unlike(edits)):
        return (Cause.GRADIENT, edited) if any(each and each.site for each in edited) else (Cause.UNSEEN, changes)
    return Cause.STEP if first.settings == second.settings else Cause.SETTINGS, changes


def _first_unlike(histories: Sequence[tuple[Digest | None, list[Change]]]) -> tuple[Change | None, Change | None]:
    """The change on each rank after the last value that both had. If they are by different lines, only the odd one."""
    made = [[change for change in changes if change.result] for _, changes in histories]
    states = [[start, *(each.result for each in changes)] for (start, _), changes in zip(histories, made, strict=True)]
    common = next((state for state in reversed(states[0]) if state in states[1]), None)
    after = [max((index for index, state in enumerate(each) if state == common), default=0) for each in states]
    first, second = (next(iter(changes[index:]), None) for changes, index in zip(made, after, strict=True))
    if first and second and first.site != second.site:
        if any(change.site == first.site for change in made[1]):
            return None, second
        if any(change.site == second.site for change in made[0]):
            return first, None
    return first, second


def _by_lines(one: Round, other: Round) -> tuple[Cause, tuple[Change | None, Change | None]]:
    """For the rounds whose values were not kept."""
    odd = [
        next((change for change in own.changes if all(change[:2] != each[:2] for each in theirs.changes)), None)
        for own, theirs in ((one, other), (other, one))
    ]
    if blamed := odd[0] or odd[1]:
        cause = {"gradient": Cause.GRADIENT, "step": Cause.STEP}.get(blamed.kind, Cause.WRITE)
        return cause, (blamed, None) if odd[0] else (None, blamed)
    return Cause.UNSEEN, (next((change for change in one.changes if change.kind == "step"), None),) * 2


def difference_of(shape: tuple[int, ...], one: Digest | None, other: Digest | None) -> Difference | None:
    """The sampled element that differs most."""
    pairs = list(zip(one.sample, other.sample, strict=False)) if one and other else []
    unlike = [index for index, (a, b) in enumerate(pairs) if a != b]
    if not unlike:
        return None
    chosen = max(unlike, key=lambda index: abs(pairs[index][0] - pairs[index][1]))
    position = chosen * max(math.prod(shape) // SAMPLED, 1)
    index = tuple(position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
    return Difference(index, pairs[chosen])


def exceeds_rounding(one: Digest | None, other: Digest | None) -> bool:
    largest = max(
        (abs(value) for each in (one, other) if each for value in each.sample if math.isfinite(value)), default=0
    )
    return _distance(one, other) > _ROUNDING * largest
