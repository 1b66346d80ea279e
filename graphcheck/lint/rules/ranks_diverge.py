from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from graphcheck.base.events import Change, Leaf, Site
from graphcheck.lint import phrases
from graphcheck.lint.analysis.divergence import Cause, Divergence, difference_of, exceeds_rounding
from graphcheck.lint.analysis.rank_log import WeightSample
from graphcheck.lint.analysis.ranks import Ranks
from graphcheck.lint.findings import Finding, Fix
from graphcheck.lint.rules import _ranks
from graphcheck.lint.rules._rule import STEP, Rule, finding, labels
from graphcheck.source import files

_EFFECT = "the ranks now train different models on each other's gradients, and a checkpoint has only one of them"
_ON_ALL = Fix("on-every-rank", "run this on every rank; only printing and saving belong to one")


class _Blame(NamedTuple):
    """The line at which the ranks part, what it does, and the way out."""

    site: Site
    what: str
    fix: Fix


def compare(ranks: Ranks, _: Sequence[Finding]) -> Iterator[Finding]:
    by_line: dict[Site, list[tuple[Divergence, _Blame]]] = defaultdict(list)
    for found in ranks.divergences:
        if _is_ours(found, ranks):
            blame = _blame(found, ranks)
            by_line[blame.site].append((found, blame))
    for together in by_line.values():
        first, blame = min(together, key=lambda pair: (pair[0].steps.start, pair[0].difference is None))
        yield _finding(first, blame, [found for found, _ in together])
    if not by_line:
        yield from _from_samples(ranks)


def _is_ours(found: Divergence, ranks: Ranks) -> bool:
    if found.replica.averaged_by != "nothing":
        return found.cause is not Cause.NOT_AVERAGED  # that is `unsynced-gradient`
    # Where ranks exchange activations, a weight outside DDP may be one rank's part of a layer. A scalar is not.
    return not ranks.logs[found.ranks[0]].splits_model or not found.replica.leaf.shape


def _finding(first: Divergence, blame: _Blame, together: list[Divergence]) -> Finding:
    leaves = {found.replica.leaf for found in together}
    involved = tuple(sorted({rank for found in together for rank in found.ranks}))
    is_beside = first.cause is Cause.NOT_AVERAGED
    how = "no DDP averages its gradient" if is_beside else f"it {_when(first)}"
    marks = labels(blame.site, blame.what, primary=True, calls=STEP if first.cause is Cause.STEP else ())
    if blame.site.span != first.replica.site.span and first.replica.averaged_by != "nothing":
        marks += labels(first.replica.site, "the ranks average their gradients here")
    return finding(
        RULE,
        "warning" if is_beside else "error",
        f"{phrases.networks(leaves)} {'differs' if len(phrases.groups(leaves)) == 1 else 'differ'} between "
        f"{phrases.ranks(involved)}: {how}",
        blame.site,
        None,
        leaves,
        ranks=involved,
        fixes=(blame.fix,),
        labels=tuple(marks),
        notes=(_ranks.evidence(phrases.leaf(first.replica.leaf), first.ranks, first.difference), _EFFECT),
    )


def _when(found: Divergence) -> str:
    steps = found.steps
    if not steps.start:
        return "began before the first step"
    if found.is_after_jump:
        return "began in a later phase, which graphcheck skipped ahead to"
    if len(steps) > 1:
        return f"began between steps {steps.start} and {steps[-1]}"
    return f"began {'after' if found.cause is Cause.WRITE else 'in'} step {steps.start}"


def _blame(found: Divergence, ranks: Ranks) -> _Blame:
    replica = found.replica
    if found.cause is Cause.NOT_AVERAGED:
        advice = "make it a part of a module before DDP wraps that, or wrap it in a DDP of its own"
        return _Blame(replica.site, "trains it, on each rank's own data", Fix("wrap-in-ddp", advice))
    if found.cause is Cause.START:
        advice = "broadcast rank 0's weights before the first step, or seed all ranks alike while the model is built"
        return _Blame(
            replica.site,
            "averages the gradients, but the ranks start with different weights",
            Fix("broadcast-weights", advice),
        )
    made = [(rank, change) for rank, change in zip(found.ranks, found.changes, strict=True) if change and change.site]
    if not made:
        return _Blame(replica.site, "the copies changed where no write was seen", _ON_ALL)
    rank, change = made[0]
    site = change.site or replica.site
    if found.cause is Cause.SETTINGS:
        return _blame_settings(found, ranks, change, made[1][1])
    target = "gradient" if found.cause is Cause.GRADIENT else "weights"
    if len(made) == 1 or made[1][1].site != site:
        other = next(each for each in found.ranks if each != rank)
        does = "steps" if found.cause is Cause.STEP else f"changes the {target}"
        if found.cause is Cause.WRITE:
            advice = "run this on every rank, or before DDP wraps the model, or broadcast the weights afterwards"
            return _Blame(site, f"{does} on rank {rank}, but not on rank {other}", Fix("on-every-rank", advice))
        return _Blame(site, f"{does} on rank {rank}, but not on rank {other}", _ON_ALL)
    if found.cause is Cause.STEP:
        advice = "give the optimizer the same state on every rank: load its checkpoint on all, and seed its noise alike"
        return _Blame(
            site, "gives different weights from the same gradient and learning rate", Fix("same-state", advice)
        )
    if found.cause is Cause.UNSEEN:
        return _Blame(site, "the copies differ by the time of this step, and no line was seen to do it", _ON_ALL)
    advice = "use only values that all ranks share: all-reduce what it depends on, or seed its random numbers alike"
    return _Blame(site, f"changes the {target} differently on each rank", Fix("same-values", advice))


def _blame_settings(found: Divergence, ranks: Ranks, step: Change, other: Change) -> _Blame:
    assert step.optimizer is not None and other.optimizer is not None and step.site is not None
    name = next(
        name for name in {**step.settings, **other.settings} if step.settings.get(name) != other.settings.get(name)
    )
    pairs = zip((step, other), found.ranks, strict=True)
    values = " and ".join(f"{_number(each.settings.get(name))} on rank {rank}" for each, rank in pairs)
    first, second = (
        ranks.logs[rank].rate_steps.get(optimizer.number, Counter())
        for rank, optimizer in zip(found.ranks, (step.optimizer, other.optimizer), strict=True)
    )
    if odd := next((site for site in (*first, *second) if (site in first) != (site in second)), None):
        return _Blame(odd, f"runs on rank {found.ranks[odd not in first]} alone, so {name} is {values}", _ON_ALL)
    advice = f"compute {name} from values that all ranks share; a metric has to be all-reduced first"
    site = next(iter(first), None) or _assignment_to(name, step.site)
    site = site or (step.optimizer.created if found.steps.start == 1 else None) or step.site
    return _Blame(site, f"{name} is {values}", Fix("same-values", advice))


def _number(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _assignment_to(setting: str, step: Site) -> Site | None:
    """The line `group["lr"] = ...`, if the files on the way to the step have just one."""
    spans = [
        files.span_of(node, file)
        for file in dict.fromkeys(frame.file for frame in step.frames)
        for node in ast.walk(files.tree(file))
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        if isinstance(node.slice, ast.Constant) and node.slice.value == setting
    ]
    return Site((spans[0],)) if len(spans) == 1 else None


def _from_samples(ranks: Ranks) -> Iterator[Finding]:
    """Between a monitor's windows only the weights are known, and not what changed them."""
    taken: dict[object, dict[tuple[int, int], dict[int, WeightSample]]] = defaultdict(lambda: defaultdict(dict))
    for rank, log in sorted(ranks.logs.items()):
        for sample in log.samples:
            taken[sample.group, sample.model][sample.moment][rank] = sample
    for moments in taken.values():
        shared = [samples for _, samples in sorted(moments.items()) if len(samples) > 1]
        if shared and (unlike := _unlike(shared[-1])):
            last_equal, first_unequal = 0, _forwards(shared[0])
            for before, after in pairwise(shared):
                if not _unlike(before) and _unlike(after):
                    last_equal, first_unequal = _forwards(before), _forwards(after)
            yield _sample_finding(shared[-1], unlike, last_equal or 1, first_unequal)


def _forwards(samples: dict[int, WeightSample]) -> int:
    return next((sample.moment[0] for sample in samples.values()), 0)


def _unlike(samples: dict[int, WeightSample]) -> list[tuple[int, str]]:
    first, *_ = samples.values()
    return [
        (rank, name)
        for rank, sample in samples.items()
        for name, (_, found) in sample.weights.items()
        if name in first.weights and exceeds_rounding(first.weights[name][1], found)
    ]


def _sample_finding(samples: dict[int, WeightSample], unlike: list[tuple[int, str]], start: int, end: int) -> Finding:
    (lowest, reference), *_ = samples.items()
    rank, name = unlike[0]
    shape, own = reference.weights[name]
    difference = difference_of(shape, own, samples[rank].weights[name][1])
    leaves = [Leaf(reference.weights[each][0], True, each) for each in dict.fromkeys(each for _, each in unlike)]
    involved = tuple(sorted({lowest, *(each for each, _ in unlike)}))
    return finding(
        RULE,
        "error",
        f"the weights of this model differ between {phrases.ranks(involved)}: "
        f"it began between iterations {start} and {end}",
        reference.site,
        None,
        leaves,
        ranks=involved,
        fixes=(Fix("find-line", f"`graphcheck run --steps {end}` follows each change, and names the line"),),
        labels=tuple(
            labels(
                reference.site,
                f"{phrases.plural(len(leaves), 'parameter')} had other values on each rank after its step",
                primary=True,
            )
        ),
        notes=(_ranks.evidence(name, (lowest, rank), difference), _EFFECT),
    )


RULE = Rule(
    name="ranks-diverge",
    compare=compare,
    summary="A weight that should be equal on all ranks differs between them.",
    severity="error",
    severity_when="; warning for a parameter beside a DDP model that nothing averages",
    why="""
        DDP makes the weights equal once, and after that only averages the gradients. If one rank then does something
        alone, such as a clip, a scheduler's step or loading a checkpoint, the ranks train different models. Nothing
        raises, and the loss still falls, but less far.

        graphcheck compares the ranks' weights whenever gradients are averaged, by DDP or by your own `all_reduce` of
        `.grad`. It blames the first change that differed.
    """,
    bad=_ranks.example("""
        if dist.get_rank() == 0:
            print(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()
    """),
    good=_ranks.example("""
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        if dist.get_rank() == 0:
            print(norm)
        optimizer.step()
    """),
    limits="""
        It needs `graphcheck run` or `monitor`, and two ranks on one machine. If you average by hand, it needs torch
        2.7.

        It does not report sharded weights, buffers, training under `Join`, or weights that become equal again, as in
        local SGD and SAM. If the ranks exchange activations, a parameter outside DDP is taken for one rank's part of a
        layer.
    """,
)
