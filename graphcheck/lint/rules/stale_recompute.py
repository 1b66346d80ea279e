from __future__ import annotations

from collections.abc import Iterator

from graphcheck.base.events import FailedRecomputation, Site
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.findings import Finding, Fix
from graphcheck.lint.rules._rule import BACKWARD, Rule, finding, labels
from graphcheck.lint.rules._stale_tensors import described_groups


def check(analysis: Analysis) -> Iterator[Finding]:
    if failure := analysis.history.last_torch_error(FailedRecomputation):
        yield _refused(failure)
    yield from _silent(analysis)


def _refused(failure: FailedRecomputation) -> Finding:
    backward = failure.backward
    blame = failure.parted_at or failure.checkpoint or backward.site
    marks = labels(backward.site, "runs the segment again", number=2, calls=BACKWARD)
    if failure.checkpoint:
        marks += labels(
            failure.checkpoint, "runs a segment, and drops its activations", number=1, primary=not failure.parted_at
        )
    if failure.parted_at:
        marks += labels(failure.parted_at, f"this time {failure.difference}", number=3, primary=True)
    advice = (
        "make both runs alike: switch off caches inside the segment, and pass what varies to "
        "checkpoint() as an argument"
    )
    return finding(
        RULE,
        "error",
        f"{phrases.backward(backward.site)} recomputes a checkpointed segment, which differs from its forward",
        Site(blame.frames[:1]),
        backward.site,
        (),
        silent=False,
        fixes=(Fix("pure-segment", advice),),
        labels=tuple(marks),
        notes=("use_reentrant=True or determinism_check='none' could stop the error, and leave a wrong gradient",),
        raised=failure.message,
        only_if_fatal=True,
    )


def _silent(analysis: Analysis) -> Iterator[Finding]:
    # The inputs of a checkpoint are saved as well as read again; that finding says it all.
    conflicts = analysis.overwrites.conflicts
    raising = {key[:2] for key, conflict in conflicts.items() if any(read.raises for read in conflict.reads)}
    for group in described_groups(
        analysis, lambda c: c.saved_via == "recompute" and (c.write.site, c.backward.site) not in raising
    ):
        main = group.main_read
        if main.difference:
            message = f"{group.needing} recomputes a checkpointed segment differently from its forward"
            saves = f"the checkpointed forward uses {group.subject}" if main.name else "runs in a checkpoint"
            writes = f"when it is recomputed, {main.difference}"
        else:
            message = f"{group.writing} changes what {group.needing} recomputes a checkpointed segment with"
            saves = f"the checkpointed forward reads {group.subject}"
            writes = ("changes it" if group.write.seen else "shares its memory, which then changes") + group.others
        note = "PyTorch will not raise here, and the gradient is wrong: it belongs to another forward than the loss"
        yield group.finding(RULE.name, message, saves=saves, writes=writes, needs="runs the segment again", note=note)


RULE = Rule(
    name="stale-recompute",
    check=check,
    summary="Checkpointed code is run again with other weights or state than its forward had.",
    severity="error",
    messages=(
        "Recomputed values for the following tensors have different metadata than during the forward pass",
        "A different number of tensors was saved during the original forward and recomputation",
    ),
    why="""
        Activation checkpointing drops the activations, and runs that code again during the backward. It then uses
        whatever its weights, buffers and variables hold by then. PyTorch compares no values. So after a step, a buffer
        update, or a change to a loop variable, the gradient is silently wrong.
    """,
    bad="""
        from torch.utils.checkpoint import checkpoint

        layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
        x = torch.randn(8, 4, requires_grad=True)
        for layer in layers:
            x = checkpoint(lambda h: layer(h).tanh(), x, use_reentrant=False)
        x.sum().backward()
    """,
    good="""
        from torch.utils.checkpoint import checkpoint

        layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
        x = torch.randn(8, 4, requires_grad=True)
        for layer in layers:
            x = checkpoint(lambda h, layer: layer(h).tanh(), x, layer, use_reentrant=False)
        x.sum().backward()
    """,
    limits="""
        It compares the tensors that the checkpointed code reads, and the numbers, flags and strings that it passes to
        ops. If the second run takes another branch, only tensors are compared from there on. Random state is compared
        only for dropout.
    """,
)
