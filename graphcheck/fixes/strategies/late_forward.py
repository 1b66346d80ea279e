"""Move a forward for the next iteration from before the step to after it."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from graphcheck.base.events import Site, all_of
from graphcheck.fixes import layout
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import CommonBlock, Edit, Program, forward_sites, running_any
from graphcheck.fixes.strategies import _move
from graphcheck.lint import phrases
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.lint.analysis.remedies import Remedy
from graphcheck.source import dataflow

REMEDIES = (Remedy.MOVE_FORWARD,)


def propose(program: Program, conflicts: Sequence[Conflict]) -> Iterator[Edit]:
    write = conflicts[0].write
    sites = forward_sites(conflicts)
    commons = [common for site in sites if (common := _before_step(program, site, conflicts[0]))]
    if not commons:
        raise NotApplicable
    file, block, _, stepping = max(commons, key=lambda common: common.second.lineno)
    ahead = block[: block.index(stepping)]
    origins = running_any(file, ahead, sites)
    chosen = dataflow.following_from(ahead, origins)
    if not chosen or program.trains_in(file, chosen):
        raise NotApplicable
    passed = [each for each in block[block.index(chosen[0]) : block.index(stepping) + 1] if each not in chosen]
    given, needed = (set().union(*map(names, chosen)) for names in (dataflow.writes, dataflow.reads))
    if given & dataflow.inherited(passed) or needed & set().union(*map(dataflow.writes, passed)):
        raise NotApplicable
    _move.check_no_jump([*chosen, *passed])
    stepped = all_of(conflict.written for conflict in conflicts)
    last = [stepping, *_move.tied_to_step(program, file, block[block.index(stepping) + 1 :][:2], stepped)][-1]
    lines = layout.lifted(file, block, chosen, layout.indent_of(file, stepping))
    names = phrases.listed(sorted(given))
    yield Edit(
        f"compute {names} after {phrases.write(write)}",
        (*layout.removed(file, block, chosen), layout.after(file, last, lines)),
        "redone",
        f"the values of {names} now come from {phrases.networks(stepped)} after the update, not before it",
        crossed=program.crossed(file, passed),
        remedies=REMEDIES,
    )


def _before_step(program: Program, forward: Site, conflict: Conflict) -> CommonBlock | None:
    """If both stand in the body of one loop."""
    try:
        common = program.common_block(forward, conflict.write.site)
    except NotApplicable:
        return None
    is_in_loop = isinstance(common.file.parents[common.first], (ast.For, ast.While))
    return common if common.in_order and is_in_loop else None
