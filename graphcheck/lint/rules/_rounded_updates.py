"""The findings of `no-update` for updates that are too small for the weights' dtype."""

from __future__ import annotations

import re

from graphcheck.lint import phrases
from graphcheck.lint.analysis.lost_updates import LostUpdate
from graphcheck.lint.analysis.weight_changes import Progress
from graphcheck.lint.findings import Finding, Fix
from graphcheck.lint.rules import _casts
from graphcheck.lint.rules._rule import STEP, Rule, finding, labels

_MOST_LINES = 5


def rounded_away(rule: Rule, progress: Progress) -> Finding | None:
    mostly_lost = progress.lost_updates.mostly_lost()
    lost = mostly_lost or progress.lost_updates.unmoved()
    if not lost:
        return None
    step = progress.last
    name = step.optimizer.name
    dtype = phrases.listed(sorted({each.latest.dtype for each in lost}))
    leaves = [each.latest.leaf for each in lost]
    if all(each.never_moved for each in lost):
        subject = phrases.networks(leaves)
        message = f"{name} does not move {subject}: each update is too small for {dtype}, and is rounded away"
        text = f"has gradient for {phrases.plural(len(lost), 'parameter')} that it leaves unchanged"
    else:
        share = sum(each.unmoved for each in lost) * 100 // sum(each.pushed for each in lost)
        message = f"most of each update by {name} is too small for weights in {dtype}, and is rounded away"
        text = f"leaves {share}% of the sampled weights of {phrases.networks(leaves)} as they were"
    notes = _numbers(lost)
    hopeless = sum(each.cannot_move for each in lost)
    if hopeless:
        which = "these weights" if hopeless == len(lost) else f"{hopeless} of these {len(lost)} parameters"
        notes.append(
            f"Adam's update is about as large as its learning rate, so at this rate no gradient can move {which}"
        )
    if dtype == "float32":
        fix = Fix("rescale", "train a quantity near 1, such as a factor or a logarithm, or raise its learning rate")
    else:
        fix = Fix("float32-weights", "keep these parameters in float32, and leave the casting to autocast")
    marks = labels(step.site, text, primary=True, calls=STEP)
    if cast := _casts.line_of(leaves):
        marks += labels(cast, f"casts them to {dtype}")
    return finding(
        rule,
        "error" if hopeless else "warning",
        message,
        step.site,
        None,
        leaves,
        count=progress.steps,
        optimizer=name,
        fixes=(fix,),
        labels=tuple(marks),
        notes=tuple(notes),
    )


def _numbers(lost: list[LostUpdate]) -> list[str]:
    """One line for each parameter, or for those that differ only in the number of their layer."""
    folded: dict[str, list[LostUpdate]] = {}
    for each in sorted(lost, key=lambda each: (not each.never_moved, phrases.leaf(each.latest.leaf))):
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", phrases.leaf(each.latest.leaf))
        folded.setdefault(pattern, []).append(each)
    lines = []
    for pattern, alike in list(folded.items())[:_MOST_LINES]:
        latest = alike[0].latest
        name = f"{pattern} ({len(alike)} parameters)" if alike[1:] else phrases.leaf(latest.leaf)
        pushed = sum(each.latest.pushed for each in alike)
        moved = pushed - sum(each.latest.unmoved for each in alike)
        lines.append(
            f"{name}: a step at a rate of {latest.rate:g} moved {moved} of {pushed} sampled weights; "
            f"one of size {latest.size:.3g} needs an update above {latest.needed:.2g}"
        )
    if rest := sum(map(len, list(folded.values())[_MOST_LINES:])):
        lines.append(f"and {phrases.plural(rest, 'more parameter')}")
    return lines
