"""A parameter that gets gradient and is in no optimizer may be trained by hand. Its values tell."""

from __future__ import annotations

from graphcheck.record import values
from graphcheck.record.notes import Mask, Notes
from graphcheck.trace import Strays


class StrayWatch:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self.changed: Mask = 0
        self._looks: dict[Mask, tuple[int | None, int]] = {}  # the first checksum, and how many steps have passed

    def look(self, strays: Mask) -> Strays | None:
        """Compares at ever longer intervals, as a checksum reads the whole tensor."""
        unchanged = changed = 0
        for note in self._notes.each(strays):
            first, looks = self._looks.get(note.bit, (None, 0))
            if (tensor := note()) is None:
                continue
            if not looks:
                first = values.checksum(tensor)
            elif looks < 8 or looks.bit_count() == 1:
                if first is not None and values.checksum(tensor) == first:
                    unchanged |= note.bit
                else:
                    changed |= note.bit
            self._looks[note.bit] = first, looks + 1
        self.changed |= changed
        return Strays(self._notes.leaves(unchanged), self._notes.leaves(changed)) if unchanged or changed else None

    def forget(self, bit: Mask) -> None:
        self.changed &= ~bit
        self._looks.pop(bit, None)
