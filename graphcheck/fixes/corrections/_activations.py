"""Takes out the activation whose result a loss is given."""

from __future__ import annotations

import ast

from graphcheck.base.events.evidence import LastActivation
from graphcheck.fixes import layout
from graphcheck.fixes.edits import File, NotApplicable, Splice, last_line
from graphcheck.fixes.program import Edit, Program
from graphcheck.source.project import last_name


def without(program: Program, activation: LastActivation | None) -> Edit:
    if activation is None or not activation.is_removable or activation.site.library:
        raise NotApplicable
    nodes = (node for file in program.own_files for node in file.parents)
    if activation.name in ("sigmoid", "softmax") and any(map(_reads_probabilities, nodes)):
        raise NotApplicable
    file, call = program.call_at(activation.site.span)
    splices = _without_layer(file, call) if activation.built else _without_call(file, call, activation.name)
    consequence = f"the loss gets the raw scores, and so does any other code that reads this {activation.name}'s result"
    return Edit(f"drop the {activation.name} on {file.line_name(call.lineno)}", tuple(splices), "mended", consequence)


def _reads_probabilities(node: ast.AST) -> bool:
    """`output > 0.5` would be wrong for logits, and no run would show it."""
    if isinstance(node, ast.Compare):
        return any(map(_is_fraction, (node.left, *node.comparators)))
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return False
    if node.func.attr in ("gt", "ge", "lt", "le"):
        return any(map(_is_fraction, node.args))
    return node.func.attr in ("round", "multinomial", "bernoulli", "Categorical", "Bernoulli")


def _is_fraction(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is float and 0 < node.value < 1


def _without_layer(file: File, layer: ast.Call) -> list[Splice]:
    """Only the last of a Sequential, as the layers after any other would get new names in a checkpoint."""
    container = file.parents[layer]
    if not isinstance(container, ast.Call) or last_name(container.func) != "Sequential":
        raise NotApplicable
    if len(container.args) < 2 or container.args[-1] is not layer:
        raise NotApplicable
    start, end = file.line_start(layer.lineno), file.line_start(last_line(layer) + 1)
    rest = file.text[file.end(layer) : end].partition("#")[0]
    if not file.text[start : file.start(layer)].strip() and rest.strip() in ("", ","):
        return [Splice(file.path, start, end, "")]
    return [layout.without_argument(file, container, layer)]


def _without_call(file: File, call: ast.Call, name: str) -> list[Splice]:
    """`F.relu(x)`, `x.relu()` or `self.activation(x)`."""
    has_tensor_argument = bool(call.args) and not isinstance(call.args[0], ast.Constant | ast.UnaryOp | ast.Starred)
    if has_tensor_argument:
        if last_name(call.func) != name and not _holds_only_activation(file, call.func, name):
            raise NotApplicable
        given = call.args[0]
    elif isinstance(call.func, ast.Attribute) and call.func.attr == name:
        given = call.func.value
    else:
        raise NotApplicable
    statement = file.parents[call]
    if isinstance(statement, ast.Assign) and [*map(ast.unparse, statement.targets)] == [ast.unparse(given)]:
        return layout.removed(file, [statement], [statement])
    is_whole = isinstance(statement, ast.Assign | ast.Return) and "\n" not in file.code(given)
    return [file.replace(call, file.code(given) if is_whole else layout.operand(file, given))]


def _holds_only_activation(file: File, callee: ast.expr, name: str) -> bool:
    """The line may also call a whole network, whose last layer was built out of sight."""
    values: list[ast.expr] = [callee] if isinstance(callee, ast.Call) else []
    for node in file.parents:
        if isinstance(node, ast.Assign) and ast.unparse(callee) in map(ast.unparse, node.targets):
            values.append(node.value)
    return bool(values) and all(isinstance(each, ast.Call) and last_name(each.func).lower() == name for each in values)
