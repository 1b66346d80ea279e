"""Move a step, or another write, to after the last backward that needs the old values."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from graphcheck import phrases
from graphcheck.analysis.overwrites import Conflict
from graphcheck.fixes import layout
from graphcheck.fixes.edits import File, NotApplicable, Splice
from graphcheck.fixes.program import CommonBlock, Edit, Program, runs, union, uses_new_weights, writer, written
from graphcheck.fixes.strategies import confine
from graphcheck.source import dataflow
from graphcheck.trace import Backward, GradientAccess, Leaves, Step

# Calls that finish a step: a scheduler's, a scaler's, weight clipping, a moving average.
_AFTERMATH = re.compile(r"step|.*update.*|(.*_)?ema(_.*)?|clamp_|clip_|lerp_|copy_|load_state_dict")


class Move(NamedTuple):
    splices: list[Splice]
    passed: list[Backward]  # those that would now add to the gradient before it is applied
    words: str


def move(program: Program, conflicts: Sequence[Conflict]) -> Move:
    """For the conflicts of one write."""
    write, changed = conflicts[0].write, union(map(written, conflicts))
    commons = {conflict: program.common_block(write.site, conflict.backward.site) for conflict in conflicts}
    last = max(conflicts, key=lambda conflict: commons[conflict].second.lineno)
    file, block, _, destination = common = commons[last]
    if not all(each.in_order for each in commons.values()):
        raise NotApplicable
    statements = list(dataflow.flattened(common.stretch[:-1]))
    own = next((statement for statement in statements if runs(file, statement, write.site)), None)
    if own is None or program.calls_in(file, [own], Backward):
        raise NotApplicable
    later = statements[statements.index(own) + 1 :]
    chosen = [own, *(aftermath(program, file, later, changed) if write.optimizer else _further_writes(file, own))]
    staying = [statement for statement in (*later, destination) if statement not in chosen]
    passed = [call for call in program.calls_in(file, staying, Backward) if call.reaches & changed]
    if write.optimizer:
        _check_gradient_survives(program, file, staying, changed)
        # In the trace, weight clipping or a moving average looks like a forward too.
        if uses_new_weights(last) and all(dataflow.called(each) & {"step", "zero_grad"} for each in chosen[1:]):
            raise NotApplicable
    _check_independent(file, common, chosen, staying)
    _check_no_jump(common.stretch)

    # One scaler must not change its scale between a backward and its step, so two of its updates become one.
    ahead = {ast.unparse(statement) for statement in dataflow.flattened(block[block.index(destination) :])}
    merged = [each for each in chosen if is_scaler_update(each) and ast.unparse(each) in ahead]
    if merged and program.calls_in(file, [destination], Step):
        raise NotApplicable
    lines = layout.lifted(file, block, [s for s in chosen if s not in merged], layout.indent_of(file, destination))
    splices = [*layout.removed(file, block, chosen), layout.after(file, destination, lines)]
    return Move(splices, passed, f"move {writer(last)} after {phrases.backward(last.backward.site)}")


def is_scaler_update(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(owner, "update"), [], [])):
            return "scal" in ast.unparse(owner).lower()
    return False


def aftermath(program: Program, file: File, statements: Sequence[ast.stmt], stepped: Leaves) -> list[ast.stmt]:
    """Of the statements after a step, those that have to stay after it."""
    found, is_adjacent = [], True
    for statement in statements:
        clears = union(call.leaves for call in program.calls_in(file, [statement], GradientAccess))
        if program.trains_in(file, [statement]):
            is_adjacent = False
        elif clears:
            found += [statement] if clears <= stepped else []
        elif not isinstance(statement, (ast.Assign, ast.AnnAssign)):
            names = dataflow.called(statement)
            if "step" in names or (is_adjacent and any(map(_AFTERMATH.fullmatch, names))):
                found.append(statement)
    return found


def _check_gradient_survives(program: Program, file: File, passed: Sequence[ast.stmt], stepped: Leaves) -> None:
    touched = [program.applied(call) for call in program.calls_in(file, passed, Backward) if call.accumulates]
    touched += [call.optimizer.parameters for call in program.calls_in(file, passed, Step)]
    touched += [call.leaves for call in program.calls_in(file, passed, GradientAccess)]
    if union(touched) & stepped:
        raise NotApplicable
    # A backward that has not run yet, as after a warm-up, could add to the gradient where no trial would see it.
    for statement in dataflow.flattened(passed):
        if "backward" in dataflow.called(statement) and not program.calls_in(file, [statement], Backward):
            raise NotApplicable


def _check_no_jump(statements: Sequence[ast.stmt]) -> None:
    """What is moved past a `continue` would be skipped, perhaps only long after the steps that a trial sees."""
    if any(isinstance(node, (ast.Continue, ast.Break, ast.Return)) for each in statements for node in ast.walk(each)):
        raise NotApplicable


def _further_writes(file: File, write: ast.stmt) -> list[ast.stmt]:
    """In-place calls that follow at once, as `add_` follows `mul_` in a moving average."""
    block = file.block_of(write)
    return list(takewhile(_writes_in_place, block[block.index(write) + 1 :]))


def _writes_in_place(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.AugAssign):
        return not isinstance(statement.target, ast.Name)
    names = dataflow.called(statement) - {"requires_grad_"}
    return isinstance(statement, (ast.Expr, ast.For)) and any(name.endswith("_") for name in names)


def _check_independent(file: File, common: CommonBlock, chosen: Sequence[ast.stmt], passed: Sequence[ast.stmt]) -> None:
    """A guard is tested again where its statement goes, and must come out the same."""
    around = {outer for statement in chosen for outer in file.statements_around(statement)}
    inside = {inner for statement in common.stretch for inner in ast.walk(statement)}
    tests = [outer.test for outer in around & inside if isinstance(outer, ast.If)]
    if any(dataflow.called(test) - {"len"} for test in tests if not _moves_whole(file, test, chosen)):
        raise NotApplicable
    needed = set().union(*map(dataflow.reads, [*chosen, *tests]))
    assignments = [statement for statement in chosen if isinstance(statement, (ast.Assign, ast.AnnAssign))]
    given = set().union(*map(dataflow.rebinds, assignments))
    if any(dataflow.writes(statement) & needed or dataflow.reads(statement) & given for statement in passed):
        raise NotApplicable


def _moves_whole(file: File, test: ast.expr, chosen: Sequence[ast.stmt]) -> bool:
    return all(statement in chosen for statement in dataflow.flattened(file.statements_around(test)[:1]))


def move_write(program: Program, conflicts: Sequence[Conflict]) -> Edit:
    by_site: dict[object, list[Conflict]] = {}
    for conflict in conflicts:
        by_site.setdefault(conflict.write.site, []).append(conflict)
    moves = [move(program, own) for own in by_site.values()]
    return Edit("reorder", moves[0].words, tuple(splice for each in moves for splice in each.splices))


def swap_updates(program: Program, conflicts: Sequence[Conflict]) -> Edit:
    """Where a helper does backward and step in one, only the order of its calls can change."""
    commons = [program.common_block(conflict.write.site, conflict.backward.site) for conflict in conflicts]
    file, block = commons[0][:2]
    early = list(dict.fromkeys(common.first for common in commons))
    if not all(p.block is block and p.in_order and program.calls_in(file, [p.first], Backward) for p in commons):
        raise NotApplicable
    last = max((common.second for common in commons), key=block.index)
    if any(common.second in early for common in commons):
        raise NotApplicable
    _check_no_jump(block[block.index(early[0]) : block.index(last) + 1])
    lines = layout.lifted(file, block, early, layout.indent_of(file, last))
    summary = f"make the update of line {early[0].lineno} after that of line {last.lineno}"
    return Edit("reorder", summary, (*layout.removed(file, block, early), layout.after(file, last, lines)))


def split_loop(program: Program, conflicts: Sequence[Conflict]) -> Edit:
    """A loop over optimizers becomes two: every backward, then every step."""
    file, block, step, _ = common = program.common_block(conflicts[0].write.site, conflicts[0].backward.site)
    loop = file.parents[step]
    groups = [optimizer.parameters for optimizer in program.stepped_at(conflicts[0].write.site)]
    stepped = union(groups)
    if common.in_order or not isinstance(loop, ast.For) or len(groups) < 2 or len(stepped) < sum(map(len, groups)):
        raise NotApplicable
    _check_no_jump(block)
    chosen = [step, *aftermath(program, file, block[block.index(step) + 1 :], stepped)]
    backwards = program.calls_in(file, block, Backward)
    header = layout.indent_of(file, loop) + _second_header(file, loop, set().union(*map(dataflow.reads, chosen)))
    lines = [header, *layout.lifted(file, block, chosen, layout.indent_of(file, step))]
    splices = (*layout.removed(file, block, chosen), layout.after(file, loop, lines))
    summary = "step in a second loop, after the last backward"
    return Edit(
        "reorder",
        ", and ".join([summary, *confine.words(backwards)]),
        (*splices, *confine.confine(program, backwards)),
        shortcut=Edit("reorder", f"{summary}, and change nothing else", splices),
    )


def _second_header(file: File, loop: ast.For, needed: set[str]) -> str:
    """The head of a loop over the same things, without what it zips in and no longer needs."""
    target, items = loop.target, loop.iter
    match target, items:
        case ast.Tuple(names), ast.Call(ast.Name("zip"), columns) if len(names) == len(columns):
            used = [pair for pair in zip(names, columns, strict=True) if dataflow.writes(pair[0]) & needed]
            target, items = used[0] if len(used) == 1 else (target, items)
    if dataflow.called(items) - {"zip", "enumerate", "range", "len", "items", "keys", "values", "reversed"}:
        raise NotApplicable
    return f"for {file.code(target)} in {file.code(items)}:"
