"""Which backward calls a `.grad` comes from, where the program or a library has set it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from graphcheck.base.events import Backward, GradientHandedOn, Leaf, Leaves, Site

_MOST_CALLS = 64

_Calls: TypeAlias = dict[tuple[Site, int], tuple[Backward, set[Leaf]]]  # by the line and the kind of loss


class HandSetSources:
    """Keeps the calls whose gradient the program has taken, until a step applies what it made of them."""

    def __init__(self) -> None:
        self._grad_calls: dict[Site, Backward] = {}
        self._handed_on: _Calls = {}
        self._taken: _Calls = {}
        self._unsharded: _Calls = {}

    def differentiated(self, call: Backward) -> None:
        if call.site in self._grad_calls or len(self._grad_calls) < _MOST_CALLS:
            self._grad_calls[call.site] = call

    def handed_on(self, event: GradientHandedOn) -> None:
        if call := self._grad_calls.get(event.call):
            _add(self._handed_on, call, event.leaves & call.reaches)

    def taken(self, calls: Iterable[Backward], leaves: Leaves) -> None:
        """Their gradient was replaced, as Opacus does; or was read and then cleared, as in gradient surgery."""
        for call in calls:
            _add(self._taken, call, leaves)

    def reached_unsharded(self, call: Backward) -> None:
        """FSDP2 runs the forward on whole copies, which have the names of the shards that it sets `.grad` of."""
        _add(self._unsharded, call, call.reaches if call.inputs is None else call.reaches & call.inputs)

    def cleared(self, cleared: Leaves) -> None:
        """FSDP2 itself clears the copies, when it has passed their gradient to the shards."""
        if self._unsharded:
            copies = self._copies_of(cleared) - cleared
            for _, leaves in self._unsharded.values():
                leaves -= copies

    def _copies_of(self, shards: Leaves) -> Leaves:
        names = {leaf.name for leaf in shards} - {None}
        return frozenset(leaf for _, leaves in self._unsharded.values() for leaf in leaves if leaf.name in names)

    def applied(self, set_by_hand: Leaves, parameters: Leaves) -> list[tuple[Backward, Leaves]]:
        """At a step of these parameters. What `autograd.grad` gave is known for sure, and so comes first."""
        if not (self._handed_on or self._unsharded or self._taken):
            return []
        found = list(_take(self._handed_on, set_by_hand, parameters))
        unexplained = set_by_hand.difference(*(leaves for _, leaves in found))
        if self._unsharded:
            found += _take(self._unsharded, self._copies_of(set_by_hand), self._copies_of(parameters))
        return [*found, *_take(self._taken, unexplained, parameters)]


def _add(calls: _Calls, call: Backward, leaves: Leaves) -> None:
    key = call.site, id(call.loss)
    if key in calls or len(calls) < _MOST_CALLS:
        calls.setdefault(key, (call, set()))[1].update(leaf for leaf in leaves if leaf.is_parameter)


def _take(calls: _Calls, wanted: Leaves, parameters: Leaves) -> Iterator[tuple[Backward, Leaves]]:
    for key, (call, leaves) in list(calls.items()):
        if applied := wanted & leaves:
            yield call, applied
        leaves -= parameters
        if not leaves:
            del calls[key]
