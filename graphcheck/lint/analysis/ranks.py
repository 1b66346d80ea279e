"""The logs of all ranks together, for the rules that compare them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from graphcheck.base.events import RankState
from graphcheck.lint.analysis.divergence import Divergence, among
from graphcheck.lint.analysis.rank_log import RankLog, ReplicaLog


@dataclass(frozen=True)
class Ranks:
    """What the parent has of each rank on this machine."""

    logs: Mapping[int, RankLog]
    states: Mapping[int, RankState] = field(default_factory=dict)
    has_crashed: bool = False

    def copies(self) -> list[dict[int, ReplicaLog]]:
        """For each replica that several ranks have told of, their logs of it."""
        found: dict[Hashable, dict[int, ReplicaLog]] = defaultdict(dict)
        for rank, log in sorted(self.logs.items()):
            for key, replica_log in log.replicas.items():
                found[key][rank] = replica_log
        return [logs for logs in found.values() if len(logs) > 1]

    @cached_property
    def divergences(self) -> list[Divergence]:
        found: list[Divergence] = []
        for copies in self.copies():
            lowest = min(copies)
            replica = copies[lowest].replica
            if replica.averaged_by != "nothing" or replica.leaf not in self.logs[lowest].exchanged:
                found += among(copies)
        return found
