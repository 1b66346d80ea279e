"""The last lines of a report: what was found, and how much was seen."""

from __future__ import annotations

from collections import Counter

from graphcheck.lint import phrases
from graphcheck.lint.findings import Ending, Fix, Result, by_cause
from graphcheck.lint.vital_signs import VitalSigns
from graphcheck.report import unseen

UNTESTED = "the suggested edit is untested; `graphcheck fix` looks for a repair and proves it"

_MAX_OPTIMIZERS = 6
_ENDINGS = {
    Ending.STILL_RUNNING: "the {subject} is still running",
    Ending.FINISHED: "the {subject} finished",
    Ending.STEPS_TAKEN: "",
    Ending.FAIL_FAST: "stopped by --fail-fast",
    Ending.INTERRUPTED: "interrupted",
    Ending.TIMEOUT: "the {subject} {detail}",
    Ending.CRASHED: "the {subject} {detail}",
    Ending.POST_MORTEM: "{detail}",
}


def headline(result: Result) -> str:
    if not result.unreached or result.is_unchecked:
        return _findings_and_extent(result)
    never_ran = f"{phrases.plural(len(result.unreached), 'training call')} never ran"
    if result.status == 2:
        return f"could not check: {never_ran} (--strict); {_findings_and_extent(result)}"
    return f"{never_ran}; in what did, {_findings_and_extent(result)}"


def has_reservations(result: Result, signs: VitalSigns) -> bool:
    """Then a headline without findings is not shown in green."""
    return result.is_partial or bool(signs.hints) or (result.overfit is not None and result.overfit.fits is False)


def _findings_and_extent(result: Result) -> str:
    severities = Counter(first.severity for first, *_ in by_cause(result.findings))
    found = ", ".join(phrases.plural(count, severity) for severity, count in severities.items())
    ending = _ENDINGS[result.ending].format(subject=result.subject, detail=result.detail or "crashed")
    if result.ending is Ending.POST_MORTEM:
        if result.crash and not found:
            return f"the crash left too little behind; {ending}"
        return f"{found}, from what the crash left behind" if found else f"nothing to explain: {ending}"
    if result.all_backwards and not result.internal_error:
        calls = phrases.plural(result.all_backwards, "backward call")
        if result.backwards < result.all_backwards:
            calls = f"the {result.backwards} of {calls} that {'was' if result.backwards == 1 else 'were'} checked"
        return f"{found or 'no findings'} in {calls}; {ending}"
    if result.status == 2 and result.is_unchecked:
        reason = "graphcheck failed" if result.internal_error else ending if result.was_cut_off else None
        seen = f"after {_extent(result)}" if result.backwards else "before any backward was seen"
        text = f"could not check: {reason} {seen}" if reason else "could not check: no backward was seen"
        return f"{text}; {found}" if found else text
    if result.ending in (Ending.STEPS_TAKEN, Ending.FAIL_FAST, Ending.INTERRUPTED):
        text = f"{found or 'no findings'} in {_stretch(result)}"
        return text + (f"; {ending}" if ending else "") + (f" ({_extent(result)})" if result.steps else "")
    return f"{found or 'no findings'}; {ending}" + (f" ({_extent(result)})" if result.backwards else "")


def _stretch(result: Result) -> str:
    fast_forward = result.fast_forward
    steps, backwards = (
        (fast_forward.first_steps, fast_forward.first_backwards) if fast_forward else (result.steps, result.backwards)
    )
    counts = [count for name, count in steps.items() if name not in result.lagging] or steps.values()
    count, unit = (min(counts), "step") if counts else (backwards, "backward call")
    later = (
        f" and {phrases.plural(len(fast_forward.phases), 'later phase')}"
        if fast_forward and fast_forward.phases
        else ""
    )
    return f"the first {unit if count == 1 else phrases.plural(count, unit)}{later}"


def _extent(result: Result) -> str:
    if not result.steps:
        return phrases.plural(result.backwards, "backward call")
    (name, count), *rest = result.steps.items()
    parts = [f"{name} {phrases.plural(count, 'step')}", *(f"{name} {count}" for name, count in rest)]
    if len(parts) > _MAX_OPTIMIZERS:
        parts[_MAX_OPTIMIZERS - 1 :] = [f"and {len(parts) - _MAX_OPTIMIZERS + 1} more optimizers"]
    return ", ".join(parts)


def caveats(result: Result, *, with_unreached: bool = True) -> list[str]:
    lines = ["; ".join(group) for group in unseen.unreached(result)] if with_unreached else []
    if result.lagging and result.backwards:
        behind = phrases.listed(
            f"{name} ({phrases.plural(result.steps.get(name, 0), 'step')})" for name in result.lagging
        )
        lines.append(f"{behind} took too few steps, so that part of the training was not fully checked")
    if result.suppressed:
        raising = sum(not finding.silent for finding in result.suppressed)
        crash = f"; {raising} of them would still crash under plain Python" if raising else ""
        lines.append(f"{phrases.plural(len(result.suppressed), 'finding')} suppressed{crash}")
    return [*lines, *remarks(result)]


def remarks(result: Result) -> list[str]:
    has_diff = any(finding.has_diff for finding in result.findings)
    untested = [UNTESTED] if has_diff else []
    return [*unseen.too_short(result), *_not_sent(result), *unseen.other_ranks(result), *result.remarks, *untested]


def _not_sent(result: Result) -> list[str]:
    if not result.not_sent:
        return []
    return [f"refused {phrases.listed(result.not_sent, 6)}: a dry run only downloads (--allow-network lets it send)"]


def help_line(fix: Fix) -> str:
    """For a report that has no room for the diff."""
    return f"help: {fix.summary}" + (" (untested)" if fix.diff else "")
