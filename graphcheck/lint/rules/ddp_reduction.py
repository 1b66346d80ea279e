from __future__ import annotations

from collections.abc import Iterator

from graphcheck.base.events import FailedReduction
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.findings import Finding, Fix, Label
from graphcheck.lint.rules._rule import Rule, finding


def check(analysis: Analysis) -> Iterator[Finding]:
    event = analysis.history.last_torch_error(FailedReduction)
    if event is None:
        return
    leaves = event.twice or event.idle
    names = phrases.listed(sorted(map(phrases.leaf, leaves)))
    message, notes, fixes = _marked_twice(event, names) if event.twice else _never_marked(event, names)
    yield finding(
        RULE,
        "error",
        message,
        event.site,
        None,
        leaves,
        silent=False,
        fixes=tuple(fixes),
        labels=(Label(event.site.span, "expects one gradient for each parameter in every iteration", primary=True),),
        notes=tuple(notes),
        raised=event.message[:80],
        only_if_fatal=True,
        subject=event,
    )


def _never_marked(event: FailedReduction, names: str) -> tuple[str, list[str], list[Fix]]:
    if not event.idle:
        return (
            "DDP's last reduction did not finish, though every parameter got gradient on this rank",
            [],
            [Fix("use-parameters", "look at the other ranks, and at whether an earlier backward was interrupted")],
        )
    message = f"DDP still waits for the gradient of {names}, which the last backward did not reach"
    use = Fix(
        "use-parameters", "if they should train, use their output in the loss; if never, freeze them before wrapping"
    )
    if event.finds_unused:
        return (
            message,
            [
                "find_unused_parameters=True looks at what forward returns, and they lead "
                "to an output that the loss ignores"
            ],
            [use],
        )
    flag = Fix("find-unused", "if some iterations leave them unused on purpose, pass find_unused_parameters=True")
    return (
        message,
        ["static_graph=True is not a fix if the set of used parameters changes: it then raises"],
        [flag, use],
    )


def _marked_twice(event: FailedReduction, names: str) -> tuple[str, list[str], list[Fix]]:
    notes = []
    fixes = []
    if event.reentrant:
        notes.append("a reentrant checkpoint runs a backward of its own, which DDP cannot foresee")
        fixes.append(Fix("non-reentrant", "pass use_reentrant=False to checkpoint"))
    else:
        fixes.append(Fix("use-in-forward", "use these parameters only inside the forward of the wrapped module"))
    if not event.finds_unused:
        notes.append("find_unused_parameters=True does not help")
    elif not event.idle:
        fixes.append(
            Fix("drop-find-unused", "drop find_unused_parameters=True: no parameter was unused in this iteration")
        )
    return f"DDP marks {names} as ready twice in one iteration", notes, fixes


_SETUP = """
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        net = nn.Linear(4, 1)
        net.spare = nn.Linear(4, 1)
        model = nn.parallel.DistributedDataParallel(net{flag})
        for x in torch.randn(2, 8, 4):
            model(x).sum().backward()
"""

RULE = Rule(
    name="ddp-reduction",
    check=check,
    summary="DistributedDataParallel gets no gradient for a parameter, or gets it twice.",
    severity="error",
    severity_when=", when PyTorch's error ends the run",
    messages=(
        "Expected to have finished reduction in the prior iteration before starting a new one",
        "Expected to mark a variable ready only once",
    ),
    why="""
        DDP expects exactly one gradient for each parameter in each backward. A parameter that the loss does not use
        gets none. A parameter inside a reentrant checkpoint is counted twice if it is used again, or if
        `find_unused_parameters=True` has already counted it as unused. So that flag cures the first error, and can
        cause the second.
    """,
    bad=_SETUP.format(flag=""),
    good=_SETUP.format(flag=", find_unused_parameters=True"),
    limits="""
        DDP raises at the first parameter that is counted twice, so only that one is named.
    """,
)
