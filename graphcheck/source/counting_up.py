"""Whether a variable of the user's only counts upwards."""

from __future__ import annotations

import ast

from graphcheck.source.project import Project, last_name


def counts_up(project: Project, count: ast.expr) -> bool:
    """From 0 or 1, as the variable of a loop or by `+=`."""
    variable = project.variable(count)
    given = [binding for binding in project.bindings if binding.variable == variable]
    changes = (each for each in project.all(ast.AugAssign) if project.variable(each.target) == variable)
    return (
        bool(given)
        and all(_runs_upwards(each.value) if each.loop else _is_small(each.value) for each in given)
        and all(isinstance(change.op, ast.Add) for change in changes)
    )


def _runs_upwards(items: ast.expr) -> bool:
    calls = (node for node in ast.walk(items) if isinstance(node, ast.Call))
    return not any(last_name(call.func) == "reversed" or call.args[2:] for call in calls)


def _is_small(node: ast.expr) -> bool:
    return is_below(node, 2)


def is_below(node: ast.expr, limit: int) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is int and node.value < limit
