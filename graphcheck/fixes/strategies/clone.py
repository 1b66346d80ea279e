"""Give the graph a tensor of its own, or give the write one."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from graphcheck import phrases
from graphcheck.analysis.overwrites import Conflict
from graphcheck.fixes import dataflow, layout
from graphcheck.fixes.edits import File, NotApplicable
from graphcheck.fixes.program import Edit, Program, frames
from graphcheck.trace import Span, StaleRead

_GUESSES = 3
_NO_TENSOR = re.compile(r"self|ctx|F|(torch|nn)(\.\w+)*|[A-Z]\w*[a-z]\w*")


def written_operand(program: Program, conflict: Conflict) -> tuple[File, ast.expr]:
    span = frames(conflict.write.site)[0]
    file = program.sources[span.file]
    match file.node_at(span):
        case ast.AugAssign(target) | (ast.Subscript() as target):
            pass
        case ast.Call(ast.Attribute(target, method)) if method == conflict.write.op and method.endswith("_"):
            pass
        case ast.Call(args=[target, *_]):
            pass
        case _:
            raise NotApplicable
    while isinstance(target, ast.Subscript):
        target = target.value
    return file, target


def clone_saved(program: Program, conflicts: Sequence[Conflict]) -> Iterator[Edit]:
    """Every line that saves the tensor gets a clone. The trace does not say of which operand, so there are guesses."""
    try:
        hints = {ast.unparse(written_operand(program, conflicts[0])[1]).rpartition(".")[2]}
    except NotApplicable:
        hints = set()
    reads = {read.saved_at.span: read for conflict in conflicts for read in conflict.reads}
    choices = [_operands(program, span, read, hints) for span, read in reads.items()]
    if not all(choices):
        return
    for guess in range(min(_GUESSES, max(map(len, choices)))):
        chosen = [operand for guesses in choices for operand in guesses[min(guess, len(guesses) - 1)]]
        names = phrases.listed(" ".join(file.code(node).split()) for file, node in chosen)
        splices = [splice for file, node in chosen for splice in layout.with_method(file, node, "clone")]
        yield Edit("clone", f"use a clone of {names}", tuple(splices))


def _operands(program: Program, span: Span, read: StaleRead, hints: set[str]) -> list[list[tuple[File, ast.expr]]]:
    """Guesses at what to clone, likeliest first."""
    file = program.sources[span.file]
    node = file.node_at(span)
    saves_its_result = read.made_at is not None and read.made_at.span == span
    result = [[node]] if saves_its_result and isinstance(node, ast.expr) else []
    match node:
        case ast.BinOp(left, _, right):
            operands = [left, right]
        case ast.AugAssign(value=value):
            operands = [value]
        case ast.Call(function, arguments, keywords):
            operands = [*arguments, *(keyword.value for keyword in keywords)]
            if isinstance(function, ast.Attribute) and not _NO_TENSOR.fullmatch(ast.unparse(function.value)):
                operands.append(function.value)
        case _:
            operands = []
    operands = [
        part for each in operands for part in (each.elts if isinstance(each, (ast.Tuple, ast.List)) else [each])
    ]
    operands = [each for each in operands if not isinstance(each, (ast.Constant, ast.Starred, ast.UnaryOp))]
    hints = hints | {read.name.rpartition(".")[2]} if read.name else hints
    likely = [each for each in operands if _mentions(file, each, hints)]
    if read.leaf and not likely:  # a layer saved its own weight, which is no operand of this line
        return []
    guesses = [*result, likely, *([each] for each in operands if each not in likely)]
    return [[(file, operand) for operand in guess] for guess in guesses if guess]


def _mentions(file: File, operand: ast.expr, hints: set[str]) -> bool:
    """Directly, or as a variable that was set to a part of it."""
    statement = file.statements_around(operand)[0]
    block = file.block_of(statement)
    definition = dataflow.feeding(block[: block.index(statement)], [dataflow.dotted(operand) or ""])[-1:]
    views = [each.value for each in definition if isinstance(each, ast.Assign) and not isinstance(each.value, ast.Call)]
    return any(name.rpartition(".")[2] in hints for node in (operand, *views) for name in dataflow.reads(node))


def clone_written(program: Program, conflicts: Sequence[Conflict]) -> Edit:
    """For writes with no out-of-place twin, such as slice assignment."""
    file, target = written_operand(program, conflicts[0])
    statement = file.statements_around(target)[0]
    if not isinstance(target, ast.Name) or target.id == "torch":
        raise NotApplicable
    if isinstance(statement, (ast.Assign, ast.Return)) and target in ast.walk(statement.value or statement):
        splices = layout.with_method(file, target, "clone")
    else:
        line = f"{layout.indent_of(file, statement)}{target.id} = {target.id}.clone()"
        splices = [layout.before(file, statement, [line])]
    return Edit("clone", f"write into a clone of {target.id}", tuple(splices))
