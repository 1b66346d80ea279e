"""Corrects `ddp-reduction`: switch find_unused_parameters, or make the checkpoints non-reentrant."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from graphcheck.base.events import FailedReduction
from graphcheck.base.interventions import NoDdp
from graphcheck.fixes import layout
from graphcheck.fixes.corrections import _calls
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.lint import phrases
from graphcheck.lint.findings import Finding

_WITHOUT_DDP = NoDdp()


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    event = finding.subject
    assert isinstance(event, FailedReduction)
    if event.reentrant:
        yield replace(_calls.non_reentrant(program), intervention=_WITHOUT_DDP)
    if event.site.library:
        raise NotApplicable
    file, call = program.call_at(event.site.span)
    if event.idle and not event.twice and not event.finds_unused:
        splice = layout.with_keyword(file, call, "find_unused_parameters", "True")
        idle = f"{phrases.networks(event.idle)} will still get no gradient in such iterations"
        yield Edit("pass find_unused_parameters=True", (splice,), consequence=idle, intervention=_WITHOUT_DDP)
    elif event.twice and event.finds_unused and not event.idle:
        splices = layout.without_keyword(file, call, "find_unused_parameters")
        risk = "DDP will now raise if a later iteration leaves a parameter unused"
        yield Edit("drop find_unused_parameters", tuple(splices), "assumed", risk, intervention=_WITHOUT_DDP)
