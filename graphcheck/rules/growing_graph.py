from __future__ import annotations

import ast
from collections.abc import Iterator

from graphcheck import phrases, source
from graphcheck.analysis import Analysis
from graphcheck.findings import Finding, Fix, Label
from graphcheck.rules._rule import Rule
from graphcheck.trace import Holder, Span


def check(analysis: Analysis) -> Iterator[Finding]:
    lifetimes, holder = analysis.lifetimes, analysis.lifetimes.holder
    if not lifetimes.is_growing or holder is None:
        return
    name = holder.name.rpartition("[")[0] if holder.name and holder.name.endswith("]") else holder.name
    blame = _append_to(name, holder) or holder.site.span
    gain = round((lifetimes.old_ops[-1] - lifetimes.old_ops[0]) / 3)
    held = f"{holder.saved_bytes:,} bytes of saved tensors" if holder.saved_bytes else "only their nodes"
    yield Finding(
        rule=RULE.name,
        severity="warning",
        message=f"{name or phrases.code(blame)} keeps the graphs of past steps alive",
        blame=blame,
        fixes=(
            Fix("detach", "keep the value without its graph: store tensor.detach(), or tensor.item() for a number"),
        ),
        labels=(Label(blame, f"holds on to about {phrases.plural(gain, 'more op')} with every step", primary=True),),
        notes=(
            f"when this was measured, the old graphs held {held}",
            "if it is emptied later, or has a maximum length, memory grows only until then",
        ),
        sites=(holder.site, None),
    )


def _append_to(name: str | None, holder: Holder) -> Span | None:
    """The line that put the tensor in its list, if just one line appends to a list of that name."""
    if not name or name == holder.name:
        return None
    wanted = f"{name.rpartition('.')[2]}.append"
    appends = [
        source.span_of(node, file)
        for file in dict.fromkeys(frame.file for frame in holder.site.frames)
        for node in ast.walk(source.tree(file))
        if isinstance(node, ast.Call) and f".{ast.unparse(node.func)}".endswith(f".{wanted}")
    ]
    return appends[0] if len(appends) == 1 else None


RULE = Rule(
    name="growing-graph",
    check=check,
    summary="A live tensor keeps the graphs of more and more past steps.",
    severity="warning",
    why="""
        A tensor that requires grad holds its whole graph. A running total, a list of losses or a buffer that is
        updated from activations therefore holds every step's graph, and memory grows until the run fails. If no
        backward has freed those graphs, as in validation, they hold all their activations too.
    """,
    bad="""
        model, total = nn.Linear(4, 1), 0
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(8, 8, 4):
            loss = model(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss
    """,
    good="""
        model, total = nn.Linear(4, 1), 0
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(8, 8, 4):
            loss = model(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
    """,
    limits="""
        It needs five steps of every optimizer, and judges by the last four. A list that is emptied after the dry run
        has ended looks unbounded.
    """,
)
