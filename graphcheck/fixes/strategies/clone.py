"""Give the graph a tensor of its own, or give the write one."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from graphcheck import phrases
from graphcheck.analysis.overwrites import Conflict
from graphcheck.fixes import layout
from graphcheck.fixes.edits import File, NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.source import dataflow
from graphcheck.trace import StaleRead

_GUESSES = 3
_NO_TENSOR = re.compile(r"self|ctx|F|(torch|nn)(\.\w+)*|[A-Z]\w*[a-z]\w*")


def written_operand(program: Program, conflict: Conflict) -> tuple[File, ast.expr]:
    span = conflict.write.site.all_frames[0]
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


def writes_own_variable(program: Program, conflict: Conflict) -> bool:
    """Whether the written tensor was made by a call in the function that writes it."""
    try:
        file, target = written_operand(program, conflict)
    except NotApplicable:
        return False
    scope = file.parents[file.statements_around(target)[-1]]
    made = (node for node in ast.walk(scope) if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call))
    return isinstance(target, ast.Name) and any(target.id in dataflow.rebinds(node) for node in made)


def clone_saved(program: Program, conflicts: Sequence[Conflict]) -> Iterator[Edit]:
    """Every line that saves the tensor gets a clone. The trace does not say of which operand, so there are guesses."""
    try:
        hints = {ast.unparse(written_operand(program, conflicts[0])[1]).rpartition(".")[2]}
    except NotApplicable:
        hints = set()
    reads = {read.saved_at: read for conflict in conflicts for read in conflict.reads}
    choices = [_guesses(program, read, hints) for read in reads.values()]
    if not all(choices):
        return
    for guess in range(min(_GUESSES, max(map(len, choices)))):
        chosen = [operand for guesses in choices for operand in guesses[min(guess, len(guesses) - 1)]]
        names = phrases.listed(" ".join(file.code(node).split()) for file, node in chosen)
        splices = [splice for file, node in chosen for splice in layout.with_method(file, node, "clone")]
        yield Edit("clone", f"use a clone of {names}", tuple(splices))


def _guesses(program: Program, read: StaleRead, hints: set[str]) -> list[list[tuple[File, ast.expr]]]:
    """At what to clone, likeliest first: a result, operands by the tensor's name on any level, other operands."""
    hints = hints | {read.name.rpartition(".")[2]} if read.name else hints
    levels = [(file := program.sources[span.file], file.node_at(span)) for span in read.saved_at.frames]
    named = [[(file, each) for each in _operands(node) if _mentions(file, each, hints)] for file, node in levels]
    file, node = levels[0]
    guesses = [*filter(None, named)][:1]
    if read.made_at and read.made_at.span == read.saved_at.span and isinstance(node, ast.expr):
        guesses.insert(0, [(file, node)])
    if not read.leaf:  # otherwise a layer may have saved its own weight, which is no operand of this line
        guesses += [[(file, each)] for each in _operands(node) if (file, each) not in named[0]]
    return guesses


def _operands(node: ast.AST) -> list[ast.expr]:
    found: list[ast.expr] = []
    match node:
        case ast.BinOp(left, _, right):
            found = [left, right]
        case ast.AugAssign(value=value) | ast.Subscript(slice=value):
            found = [value]
        case ast.Call(function, arguments, keywords):
            found = [*arguments, *(keyword.value for keyword in keywords)]
            if isinstance(function, ast.Attribute) and not _NO_TENSOR.fullmatch(ast.unparse(function.value)):
                found.append(function.value)
    found = [part for each in found for part in (each.elts if isinstance(each, (ast.Tuple, ast.List)) else [each])]
    return [each for each in found if not isinstance(each, (ast.Constant, ast.Starred, ast.UnaryOp, ast.Slice))]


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
