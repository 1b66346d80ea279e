from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence

from graphcheck.base.events import Site
from graphcheck.lint import phrases
from graphcheck.lint.analysis.mismatches import RankActivity, mismatch
from graphcheck.lint.analysis.ranks import Ranks
from graphcheck.lint.findings import Finding, Fix
from graphcheck.lint.rules import _ranks
from graphcheck.lint.rules._rule import Rule, finding, labels
from graphcheck.source import files

_ON_ALL = Fix(
    "on-every-rank", "make this call on every rank and in the same order; only printing and saving belong to one"
)
_WITHOUT_DDP = Fix("call-module", "to evaluate on one rank, call the wrapper's .module, which sends no buffers")
_EVEN = Fix("even-inputs", "give all ranks the same number of batches, and let none skip a backward; or use Join")
_SAME_SIZE = Fix("same-size", "pad the tensor to one shape and dtype on all ranks")


def compare(ranks: Ranks, _: Sequence[Finding]) -> Iterator[Finding]:
    activities = mismatch(ranks.states, has_crashed=ranks.has_crashed) or {}
    groups: dict[RankActivity, list[int]] = defaultdict(list)
    for rank, activity in activities.items():
        groups[activity].append(rank)
    placed = [(activity, activity.site) for activity in groups if activity.site]
    if not placed:
        return
    sites = [site for _, site in placed]
    blamed, site = min(placed, key=lambda pair: (*_blame_order(pair[0], pair[1], sites), len(groups[pair[0]])))
    shows_sizes = len({activity.collective and activity.collective.kind for activity in groups}) == 1
    descriptions = {activity: _described(activity, each, shows_sizes=shows_sizes) for activity, each in groups.items()}
    marks = [
        mark
        for activity, at in placed
        for mark in labels(
            at, descriptions[activity], primary=activity is blamed, apart_from=next((s for s in sites if s != at), None)
        )
    ]
    others = [description for activity, description in descriptions.items() if activity is not blamed]
    yield finding(
        RULE,
        "error",
        f"{descriptions[blamed]}, while {phrases.listed(others)}"
        if others
        else f"{descriptions[blamed]} for each other",
        site,
        None,
        (),
        silent=False,
        ends_run=True,
        ranks=tuple(activities),
        fixes=(_fix_for(blamed, list(groups)),),
        labels=tuple(marks),
        notes=("ranks pair their collectives by order alone, so a real run hangs here until its timeout, or crashes",),
    )


def _blame_order(activity: RankActivity, site: Site, sites: list[Site]) -> tuple[bool, bool, bool]:
    """The likely cause is under an `if` that the other ranks are not in, and is a call that the script makes itself."""
    is_by_script = activity.collective is not None and activity.collective.maker == "script"
    return activity.has_finished, not _is_conditional(site, sites), not is_by_script


def _is_conditional(site: Site, sites: list[Site]) -> bool:
    return bool(_tests_around(site).difference(*(_tests_around(other) for other in sites if other != site)))


def _tests_around(site: Site) -> set[ast.AST]:
    return {node for frame in site.frames for node in files.enclosing(frame) if isinstance(node, ast.If)}


def _described(activity: RankActivity, ranks: list[int], *, shows_sizes: bool) -> str:
    who = phrases.ranks(ranks)
    collective = activity.collective
    if collective is None:
        one, several = ("has finished", "have finished") if activity.has_finished else ("waits", "wait")
        return f"{who} {several if ranks[1:] else one}"
    what = collective.kind or "a collective"
    if collective.maker == "DDP":
        what = "the backward's all_reduce" if collective.in_backward else "DDP's broadcast"
    elif shows_sizes and collective.sizes:
        what += f" of {sum(collective.sizes):,} bytes"
    return f"{who} {'are' if ranks[1:] else 'is'} in {what}"


def _fix_for(blamed: RankActivity, activities: list[RankActivity]) -> Fix:
    made = [activity.collective for activity in activities if activity.collective]
    if len(made) == len(activities) and len({(each.kind, each.site) for each in made}) == 1:
        return _SAME_SIZE
    sites = [activity.site for activity in activities if activity.site]
    is_conditional = blamed.site is not None and _is_conditional(blamed.site, sites)
    if blamed.collective and blamed.collective.maker == "DDP":
        return _WITHOUT_DDP if is_conditional and not blamed.collective.in_backward else _EVEN
    return _EVEN if not is_conditional and any(each.maker == "DDP" for each in made) else _ON_ALL


RULE = Rule(
    name="collective-mismatch",
    compare=compare,
    summary="Ranks wait in different collectives, or one waits for a rank that has finished.",
    severity="error",
    why="""
        All ranks of a group must call the same collectives in the same order, and DDP calls some in each forward and
        backward. If only one rank calls `all_reduce` or `barrier`, or has one batch more, the job hangs until the
        backend times out after ten minutes or more. graphcheck ends the run a few seconds after two ranks differ, and
        shows where each one waits.
    """,
    bad=_ranks.example("""
        optimizer.step()
        if dist.get_rank() == 0:
            dist.barrier()
            print(loss.item())
    """),
    good=_ranks.example("""
        optimizer.step()
        dist.barrier()
        if dist.get_rank() == 0:
            print(loss.item())
    """),
    limits="""
        It needs `graphcheck run`, and two ranks on one machine. A slow rank, such as one that saves or validates, is
        waited for. Two calls of the same kind and size count as matching, even if they come from different lines.

        Ranks that wait for each other in different groups, or in `send` and `recv`, are found only if all of them are
        on this machine and block on the CPU, as with gloo.
    """,
)
