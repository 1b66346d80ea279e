"""Corrects `scaler-misuse`: call `unscale_()` before the clip."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from graphcheck.base.events import Step
from graphcheck.base.interventions import ScaleClipBound, lines_of
from graphcheck.fixes import layout
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.lint import phrases
from graphcheck.lint.analysis.scaling import Misuse, ScalerMisuse
from graphcheck.lint.findings import Finding


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    fault = finding.subject
    if not isinstance(fault, ScalerMisuse):
        raise NotApplicable
    if fault.kind is not Misuse.CLIP_SCALED or not fault.scaler.is_on:  # one that is off would prove any edit
        raise NotApplicable
    file = program.sources[fault.site.span.file]
    clip = file.statement_at(fault.site.span)
    steps = [call for call in program.calls if isinstance(call, Step) and call.optimizer.parameters & fault.leaves]
    calls = dict.fromkeys(program.call_at(step.site.span, ".step")[1] for step in steps)
    lines = [
        f"{ast.unparse(call.func).removesuffix('step')}unscale_({ast.unparse(call.args[0])})"
        for call in calls
        if call.args
    ]
    yield Edit(
        f"call {phrases.listed(lines)} before the clip",
        (layout.before(file, clip, [layout.indent_of(file, clip) + line for line in lines]),) if lines else (),
        "corrected",
        f"the bound now holds for the true gradient of {phrases.networks(fault.leaves)}, and not for the scaled one",
        intervention=ScaleClipBound(lines_of(fault.site)),
    )
