"""Corrects `gradient-leak`: give the leaking backward `inputs=`, or clear the gradient that it leaves behind."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from graphcheck.base.interventions import RestoreGradients, lines_of
from graphcheck.fixes import layout
from graphcheck.fixes.corrections import _calls
from graphcheck.fixes.edits import File, NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.fixes.strategies import _backward_inputs
from graphcheck.lint import phrases
from graphcheck.lint.analysis.grad_history import Leak
from graphcheck.lint.findings import Finding
from graphcheck.source import dataflow


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    assert isinstance(finding.subject, Leak)
    mix, owner = finding.subject
    if mix.step.optimizer.number is None or (owner and owner.number is None):
        raise NotApplicable
    sharers = (owner.number,) if owner and owner.number is not None else ()
    loss = phrases.loss(mix.foreign.site)
    edit = Edit(
        "",
        (),
        "corrected",
        f"{loss} no longer trains {phrases.networks(finding.leaves)}",
        intervention=RestoreGradients(
            lines_of(mix.foreign.site), optimizer=mix.step.optimizer.number, except_shared_with=sharers
        ),
    )
    with suppress(NotApplicable):
        if owner:
            splices = _backward_inputs.restrict(
                program, [mix.foreign], without=mix.step.optimizer.parameters - owner.parameters
            )
            yield replace(edit, summary=f"keep {loss} to its own parameters", splices=tuple(splices))
        elif program.wanted_from(mix.foreign) & mix.foreign.reaches <= mix.step.optimizer.parameters | mix.read_inputs:
            file, call = program.call_at(mix.foreign.site.span, "backward")
            names = ", ".join(_inputs_read(file, call))
            splice = layout.with_keyword(file, call, "inputs", f"[{names}]")
            yield replace(edit, summary=f"keep {loss} to {names}", splices=(splice,))
    if mix.foreign.clock < mix.intended.clock:
        file, _, intended, _ = program.common_block(mix.intended.site, mix.step.site)
        step_file, step, optimizer = _calls.step_at(program, mix.step.site)
        if step_file is file and step in file.block_of(intended):
            splice = layout.before(file, intended, [f"{layout.indent_of(file, intended)}{optimizer}.zero_grad()"])
            yield replace(edit, summary=f"clear {optimizer} before its own backward", splices=(splice,))


def _inputs_read(file: File, backward: ast.Call) -> list[str]:
    """The variables whose `.grad` the rest of the function reads."""
    scope = file.parents[file.statements_around(backward)[-1]]
    reads = (node for node in ast.walk(scope) if isinstance(node, ast.Attribute) and node.attr == "grad")
    names = [dataflow.dotted(node.value) for node in reads if node.lineno > backward.lineno]
    if not names or None in names:
        raise NotApplicable
    return list(dict.fromkeys(filter(None, names)))
