"""Take a gradient with `autograd.grad` before the step, and hand it over where its backward was."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from graphcheck.base.events import Backward, Step, all_of
from graphcheck.fixes import layout
from graphcheck.fixes.crossing import Crossed
from graphcheck.fixes.edits import File, NotApplicable, Splice
from graphcheck.fixes.program import Program
from graphcheck.fixes.strategies import _backward_inputs
from graphcheck.lint import phrases
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.source import dataflow
from graphcheck.source.project import called, with_callees

# These average a gradient as it arrives in `.grad`, as that of `autograd.grad` never does.
_AVERAGE_IN_HOOKS = (
    *("DistributedDataParallel", "FullyShardedDataParallel", "fully_shard", "Accelerator", "Fabric", "deepspeed"),
    *("DistributedOptimizer", "LightningModule", "register_post_accumulate_grad_hook"),
)


class EarlyGradients:
    """Builds the edit that takes the gradients of one or more backward calls before the step.

    The calls share the statements that move up with them, and each gets variable names of its own.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.splices: list[Splice] = []
        self.words: list[str] = []
        self.crossed: list[Crossed] = []
        self._names: set[str] = set()
        self._hoisted: set[ast.stmt] = set()

    def take(self, conflicts: Sequence[Conflict]) -> None:
        """For the conflicts of one backward, of which the first has the earliest write."""
        program = self.program
        if program.mentions(*_AVERAGE_IN_HOOKS, "retain_grad"):  # that fills `.grad` under autograd.grad too
            raise NotApplicable
        conflict = conflicts[0]
        backward = conflict.backward
        file, block, step, _ = common = program.common_block(conflict.write.site, backward.site)
        statements = list(dataflow.flattened(common.stretch))
        own = file.statement_at(backward.site.span)
        if not common.in_order or own not in statements or backward.site in program.result.reentrant:
            raise NotApplicable
        between = statements[: statements.index(own)]
        guards = [s for s in file.statements_around(own) if isinstance(s, ast.If) and s in ast.walk(common.second)]
        tests = [guard.test for guard in guards]
        hoisted = dataflow.feeding(between, set().union(*map(dataflow.reads, [own, *tests])))
        hoisted = [statement for statement in hoisted if not program.is_scaler_update(statement)]
        if any(statement in ast.walk(step) for statement in hoisted):  # the gradient would be taken before it
            raise NotApplicable
        self._check(file, conflicts, between, hoisted, tests)
        self.crossed += program.crossed(file, between if program.read_in(file, hoisted) else hoisted)
        hoisted = [statement for statement in hoisted if statement not in self._hoisted]
        self._hoisted.update(hoisted)

        indent = layout.indent_of(file, step)
        lines = layout.lifted(file, block, hoisted, indent)
        for guard in reversed(guards):
            holds = any(own in ast.walk(statement) for statement in guard.body)
            lines.append(f"{indent}if {file.code(guard.test) if holds else f'not {layout.operand(file, guard.test)}'}:")
            indent += layout.indent_step(file)
        # A backward that used to come first and freed its graph shared none of it with this one.
        retains = any(call.retains for call in (backward, *program.calls_in(file, between, Backward)))
        retains = retains or any(_may_retain(file, statement) for statement in (*between, own))
        taking, handing = self._lines(file, conflict, own, retains)
        self.splices += [
            *layout.importing_torch(file),
            layout.before(file, step, lines + [indent + line for line in taking]),
            *layout.removed(file, block, hoisted),
            layout.instead(file, own, [layout.indent_of(file, own) + line for line in handing]),
        ]
        self.words.append(phrases.loss(backward.site))

    def _check(
        self,
        file: File,
        conflicts: Sequence[Conflict],
        between: list[ast.stmt],
        hoisted: list[ast.stmt],
        tests: list[ast.expr],
    ) -> None:
        if any(map(self.program.is_scaler_update, between)) or any(called(test) - {"len"} for test in tests):
            raise NotApplicable
        if self.program.trains_in(file, hoisted):
            raise NotApplicable
        stepped = all_of(call.optimizer.parameters for call in self.program.calls_in(file, between, Step))
        if self.program.read_in(file, hoisted) & (stepped | all_of(conflict.written for conflict in conflicts)):
            raise NotApplicable
        for statement in hoisted:  # it must not take a name from a statement that it passes
            passed = [other for other in between[: between.index(statement)] if other not in hoisted]
            if any(dataflow.writes(statement) & (dataflow.reads(o) | dataflow.writes(o)) for o in passed):
                raise NotApplicable

    def _lines(self, file: File, conflict: Conflict, own: ast.stmt, retains: bool) -> tuple[list[str], list[str]]:
        backward = conflict.backward
        step = layout.indent_step(file)
        _, call = self.program.call_at(backward.site.span, "backward")
        if not (isinstance(own, ast.Expr) and own.value is call and isinstance(call.func, ast.Attribute)):
            raise NotApplicable
        keywords = {keyword.arg: file.code(keyword.value) for keyword in call.keywords}
        if call.args or keywords.keys() - {"inputs", "retain_graph"} or backward.site.library:
            raise NotApplicable
        given = keywords.get("inputs")
        expression = given or _backward_inputs.parameters_for(self.program, backward)
        if given and not given.startswith(("list(", "[")):
            expression = f"list({given})"
        loss = phrases.loss(backward.site)
        stem = re.sub(r"^loss_?|_?loss$", "", loss) if loss.isidentifier() else ""
        stem = stem if stem.isidentifier() else loss if loss.isidentifier() else "early"
        parameters = self._name(file, f"{stem}_params")
        gradients = self._name(file, f"{stem}_grads")
        parameter = layout.unused_name(file, "param")
        gradient = layout.unused_name(file, "grad")
        options = "retain_graph=True, allow_unused=True" if retains else "allow_unused=True"
        differentiating = f"{layout.torch(file)}.autograd.grad({file.code(call.func.value)}, {parameters}, {options})"
        if not given and _backward_inputs.may_be_empty(self.program, backward):
            differentiating += f" if {parameters} else []"
        if " + " in expression:  # a parameter that two parts share would get its gradient twice
            expression = f"list(dict.fromkeys({expression}))"
        # Unlike a backward, autograd.grad may give several parameters one tensor, which a clip would scale twice.
        total = f"{gradient}.clone() if {parameter}.grad is None else {parameter}.grad + {gradient}"
        return [f"{parameters} = {expression}", f"{gradients} = {differentiating}"], [
            f"for {parameter}, {gradient} in zip({parameters}, {gradients}):",
            f"{step}if {gradient} is not None:",
            f"{step}{step}{parameter}.grad = {total}",
        ]

    def _name(self, file: File, wish: str) -> str:
        name = layout.unused_name(file, wish, self._names)
        self._names.add(name)
        return name


def _may_retain(file: File, statement: ast.stmt) -> bool:
    """Also where it has not so far, in a branch that never ran or by a flag that was false."""
    nodes = (node for each in with_callees(file, statement) for node in ast.walk(each))
    flags = [node for node in nodes if isinstance(node, ast.keyword) and node.arg in ("retain_graph", "create_graph")]
    return any(ast.unparse(flag.value) != "False" for flag in flags)
