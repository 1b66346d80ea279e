from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence

from graphcheck.base.events import Site
from graphcheck.lint import phrases
from graphcheck.lint.analysis.mismatches import Stand, mismatch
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
    stands = mismatch(ranks.states, has_crashed=ranks.has_crashed) or {}
    groups: dict[Stand, list[int]] = defaultdict(list)
    for rank, stand in stands.items():
        groups[stand].append(rank)
    placed = [(stand, stand.site) for stand in groups if stand.site]
    if not placed:
        return
    sites = [site for _, site in placed]
    guilty, site = min(placed, key=lambda pair: (*_innocence(pair[0], pair[1], sites), len(groups[pair[0]])))
    shows_sizes = len({stand.collective and stand.collective.kind for stand in groups}) == 1
    doings = {stand: _doing(stand, each, shows_sizes=shows_sizes) for stand, each in groups.items()}
    marks = [
        mark
        for stand, at in placed
        for mark in labels(
            at, doings[stand], primary=stand is guilty, apart_from=next((s for s in sites if s != at), None)
        )
    ]
    others = [doing for stand, doing in doings.items() if stand is not guilty]
    yield finding(
        RULE,
        "error",
        f"{doings[guilty]}, while {phrases.listed(others)}" if others else f"{doings[guilty]} for each other",
        site,
        None,
        (),
        silent=False,
        ends_run=True,
        ranks=tuple(stands),
        fixes=(_way_out(guilty, list(groups)),),
        labels=tuple(marks),
        notes=("ranks pair their collectives by order alone, so a real run hangs here until its timeout, or crashes",),
    )


def _innocence(stand: Stand, site: Site, sites: list[Site]) -> tuple[bool, bool, bool]:
    """The likely cause is under an `if` that the other ranks are not in, and is a call that the script makes itself."""
    is_by_script = stand.collective is not None and stand.collective.maker == "script"
    return stand.has_finished, not _is_conditional(site, sites), not is_by_script


def _is_conditional(site: Site, sites: list[Site]) -> bool:
    return bool(_tests_around(site).difference(*(_tests_around(other) for other in sites if other != site)))


def _tests_around(site: Site) -> set[ast.AST]:
    return {node for frame in site.frames for node in files.enclosing(frame) if isinstance(node, ast.If)}


def _doing(stand: Stand, ranks: list[int], *, shows_sizes: bool) -> str:
    who = phrases.ranks(ranks)
    collective = stand.collective
    if collective is None:
        one, several = ("has finished", "have finished") if stand.has_finished else ("waits", "wait")
        return f"{who} {several if ranks[1:] else one}"
    what = collective.kind or "a collective"
    if collective.maker == "DDP":
        what = "the backward's all_reduce" if collective.in_backward else "DDP's broadcast"
    elif shows_sizes and collective.sizes:
        what += f" of {sum(collective.sizes):,} bytes"
    return f"{who} {'are' if ranks[1:] else 'is'} in {what}"


def _way_out(guilty: Stand, stands: list[Stand]) -> Fix:
    made = [stand.collective for stand in stands if stand.collective]
    if len(made) == len(stands) and len({(each.kind, each.site) for each in made}) == 1:
        return _SAME_SIZE
    sites = [stand.site for stand in stands if stand.site]
    is_conditional = guilty.site is not None and _is_conditional(guilty.site, sites)
    if guilty.collective and guilty.collective.maker == "DDP":
        return _WITHOUT_DDP if is_conditional and not guilty.collective.in_backward else _EVEN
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
