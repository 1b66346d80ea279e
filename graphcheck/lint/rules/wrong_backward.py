from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphcheck.base.events import GatherGradient, Leaves, Site, WrongGradient
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.analysis.ranks import Ranks
from graphcheck.lint.findings import Finding, Fix, Label
from graphcheck.lint.rules import _functions
from graphcheck.lint.rules._rule import BACKWARD, Rule, finding, labels, on_purpose

_SAME_GRADIENT = 0.02  # of the largest element, which allows for half precision


def check(analysis: Analysis) -> Iterator[Finding]:
    optimized = analysis.grad_history.owned
    for events in analysis.wrong_gradients.by_function.values():
        # A gradient that is left out matters only if something could have learnt from it.
        relevant = [
            event._replace(starved=analysis.wrong_gradients.starved_by(event))
            for event in events
            if event.mismatch.order == 2 or not event.mismatch.is_missing or event.leads_to & optimized
        ]
        certain = [event for event in relevant if not _doubt(event, optimized)]
        if certain:
            yield _finding(certain, optimized)
        elif relevant:
            yield _finding(relevant[:1], optimized).as_note(_doubt(relevant[0], optimized) or "")


def compare(ranks: Ranks, _: Sequence[Finding]) -> Iterator[Finding]:
    """An element of a gather's result that two ranks give different gradients has lost one of them."""
    first: dict[object, tuple[int, GatherGradient]] = {}
    found: dict[Site, Finding] = {}
    for rank, log in sorted(ranks.logs.items()):
        for event in log.gathers:
            lowest, other = first.setdefault((event.site, event.group, event.number), (rank, event))
            pairs: list[tuple[float, float]] = []
            for theirs, ours in zip(other.upstream, event.upstream, strict=False):
                if theirs and ours:
                    pairs += zip(theirs.sample, ours.sample, strict=False)
            largest = max((abs(value) for pair in pairs for value in pair), default=0)
            if unlike := [(a, b) for a, b in pairs if a and b and abs(a - b) > _SAME_GRADIENT * largest]:
                values = f"{unlike[0][0]:.4g} on rank {lowest} and {unlike[0][1]:.4g} on rank {rank}"
                found.setdefault(event.site, _gather_finding(event, values))
    yield from found.values()


def _gather_finding(event: GatherGradient, values: str) -> Finding:
    name = event.function.name
    returning = _functions.returning(event.function)
    marks = labels(event.site, "gathers from all ranks", number=1, primary=not returning)
    if returning:
        marks.append(Label(returning, "has only this rank's part of the gradient", primary=True, number=2))
    advice = "all_reduce the gradient before you take this rank's slice, or use torch.distributed.nn.all_gather"
    return finding(
        RULE,
        "warning",
        f"{name}.backward drops the gradient that the other ranks' losses give to this rank's input",
        Site((returning,)) if returning else event.site,
        None,
        (),
        ranks=event.group,
        fixes=(Fix("reduce-gradient", advice), on_purpose(RULE)),
        labels=tuple(marks),
        notes=(f"one element of its result got a gradient of {values}, and nothing adds those up",),
    )


def _doubt(event: WrongGradient, optimized: Leaves) -> str | None:
    """Why it may be meant, or do no harm."""
    mismatch = event.mismatch
    if mismatch.order == 2:
        return None
    if mismatch.needs_other_upstream:
        return "it is right for the gradient that it gets now, and goes wrong once its result is scaled or weighted"
    if mismatch.is_missing:
        is_starved = event.starved & optimized
        return (
            None
            if is_starved
            else "those parameters get gradient in other ways, so this one may be left out on purpose"
        )
    if mismatch.factor is not None and not mismatch.is_slip:
        return "a gradient may be scaled or reversed on purpose; if not, a constant or a sign is missing"
    if mismatch.is_bounded:
        return "the other elements are right, and these only smaller, as where a gradient is bounded on purpose"
    return None


def _finding(events: list[WrongGradient], optimized: Leaves) -> Finding:
    event = events[0]
    function, mismatch = event.function, event.mismatch
    name = _input(event)
    alike = [each for each in events if each.mismatch.is_missing == mismatch.is_missing]
    names = phrases.listed(_input(each) for each in alike if each.mismatch.order == mismatch.order)
    leaves = event.leads_to
    if mismatch.order == 2:
        message = f"the second derivative through {function.name} is wrong, though the first is right"
        fix = Fix(
            "differentiable-backward",
            "compute the backward in torch ops, from saved inputs and outputs only: autograd takes any other value "
            "from the forward for a constant, and cannot follow NumPy, a kernel or @once_differentiable",
        )
    elif mismatch.is_missing:
        leaves = event.starved & optimized or leaves & optimized
        message = f"{function.name}.backward gives no gradient for {names}, which leads to {phrases.networks(leaves)}"
        fix = Fix("return-gradient", f"return the gradient for {name}; if none is meant, detach {name} at the call")
    else:
        amount = "a wrong gradient" if mismatch.factor is None else f"{mismatch.factor:.3g} times the gradient"
        message = f"{function.name}.backward gives {amount} for {names}"
        fix = Fix(
            "correct-backward",
            "correct it, and test it with torch.autograd.gradcheck, on float64 inputs that require grad",
        )
    returning = _functions.returning(function)
    blame = Site((returning,)) if returning else event.site
    marks = labels(event.site, f"runs {function.name}", number=1, primary=not returning)
    if event.differentiated_at:
        marks += labels(event.backward, "asks for a graph of its gradient", number=2, calls=BACKWARD)
        marks += labels(event.differentiated_at, "differentiates that again", number=4, calls=BACKWARD)
    else:
        marks += labels(event.backward, "runs the backward", number=2, calls=BACKWARD)
    if returning:
        text = "leaves a part out of that graph" if mismatch.order == 2 else "is not the derivative of forward"
        marks.append(Label(returning, text, primary=True, number=3))
    return finding(
        RULE,
        "warning",
        message,
        blame,
        event.differentiated_at or event.backward,
        leaves,
        fixes=(fix, on_purpose(RULE)),
        labels=tuple(marks),
        notes=(_evidence(event),),
    )


def _input(event: WrongGradient) -> str:
    position = event.mismatch.position
    return "the incoming gradient" if position is None else _functions.parameter(event.function, position)


def _evidence(event: WrongGradient) -> str:
    mismatch = event.mismatch
    element = _input(event) + (str(list(mismatch.element)) if mismatch.shape else "")
    source = "autograd" if mismatch.order == 2 else "the backward"
    text = (
        f"for {element}, finite differences give {mismatch.numeric:.4g}, and {source} gives {mismatch.claimed + 0:.4g}"
    )
    if mismatch.order == 2 or mismatch.needs_other_upstream:
        text = f"with a random grad_output, {text}"
    return text + (
        f"; {mismatch.wrong} of {mismatch.tried} elements that were tried differ" if mismatch.tried > 1 else ""
    )


_EXAMPLE = """
        class Swish(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x.sigmoid()

            @staticmethod
            def backward(ctx, gradient):
                (x,) = ctx.saved_tensors
                return gradient * x.sigmoid() * {rest}

        Swish.apply(nn.Linear(4, 4)(torch.randn(8, 4))).square().mean().backward()
"""

RULE = Rule(
    name="wrong-backward",
    check=check,
    compare=compare,
    summary="The backward of a custom Function is not the derivative of its forward.",
    severity="warning",
    severity_when="; note when it is off by one factor, is only bounded, or is right for the gradient that it gets now",
    outranks=("no-gradient", "no-update", "dead-loss-term"),
    why="""
        PyTorch checks only the shapes that a custom backward returns, and a network often learns a little even from a
        wrong gradient. So a dry run calls the Function again on copies of its real inputs, in float64 if it can. It
        changes them slightly, and compares the slope with your backward. If your loss needs the second derivative, that
        is compared too.
    """,
    bad=_EXAMPLE.format(rest="(1 - x * (1 - x.sigmoid()))"),
    good=_EXAMPLE.format(rest="(1 + x * (1 - x.sigmoid()))"),
    limits="""
        It needs a dry run without `--writable` or `--allow-writes`. It checks Functions in your own files, in the first
        three calls from each line. It skips a Function that is given a module or a function, as a checkpoint is.

        Some gradients are wrong on purpose, so it misses bugs in these: a forward that is the identity, is flat or
        jumps; and a backward that passes its gradient straight through, scales it by an argument, clamps, quantises or
        draws random numbers. It also misses an error of less than a tenth, and one for a symmetric matrix. If the
        forward fills only part of a buffer, the backward may return the whole gradient for it.

        The report names each Function that it could not check: one that communicates, takes only half precision, or has
        more than 33 million elements. One that communicates is checked only if it is a gather whose backward sends
        nothing. That takes two ranks.
    """,
)
