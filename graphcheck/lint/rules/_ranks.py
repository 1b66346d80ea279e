"""Words and examples that the rules on several ranks share."""

from __future__ import annotations

from textwrap import dedent, indent

from graphcheck.lint import phrases
from graphcheck.lint.analysis.divergence import Difference


def evidence(name: str, ranks: tuple[int, int], difference: Difference | None) -> str:
    if difference is None:
        return f"the checksums of {name} differ between {phrases.ranks(ranks)}"
    digits = next(count for count in range(4, 18) if len({f"{each:.{count}g}" for each in difference.values}) > 1)
    first, second = (f"{value:.{digits}g} on rank {rank}" for value, rank in zip(difference.values, ranks, strict=True))
    return f"when last compared, {name}{list(difference.position) or ''} was {first} and {second}"


def example(loop: str) -> str:
    """A program for `torchrun --nproc-per-node 2` with this loop."""
    start = """
        import torch.distributed as dist

        dist.init_process_group("gloo")
        torch.manual_seed(dist.get_rank())
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(8):
            optimizer.zero_grad()
            loss = model(torch.randn(8, 4)).square().mean()
            loss.backward()"""
    return dedent(start) + indent(dedent(loop), "    ")
