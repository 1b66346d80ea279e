"""Make a write leave its operand alone, and give its result the operand's name."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from graphcheck.base.events import Site
from graphcheck.fixes import layout
from graphcheck.fixes.edits import File, NotApplicable, Splice
from graphcheck.fixes.program import Edit, Program
from graphcheck.fixes.strategies import _copying
from graphcheck.lint import phrases
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.lint.analysis.remedies import Remedy
from graphcheck.source import dataflow, files, writes
from graphcheck.source.syntax import is_imported

REMEDIES = (Remedy.OUT_OF_PLACE,)

_POSITIONAL_FLAG = {"relu": 0, "relu6": 0, "selu": 0, "silu": 0, "mish": 0, "elu": 1, "leakyrelu": 1, "dropout": 1}


def propose(program: Program, conflicts: Sequence[Conflict]) -> Iterator[Edit]:
    write = conflicts[0].write
    span = write.site.all_frames[0]
    file = program.sources[span.file]
    node = file.node_at(span)
    _copying.check_nothing_else_sees(program, conflicts)
    if splices := rewritten(file, node, write.op):
        _copying.check_no_caller_sees(program, conflicts[0])
        yield Edit(f"make the write of {file.line_name(span.line)} out of place", tuple(splices), remedies=REMEDIES)
    elif isinstance(node, ast.Call) and not write.op.endswith("_"):
        layers = {read.write.layer for conflict in conflicts for read in conflict.reads if read.write.layer}
        sites = [layer.built_at for layer in layers if layer.built_at]
        flags = {_flag_behind(program, layer.built_at, write.op) if layer.built_at else None for layer in layers}
        if flags and None not in flags and not _copying.may_any_caller_see(program, [site.span for site in sites]):
            names = phrases.listed(sorted(layer.name for layer in layers))
            splices = sorted(each.replace(flag, "False") for each, flag in filter(None, flags))
            yield Edit(f"set inplace=False for {names}", tuple(splices), remedies=REMEDIES)
        callers = [program.sources[path] for path in dict.fromkeys(frame.file for frame in write.site.all_frames)]
        for calls in _constructors(callers, node, write.op):
            if not _copying.may_any_caller_see(program, [files.span_of(flag, each.path) for each, flag in calls]):
                splices = [each.replace(flag, "False") for each, flag in calls]
                yield Edit(f"set inplace=False for this {write.op}", tuple(splices), remedies=REMEDIES)


def rewritten(file: File, node: ast.AST, op: str) -> list[Splice]:
    """The result has the dtype of the operand, whatever that of the others may come to be."""
    match node:
        case ast.AugAssign(ast.Name() | ast.Attribute() as target, _, value):
            operator = file.text[file.end(target) : file.start(value)].partition("=")[0].strip()
            name = file.code(target)
            binds = isinstance(node.op, (ast.Add, ast.Sub)) and _is_product(value)
            result = f"{name} {operator} {file.code(value) if binds else layout.operand(file, value)}"
            result = result if writes.keeps_dtype(node, op) else f"({result}).to({name}.dtype)"
            return [file.replace(node, f"{name} = {result}")]
        case ast.Call(ast.Attribute(_, method)) if method == op and op.endswith("_") and op not in writes.NO_TWIN:
            return _on_a_copy(file, node, op)
        case ast.Call() if flag := _flag(node, op.replace("_", ""), after=1):
            return [*_assigned(file, node, node.args[0] if node.args else None), file.replace(flag, "False")]
        case ast.Call() if out := next((word for word in node.keywords if word.arg == "out"), None):
            return [*_assigned(file, node, out.value), *layout.with_method(file, out.value, "clone")]
    return []


def _is_product(node: ast.expr) -> bool:
    is_tight = isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Mult, ast.Div, ast.MatMult, ast.Pow))
    return is_tight and node.lineno == node.end_lineno


def _on_a_copy(file: File, call: ast.Call, op: str) -> list[Splice]:
    """In `x.mul_(a).add_(b)`, only the first has to change."""
    assert isinstance(call.func, ast.Attribute)
    is_function = is_imported(call.func.value) and call.args
    whole: ast.expr = call
    while isinstance(link := file.parents[whole], ast.Attribute) and isinstance(file.parents[link], ast.Call):
        outer = file.parents[link]
        assert isinstance(outer, ast.Call)
        whole = outer
    operand = call.args[0] if is_function else call.func.value
    end = file.end(call.func)
    twin = [Splice(file.path, end - 1, end, "")]
    copying = twin if writes.keeps_dtype(call, op) else layout.with_method(file, operand, "clone")
    return [*_assigned(file, whole, operand), *copying]


def _assigned(file: File, call: ast.expr, target: ast.expr | None) -> list[Splice]:
    statement = file.parents[call]
    if not isinstance(statement, ast.Expr):
        return []
    if target is None or not dataflow.dotted(target):
        raise NotApplicable
    return [Splice(file.path, file.start(statement), file.start(statement), f"{file.code(target)} = ")]


def _flag(call: ast.Call, layer: str, after: int = 0) -> ast.expr | None:
    """The `True` that asks for the op in place. A function takes it one place later than the layer does."""
    position = _POSITIONAL_FLAG.get(layer)
    given = [word.value for word in call.keywords if word.arg == "inplace"]
    given += call.args[position + after :][:1] if position is not None else []
    return next((flag for flag in given if isinstance(flag, ast.Constant) and flag.value is True), None)


def _flag_behind(program: Program, built_at: Site, op: str) -> tuple[File, ast.expr] | None:
    """The `True` that a layer was built with, followed outwards through the arguments of its factories."""
    keyword, position = "inplace", _POSITIONAL_FLAG.get(op.replace("_", ""))
    default = None
    for frame in built_at.frames:
        file = program.sources[frame.file]
        if not isinstance(call := file.node_at(frame), ast.Call):
            return None
        given = [word.value for word in call.keywords if word.arg == keyword]
        given += call.args[position:][:1] if position is not None else []
        found = (file, given[0]) if given else default
        if found is None or isinstance(found[1], ast.Constant):
            return found if found and ast.unparse(found[1]) == "True" else None
        function = file.parents[file.statements_around(call)[-1]]
        if not given or not isinstance(given[0], ast.Name) or not isinstance(function, ast.FunctionDef):
            return None
        keyword = given[0].id
        names = [argument.arg for argument in function.args.args if argument.arg != "self"]
        position = names.index(keyword) if keyword in names else None
        defaults = dict(zip(reversed(names), reversed(function.args.defaults), strict=False))
        defaults |= {
            a.arg: value for a, value in zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True) if value
        }
        default = (file, defaults[keyword]) if keyword in defaults else None
    return None


def _constructors(callers: list[File], call: ast.Call, op: str) -> Iterator[list[tuple[File, ast.expr]]]:
    """The `inplace=True` of layers of this kind: first of those assigned to the name that is called, then of all."""
    layer = op.replace("_", "")
    name = dataflow.dotted(call.func)
    found = [
        (file, flag)
        for file in callers
        for node in file.parents
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2].lower() == layer
        if (flag := _flag(node, layer))
    ]
    named = [(file, flag) for file, flag in found if name in dataflow.writes(file.statements_around(flag)[0])]
    near = [(file, flag) for file, flag in named if _class_of(file, flag) is _class_of(callers[0], call)]
    yield from filter(None, [near or named, found])


def _class_of(file: File, node: ast.AST) -> ast.AST:
    while node in file.parents and not isinstance(node, ast.ClassDef):
        node = file.parents[node]
    return node
