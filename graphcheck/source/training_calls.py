"""The backward and step calls that stand in the user's files, and the code that leads to them."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from graphcheck.base.events import Span
from graphcheck.source import files
from graphcheck.source.project import Binding, Identifier, Project, last_name, own_nodes
from graphcheck.source.syntax import is_method

_OPTIMIZER_PACKAGE = "torch.optim."
SCHEDULER_MODULES = ("torch.optim.lr_scheduler", "torch.optim.swa_utils")
_COLLECTING = frozenset(("list", "tuple", "dict", "reversed", "sorted", "values", "get"))


class RunFacts(NamedTuple):
    """What a run showed that the source cannot: the files it loaded, the calls that trained, and the optimizers."""

    loaded_files: Sequence[str] = ()
    frames: Mapping[Span, int] = {}  # how often each of the user's calls led to a backward or a step
    optimizers: Sequence[str] = ()
    has_trainer: bool = False  # Lightning, or the Trainer of Transformers, is loaded

    @classmethod
    def joined(cls, parts: Iterable[RunFacts]) -> RunFacts:
        whole = cls()
        for part in parts:
            loaded = list(dict.fromkeys([*whole.loaded_files, *part.loaded_files]))
            frames = Counter(whole.frames) | Counter(part.frames)
            whole = cls(loaded, frames, [*whole.optimizers, *part.optimizers], whole.has_trainer or part.has_trainer)
        return whole

    def training_names(self) -> TrainingNames:
        callees = {last_name(call.func) for call in map(files.node_at, self.frames) if isinstance(call, ast.Call)}
        return TrainingNames(
            list(dict.fromkeys([*self.loaded_files, *(frame.file for frame in self.frames)])),
            sorted({name.partition("[")[0].rpartition(".")[2] for name in self.optimizers}),
            sorted(callees - {"backward", "grad", "step", ""}),
        )


class TrainingNames(NamedTuple):
    """What a run showed, as names. Unlike lines, these also hold for an edited version of the program."""

    files: list[str]
    optimizers: list[str]  # the variables that held one
    trainers: list[str]  # what the user's lines called on the way to a backward or a step, such as `fit`


class TrainingCalls:
    """Finds the backward and step calls in the source, run or not, and every call that may lead to one.

    The list of unreached calls, the step budget and the fast-forward run all build on it.
    """

    def __init__(self, training_names: TrainingNames) -> None:
        self.project = Project.of_files(training_names.files)
        self._names = training_names

    @cached_property
    def backwards(self) -> list[ast.Call]:
        return [call for call in self.project.all(ast.Call) if self._is_backward(call)]

    @cached_property
    def steps(self) -> list[ast.Call]:
        return [call for call in self.project.all(ast.Call) if self.stepped_by(call)]

    @cached_property
    def leading(self) -> set[ast.Call]:
        """Those calls, and all that may lead to one."""
        of_libraries = set(self._names.trainers).difference(self.project.functions)
        shown = (call for call in self.project.all(ast.Call) if last_name(call.func) in of_libraries)
        return self.with_callers({*self.backwards, *self.steps, *shown})

    @cached_property
    def leading_to_steps(self) -> set[ast.Call]:
        return self.with_callers(set(self.steps))

    def may_train(self, node: ast.AST) -> bool:
        return not self.leading.isdisjoint(own_nodes(node))

    def may_step(self, node: ast.AST) -> bool:
        return not self.leading_to_steps.isdisjoint(own_nodes(node))

    def training_after(self, frames: Iterable[Span]) -> Iterator[ast.stmt]:
        """What may train, and is written below the statements that these frames are in."""
        for later in self.project.statements_after(frames):
            if not isinstance(later, ast.FunctionDef | ast.ClassDef) and self.may_train(later):
                yield later

    def is_never_stepped(self, created: Span) -> bool:
        """Whether the optimizer that is made there goes into a variable that is never stepped, nor handed on."""
        made = self.project.enclosing(created)[-1:]
        if not made or not isinstance(made[0], ast.Call) or not self._makes_optimizer(made[0].func):
            return False
        assignment = self.project.parents[made[0]]
        if not isinstance(assignment, ast.Assign) or not all(isinstance(each, ast.Name) for each in assignment.targets):
            return False  # a library could find an attribute
        variables = set(map(self.project.variable, assignment.targets))
        uses = (
            self.project.parents[node]
            for node in self.project.references(ast.Load)
            if self.project.variable(node) in variables
        )
        return all(isinstance(use, ast.Attribute) and use.attr != "step" for use in uses)

    def callers(self, function: ast.AST | None) -> list[ast.Call]:
        return self._callers.get(function, [])

    @cached_property
    def _callers(self) -> dict[ast.AST | None, list[ast.Call]]:
        found: dict[ast.AST | None, list[ast.Call]] = {}
        for call in self.project.all(ast.Call):
            for function in self.project.callees(call) if not self._is_a_librarys(call) else ():
                if self._can_call(call, function):
                    found.setdefault(function, []).append(call)
        return found

    def _is_a_librarys(self, call: ast.Call) -> bool:
        """`model.train()` and `optimizer.step()` do not call the user's plain functions of those names."""
        if not isinstance(call.func, ast.Attribute) or self.project.origin(call.func):
            return False
        return not any(isinstance(self.project.parents[each], ast.ClassDef) for each in self.project.callees(call))

    def _can_call(self, call: ast.Call, function: ast.FunctionDef) -> bool:
        """`scheduler.step()` is no call of a `step` that needs an argument."""
        if (
            not isinstance(call.func, ast.Attribute)
            or call.func.attr != function.name
            or self.project.origin(call.func)
        ):
            return True
        parent = self.project.parents[function]
        needed = len(function.args.args) - len(function.args.defaults) - is_method(function, parent)
        return bool(needed <= 0 or call.args or call.keywords or function.decorator_list)

    def with_callers(self, calls: set[ast.Call]) -> set[ast.Call]:
        """These calls, and all that may lead to one."""
        new = calls
        while new := {caller for call in new for caller in self.callers(self.project.function_of(call))} - calls:
            calls = calls | new
        return calls

    def _is_backward(self, call: ast.Call) -> bool:
        if self.project.origin(call.func) in ("torch.autograd.grad", "torch.autograd.backward"):
            return True
        match call.func:
            case ast.Attribute(attr="manual_backward"):
                return True
            case ast.Attribute(attr="backward", value=receiver):
                return not self._is_own_object(receiver) and not (call.args and self._defines_method("backward"))
        return False

    def stepped_by(self, call: ast.Call) -> ast.expr | None:
        """The optimizer, if this is a step of one: not of a scheduler, nor of an environment."""
        if not isinstance(call.func, ast.Attribute) or call.func.attr != "step" or self._is_own_object(call.func.value):
            return None
        candidates = (call.func.value, *call.args[:1])  # a scaler is given the optimizer
        return next((each for each in candidates if self._is_optimizer(each, self._optimizers)), None)

    def _is_own_object(self, receiver: ast.expr) -> bool:
        if isinstance(receiver, ast.Call):
            return last_name(receiver.func) == "super"
        function = self.project.function_of(receiver)
        if not function or not isinstance(self.project.parents[function], ast.ClassDef):
            return False
        return isinstance(receiver, ast.Name) and receiver.id in [first.arg for first in function.args.args[:1]]

    def _defines_method(self, name: str) -> bool:
        return any(not function.decorator_list for function in self.project.functions.get(name, ()))

    @cached_property
    def _optimizers(self) -> set[Identifier]:
        """The variables that hold an optimizer, or several."""
        known = set(self._used_as_optimizers())
        known |= {
            variable for variable in self.project.assigned if variable and variable.name in self._names.optimizers
        }

        def carries(binding: Binding) -> bool:
            value = binding.value
            if binding.position is None or not isinstance(value, ast.Call) or self._makes_optimizer(value.func):
                return self._is_optimizer(value, known)
            parts: dict[str, Sequence[ast.expr | None]] = {
                "zip": value.args,
                "enumerate": [None, *value.args],
                "items": [None, *_receiver(value)],
            }
            if part := parts.get(name := last_name(value.func), [])[binding.position :][:1]:
                return part[0] is not None and self._is_optimizer(part[0], known)
            return Identifier(name, position=binding.position) in known

        self.project.spread(known, carries)
        return known

    def _used_as_optimizers(self) -> Iterator[Identifier]:
        # With a `step` of the user's own about, what has `zero_grad` may be a model or a hand-written descent.
        marks = ("param_groups",) if self._defines_method("step") else ("param_groups", "zero_grad")
        modules = {self.project.variable(call.func) for call in self.project.all(ast.Call)}
        for node in self.project.all(ast.Attribute):
            if node.attr in marks and (variable := self.project.variable(node.value)) and variable not in modules:
                yield variable

    def _is_optimizer(self, node: ast.expr, known: set[Identifier]) -> bool:
        if self.project.variable(node) in known:
            return True
        match node:
            case ast.Subscript(value=inner) | ast.ListComp(elt=inner) | ast.DictComp(value=inner):
                return self._is_optimizer(inner, known)
            case ast.List(elts=parts) | ast.Tuple(elts=parts) | ast.Dict(values=parts):
                return bool(parts) and all(self._is_optimizer(part, known) for part in parts)
            case ast.IfExp(body=one, orelse=other):
                return self._is_optimizer(one, known) or self._is_optimizer(other, known)
            case ast.Call(func=callee) if last_name(callee) in _COLLECTING:
                return any(self._is_optimizer(part, known) for part in (*_receiver(node), *node.args[:1]))
            case ast.Call(func=callee):
                return self._makes_optimizer(callee) or Identifier(last_name(callee)) in known
        return False

    def _makes_optimizer(self, callee: ast.expr) -> bool:
        if isinstance(callee, ast.Attribute) and callee.attr == "optimizers":  # of a LightningModule
            return self._is_own_object(callee.value)
        return self._is_from_torch_optim(callee) or any(
            own.name == last_name(callee) and any(map(self._is_from_torch_optim, own.bases))
            for own in self.project.all(ast.ClassDef)
        )

    def _is_from_torch_optim(self, node: ast.expr) -> bool:
        origin = self.project.origin(node)
        return origin.startswith(_OPTIMIZER_PACKAGE) and not origin.startswith(SCHEDULER_MODULES)


def _receiver(call: ast.Call) -> list[ast.expr]:
    return [call.func.value] if isinstance(call.func, ast.Attribute) else []
