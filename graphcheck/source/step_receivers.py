"""Whether each step call in the source is tied to the optimizer that it has been seen to step."""

from __future__ import annotations

import ast

from graphcheck.base.events import Span
from graphcheck.source.changes import Changes
from graphcheck.source.project import Binding, Project, last_name
from graphcheck.source.syntax import parameters_of
from graphcheck.source.training_calls import TrainingCalls

_SCHEDULERS = "torch.optim.lr_scheduler."


def are_all_taken(calls: TrainingCalls, changes: Changes, stepped_at: set[Span]) -> bool:
    """Then none is left for another optimizer. This holds even where a library has wrapped the optimizers."""
    project = calls.project
    ran = {node for span in stepped_at for node in project.enclosing(span)[-1:]}
    if not ran or len(ran) < len(stepped_at) or not ran.issubset(calls.steps):
        return False
    for call in project.all(ast.Call):
        if call in ran:
            receiver = calls.stepped_by(call)
            if receiver is None or not _is_fixed(calls, changes, receiver):
                return False
        elif call in calls.steps or _may_be_step(project, call):
            return False
    return True


def _may_be_step(project: Project, call: ast.Call) -> bool:
    """An environment's `step` takes an argument, and a scheduler's is told by the call that made it."""
    if not isinstance(call.func, ast.Attribute) or "step" not in call.func.attr or call.args:
        return False
    bindings = project.bindings_of(project.variable(call.func.value))
    makers = [project.origin(each.value.func) if isinstance(each.value, ast.Call) else "" for each in bindings]
    return not (makers and all(maker.startswith(_SCHEDULERS) for maker in makers))


def _is_fixed(calls: TrainingCalls, changes: Changes, receiver: ast.expr) -> bool:
    """An attribute or an argument stands for another optimizer in each object or call."""
    variable = calls.project.variable(receiver)
    if not isinstance(receiver, ast.Name) or variable is None:
        return False
    function = variable.function
    if variable.name in parameters_of(function) or len(calls.callers(function)) > 1:
        return False
    bindings = calls.project.bindings_of(variable)
    return bool(bindings) and all(_is_set_once(changes, binding) for binding in bindings)


def _is_set_once(changes: Changes, binding: Binding) -> bool:
    value = binding.value
    if binding.loop or not isinstance(value, ast.Call):
        return False
    if last_name(value.func) == "optimizers":  # a LightningModule gives them in the same order each time
        return binding.position is not None
    return not changes.may_run_later(value)
