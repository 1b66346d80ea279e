"""Whether the ranks have stopped making the same collectives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from graphcheck.base.events import Collective, Group, RankState, Site


class RankActivity(NamedTuple):
    """What one rank does at the point where the ranks part."""

    collective: Collective | None  # None: it has finished, or waits in something else
    site: Site | None
    has_finished: bool = False


def mismatch(states: Mapping[int, RankState], *, has_crashed: bool) -> dict[int, RankActivity] | None:
    """By rank. It takes a crash or a rank that stands still, and a rank that is merely slow is no reason."""
    if not has_crashed and all(state.status not in ("stalled", "waiting") for state in states.values()):
        return None
    names = dict.fromkeys(name for state in states.values() for name in state.groups)
    for name in names:
        for activities in _by_number(states, name, has_crashed):
            if _are_unlike(activities):
                return activities
    return _deadlock(states)


def _by_number(
    states: Mapping[int, RankState], name: tuple[str, Group], has_crashed: bool
) -> Iterator[dict[int, RankActivity]]:
    members = {rank: state for rank, state in sorted(states.items()) if name in state.groups}
    for number in sorted({number for state in members.values() for number in state.groups[name].latest}):
        activities = {}
        for rank, state in members.items():
            count, latest = state.groups[name]
            if number in latest:
                activities[rank] = RankActivity(latest[number], latest[number].site)
            elif number == count + 1 and state.status == "finished":
                activities[rank] = RankActivity(None, state.site, has_finished=True)
            elif number == count + 1 and has_crashed and state.inside and _is_ddps_group(state, name):
                activities[rank] = RankActivity(state.inside, state.inside.site)  # it was aborted before it could tell
        yield activities


def _is_ddps_group(state: RankState, name: tuple[str, Group]) -> bool:
    """Whether the backward or the forward that this rank is in was going to make a collective there."""
    return any(each.maker == "DDP" for each in state.groups[name].latest.values()) and len(state.groups) == 1


def _are_unlike(activities: Mapping[int, RankActivity]) -> bool:
    made = [activity.collective for activity in activities.values() if activity.collective]
    if made and len(made) < len(activities):
        return True
    by_ddp = [each for each in made if each.maker == "DDP"]
    # A backward may make any collective, and under `Join` torch answers those of DDP from Python.
    if any(each.in_backward for each in by_ddp):
        made = [each for each in made if each.maker == "DDP" or not each.in_backward]
    if by_ddp and any(each.maker == "script" for each in made):
        return True
    return len({each.kind for each in made} - {None}) > 1 or len({each.sizes for each in made} - {()}) > 1


def _deadlock(states: Mapping[int, RankState]) -> dict[int, RankActivity] | None:
    """All ranks wait, in different groups or for each other's messages."""
    waiting = [state for state in states.values() if state.status == "waiting"]
    if not waiting or len(waiting) + sum(each.status == "finished" for each in states.values()) < waiting[0].world_size:
        return None
    counts: dict[object, set[int]] = {}
    for state in states.values():
        for name, collectives in state.groups.items():
            counts.setdefault(name, set()).add(collectives.begun)
    last = [made for state in waiting for each in state.groups.values() if (made := each.latest.get(each.begun))]
    is_in_collective = all(any(made.site == state.site for made in last) for state in waiting)
    if is_in_collective and all(len(each) == 1 for each in counts.values()):  # one that takes long
        return None
    return {rank: RankActivity(None, state.site, state.status == "finished") for rank, state in sorted(states.items())}
