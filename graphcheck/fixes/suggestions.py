"""The first candidate for each cause, as the `help:` of its findings."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from graphcheck.findings import DiffLine, Finding, Fix, Result
from graphcheck.fixes import plan
from graphcheck.fixes.edits import Sources
from graphcheck.fixes.program import Program


def suggest(result: Result, *, diffs: bool = True) -> Result:
    if not any(finding.conflicts for finding in result.findings):
        return result
    sources = Sources()
    try:
        causes = plan.causes(Program(sources, result))
    except Exception:  # the advice in words still stands, and must reach the user whatever the source is like
        return result
    findings = list(result.findings)
    for conflicts, edits in (cause for cause in causes if cause.edits):
        if any(read.raises and not read.write.seen for conflict in conflicts for read in conflict.reads):
            continue  # with the writer unknown, an untested edit would be a guess
        fix = Fix(edits[0].kind, edits[0].summary, _short_diff(sources.spliced(edits[0].splices)) if diffs else ())
        own = [index for index, finding in enumerate(findings) if set(finding.conflicts) & set(conflicts)]
        for index in own:
            is_shown_with_first = findings[index].blame == findings[own[0]].blame
            findings[index] = _led_by(findings[index], fix if is_shown_with_first else replace(fix, diff=()))
    return replace(result, findings=tuple(findings))


def _short_diff(sources: Sources) -> tuple[DiffLine, ...]:
    """A line that is only inserted or moved needs its neighbours, or nothing would say where it goes."""
    bare, placed = sources.diff(), sources.diff(context=1)
    signs = [line.sign for line in placed]
    inserts = any(before == " " and sign == "+" for before, sign in pairwise(signs))
    return placed if inserts else bare


def _led_by(finding: Finding, fix: Fix) -> Finding:
    return replace(finding, fixes=(fix, *(other for other in finding.fixes if other.kind != fix.kind)))
