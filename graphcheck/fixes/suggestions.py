"""Shows the first remedy of each overwrite as a diff, where the run supports one. Nothing is run or proved."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from graphcheck.base import debug
from graphcheck.fixes import plan
from graphcheck.fixes.edits import Sources
from graphcheck.fixes.program import Program
from graphcheck.lint.findings import DiffLine, Result


def suggest(result: Result, *, diffs: bool = True) -> Result:
    """Give the first fix of each overwrite its edit. Which remedies are offered, and in which order, stays as it is."""
    if not any(finding.conflicts for finding in result.findings):
        return result
    sources = Sources()
    try:
        program = Program(sources, result)
        choices = [(cause.conflicts, plan.advised(program, cause)) for cause in plan.choices(program)]
    except Exception as error:  # the advice in words still stands, and must reach the user whatever the source is like
        debug.swallowed(error, "no edit could be planned")
        return result
    findings = list(result.findings)
    for conflicts, edit in choices:
        if edit is None:
            continue
        edited = sources.spliced(edit.splices)
        cured = {index: finding for index, finding in enumerate(findings) if set(finding.conflicts) & set(conflicts)}
        shown = [index for index, each in cured.items() if each.advice and each.advice.offered[0] in edit.remedies]
        for index in shown:
            first, *others = cured[index].fixes
            first = replace(first, summary=edit.summary, diff=edited.patch() if diffs else None)
            if diffs and cured[index].blame == cured[shown[0]].blame:  # a terminal shows the lines once
                first = replace(first, lines=_short_diff(edited))
            findings[index] = replace(cured[index], fixes=(first, *others))
    return replace(result, findings=tuple(findings))


def _short_diff(sources: Sources) -> tuple[DiffLine, ...]:
    """A line that is only inserted or moved needs its neighbours, or nothing would say where it goes."""
    bare = sources.diff()
    placed = sources.diff(context=1)
    signs = [line.sign for line in placed]
    inserts = any(before == " " and sign == "+" for before, sign in pairwise(signs))
    return placed if inserts else bare
