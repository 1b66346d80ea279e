"""Take a gradient with `autograd.grad` before the step, and hand it over where its backward was."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from graphcheck import phrases
from graphcheck.analysis.overwrites import Conflict
from graphcheck.fixes import layout
from graphcheck.fixes.edits import File, NotApplicable, Splice
from graphcheck.fixes.program import Program, runs
from graphcheck.fixes.strategies import _confine
from graphcheck.source import dataflow
from graphcheck.trace import Backward, Scope

# These average a gradient as it arrives in `.grad`, as that of `autograd.grad` never does.
_AVERAGE_IN_HOOKS = (
    *("DistributedDataParallel", "FullyShardedDataParallel", "fully_shard", "Accelerator", "Fabric", "deepspeed"),
    *("DistributedOptimizer", "LightningModule", "register_post_accumulate_grad_hook"),
)


class EarlyGradients:
    """Collects the edits for several backward calls, so that they share hoisted statements and no variable."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.splices: list[Splice] = []
        self.words: list[str] = []
        self._names: set[str] = set()
        self._hoisted: set[ast.stmt] = set()

    def take(self, conflicts: Sequence[Conflict]) -> None:
        """For the conflicts of one backward, of which the first has the earliest write."""
        program = self.program
        if program.mentions(*_AVERAGE_IN_HOOKS):
            raise NotApplicable
        conflict = conflicts[0]
        backward = conflicts[0].backward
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
        if any(map(self.program.is_scaler_update, between)) or any(dataflow.called(test) - {"len"} for test in tests):
            raise NotApplicable
        if self.program.trains_in(file, hoisted):
            raise NotApplicable
        for conflict in conflicts:
            fresh = (layer for layer in conflict.backward.layers if layer.uses & conflict.written)
            if any(runs(file, statement, layer.site) for layer in fresh for statement in hoisted):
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
        expression = given or _confine.parameters_for(self.program, backward)
        if given and not given.startswith(("list(", "[")):
            expression = f"list({given})"
        loss = phrases.loss(backward.site)
        stem = re.sub(r"^loss_?|_?loss$", "", loss) if loss.isidentifier() else ""
        stem = stem if stem.isidentifier() else loss if loss.isidentifier() else "early"
        parameters = self._name(file, f"{stem}_params")
        gradients = self._name(file, f"{stem}_grads")
        parameter = layout.unused_name(file, "param")
        gradient = layout.unused_name(file, "grad")
        options = "retain_graph=True, " * retains + "allow_unused=True"
        taking = [
            f"{parameters} = {expression}",
            f"{gradients} = {layout.torch(file)}.autograd.grad({file.code(call.func.value)}, {parameters}, {options})",
        ]
        loop = f"for {parameter}, {gradient} in zip({parameters}, {gradients}):"
        if self._starts_from_nothing(conflict):
            return taking, [loop, f"{step}{parameter}.grad = {gradient}"]
        total = f"{parameter}.grad = {gradient} if {parameter}.grad is None else {parameter}.grad + {gradient}"
        return taking, [loop, f"{step}if {gradient} is not None:", f"{step}{step}{total}"]

    def _starts_from_nothing(self, conflict: Conflict) -> bool:
        """Whether a clear just above the backward, and as unconditional, leaves nothing to add to."""
        file = self.program.sources[conflict.backward.site.span.file]
        own = file.statement_at(conflict.backward.site.span)
        block = file.block_of(own)
        left = set(self.program.applied_from(conflict.backward))
        scope = conflict.backward.scopes[0] if conflict.backward.scopes else Scope({}, {}, {}, set(), set(), {})
        owners = scope.modules | {name: optimizer.parameters for name, optimizer in scope.optimizers.items()}
        for statement in reversed(block[: block.index(own)]):
            match statement:
                case ast.Expr(ast.Call(ast.Attribute(owner, "zero_grad"), [], [])):
                    left -= owners.get(file.code(owner), frozenset())
                case _ if self.program.calls_in(file, [statement], Backward):
                    break
        return not left

    def _name(self, file: File, wish: str) -> str:
        name = layout.unused_name(file, wish, self._names)
        self._names.add(name)
        return name
