"""The facts about the model and its loss that still stand."""

from __future__ import annotations

from typing import TypeVar

from graphcheck.base.events import Evidence, Withdrawn

_Kind = TypeVar("_Kind", bound=Evidence)


class GatheredEvidence:
    """Keeps the first `Evidence` of each key, until it is withdrawn."""

    def __init__(self) -> None:
        self._standing: dict[object, Evidence] = {}

    def observe(self, event: Evidence | Withdrawn) -> None:
        if isinstance(event, Evidence):
            self._standing.setdefault(event.key, event)
        else:
            self._standing.pop(event.evidence.key, None)

    def of(self, kind: type[_Kind]) -> list[_Kind]:
        return [each for each in self._standing.values() if isinstance(each, kind)]
