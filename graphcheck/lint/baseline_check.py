"""Compares a result with a baseline, or writes the baseline from it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from graphcheck.base import output_file
from graphcheck.base.errors import GraphcheckError
from graphcheck.base.events import Span
from graphcheck.lint import phrases, rules
from graphcheck.lint.analysis.flows import GradientFlow
from graphcheck.lint.baseline import Accepted, Baseline
from graphcheck.lint.findings import Ending, Finding, Result
from graphcheck.lint.gradient_map import GradientMap
from graphcheck.lint.rules import flow_changed
from graphcheck.lint.selection import Selection
from graphcheck.source import files


def without_accepted(result: Result, baseline: Baseline) -> Result:
    accepted = [finding for finding in result.findings if Accepted.of(finding) in baseline.accepted]
    new = tuple(finding for finding in result.findings if finding not in accepted)
    return replace(result, findings=new, suppressed=(*result.suppressed, *accepted))


def compared(result: Result, baseline: Baseline, selection: Selection) -> Result:
    """Drops the accepted findings, and adds one for each change of the map. Apply the selection to `result` first."""
    result = without_accepted(result, baseline)
    happening = set(map(Accepted.of, (*result.findings, *result.suppressed)))
    remarks = list(result.remarks)
    gap = _gap_in(result)
    changes = Result()
    if result.flow.backwards:
        anywhere = result.flow.backwards[0].site.span
        found = _changes(baseline, result.flow, anywhere, saw_all=gap is None)
        changes = selection.apply(Result(findings=tuple(found)))
    if gap:
        remarks.append(f"{gap}, so a loss that trains less than in the baseline would not have shown")
    elif gone := [each.rule for each in baseline.accepted if each not in happening]:
        remarks.append(
            f"the baseline accepts {phrases.listed(gone)}, which no longer happens; renew it (--update-baseline)"
        )
    return replace(
        result,
        findings=tuple(rules.in_order((*result.findings, *changes.findings))),
        suppressed=(*result.suppressed, *changes.suppressed),
        remarks=tuple(remarks),
    )


def _changes(baseline: Baseline, flow: GradientFlow, anywhere: Span, *, saw_all: bool) -> list[Finding]:
    """A map is compared only with one that was made in the same way. What else differs is no change of the program."""
    today = GradientMap(flow)
    if baseline.measured:
        return list(flow_changed.compare(baseline, today, anywhere, saw_all=saw_all))
    inferred = GradientMap(flow._replace(measured=(), obstacles=()), as_in_format_1=baseline.format == 1)
    if changes := list(flow_changed.compare(baseline, inferred, anywhere, saw_all=saw_all)):
        return changes
    corrections = list(flow_changed.compare(baseline, today, anywhere, saw_all=saw_all))
    return [flow_changed.outdated(corrections)] if corrections else []


def updated(result: Result, path: Path) -> Result:
    shown = files.shown_path(str(path))
    if gap := _gap_in(result):
        raise GraphcheckError(f"{shown} was not written, because {gap}")
    output_file.write(path, Baseline.of(result).text())
    return replace(result, remarks=(*result.remarks, f"wrote the baseline {shown}"))


def _gap_in(result: Result) -> str | None:
    if not result.backwards:
        return "no backward was seen"
    if result.is_unchecked or result.ending is Ending.FAIL_FAST:
        return f"the {result.subject} was not checked to its end"
    if result.misses_phases:
        return "not all later phases were reached"
    return None
