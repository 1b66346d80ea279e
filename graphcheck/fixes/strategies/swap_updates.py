"""Where a helper does backward and step in one, change the order of its calls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphcheck.analysis.overwrites import Conflict
from graphcheck.analysis.remedies import Remedy
from graphcheck.fixes import layout
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.fixes.strategies import _move
from graphcheck.trace import Backward

REMEDIES = (Remedy.MOVE_STEP,)


def propose(program: Program, conflicts: Sequence[Conflict]) -> Iterator[Edit]:
    commons = [program.common_block(conflict.write.site, conflict.backward.site) for conflict in conflicts]
    file, block = commons[0][:2]
    early = list(dict.fromkeys(common.first for common in commons))
    if not all(p.block is block and p.in_order and program.calls_in(file, [p.first], Backward) for p in commons):
        raise NotApplicable
    last = max((common.second for common in commons), key=block.index)
    if any(common.second in early for common in commons):
        raise NotApplicable
    _move.check_no_jump(block[block.index(early[0]) : block.index(last) + 1])
    lines = layout.lifted(file, block, early, layout.indent_of(file, last))
    summary = f"make the update of line {early[0].lineno} after that of line {last.lineno}"
    yield Edit(REMEDIES, summary, (*layout.removed(file, block, early), layout.after(file, last, lines)))
