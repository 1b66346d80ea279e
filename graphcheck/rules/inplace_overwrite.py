from __future__ import annotations

from collections.abc import Iterator

from graphcheck import phrases
from graphcheck.analysis import Analysis
from graphcheck.findings import Finding, Fix
from graphcheck.rules._conflicts import Case, cases
from graphcheck.rules._rule import Rule
from graphcheck.rules._writes import out_of_place
from graphcheck.torch_api.messages import VERSION_ERROR


def check(analysis: Analysis) -> Iterator[Finding]:
    for case in cases(analysis, lambda conflict: conflict.holding == "saved" and not conflict.write.optimizer):
        if case.write.seen:
            message = f"{case.writing} overwrites {case.name}, which {case.needing} still needs"
        else:
            message = f"a write that graphcheck cannot see changes {case.name}, which {case.needing} still needs"
        yield case.overwrite(RULE.name, message, *advise(case))


def advise(case: Case) -> tuple[list[str], list[Fix]]:
    first, write = case.first, case.write
    saved = phrases.line(first.saved_at.span, write.site.span)
    clone = Fix("clone", f"on {saved}, use a clone of {first.name or 'the tensor that it saves'}")
    move = Fix("reorder", f"move {case.writing} after {case.needing}")
    no_copy = ".detach() and .data make no copy, so they do not help"

    if not write.seen:
        if first.raises and "BatchNorm" in first.node:
            sync = "under DistributedDataParallel, older releases of torch overwrite all buffers at every forward"
            return [sync], [
                Fix("one-forward", "pass DDP broadcast_buffers=False, or join the batches into one forward")
            ]
        if write.op in ("", "foreign"):
            return [no_copy], [clone]
        return [], [
            Fix("clone", f"copy where the memory is shared: clone the tensor of {case.writing}, or copy the array")
        ]
    if write.op.endswith("_norm"):
        return ["in training mode it updates the running statistics, which the forward in eval mode used"], [
            Fix("reorder", "run the forward in training mode first, or call backward on the other loss before it")
        ]
    if first.holding == "attribute":
        return [no_copy], [
            Fix("clone", f"keep a clone of {first.name or 'the tensor'} on ctx, or pass one in on {saved}")
        ]
    if write.op.startswith("embedding"):
        return ["with max_norm, a lookup rescales the rows of the weight in place", no_copy], [clone]
    if first.leaf or write.op == "data.__set__":
        notes = ["writing through .data only hides the error"] if first.raises else []
        if first.leaf in case.backward.reaches and case.backward.inputs is None and not case.trainers:
            notes.append(
                "if this write is an update from .grad, also keep that backward from adding to it, with inputs="
            )
        return notes, [move, clone]
    if rewritten := out_of_place(write.site, write.op):
        target = Fix(
            "clone", "if other code relies on seeing this write, keep it, and clone the tensor where it is saved"
        )
        return [], [clone, move] if first.name and "." in first.name else [Fix("out-of-place", rewritten), target]
    if first.made_at and first.made_at.span == first.saved_at.span:
        return [no_copy], [Fix("clone", f"write into a clone of the result of {saved}")]
    return [no_copy], [clone, move] if first.name and "." in first.name else [clone]


RULE = Rule(
    name="inplace-overwrite",
    check=check,
    summary="A write other than an optimizer's step changes a tensor that a later backward still needs.",
    severity="error",
    messages=(VERSION_ERROR,),
    why="""
        Many ops save an input or their result for the backward. `+=`, `relu_()`, `inplace=True`, slice assignment,
        `out=` and `load_state_dict` change that memory, also through a view. PyTorch raises for these. It does not
        for writes through `.data` or NumPy, for collectives and batch-norm statistics, or under saved-tensor hooks
        and checkpointing, and the gradient is then wrong in silence.

        Make the op out of place if nothing else needs to see its write. If the write has to last, as in a buffer,
        clone the tensor where it is saved, or write after the backward.
    """,
    bad="""
        layer, x = nn.Linear(4, 4), torch.randn(8, 4)
        hidden = torch.tanh(layer(x))
        hidden += x
        hidden.sum().backward()
    """,
    good="""
        layer, x = nn.Linear(4, 4), torch.randn(8, 4)
        hidden = torch.tanh(layer(x))
        hidden = hidden + x
        hidden.sum().backward()
    """,
    limits="""
        A write from NumPy is found by its effect, so the line that shared the memory is blamed. A write inside
        TorchScript or a C++ extension has no line either, and is missed if it leaves the version counter alone.
    """,
)
