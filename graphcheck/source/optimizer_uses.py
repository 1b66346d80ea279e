"""Whether any step call in the source can be that of one optimizer."""

from __future__ import annotations

import ast

from graphcheck.base.events import Site
from graphcheck.source.project import Binding, Identifier, last_name
from graphcheck.source.training_calls import SCHEDULER_MODULES, TrainingCalls

_NEVER_STEPPING = ("unscale_", "print", "len")
_HARMLESS_MEMBERS = (
    *("zero_grad", "state_dict", "load_state_dict", "param_groups", "state", "defaults"),
    *("values", "items", "keys"),  # of a dict that holds it
)


class OptimizerUses:
    """Follows an optimizer from the call that makes it through the variables that may hold it.

    It errs on the side of "may step": so does an optimizer that is handed to code which cannot be read.
    """

    def __init__(self, calls: TrainingCalls, created: Site) -> None:
        self._project = calls.project
        self._made = self._making_call(created)
        self._key = self._key_in_literal()
        self._holders: set[Identifier] = set()
        self._project.spread(self._holders, self._carries)

    def may_step(self) -> bool:
        if self._made is None or not self._holders or self._is_for_a_library(self._made):
            return True
        project = self._project
        if any(map(self._calls_method, project.all(ast.Attribute))) or any(map(self._hands_on, project.all(ast.Call))):
            return True
        return self._is_stored_unseen()

    def _calls_method(self, node: ast.Attribute) -> bool:
        is_idle = isinstance(self._project.parents[node], ast.Expr)  # `optimizer.step`, with no call
        if node.attr in _HARMLESS_MEMBERS or is_idle:
            return False
        return self._holds(node.value) and not self._is_last_item(node.value)

    def _is_stored_unseen(self) -> bool:
        """In a place that `Project` has no binding for."""
        for assignment in self._project.all(ast.Assign):
            is_followed = all(self._project.variable(each) or hasattr(each, "elts") for each in assignment.targets)
            if not is_followed and self._holds(assignment.value):
                return True
        for loop in self._project.all(ast.comprehension):
            if self._holds(loop.iter) and "step" in map(last_name, ast.walk(self._project.parents[loop])):
                return True
        defaults = [default for arguments in self._project.all(ast.arguments) for default in arguments.defaults]
        added = [update.value for update in self._project.all(ast.AugAssign)]
        return any(map(self._holds, (*defaults, *added)))

    def _making_call(self, created: Site) -> ast.AST | None:
        """Where a helper only returns a new optimizer, it is the call of that helper."""
        for frame in created.frames:
            path = self._project.enclosing(frame)
            if not path or not isinstance(path[-1], ast.Call) or created.library:
                return None
            if not isinstance(self._project.parents[path[-1]], ast.Return):
                return path[-1]
        return None

    def _key_in_literal(self) -> object:
        """Its place, if it is made inside a list or a dict."""
        match self._project.parents.get(self._made) if self._made else None:
            case ast.Dict(keys, values):
                return getattr(keys[values.index(self._made)], "value", None)  # type: ignore[arg-type]
            case ast.List(items) | ast.Tuple(items):
                return items.index(self._made)  # type: ignore[arg-type]
        return None

    def _is_for_a_library(self, made: ast.AST) -> bool:
        """A class that extends a library's may have its attributes and results stepped by that library."""
        for owner in self._project.ancestors(made):
            for base in owner.bases if isinstance(owner, ast.ClassDef) else ():
                if not self._project.origin(base).startswith("torch."):
                    return True
        return False

    def _carries(self, binding: Binding) -> bool:
        return self._holds(binding.value)

    def _holds(self, node: ast.AST) -> bool:
        """Whether the value may be the optimizer, or contain it."""
        if node is self._made or self._project.variable(node) in self._holders:
            return True
        match node:
            case ast.Attribute(attr="optimizer"):  # of a scheduler
                return any(map(self._is_scheduled, self._project.all(ast.Call)))
            case ast.Attribute():
                return False
            case ast.Subscript(value, ast.Constant(key)) if self._key is not None and self._is_the_literal(value):
                return bool(key == self._key)
            case ast.Call(callee) if self._project.origin(callee).startswith(SCHEDULER_MODULES):
                return False
            case ast.Call(callee) if self._project.callees(node):
                return Identifier(last_name(callee)) in self._holders
            case ast.Call(ast.Attribute(receiver, "values" | "items" | "get" | "pop" | "copy")):
                return self._holds(receiver)
        return any(map(self._holds, ast.iter_child_nodes(node)))

    def _is_scheduled(self, call: ast.Call) -> bool:
        if not self._project.origin(call.func).startswith(SCHEDULER_MODULES):
            return False
        return any(self._project.variable(argument) in self._holders for argument in call.args)

    def _is_the_literal(self, node: ast.expr) -> bool:
        bindings = self._project.bindings_of(self._project.variable(node))
        if len(bindings) != 1 or bindings[0].loop:
            return False
        return any(item is self._made for item in ast.iter_child_nodes(bindings[0].value))

    def _is_last_item(self, node: ast.expr) -> bool:
        """A loop's variable, used after that loop, is the same optimizer each time."""
        bindings = self._project.bindings_of(self._project.variable(node))
        if len(bindings) != 1 or (loop := bindings[0].loop) is None or loop in self._project.ancestors(node):
            return False
        if self._project.function_of(loop) is not self._project.function_of(node):
            return False
        return isinstance(loop.iter, ast.Name | ast.Attribute | ast.Tuple | ast.List) and not any(
            isinstance(inner, ast.Break) for inner in ast.walk(loop)
        )

    def _hands_on(self, call: ast.Call) -> bool:
        """To a scaler's `step`, a list's `append` or a library. The user's own functions are followed instead."""
        if last_name(call.func) in _NEVER_STEPPING or self._project.origin(call.func).startswith(SCHEDULER_MODULES):
            return False
        arguments = [*call.args, *(word.value for word in call.keywords)]
        if not any(map(self._holds, arguments)):
            return False
        callees = self._project.callees(call)
        is_unpacked = any(isinstance(each, ast.Starred) for each in call.args) or any(not w.arg for w in call.keywords)
        has_rest = any(callee.args.vararg or callee.args.kwarg for callee in callees)
        return not callees or is_unpacked or has_rest or last_name(call.func) == "step"
