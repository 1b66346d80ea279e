"""Keep a backward to the parameters that it is run for, with `inputs=`."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from contextlib import suppress

from graphcheck import phrases
from graphcheck.fixes import layout
from graphcheck.fixes.edits import NotApplicable, Splice
from graphcheck.fixes.program import Program
from graphcheck.torch_api import op_names
from graphcheck.trace import Backward, Optimizer, Step, all_of

_LONGEST_LINE = 120


def parameters_for(program: Program, backward: Backward, to: list[Optimizer] | None = None) -> str:
    """An expression for the parameters of the optimizers that a backward feeds, valid on its line."""
    optimizers = to or program.fed_by(backward)
    if not optimizers or not backward.scopes:
        raise NotApplicable
    scope = backward.scopes[0]
    key = layout.quoted(program.sources[backward.site.span.file], "params")
    if _serves_several(program, backward):
        expression = _from_groups(_next_optimizer(program, backward), key)
    elif any(map(program.may_regroup, optimizers)):
        names = {optimizer: name for name, optimizer in reversed(scope.optimizers.items())}
        if not names.keys() >= set(optimizers):
            raise NotApplicable
        expression = " + ".join(_from_groups(names[optimizer], key) for optimizer in optimizers)
    else:
        whole = phrases.parameter_list(all_of(optimizer.parameters for optimizer in optimizers), scope)
        parts = [whole] if whole else [phrases.parameter_list(each.parameters, scope) for each in optimizers]
        if None in parts:
            raise NotApplicable
        expression = " + ".join(filter(None, parts)).replace('["params"]', f"[{key}]")
    if has_private_name(ast.parse(expression)):
        raise NotApplicable
    steps = [call for call in program.calls if isinstance(call, Step) and call.optimizer in optimizers]
    if not program.may_freeze and all(step.trainable == step.optimizer.parameters for step in steps):
        return expression
    if expression.startswith("[p for group") and " + " not in expression:
        return f"{expression[:-1]} if p.requires_grad]"
    if expression.startswith("list(") and " + " not in expression:  # a frozen parameter in inputs= would raise
        expression = expression[len("list(") : -1]
    return f"[p for p in {expression} if p.requires_grad]"


def _from_groups(optimizer: str, key: str) -> str:
    return f"[p for group in {optimizer}.param_groups for p in group[{key}]]"


def has_private_name(node: ast.AST) -> bool:
    """Of another object than `self`."""
    attributes = (inner for inner in ast.walk(node) if isinstance(inner, ast.Attribute) and inner.attr.startswith("_"))
    return any(ast.unparse(each.value) != "self" or each.attr in op_names.PRIVATE_MEMBERS for each in attributes)


def _serves_several(program: Program, backward: Backward) -> bool:
    """Whether the line is in a helper or a loop, and works for one optimizer after another."""
    same_line = [call for call in program.calls if isinstance(call, Backward) and call.site.span == backward.site.span]
    if len({frozenset(program.fed_by(call)) for call in same_line}) > 1:
        return True
    file = program.sources[backward.site.span.file]
    steps = program.calls_in(file, file.block_of(file.statement_at(backward.site.span)), Step)
    return any(len(program.stepped_at(step.site) & set(program.fed_by(backward))) > 1 for step in steps)


def _next_optimizer(program: Program, backward: Backward) -> str:
    file = program.sources[backward.site.span.file]
    statement = file.statement_at(backward.site.span)
    block = file.block_of(statement)
    for step in program.calls_in(file, block[block.index(statement) :], Step):
        if any(file.covers(each, step.site.span) for each in block):
            with suppress(NotApplicable):
                return program.optimizer_at(step.site.span)
    raise NotApplicable


def confine(program: Program, backwards: Iterable[Backward], to: list[Optimizer] | None = None) -> list[Splice]:
    splices = []
    for backward in {each.site.span: each for each in backwards if each.accumulates and each.inputs is None}.values():
        if backward.site in program.result.reentrant:
            raise NotApplicable
        file, call = program.call_at(backward.site.span, "backward")
        expression = parameters_for(program, backward, to)
        statement = file.statement_at(backward.site.span)
        if (statement.end_col_offset or 0) + 1 + len(f"inputs={expression}, ") > _LONGEST_LINE:
            name = layout.unused_name(file, "trained")
            splices.append(
                layout.before(file, statement, [f"{layout.indent_of(file, statement)}{name} = {expression}"])
            )
            expression = name
        splices.append(layout.with_argument(file, call, f"inputs={expression}"))
    return splices


def words(backwards: Iterable[Backward]) -> list[str]:
    losses = list(dict.fromkeys(phrases.loss(b.site) for b in backwards if b.accumulates and b.inputs is None))
    return [f"keep {phrases.listed(losses)} to {'their' if losses[1:] else 'its'} own parameters"] if losses else []
