"""The first candidate for each cause, as the `help:` of its findings."""

from __future__ import annotations

from dataclasses import replace

from graphcheck.findings import Finding, Fix, Result
from graphcheck.fixes import plan
from graphcheck.fixes.edits import Sources
from graphcheck.fixes.program import Program


def with_first_candidates(result: Result, diffs: bool) -> Result:
    sources = Sources()
    try:
        causes = plan.causes(Program(sources, result))
    except Exception:  # the advice in words still stands, and must reach the user whatever the source is like
        return result
    findings = list(result.findings)
    for conflicts, edits in (cause for cause in causes if cause.edits):
        fix = Fix(edits[0].kind, edits[0].summary, sources.spliced(edits[0].splices).diff() if diffs else ())
        own = [index for index, finding in enumerate(findings) if set(finding.conflicts) & set(conflicts)]
        for index in own:
            is_shown_with_first = findings[index].blame == findings[own[0]].blame
            findings[index] = _led_by(findings[index], fix if is_shown_with_first else replace(fix, diff=()))
    return replace(result, findings=tuple(findings))


def _led_by(finding: Finding, fix: Fix) -> Finding:
    return replace(finding, fixes=(fix, *(other for other in finding.fixes if other.kind != fix.kind)))
