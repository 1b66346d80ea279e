"""The statements that evaluate, load or save a model, and that a fast-forward run should therefore reach."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from functools import cached_property

from graphcheck.base.events import Span
from graphcheck.source.project import last_name, own_nodes
from graphcheck.source.training_calls import TrainingCalls

_LAYERS_WITH_MODE = ("dropout", "batchnorm", "batch_norm", "scaled_dot_product_attention")


class ModelUses:
    """Finds those statements, but for the plainly right ones: a second run costs as much as the first."""

    def __init__(self, calls: TrainingCalls) -> None:
        self._calls = calls
        self._project = calls.project

    def may_show_fault(self, statement: ast.stmt) -> bool:
        if not self._leading or isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return False
        return not self._leading.isdisjoint(own_nodes(statement))

    def last_after(self, frames: Iterable[Span]) -> Span | None:
        """The last such statement below those that these frames, innermost first, are in."""
        found = list(filter(self.may_show_fault, self._project.statements_after(frames)))
        return self._project.span(found[-1]) if found else None

    @cached_property
    def _leading(self) -> set[ast.Call]:
        """The calls, and all that may lead to one."""
        return self._calls.with_callers(set(filter(self._is_in_doubt, self._project.all(ast.Call))))

    def _is_in_doubt(self, call: ast.Call) -> bool:
        if self._project.origin(call.func) == "torch.save":
            return bool(call.args) and not self._is_trained_state(call.args[0]) and bool(self._methods("state_dict"))
        if not isinstance(call.func, ast.Attribute):
            return False
        if call.func.attr == "load_state_dict":
            return bool(call.args[1:]) or any(word.arg == "strict" for word in call.keywords)
        return call.func.attr == "eval" and not call.args and self._has_modes

    def _is_trained_state(self, saved: ast.expr) -> bool:
        """`model.state_dict()`, by itself or in a dict, where the source also has `model.parameters()`."""
        if isinstance(saved, ast.Dict):
            return any(map(self._is_trained_state, saved.values))
        if isinstance(saved, ast.Call) and isinstance(saved.func, ast.Attribute) and saved.func.attr == "state_dict":
            saved = saved.func.value
        return ast.unparse(saved) in self._optimized

    def _methods(self, name: str) -> list[ast.Attribute]:
        return [node for node in self._project.all(ast.Attribute) if node.attr == name]

    @cached_property
    def _optimized(self) -> set[str]:
        return {ast.unparse(node.value) for node in self._methods("parameters")}

    @cached_property
    def _has_modes(self) -> bool:
        """Whether the user's files call PyTorch's dropout or batch norm."""
        for call in self._project.all(ast.Call):
            is_pytorchs = self._project.origin(call.func).startswith("torch.")
            if is_pytorchs and any(word in last_name(call.func).lower() for word in _LAYERS_WITH_MODE):
                return True
        return False
