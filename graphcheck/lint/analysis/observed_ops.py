"""What the observers of single ops have told."""

from __future__ import annotations

from graphcheck.base.events import Observed, Site
from graphcheck.lint.analysis.counting import Counted, count


class ObservedOps:
    """Keeps, for each observer and each place in the user's code, the first facts and how often there were any."""

    def __init__(self) -> None:
        self._seen: dict[str, dict[object, Counted[Observed]]] = {}

    def observe(self, event: Observed) -> None:
        # Two networks may share one loss function, and the facts then differ in the lines that they name.
        named = tuple(value for value in event.facts.values() if isinstance(value, Site))
        count(self._seen.setdefault(event.observer, {}), (event.op, event.site, *named), event)

    def of(self, observer: str) -> list[Counted[Observed]]:
        """`observer` is the name of its file, such as "double_activation"."""
        if not observer.isidentifier():
            raise ValueError(f"{observer!r} is not the name of an observer's file")
        return list(self._seen.get(observer, {}).values())
