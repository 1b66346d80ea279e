"""A version of the program together with what a dry run saw of it: all that a strategy works from."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

from graphcheck import phrases
from graphcheck.analysis.history import Call
from graphcheck.analysis.overwrites import Conflict
from graphcheck.findings import Result
from graphcheck.fixes.edits import File, NotApplicable, Sources, Splice
from graphcheck.source import files
from graphcheck.trace import Backward, Leaves, Optimizer, Site, Step

_Call = TypeVar("_Call", bound=Call)

# What an edit claims, and so what has to be proved of it.
Claim = Literal["same", "redone", "detached-state", "detached-constant"]


@dataclass(frozen=True)
class Edit:
    kind: str  # as in `Fix.kind`
    summary: str
    splices: tuple[Splice, ...]
    claim: Claim = "same"
    consequence: str | None = None  # what the user must know before taking it
    shortcut: Edit | None = None  # the half of it that people are tempted to stop at


class CommonBlock(NamedTuple):
    """The block in which two calls part ways, with the statement of it that leads to each."""

    file: File
    block: list[ast.stmt]
    first: ast.stmt
    second: ast.stmt

    @property
    def in_order(self) -> bool:
        return self.block.index(self.first) < self.block.index(self.second)

    @property
    def stretch(self) -> list[ast.stmt]:
        return self.block[self.block.index(self.first) : self.block.index(self.second) + 1]


def union(groups: Iterable[Leaves]) -> Leaves:
    return frozenset().union(*groups)


def conflicts_of(result: Result) -> list[Conflict]:
    found = (conflict for finding in result.findings for conflict in finding.conflicts)
    return sorted(dict.fromkeys(found), key=lambda conflict: (conflict.write.clock, conflict.backward.clock))


def writer(conflict: Conflict) -> str:
    optimizer = conflict.write.optimizer
    return f"{optimizer.name}.step()" if optimizer else phrases.code(conflict.write.site.span)


def written(conflict: Conflict) -> Leaves:
    optimizer = conflict.write.optimizer
    return optimizer.parameters if optimizer else frozenset(read.leaf for read in conflict.reads if read.leaf)


def uses_new_weights(conflict: Conflict) -> bool:
    """Whether a forward between the write and the backward reads what was written."""
    calls = (call for call in (*conflict.between, conflict.backward) if isinstance(call, (Backward, Step)))
    return any(call.forwarded & written(conflict) for call in calls if call.site != conflict.write.site)


class Program:
    def __init__(self, sources: Sources, result: Result) -> None:
        self.sources, self.result = sources, result
        self.conflicts = conflicts_of(result)

    @cached_property
    def calls(self) -> list[Call]:
        late = [call for conflict in self.conflicts for call in (*conflict.between, conflict.backward)]
        return [*self.result.timeline, *late]

    def calls_in(self, file: File, statements: Iterable[ast.stmt], kind: type[_Call]) -> list[_Call]:
        statements = list(statements)
        of_kind = [call for call in self.calls if isinstance(call, kind)]
        return [call for call in of_kind if any(runs(file, statement, call.site) for statement in statements)]

    def trains_in(self, file: File, statements: Sequence[ast.stmt]) -> bool:
        """Whether they call backward or step."""
        calls = (call for call in self.calls if isinstance(call, (Backward, Step)))
        return any(runs(file, statement, call.site) for call in calls for statement in statements)

    def common_block(self, first: Site, second: Site) -> CommonBlock:
        pair = files.parting_frames(first, second)
        found = pair and self.sources[pair[0].file].common_block(*pair)
        if not pair or not found:
            raise NotApplicable
        return CommonBlock(self.sources[pair[0].file], *found)

    def fed_by(self, backward: Backward) -> list[Optimizer]:
        """One that never stepped may yet do so, with this gradient."""
        return [
            row.optimizer
            for row in self.result.training
            if backward.site in row.fed_by or (not row.steps and row.optimizer.parameters & backward.reaches)
        ]

    def applied(self, backward: Backward) -> Leaves:
        """The leaves whose gradient from this backward is used by a step."""
        if backward.inputs is not None:
            return backward.inputs
        return union(row.fed_by.get(backward.site, frozenset()) for row in self.result.training) or backward.reaches

    def needs_old_values(self, conflict: Conflict) -> bool:
        """False if the stale ops only lead to gradients that nothing uses."""
        return bool(union(read.leads_to for read in conflict.reads) & self.applied(conflict.backward))

    def stepped_at(self, site: Site) -> set[Optimizer]:
        return {call.optimizer for call in self.calls if isinstance(call, Step) and call.site == site}


def runs(file: File, statement: ast.stmt, site: Site | None) -> bool:
    if site is None or isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return False
    return any(file.covers(statement, frame) for frame in site.all_frames)


def forward_sites(conflict: Conflict) -> set[Site]:
    """Where the overwritten weights went into the graph, also in ops that did not have to save them."""
    layers = (layer for layer in conflict.backward.layers if layer.uses & written(conflict))
    early = {layer.site for layer in layers if layer.site and layer.clock < conflict.write.clock}
    return early | {read.saved_at for read in conflict.reads}
