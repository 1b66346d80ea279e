"""Qualifies the result of a `--no-weights` run, which saw no real values. It runs in the parent, without torch."""

from __future__ import annotations

import os
from dataclasses import replace

from graphcheck.lint import phrases, rules
from graphcheck.lint.findings import Finding, Placeholder, Result
from graphcheck.source import files

_SKIPPED = (
    "--no-weights computes no values, so these were not judged: non-finite-loss, non-finite-gradient, "
    "wrong-backward, samples-mixed, future-leak, misaligned-labels, constant-output, "
    "no-update for gradients that vanish or are rounded away, ineffective-freeze for masked gradients, "
    "and writes that PyTorch lets pass, other than an optimizer's"
)
_MOST_PLACES = 8


def qualified(result: Result) -> Result:
    """Adds the caveats, and makes notes of findings that a branch decided by a placeholder value might refute."""
    placeholders = sorted(result.placeholders, key=lambda each: (not each.may_mislead, each.span[:2]))
    remarks = [_SKIPPED]
    if placeholders:
        places = phrases.listed(map(_place, placeholders), _MOST_PLACES)
        remarks.append(f"a made-up value may have steered the script, at {places}")
    doubt = next((each for each in placeholders if each.may_mislead), None)
    findings = [_in_doubt(finding, doubt) if doubt else finding for finding in result.findings]
    return replace(result, findings=tuple(rules.in_order(findings)), remarks=(*result.remarks, *remarks))


def _in_doubt(finding: Finding, doubt: Placeholder) -> Finding:
    if not (finding.fails and finding.silent and rules.rule_named(finding.rule).is_provisional):
        return finding
    note = f"a made-up value decided the branch at {_place(doubt)}, so this may not happen with real weights"
    return finding.as_note(note)


def _place(placeholder: Placeholder) -> str:
    return files.place(placeholder.span).rpartition("-packages" + os.sep)[2]
