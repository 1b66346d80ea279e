"""Corrects `wrong-mode`: add the missing `train()`, or tell a dropout call the module's mode."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import pairwise

from graphcheck.base import op_names
from graphcheck.base.events.evidence import DropoutInEval, LeftInEval, ScoredInTrainMode
from graphcheck.fixes import layout
from graphcheck.fixes.corrections._calls import statement_of
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.lint.findings import Finding
from graphcheck.source import files
from graphcheck.source.syntax import takes_self


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    seen = finding.subject
    if isinstance(seen, LeftInEval):
        yield _train_again(program, seen)
    elif isinstance(seen, DropoutInEval):
        yield _pass_mode(program, seen)
    elif isinstance(seen, ScoredInTrainMode) and seen.undone:
        yield _drop_train(program, seen)


def _train_again(program: Program, seen: LeftInEval) -> Edit:
    if seen.has_fixed_layers or seen.site.library:  # train() would thaw them
        raise NotApplicable
    _, switch = program.call_at(seen.site.span, ".eval", ".train")
    assert isinstance(switch.func, ast.Attribute)
    validation, training = seen.site.divergence_from(seen.forward), seen.forward.divergence_from(seen.site)
    file = program.sources[validation.file]
    common = file.common_block(validation, training) if training.file == validation.file else None
    if common is None:
        raise NotApplicable
    _, _, trains = common
    model = _as_the_caller_names_it(switch.func.value, seen)
    if validation == seen.site.span or not isinstance(file.parents[file.statement_at(validation)], ast.If):
        splice = layout.before(file, trains, [f"{layout.indent_of(file, trains)}{model}.train()"])
    else:  # only as often as the validation runs
        last = file.block_of(file.statement_at(validation))[-1]
        if isinstance(last, ast.Break | ast.Continue | ast.Return):
            raise NotApplicable
        splice = layout.after(file, last, [f"{layout.indent_of(file, last)}{model}.train()"])
    consequence = "dropout and batch norm stay in train mode after each validation"
    return Edit(f"add {model}.train()", (splice,), "mended", consequence)


def _as_the_caller_names_it(model: ast.expr, seen: LeftInEval) -> str:
    """A helper may have been given the model as an argument. The proof rejects a name that is wrong."""
    frames = seen.site.frames
    depth = frames.index(seen.site.divergence_from(seen.forward))
    text = ast.unparse(model)
    for inner, outer in pairwise(frames[: depth + 1]):
        function, call = files.function_at(inner), files.node_at(outer)
        if function and isinstance(call, ast.Call):
            given = files.arguments_of(call, function, inner.file)
            if isinstance(call.func, ast.Attribute):
                given.setdefault("self", call.func.value)
            first, dot, rest = text.partition(".")
            if first in given:
                text = ast.unparse(given[first]) + dot + rest
    return text


def _drop_train(program: Program, seen: ScoredInTrainMode) -> Edit:
    """Only where it stands in the validation's own `with` block. Elsewhere the training may need it."""
    assert seen.undone is not None
    span = seen.undone[1].span
    file, statement = statement_of(program, span, ".train")
    blocks = [node for node in file.enclosing(span) if isinstance(node, ast.With)]
    if not blocks or not any(file.covers(blocks[-1], frame) for frame in seen.scored.frames):
        raise NotApplicable
    if program.trains_in(file, [blocks[-1]]):
        raise NotApplicable
    splices = layout.removed(file, [statement], [statement])
    return Edit(
        f"delete {file.line_name(statement.lineno)}", tuple(splices), "mended", "the validation runs in eval mode"
    )


def _pass_mode(program: Program, seen: DropoutInEval) -> Edit:
    if seen.is_stray_layer or seen.op not in op_names.DROPOUTS:
        raise NotApplicable
    file, call = program.call_at(seen.site.span, seen.op)
    function = files.function_at(seen.site.span)
    if function is None or not takes_self(function):
        raise NotApplicable
    splice = layout.with_keyword(file, call, "training", "self.training")
    return Edit("pass training=self.training", (splice,), "mended", "this dropout is off in eval mode")
