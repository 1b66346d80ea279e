"""Corrects `gradient-reused`: call `zero_grad()` after the step."""

from __future__ import annotations

from collections.abc import Iterator

from graphcheck.base.interventions import ClearAfterStep, lines_of
from graphcheck.fixes.corrections import _calls
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.lint import phrases
from graphcheck.lint.analysis.grad_history import Reuse
from graphcheck.lint.findings import Finding


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    reuse = finding.subject
    if not isinstance(reuse, Reuse) or not reuse.backward_between:  # two steps on one gradient may be meant
        raise NotApplicable
    file, step, optimizer = _calls.step_at(program, reuse.step.site)
    yield Edit(
        f"call {optimizer}.zero_grad() after its step",
        (_calls.clear_after(program, file, step, f"{optimizer}.zero_grad()"),),
        "corrected",
        f"{phrases.networks(reuse.leaves)} now gets each gradient once, and no longer the sum of all so far",
        intervention=ClearAfterStep(step=lines_of(reuse.step.site)),
    )
