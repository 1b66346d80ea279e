"""Turns an attribute that a constructor computes from the weights into a property, so that each use computes it."""

from __future__ import annotations

import ast

from graphcheck.base.events import Site
from graphcheck.base.interventions import KeepGraphs, RegisterParameter
from graphcheck.fixes import layout
from graphcheck.fixes.edits import File, NotApplicable, last_line
from graphcheck.fixes.program import Edit, Program
from graphcheck.source import dataflow, files
from graphcheck.source.project import called, last_name

# Around a new parameter, these keep it in a range. Anything else, such as a factor, may only set its first value.
_CONSTRAINTS = ("exp", "softplus", "sigmoid", "softmax", "log_softmax", "tanh")


def computed_at_each_use(program: Program, made: Site, uses: list[Site]) -> Edit:
    """`uses` are the ops outside the constructor that depend on the same weights."""
    file, constructor, statement = _in_constructor(program, made)
    match statement:
        case ast.Assign([ast.Attribute(ast.Name("self"), name)], value):
            pass
        case _:
            raise NotApplicable
    attributes = (node for each in program.own_files for node in each.parents if isinstance(node, ast.Attribute))
    is_set_again = sum(node.attr == name and not isinstance(node.ctx, ast.Load) for node in attributes) > 1
    if is_set_again or len(constructor.body) == 1:
        raise NotApplicable
    _check_is_only_way(name, value, uses)
    parameters = _new_parameters(value)
    parts = _kept_parts(value, parameters, dataflow.variables(constructor) - {"self"})
    kept = {part: f"raw_{name}" if part in parameters else f"{name}_{file.code(part)}" for part in parts}
    if program.mentions(*kept.values()):
        raise NotApplicable

    code = _reading(file, value, kept)
    if dataflow.draws(ast.parse(code)):  # each use would draw anew
        raise NotApplicable
    indent = layout.indent_of(file, statement)
    lines = list(dict.fromkeys(f"{indent}self.{new} = {file.code(part)}" for part, new in kept.items()))
    splices = [layout.instead(file, statement, lines)] if lines else layout.removed(file, [statement], [statement])
    outer = layout.indent_of(file, constructor)
    getter = [f"{outer}@property", f"{outer}def {name}(self):", f"{indent}return {code}"]
    splices.append(layout.after(file, constructor, ["", *getter]))

    consequence = f"self.{name} now follows the weights as they change"
    intervention: KeepGraphs = KeepGraphs()
    if parameters:
        consequence = f"raw_{name} is a new parameter of the module, so it is now trained, and saved in checkpoints"
        intervention = RegisterParameter(((file.path, statement.lineno, last_line(statement)),), name=f"raw_{name}")
    summary = f"compute self.{name} at each use"
    return Edit(summary, tuple(splices), "redone", consequence, intervention=intervention)


def _check_is_only_way(name: str, value: ast.expr, uses: list[Site]) -> None:
    """If the weights are also used directly, this may be a copy of their first values, which has to stay as it is."""
    sources = {each.split(".")[1] for each in dataflow.reads(value) if each.startswith("self.")}
    for site in uses:
        statements = (statement for frame in site.frames for statement in files.statements_feeding(frame))
        read = {node.attr for each in statements for node in ast.walk(each) if isinstance(node, ast.Attribute)}
        if name not in read or read & sources:
            raise NotApplicable


def _new_parameters(value: ast.expr) -> list[ast.Call]:
    found = [node for node in ast.walk(value) if isinstance(node, ast.Call) and last_name(node.func) == "Parameter"]
    if found[1:] or (found and (called(value) - called(found[0])).isdisjoint(_CONSTRAINTS)):
        raise NotApplicable
    return found


def _reading(file: File, value: ast.expr, kept: dict[ast.expr, str]) -> str:
    """The value's code, with an attribute in the place of each part that is kept in one."""
    text = ""
    position = file.start(value)
    for part in sorted(kept, key=file.start):
        text += f"{file.text[position : file.start(part)]}self.{kept[part]}"
        position = file.end(part)
    text += file.text[position : file.end(value)]
    return f"({text})" if "\n" in text else text


def _in_constructor(program: Program, made: Site) -> tuple[File, ast.FunctionDef, ast.stmt]:
    for frame in made.frames:
        file = program.sources[frame.file]
        statement = file.statement_at(frame)
        function = file.parents[statement]
        if isinstance(function, ast.FunctionDef) and function.name == "__init__":
            return file, function, statement
    raise NotApplicable


def _kept_parts(node: ast.AST, parameters: list[ast.Call], variables: set[str]) -> list[ast.expr]:
    """What only the constructor can give: a new parameter, and its own variables."""
    if node in parameters or (isinstance(node, ast.Name) and node.id in variables):
        assert isinstance(node, ast.expr)
        return [node]
    return [part for child in ast.iter_child_nodes(node) for part in _kept_parts(child, parameters, variables)]
