from __future__ import annotations

from collections.abc import Iterator

from graphcheck import phrases
from graphcheck.analysis import Analysis
from graphcheck.findings import Finding, Fix
from graphcheck.rules._conflicts import cases
from graphcheck.rules._rule import Rule


def check(analysis: Analysis) -> Iterator[Finding]:
    # The inputs of a checkpoint are saved as well as read again; that finding says it all.
    conflicts = analysis.overwrites.conflicts
    raising = {key[:2] for key, conflict in conflicts.items() if any(read.raises for read in conflict.reads)}
    for case in cases(analysis, lambda c: c.holding == "recompute" and (c.write.site, c.backward.site) not in raising):
        first = case.first
        if first.difference:
            message = f"{case.needing} recomputes a checkpointed segment differently from its forward"
            saves = f"the checkpointed forward uses {case.subject}" if first.name else "runs in a checkpoint"
            writes = f"when it is recomputed, {first.difference}"
            fixes = [
                Fix(
                    "bind",
                    "pass the checkpoint all that it depends on as arguments, and change no mode or "
                    "attribute of its modules until after the backward",
                )
            ]
        else:
            message = f"{case.writing} changes what {case.needing} recomputes a checkpointed segment with"
            saves = f"the checkpointed forward reads {case.subject}"
            writes = ("changes it" if case.write.seen else "shares its memory, which then changes") + case.others
            forward = phrases.line(first.saved_at.parting_from(case.write.site), case.write.site.span)
            confine = f", and pass it {phrases.inputs_argument(case.wanted, case.backward)}"
            fixes = [
                Fix("redo-forward", f"run the forward of {forward} after {case.writing}"),
                Fix(
                    "reorder",
                    f"move {case.writing} after {case.needing}"
                    + (f"{confine} (which needs use_reentrant=False)" if case.write.optimizer else ""),
                ),
            ]
            if not first.leaf:
                fixes = [
                    Fix("clone", f"give the checkpoint a clone of {first.name or 'the tensor'} as an argument"),
                    fixes[1],
                ]
        note = "PyTorch will not raise here, and the gradient is wrong: it is that of another forward than the loss's"
        yield case.finding(
            RULE.name, message, saves=saves, writes=writes, needs="runs the segment again", notes=[note], fixes=fixes
        )


RULE = Rule(
    name="stale-recompute",
    check=check,
    summary="A checkpointed segment is recomputed with other weights or state than its forward had.",
    severity="error",
    why="""
        Activation checkpointing drops a segment's activations and runs it again during the backward, with whatever
        its weights, buffers and variables hold by then. PyTorch compares no values, so after a step, a buffer update
        or a loop variable that has moved on, the gradient is silently that of a forward which never ran.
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
        It compares the tensors that the segment reads, and the floats and flags that it passes to ops. If the
        recomputation takes another branch, only the tensors' values are compared from there on. Random state is not
        compared.
    """,
)
