"""Restrict a backward, with `inputs=`, to the tensors whose gradient the program may use."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from contextlib import suppress

from graphcheck.base.events import Backward, Leaf, Leaves, Optimizer, Step, all_of
from graphcheck.fixes import layout
from graphcheck.fixes.edits import NotApplicable, Splice
from graphcheck.fixes.program import Program
from graphcheck.lint import phrases
from graphcheck.source.syntax import has_private_name

_LONGEST_LINE = 120


def parameters_for(program: Program, backward: Backward, without: Leaves = frozenset()) -> str:
    """An expression, valid on its line, for all that may use the gradient of a backward."""
    uses = program.uses_of(backward)
    wanted = program.wanted_from(backward) - without
    if not wanted or not backward.scopes or not uses.is_complete:
        raise NotApplicable
    optimizers = [row.optimizer for row in program.result.training if row.optimizer.parameters & wanted]
    optimizers = [each for each in optimizers if each.parameters <= wanted or not each.parameters & without]
    owned = all_of(optimizer.parameters for optimizer in optimizers)
    if _serves_several(program, backward):
        _check_each_serves_one(program, backward, without)
        expression = _from_groups(_next_optimizer(program, backward), _key(program, backward))
    else:
        expression = _listed(program, backward, optimizers, wanted - owned)
    if uses.tensors:
        expression += f" + [{', '.join(uses.tensors)}]"
    if has_private_name(ast.parse(expression)):
        raise NotApplicable
    steps = [call for call in program.calls if isinstance(call, Step) and call.optimizer in optimizers]
    is_trainable = wanted <= owned and all(step.trainable == step.optimizer.parameters for step in steps)
    may_thaw = uses.tensors and program.mentions("requires_grad", "requires_grad_")
    may_freeze = program.parameter_changes.frozen or program.mentions("LightningModule")
    if is_trainable and not may_freeze and not may_thaw:
        return expression
    if expression.startswith("[p for group") and " + " not in expression:
        return f"{expression[:-1]} if p.requires_grad]"
    if expression.startswith("list(") and " + " not in expression:  # a frozen parameter in inputs= would raise
        expression = expression[len("list(") : -1]
    return f"[p for p in {expression} if p.requires_grad]"


def may_be_empty(program: Program, backward: Backward) -> bool:
    """Whether `parameters_for` may come to nothing, on which autograd raises."""
    groups = [optimizer.parameters for optimizer in program.seen_to_apply(backward)]
    if not _serves_several(program, backward):
        groups = [program.wanted_from(backward)]
    return any(map(program.parameter_changes.may_freeze_all, groups))


def _listed(program: Program, backward: Backward, optimizers: list[Optimizer], others: Leaves) -> str:
    """The parameters of these optimizers, and some that are in none."""
    scope = backward.scopes[0]
    key = _key(program, backward)
    groups = [optimizer.parameters for optimizer in optimizers]
    if any(map(program.parameter_changes.may_regroup, optimizers)):
        names = {optimizer.name: name for name, optimizer in reversed(scope.optimizers.items())}
        parts = [_from_groups(names[each.name], key) if each.name in names else None for each in optimizers]
    elif whole := phrases.parameter_list(all_of(groups) | others, scope):
        return whole.replace('["params"]', f"[{key}]")
    else:
        parts = [phrases.parameter_list(group, scope) for group in groups]
    if others:
        parts.append(phrases.parameter_list(others, scope) or _one_by_one(others, program.uses_of(backward).spellings))
    if None in parts:
        raise NotApplicable
    return " + ".join(filter(None, parts)).replace('["params"]', f"[{key}]")


def _one_by_one(leaves: Leaves, spellings: dict[Leaf, str]) -> str | None:
    return f"[{', '.join(sorted(spellings[leaf] for leaf in leaves))}]" if leaves <= spellings.keys() else None


def _key(program: Program, backward: Backward) -> str:
    return layout.quoted(program.sources[backward.site.span.file], "params")


def _from_groups(optimizer: str, key: str) -> str:
    return f"[p for group in {optimizer}.param_groups for p in group[{key}]]"


def _on_same_line(program: Program, backward: Backward) -> list[Backward]:
    return [call for call in program.calls if isinstance(call, Backward) and call.site.span == backward.site.span]


def _serves_several(program: Program, backward: Backward) -> bool:
    """Whether the line is in a helper or a loop, and works for one optimizer after another, or may come to."""
    if len({frozenset(program.seen_to_apply(call)) for call in _on_same_line(program, backward)}) > 1:
        return True
    file = program.sources[backward.site.span.file]
    steps = program.calls_in(file, file.block_of(file.statement_at(backward.site.span)), Step)
    if any(len(program.stepped_at(step.site) & set(program.seen_to_apply(backward))) > 1 for step in steps):
        return True
    return _has_unrun_caller(program, backward)


def _has_unrun_caller(program: Program, backward: Backward) -> bool:
    """One that hands the helper a loss, which may be for any optimizer."""
    project = program.training_calls.project
    function = project.function_of(project.enclosing(backward.site.span)[-1])
    ran = {node for frame in program.result.run_facts.frames for node in project.enclosing(frame)}
    return any(call not in ran and (call.args or call.keywords) for call in program.training_calls.callers(function))


def _check_each_serves_one(program: Program, backward: Backward, without: Leaves) -> None:
    """The line gets one `inputs=` for all its callers, so nothing but each one's own step may use its gradient."""
    for call in _on_same_line(program, backward):
        uses = program.uses_of(call)
        own = [each.parameters for each in program.seen_to_apply(call) if each.parameters >= uses.leaves - without]
        if not uses.is_complete or not own:
            raise NotApplicable


def _next_optimizer(program: Program, backward: Backward) -> str:
    file = program.sources[backward.site.span.file]
    statement = file.statement_at(backward.site.span)
    block = file.block_of(statement)
    for step in program.calls_in(file, block[block.index(statement) :], Step):
        if any(file.covers(each, step.site.span) for each in block):
            with suppress(NotApplicable):
                return program.optimizer_at(step.site.span)
    raise NotApplicable


def restrict(program: Program, backwards: Iterable[Backward], without: Leaves = frozenset()) -> list[Splice]:
    """The splices that give `inputs=` to each of these backward calls that fills `.grad` and has none yet."""
    splices = []
    for backward in {each.site.span: each for each in backwards if each.accumulates and each.inputs is None}.values():
        if backward.site in program.result.reentrant:
            raise NotApplicable
        file, call = program.call_at(backward.site.span, "backward")
        expression = parameters_for(program, backward, without)
        if may_be_empty(program, backward):
            expression += f" or [{layout.torch(file)}.zeros((), requires_grad=True)]"
            splices += layout.importing_torch(file)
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
