"""Move a write after the last backward that needs the old values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphcheck.fixes.program import Edit, Program, grouped
from graphcheck.fixes.strategies import _move
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.lint.analysis.remedies import Remedy

REMEDIES = (Remedy.MOVE_WRITE,)


def propose(program: Program, conflicts: Sequence[Conflict]) -> Iterator[Edit]:
    moves = [_move.move(program, own) for own in grouped(conflicts, lambda conflict: conflict.write.site)]
    splices = tuple(splice for each in moves for splice in each.splices)
    yield Edit(
        moves[0].words, splices, crossed=tuple(line for each in moves for line in each.crossed), remedies=REMEDIES
    )
