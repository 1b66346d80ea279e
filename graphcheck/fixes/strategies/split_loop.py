"""Turn a loop over optimizers into two: every backward, then every step."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from graphcheck.base.events import Backward, all_of
from graphcheck.fixes import layout
from graphcheck.fixes.edits import File, NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.fixes.strategies import _backward_inputs, _move
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.lint.analysis.remedies import Remedy
from graphcheck.source import dataflow
from graphcheck.source.project import called

REMEDIES = (Remedy.MOVE_STEP,)


def propose(program: Program, conflicts: Sequence[Conflict]) -> Iterator[Edit]:
    file, block, step, _ = common = program.common_block(conflicts[0].write.site, conflicts[0].backward.site)
    loop = file.parents[step]
    groups = [optimizer.parameters for optimizer in program.stepped_at(conflicts[0].write.site)]
    stepped = all_of(groups)
    if common.in_order or not isinstance(loop, ast.For) or len(groups) < 2 or len(stepped) < sum(map(len, groups)):
        raise NotApplicable
    _move.check_no_jump(block)
    chosen = [step, *_move.tied_to_step(program, file, block[block.index(step) + 1 :], stepped)]
    staying = [statement for statement in block if statement not in chosen]
    if program.read_in(file, staying) & stepped:  # a later turn would compute with the old weights
        raise NotApplicable
    backwards = program.calls_in(file, block, Backward)
    header = layout.indent_of(file, loop) + _second_header(file, loop, set().union(*map(dataflow.reads, chosen)))
    lines = [header, *layout.lifted(file, block, chosen, layout.indent_of(file, step))]
    splices = (*layout.removed(file, block, chosen), layout.after(file, loop, lines))
    summary = "step in a second loop, after the last backward"
    yield Edit(
        ", and ".join([summary, *_backward_inputs.words(backwards)]),
        (*splices, *_backward_inputs.restrict(program, backwards)),
        crossed=program.crossed(file, staying),
        shortcut=Edit(f"{summary}, and change nothing else", splices, remedies=REMEDIES),
        remedies=REMEDIES,
    )


def _second_header(file: File, loop: ast.For, needed: set[str]) -> str:
    """The head of a loop over the same things, without what it zips in and no longer needs."""
    target = loop.target
    items = loop.iter
    match target, items:
        case ast.Tuple(names), ast.Call(ast.Name("zip"), columns) if len(names) == len(columns):
            used = [pair for pair in zip(names, columns, strict=True) if dataflow.writes(pair[0]) & needed]
            target, items = used[0] if len(used) == 1 else (target, items)
    if called(items) - {"zip", "enumerate", "range", "len", "items", "keys", "values", "reversed"}:
        raise NotApplicable
    return f"for {file.code(target)} in {file.code(items)}:"
