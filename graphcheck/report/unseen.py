"""What a check did not see: calls that never ran, and rules that had too few steps."""

from __future__ import annotations

from collections.abc import Iterator

from graphcheck.base.events import Span
from graphcheck.lint import phrases, rules
from graphcheck.lint.findings import Ending, Result
from graphcheck.source import files
from graphcheck.source.unreached import Condition, Obstacle, Why

_MOST_GROUPS = 8
_MOST_CONDITIONS = 3


def unreached(result: Result) -> Iterator[list[str]]:
    """For each obstacle: a sentence, a line for each call behind it, and what to do."""
    groups: dict[Why, list[Span]] = {}
    for span, why in result.unreached:
        # Only a backward or a step shows which functions were called.
        is_unknown = why.obstacle is Obstacle.UNCALLED and result.was_cut_off and not result.backwards
        groups.setdefault(Why(Obstacle.LATER) if is_unknown else why, []).append(span)
    listed = list(groups.items())
    for why, spans in listed[:_MOST_GROUPS]:
        yield [
            f"{phrases.plural(len(spans), 'call')} never ran, {_reason(why, len(spans), result)}",
            *(f"{files.place(span)}  {phrases.code(span)}" for span in spans),
            f"help: {_advice(why, result)}",
        ]
    if others := [span for _, spans in listed[_MOST_GROUPS:] for span in spans]:
        yield [f"{phrases.plural(len(others), 'more call')} never ran", ", ".join(map(files.place, others))]


def _reason(why: Why, count: int, result: Result) -> str:
    it, needs, comes = ("it", "needs", "comes") if count == 1 else ("they", "need", "come")
    if why.has_namesake:
        return f"as no call of {why.function} got there"
    if why.obstacle is Obstacle.UNCALLED:
        return f"as nothing that ran called {why.function}"
    if why.obstacle is Obstacle.CONDITION:
        return f"as {it} {needs} {phrases.listed(map(_condition, why.conditions), _MOST_CONDITIONS)}"
    if result.ending is Ending.FINISHED:
        return f"though the {result.subject} finished"
    return f"as {it} {comes} later than the run went"


def _condition(condition: Condition) -> str:
    goal = f"reach `case {condition.pattern}`" if condition.pattern else f"be {str(condition.needed).lower()}"
    return f"`{phrases.code(condition.span)}` to {goal} ({files.place(condition.span)})"


def _advice(why: Why, result: Result) -> str:
    is_cut_short = result.ending is Ending.STEPS_TAKEN
    if why.obstacle is Obstacle.UNCALLED:
        return "if it is a part of your training, check a run that calls it"
    if why.obstacle is Obstacle.CONDITION:
        longer = ", or go further with --steps or --to-end" if is_cut_short else ""
        return f"check again with arguments or settings that lead there{longer}"
    if is_cut_short:
        return "go further with --steps or --to-end, or shorten what comes before"
    if result.ending is Ending.FINISHED:
        return "look for a loop that is empty, or for an early return"
    return "check again once the run gets that far"


def too_short(result: Result) -> list[str]:
    if not result.unjudged or result.was_cut_off:
        return []
    taken = phrases.plural(max(result.steps.values()), "step")
    needed = max(rules.rule_named(name).needs_steps for name in result.unjudged)
    names = phrases.listed(result.unjudged, len(result.unjudged))
    return [f"the {result.subject} took only {taken}, too few to check for {names}; that takes {needed}"]


def other_ranks(result: Result) -> list[str]:
    if not result.rank_log or result.was_cut_off:
        return []
    return ["only one rank was seen, so its weights and batches were not compared with those of the others"]
