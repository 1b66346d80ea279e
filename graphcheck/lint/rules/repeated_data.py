from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from graphcheck.base.events import Batch, Digest, Replica, Site
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.analysis.divergence import exceeds_rounding
from graphcheck.lint.analysis.rank_log import ReplicaLog
from graphcheck.lint.analysis.ranks import Ranks
from graphcheck.lint.findings import Finding, Fix, Label
from graphcheck.lint.rules._rule import Rule, finding, labels

_LEAST_BATCHES = 3


def check(analysis: Analysis) -> Iterator[Finding]:
    for order in analysis.replicas.repeated_orders.values():
        made = labels(order.loader, f"draws from a {order.sampler}") if order.loader else []
        yield finding(
            RULE,
            "warning",
            f"each epoch has the same order, because nothing gives the {order.sampler} a new epoch",
            order.loop,
            None,
            (),
            fixes=(Fix("set-epoch", "call sampler.set_epoch(epoch) at the start of each epoch, before this loop"),),
            labels=(*labels(order.loop, "gets the same batches again", primary=True), *made),
            notes=(
                f"two epochs began with the samples {', '.join(map(str, order.indices))}",
                "the same samples share a batch throughout, and each rank keeps to one part of the data",
            ),
        )


def compare(ranks: Ranks, _: Sequence[Finding]) -> Iterator[Finding]:
    logs = {rank: log for rank, log in sorted(ranks.logs.items()) if not log.splits_model}
    for model in dict.fromkeys(model for log in logs.values() for model in log.batches):
        batches = {rank: log.batches[model] for rank, log in logs.items() if model in log.batches}
        if alike := [rank for rank in batches if any(_are_same(batches, rank, other) for other in batches)]:
            first = batches[alike[0]][0]
            count = min(len(batches[rank]) for rank in alike)
            marks = labels(first.site, "gets the same data on each", primary=not first.loader)
            if first.loader:
                marks += labels(first.loader, "gives every rank the same batches", primary=True)
            yield _finding(
                first.loader or first.site, alike, marks, f"all {count} batches that were compared were equal"
            )
            return
    by_hand = [copies for copies in Ranks(logs).copies() if _replica_of(copies).averaged_by == "the script"]
    if by_hand and all(map(_have_one_gradient, by_hand)):
        site = _replica_of(by_hand[0]).site
        marks = labels(site, "averages gradients that are equal already", primary=True)
        yield _finding(site, list(by_hand[0]), marks, "each rank had computed the same gradient, in every step")


def _replica_of(copies: dict[int, ReplicaLog]) -> Replica:
    return next(iter(copies.values())).replica


def _are_same(batches: dict[int, list[Batch]], rank: int, other: int) -> bool:
    """One fixed input, such as a whole graph, is no batch."""
    pairs = list(zip(batches[rank], batches[other], strict=False))
    if rank == other or len(pairs) < _LEAST_BATCHES or len({own.inputs for own, _ in pairs}) < 2:
        return False
    draws = len({own.random_state for own, _ in pairs}) == len(pairs)
    return all(_is_same_batch(own, theirs, draws=draws) for own, theirs in pairs)


def _is_same_batch(one: Batch, other: Batch, *, draws: bool) -> bool:
    """Unless dropout or noise explains it, another loss shows that each rank picks its own part of what it is given."""
    if draws and one.random_state != other.random_state:
        return one.inputs == other.inputs or (bool(one.loaded) and one.loaded == other.loaded)
    losses_agree = one.loss is not None and other.loss is not None and math.isclose(one.loss, other.loss, rel_tol=1e-4)
    return one.inputs == other.inputs and losses_agree


def _have_one_gradient(copies: dict[int, ReplicaLog]) -> bool:
    first, *others = copies.values()
    numbers = [number for number in first.rounds if all(number in log.rounds for log in others)]
    gradients = [[log.rounds[number].gradient for log in copies.values()] for number in numbers]
    return len(numbers) >= _LEAST_BATCHES and all(_are_close(own, each) for own, *rest in gradients for each in rest)


def _are_close(one: Digest | None, other: Digest | None) -> bool:
    return one is not None and other is not None and not exceeds_rounding(one, other)


def _finding(site: Site, alike: list[int], marks: list[Label], evidence: str) -> Finding:
    advice = "give the loader a DistributedSampler, or else split the data or seed its generator by the rank"
    return finding(
        RULE,
        "warning",
        f"{phrases.ranks(alike)} train on the same batches, so {phrases.plural(len(alike), 'rank')} do the work of one",
        site,
        None,
        (),
        ranks=tuple(alike),
        fixes=(Fix("split-data", advice),),
        labels=tuple(marks),
        notes=(evidence,),
    )


_EXAMPLE = """
    from torch.utils.data import DataLoader, DistributedSampler

    data = torch.randn(48, 4)
    sampler = DistributedSampler(data, num_replicas=2, rank=0)
    loader = DataLoader(data, batch_size=8, sampler=sampler)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(2):{}
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
"""

RULE = Rule(
    name="repeated-data",
    check=check,
    compare=compare,
    summary="Ranks train on the same batches, or a shuffling sampler repeats its order in each epoch.",
    severity="warning",
    why="""
        Without a `DistributedSampler`, ranks with the same seed draw the same batches. Their average is just the
        gradient of one rank. So the batch is smaller than you think, and the other ranks' work is wasted. If you have
        that sampler but do not call `set_epoch`, every epoch has the same order.
    """,
    bad=_EXAMPLE.format(""),
    good=_EXAMPLE.format("\n        sampler.set_epoch(epoch)"),
    limits="""
        Batches are compared under `graphcheck run` and `monitor`, between ranks on one machine that average their
        gradients. It does not report ranks that exchange activations, as when they split a model, or ranks that each
        shuffle all the data in their own order. The order of epochs is checked for samplers that have `shuffle` and
        `set_epoch`.
    """,
)
