"""Give the graph a clone of the tensor that is overwritten."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from graphcheck.base.events import StaleRead
from graphcheck.fixes import layout
from graphcheck.fixes.edits import File, NotApplicable, Splice, last_line
from graphcheck.fixes.program import Edit, Program
from graphcheck.fixes.strategies import _copying
from graphcheck.lint import phrases
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.lint.analysis.remedies import Remedy
from graphcheck.source import aliases, dataflow, files, writes
from graphcheck.source.project import last_name
from graphcheck.source.syntax import has_private_name, is_imported

REMEDIES = (Remedy.CLONE_SAVED,)

_GUESSES = 3


def propose(program: Program, conflicts: Sequence[Conflict]) -> Iterator[Edit]:
    """Every line that saves the tensor gets a clone. The run does not say of which operand, so there are guesses."""
    try:
        _, written = program.written_operand(conflicts[0])
    except NotApplicable:
        written = None
    hints = {ast.unparse(written).rpartition(".")[2]} if written else set()
    reads = {read.saved_at: read for conflict in conflicts for read in conflict.reads}
    choices = [_guesses(program, read, hints) for read in reads.values()]
    if not all(choices):
        return
    for guess in range(min(_GUESSES, max(map(len, choices)))):
        chosen = [operand for guesses in choices for operand in guesses[min(guess, len(guesses) - 1)]]
        if any(_is_cloned(file, node) or has_private_name(node) for file, node in chosen):
            continue
        if any(_is_written_by_its_call(program, file, node, conflicts) for file, node in chosen):
            continue
        names = phrases.listed(" ".join(file.code(node).split()) for file, node in chosen)
        splices = [splice for file, node in chosen for splice in _cloned(file, node)]
        yield Edit(f"use a clone of {names}", tuple(splices), remedies=REMEDIES)


def _cloned(file: File, node: ast.expr) -> list[Splice]:
    if _may_be_none(file, node):
        return [file.replace(node, f"None if {file.code(node)} is None else {file.code(node)}.clone()")]
    return layout.with_method(file, node, "clone")


def _may_be_none(file: File, node: ast.expr) -> bool:
    """As an optional mask may, which the run has only seen as a tensor."""
    name = dataflow.dotted(node)
    if name is None or not isinstance(file.parents[node], (ast.Call, ast.keyword)):
        return False
    around = file.statements_around(node)
    if any(isinstance(outer, ast.If) and name in dataflow.reads(outer.test) for outer in around[1:]):
        return False
    scope = file.tree if "." in name else file.parents[around[-1]]
    for each in ast.walk(scope):
        match each:
            case ast.Assign(value=value) if name in dataflow.writes(each):
                branches = [value.body, value.orelse] if isinstance(value, ast.IfExp) else [value]
            case ast.arguments(args=parameters, defaults=defaults):
                pairs = zip(reversed(parameters), reversed(defaults), strict=False)
                branches = [default for parameter, default in pairs if parameter.arg == name]
            case _:
                continue
        if "None" in map(ast.unparse, branches):
            return True
    return False


def _is_written_by_its_call(program: Program, file: File, operand: ast.expr, conflicts: Sequence[Conflict]) -> bool:
    """That write would then go to the clone, and be lost to whoever holds the tensor."""
    around = file.enclosing(files.span_of(operand, file.path))
    call = next((outer for outer in reversed(around) if isinstance(outer, ast.Call) and outer is not operand), None)
    if call is None or any(read.made_at and file.covers(operand, read.made_at.span) for read in conflicts[0].reads):
        return False
    name = last_name(call.func)
    if name.endswith("_") or any(word.arg in ("out", "inplace") for word in call.keywords):
        return writes.written_operand(call, name) is operand
    if any(files.span_of(call, file.path) in conflict.write.site.frames[1:] for conflict in conflicts):
        return True
    project = program.training_calls.project
    for function in project.functions.get(name, ()):
        given = files.arguments_of(call, function, project.span(function).file)
        in_place = [node for node in ast.walk(function) if isinstance(node, (ast.Expr, ast.AugAssign, ast.Subscript))]
        if any(given.get(written) is operand for node in in_place for written in dataflow.writes(node)):
            return True
    return False


def _is_cloned(file: File, node: ast.expr) -> bool:
    is_clone = isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "clone"
    return is_clone or getattr(file.parents[node], "attr", None) == "clone"


def _guesses(program: Program, read: StaleRead, hints: set[str]) -> list[list[tuple[File, ast.expr]]]:
    """At what to clone, likeliest first: a result, operands by the tensor's name on any level, or else any."""
    hints = hints | {read.name.rpartition(".")[2]} if read.name else hints
    levels = []
    for span in read.saved_at.frames:
        file = program.sources[span.file]
        levels.append((file, file.node_at(span)))
        if aliases.stores_an_argument(files.function_at(span)):
            break  # given a clone by its caller, it would store that, and miss the write
    named = [[(file, each) for each in _operands(file, node) if _mentions(file, each, hints)] for file, node in levels]
    file, node = levels[0]
    guesses = [*filter(None, named)][:1]
    # For a tensor that an attribute holds, the run does not say where it was made.
    assigned = {name.rpartition(".")[2] for name in dataflow.rebinds(file.statements_around(node)[0])}
    is_named_result = read.is_member and not read.leaf and (read.name or "").rpartition(".")[2] in assigned
    is_result = is_named_result or (read.made_at and read.made_at.span == read.saved_at.span)
    if is_result and isinstance(node, ast.expr) and not _copying.may_be_hooked(program, read.saved_at.frames[:1]):
        guesses.insert(0, [(file, node)])
    # A layer's own weight or buffer is no operand of this line.
    is_layers_own = read.leaf or (read.is_member and "BatchNorm" in read.node)
    if not guesses and not is_layers_own:
        guesses += [[(file, each)] for each in _operands(file, node) if (file, each) not in named[0]]
    return guesses


def _operands(file: File, node: ast.AST) -> list[ast.expr]:
    found: list[ast.expr] = []
    match node:
        case ast.BinOp(left, _, right):
            found = [left, right]
        case ast.AugAssign(value=value) | ast.Subscript(slice=value):
            found = [value]
        case ast.Call(function, arguments, keywords):
            found = [*arguments, *(keyword.value for keyword in keywords)]
            if isinstance(function, ast.Attribute) and _may_be_tensor(file, function.value):
                found.append(function.value)
    found = [part for each in found for part in (each.elts if isinstance(each, (ast.Tuple, ast.List)) else [each])]
    return [each for each in found if not isinstance(each, (ast.Constant, ast.Starred, ast.UnaryOp, ast.Slice))]


def _may_be_tensor(file: File, receiver: ast.expr) -> bool:
    """A module is none, nor is a class, nor a method's first parameter."""
    classes = [node for node in file.parents if isinstance(node, ast.ClassDef)]
    methods = [node for each in classes for node in each.body if isinstance(node, ast.FunctionDef)]
    own = [method for method in methods if method.lineno <= receiver.lineno <= last_line(method)]
    names = {each.name for each in classes} | {argument.arg for method in own for argument in method.args.args[:1]}
    return not is_imported(receiver) and ast.unparse(receiver) not in names


def _mentions(file: File, operand: ast.expr, hints: set[str]) -> bool:
    """Directly, or as a variable that was set to a part of it."""
    statement = file.statements_around(operand)[0]
    block = file.block_of(statement)
    definition = dataflow.feeding(block[: block.index(statement)], [dataflow.dotted(operand) or ""])[-1:]
    if not definition and isinstance(file.parents[statement], (ast.For, ast.While)):  # from the iteration before
        definition = dataflow.feeding(block, [dataflow.dotted(operand) or ""])[-1:]
    views = [each.value for each in definition if isinstance(each, ast.Assign) and not isinstance(each.value, ast.Call)]
    return any(name.rpartition(".")[2] in hints for node in (operand, *views) for name in dataflow.reads(node))
