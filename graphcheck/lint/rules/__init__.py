"""The rules. Each module here whose name has no leading underscore defines one, as `RULE`."""

from __future__ import annotations

import difflib
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

from graphcheck.base.errors import GraphcheckError
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.analysis.ranks import Ranks
from graphcheck.lint.findings import Finding
from graphcheck.lint.rules._rule import Rule

_SEVERITIES = ("error", "warning", "note")


@cache
def all_rules() -> dict[str, Rule]:
    modules = (info.name for info in pkgutil.iter_modules(__path__) if not info.name.startswith("_"))
    rules: list[Rule] = [importlib.import_module(f"{__name__}.{module}").RULE for module in modules]
    return {rule.name: rule for rule in rules}


def rule_named(name: str) -> Rule:
    if name not in all_rules():
        (nearest,) = difflib.get_close_matches(name, all_rules(), n=1, cutoff=0)
        raise GraphcheckError(f"there is no rule named {name!r}; did you mean {nearest!r}?")
    return all_rules()[name]


def needing_more_than(steps: int) -> tuple[str, ...]:
    """The rules that need more steps. Empty for a program that takes none, as they have nothing to judge there."""
    return tuple(name for name, rule in all_rules().items() if 0 < steps < rule.needs_steps)


def check(analysis: Analysis, on_error: Callable[[Exception], None]) -> list[Finding]:
    """A rule that fails does not take the findings of the others with it."""
    found: list[Finding] = []
    for rule in all_rules().values():
        try:
            found += rule.check(analysis)
        except Exception as error:
            on_error(error)
    found = [
        replace(finding, only_if_fatal=False)
        if finding.raised and analysis.history.is_fatal(finding.raised)
        else finding
        for finding in found
    ]
    causes = [finding for finding in found if not any(_explains(other, finding) for other in found)]
    return in_order(_for_now(finding, analysis.history.has_jumped) for finding in causes)


def compare(ranks: Ranks, found: list[Finding], on_error: Callable[[Exception], None]) -> list[Finding]:
    """Adds to the ranks' own findings those that take several ranks. One of the same rule and line replaces theirs."""
    new: list[Finding] = []
    for rule in all_rules().values():
        try:
            new += rule.compare(ranks, [finding for finding in found if finding.rule == rule.name])
        except Exception as error:
            on_error(error)
    replaced = {(finding.rule, finding.blame) for finding in new}
    found = [finding for finding in found if (finding.rule, finding.blame) not in replaced]
    if any(finding.rule == "unsynced-gradient" and finding.fails for finding in (*found, *new)):
        new = [finding for finding in new if finding.rule != "ranks-diverge"]  # that is only what follows from it
    return in_order([*found, *new])


def _for_now(finding: Finding, has_jumped: bool) -> Finding:
    """The end of a run settles a doubt, unless the run has skipped some iterations."""
    if finding.doubt is None or not finding.fails:
        return finding
    note = f"{finding.doubt}; a run of the whole script, with --to-end, decides"
    return replace(finding.as_note(note), if_finished=None if has_jumped else finding)


def in_order(found: Iterable[Finding]) -> list[Finding]:
    return sorted(
        found, key=lambda f: (_SEVERITIES.index(f.severity), f.raised is None, f.blame[:2], (f.use or ())[:2])
    )


def _explains(cause: Finding, symptom: Finding) -> bool:
    """One cause gets one finding: that of the rule which says more about it."""
    if symptom.rule not in all_rules()[cause.rule].outranks or not cause.fails:
        return False
    is_same_place = cause.blame == symptom.blame and symptom.use in (cause.use, None)
    return is_same_place or bool(cause.leaves & symptom.leaves)
