"""A backward's reads of overwritten tensors, gathered into conflicts between one write and one backward."""

from __future__ import annotations

from dataclasses import dataclass, field

from graphcheck.base.events import Backward, BackwardEnd, Leaves, SavedVia, Site, StaleRead, Step, Write, all_of
from graphcheck.lint.analysis.history import Call, History

_MAX_READS = 4096


@dataclass(eq=False)
class Conflict:
    """One call stack's write, and one call stack's backward that needed the old values."""

    write: Write
    backward: Backward
    saved_via: SavedVia
    between: tuple[Call, ...] = ()  # what ran after the write and before the backward
    repeats: bool = False  # this backward's line has run before, since the tensor was saved
    reads: list[StaleRead] = field(default_factory=list)  # one for each tensor and line that saved it
    count: int = 0

    @property
    def written(self) -> Leaves:
        optimizer = self.write.optimizer
        return optimizer.parameters if optimizer else frozenset(read.leaf for read in self.reads if read.leaf)

    @property
    def forwarded_after_write(self) -> Leaves:
        """What was written, and is read by a forward between the write and the backward."""
        calls = (call for call in (*self.between, self.backward) if isinstance(call, (Backward, Step)))
        return self.written & all_of(call.forwarded for call in calls if call.site != self.write.site)


class Overwrites:
    """Collects the reads of overwritten tensors into one `Conflict` for each pair of write and backward."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.conflicts: dict[tuple[Site, Site, SavedVia], Conflict] = {}
        self._seen: set[object] = set()
        self._last_run: dict[Site, int] = {}

    def observe(self, event: BackwardEnd) -> None:
        backward = event.backward
        hurt = {}
        for read in event.stale_reads:
            saved_via = read.saved_via if read.saved_via in ("recompute", "autocast") else "saved"
            key = read.write.site, backward.site, saved_via
            if key not in self.conflicts:
                self.conflicts[key] = Conflict(read.write, backward, saved_via)
            conflict = hurt[key] = self.conflicts[key]
            if not conflict.count:
                conflict.repeats |= self._last_run.get(backward.site, -1) > read.saved_clock
            identity = key, read.leaf or read.name, read.saved_at, read.node
            if identity not in self._seen and len(conflict.reads) < _MAX_READS:
                self._seen.add(identity)
                conflict.reads.append(read)
        for conflict in hurt.values():
            if not conflict.count:
                conflict.between = self._between(conflict.write, backward)
            conflict.count += 1
        self._last_run[backward.site] = backward.clock

    def _between(self, write: Write, backward: Backward) -> tuple[Call, ...]:
        calls: list[Call] = []
        for call in reversed(self._history.recent):
            clock = call.clock if isinstance(call, (Backward, Step)) else None
            if clock is not None and clock <= write.clock:
                break
            if clock is None or clock < backward.clock:
                calls.insert(0, call)
        # A step with a closure is counted when it ends, which is after its write.
        own = next((call for call in calls if isinstance(call, Step)), None)
        is_own = write.op != "step" and own is not None and (own.optimizer, own.site) == (write.optimizer, write.site)
        return tuple(call for call in calls if not (is_own and call is own))
