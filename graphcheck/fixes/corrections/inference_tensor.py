"""Corrects `inference-tensor`: use `no_grad` in place of `inference_mode`."""

from __future__ import annotations

from collections.abc import Iterator

from graphcheck.base.events import RefusedInference
from graphcheck.base.interventions import NoInferenceMode
from graphcheck.fixes import layout
from graphcheck.fixes.corrections import _switches
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.lint.findings import Finding


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    event = finding.subject
    assert isinstance(event, RefusedInference)
    switches = _switches.around(program, event.made_at, ("inference_mode",)) if event.made_at else []
    if not switches or any(switch.is_conditional for switch in switches):
        raise NotApplicable
    splices = []
    for file, node, *_ in switches:
        splices += [*layout.importing_torch(file), file.replace(node, f"{layout.torch(file)}.no_grad()")]
    yield Edit(
        f"use no_grad in place of the inference_mode of {switches[0].file.line_name(switches[0].node.lineno)}",
        tuple(splices),
        consequence="what is computed there still gets no gradient; if it should, use neither",
        intervention=NoInferenceMode(),
    )
