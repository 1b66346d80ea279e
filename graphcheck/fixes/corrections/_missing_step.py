"""Adds the step of an optimizer that no line steps, where the backward and the clear leave only one place for it."""

from __future__ import annotations

import ast

from graphcheck.base.events import Backward, GradientAccess, Optimizer, Site
from graphcheck.fixes import layout
from graphcheck.fixes.edits import File, NotApplicable, Splice
from graphcheck.fixes.program import Edit, Program
from graphcheck.lint import phrases
from graphcheck.lint.analysis.grad_history import Unstepped
from graphcheck.source import gradient_calls
from graphcheck.source.project import with_callees


def added(program: Program, unstepped: Unstepped) -> Edit:
    optimizer = unstepped.optimizer
    backward = _last_backward(program, optimizer)
    clear = _only_clear(program, optimizer)
    if backward.is_scaled:
        raise NotApplicable
    file = program.sources[backward.site.span.file]
    block: list[ast.stmt]
    clearing = None
    if clear:
        file, block, filling, clearing = program.common_block(backward.site, clear)
    else:
        filling = file.statement_at(backward.site.span)
        block = file.block_of(filling)
    name = _name_in(file, filling, backward, optimizer)
    calls = [f"{name}.step()"] if clear else [f"{name}.step()", f"{name}.zero_grad()"]
    statements = (node for statement in block for node in ast.walk(statement) if isinstance(node, ast.Expr))
    if named := next((each for each in statements if ast.unparse(each) == f"{name}.step"), None):
        splice = layout.instead(file, named, [layout.indent_of(file, named) + call for call in calls])
    elif not unstepped.has_no_step_call:  # then its condition is the fault
        raise NotApplicable
    elif clear and isinstance(clearing, ast.If) and block.index(filling) < block.index(clearing):
        splice = _before_guarded_clear(
            program, file, block[block.index(filling) + 1 : block.index(clearing) + 1], clear, calls
        )
    elif (
        isinstance(clearing, ast.If | ast.For | ast.While)
        or isinstance(filling, ast.If)
        or (backward.divisor > 1 and not isinstance(filling, ast.For | ast.While))
    ):
        raise NotApplicable
    else:
        last = _last_to_touch_gradients(program, file, block[block.index(filling) :], optimizer)
        splice = layout.after(file, last, [layout.indent_of(file, last) + call for call in calls])
    consequence = f"{phrases.networks(optimizer.parameters)} is now trained"
    return Edit(f"call {phrases.listed(calls)}", (splice,), "mended", consequence, adds_steps=True)


def _last_backward(program: Program, optimizer: Optimizer) -> Backward:
    """Of those that are for this optimizer. A generator's backward passes through the critic, and is not for it."""
    calls = {call.site: call for call in program.calls if isinstance(call, Backward) and call.accumulates}
    reaching = [call for call in calls.values() if call.reaches & optimizer.parameters]
    own = [
        call for call in reaching if not any(row.steps and call.site in row.fed_by for row in program.result.training)
    ]
    if not own and len(reaching) != 1:
        raise NotApplicable
    return (own or reaching)[-1]


def _only_clear(program: Program, optimizer: Optimizer) -> Site | None:
    accesses = (call for call in program.calls if isinstance(call, GradientAccess))
    sites = {access.site for access in accesses if access.leaves & optimizer.parameters}
    if len(sites) > 1 or None in sites:
        raise NotApplicable
    return next(iter(sites), None)


def _name_in(file: File, statement: ast.stmt, backward: Backward, optimizer: Optimizer) -> str:
    for frame, scope in zip(backward.site.frames, backward.scopes, strict=False):
        for name, other in scope.optimizers.items() if file.covers(statement, frame) else ():
            if other.parameters == optimizer.parameters:
                return name
    raise NotApplicable


def _before_guarded_clear(
    program: Program, file: File, passed: list[ast.stmt], clear: Site, calls: list[str]
) -> Splice:
    """That ends a round of accumulation."""
    guard = passed[-1]
    assert isinstance(guard, ast.If)
    own = [index for index, each in enumerate(guard.body) if any(file.covers(each, frame) for frame in clear.frames)]
    if not own or not isinstance(guard.body[own[0]], ast.Expr) or program.calls_in(file, passed, Backward):
        raise NotApplicable
    touching = [each for each in guard.body[: own[0]] if _touches_gradients(file, each)]
    lines = [layout.indent_of(file, guard.body[0]) + call for call in calls]
    return layout.after(file, touching[-1], lines) if touching else layout.before(file, guard.body[0], lines)


def _last_to_touch_gradients(
    program: Program, file: File, statements: list[ast.stmt], optimizer: Optimizer
) -> ast.stmt:
    """The backward, which comes first, or a clip behind it."""
    last = statements[0]
    for statement in statements[1:]:
        if (
            program.calls_in(file, [statement], Backward)
            or program.cleared_in(file, [statement]) & optimizer.parameters
        ):
            break
        if any(isinstance(node, ast.Continue | ast.Break | ast.Return) for node in ast.walk(statement)):
            if _touches_gradients(file, statement) or isinstance(statement, ast.If):
                raise NotApplicable  # it may be meant to skip the step, or may not
            break
        if _touches_gradients(file, statement) and not program.cleared_in(file, [statement]):
            last = statement
    return last


def _touches_gradients(file: File, statement: ast.stmt) -> bool:
    return any(
        gradient_calls.touches_gradient(node) for code in with_callees(file, statement) for node in ast.walk(code)
    )
