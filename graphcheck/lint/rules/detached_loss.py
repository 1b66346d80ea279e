from __future__ import annotations

import ast
from collections.abc import Iterator

from graphcheck.base.events import GraphCut, Leaves, NoGraph, Site, all_of
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.findings import Finding, Fix, Label
from graphcheck.lint.rules import _cuts
from graphcheck.lint.rules._rule import BACKWARD, Rule, finding, labels
from graphcheck.source import files

_MAX_SHOWN = 4
WRONG_FIX = "requires_grad_() on the loss would stop the error, and train nothing"


def check(analysis: Analysis) -> Iterator[Finding]:
    event = analysis.history.last_torch_error(NoGraph)
    if event is None:
        return
    backward = event.backward
    loss = phrases.loss(event.backward.site)
    wanted = event.unused or backward.inputs or analysis.grad_history.owned
    causes = _causes(_cuts.reaching(backward), wanted)
    if (switch := event.switched_off_at) and isinstance(files.statement_at(switch.span), ast.Expr):
        causes = [cut._replace(kind="grad_mode", site=switch) for cut in causes if cut.kind == "no_grad"][:1] or causes

    problem = f"does not depend on {phrases.networks(event.unused)}" if event.unused else "has no graph"
    wrong_fix = WRONG_FIX if event.unused is None else "allow_unused=True would only hide that the graph is broken"
    marks = []
    notes = [wrong_fix]
    if event.constant_at and not causes and (_is_literal(event.constant_at) or not backward.conversions):
        blame = event.constant_at
        message = f"{loss} {problem}, because it is a constant from {phrases.code(blame.span)}"
        marks += labels(blame, "makes a new tensor, which depends on no parameter", number=1, primary=True)
        marks += labels(backward.site, "finds no path to the parameters", number=2, calls=BACKWARD)
        fixes = [
            Fix("skip-batch", "skip the backward and the step for such a batch, or compute the value from the outputs")
        ]
    elif causes:
        origins = [_cuts.origin(cut, primary=cut is causes[0], calls=(cut.kind,)) for cut in causes[:_MAX_SHOWN]]
        blame = origins[0].site
        message = f"{loss} {problem}, because of {origins[0].words}"
        marks += [mark for origin in origins for mark in origin.labels]
        marks += labels(backward.site, "finds no path to the parameters", number=2, calls=BACKWARD)
        if len(causes) > 1:
            notes.append(
                "each of these lines breaks the graph on a path to the loss; one may be intended, as for a target"
            )
        fixes = [origin.fix for origin in origins]
    else:
        blame = backward.site
        message = f"{loss} {problem}, and graphcheck cannot tell which line is the cause"
        candidates = {cut.site.span: cut for cut in backward.conversions if cut.site and cut.leaves}
        marks += [Label(span, "candidate: a value leaves PyTorch here") for span in list(candidates)[-_MAX_SHOWN:]]
        marks += labels(backward.site, "finds no path to the parameters", primary=True, calls=BACKWARD)
        fixes = [
            Fix(
                "keep-graph",
                "compute the loss with torch ops from tensors that already require grad when the forward runs",
            )
        ]
    leaves = all_of(cut.leaves for cut in causes)
    yield finding(
        RULE,
        "error",
        message,
        blame,
        backward.site,
        leaves,
        silent=False,
        takes_effect_at=_cuts.blamed(causes[0]).span if causes else None,
        fixes=tuple(dict.fromkeys(fixes)),
        labels=tuple(marks),
        notes=tuple(notes),
        raised=event.message,
        only_if_fatal=True,
        subject=causes[0] if causes else None,
    )


def _is_literal(site: Site) -> bool:
    """Otherwise the number may have been computed from values that left PyTorch."""
    call = files.node_at(site.span)
    return isinstance(call, ast.Call) and bool(call.args) and isinstance(call.args[0], ast.Constant)


def _causes(cuts: list[GraphCut], wanted: Leaves) -> list[GraphCut]:
    """One cut a line: those that lead back to what should be trained, or failing that the freezes."""
    relevant = [cut._replace(leaves=cut.leaves & wanted) for cut in cuts if cut.leaves & wanted]
    candidates = relevant or cuts
    chosen = [cut for cut in candidates if cut.kind != "frozen"] or candidates
    by_line: dict[object, GraphCut] = {}
    for cut in _cuts.likeliest_first(chosen):
        line = _cuts.blamed(cut).span[:2]
        first = by_line.setdefault(line, cut)
        by_line[line] = first._replace(leaves=first.leaves | cut.leaves)
    return list(by_line.values())


# A post-mortem sees no cut, only variables with and without a graph. So its advice names less.

LEAVE_NO_GRAD = Fix("keep-graph", "move the forward out of that block")
KEEP_GRAPH = Fix("keep-graph", "keep it a tensor there, and use only differentiable ops")
LOOK_FOR_CUT = Fix(
    "keep-graph", "look in its forward for no_grad, detach(), item(), argmax, a new torch.tensor(...) or frozen weights"
)


def fix_for_frozen(module: str) -> Fix:
    return Fix("unfreeze", f"call requires_grad_(True) on the part of {module} that should learn")


def fix_for_unused_input(loss: str) -> Fix:
    return Fix("keep-graph", f"compute {loss} from that very tensor; allow_unused=True would only give None for it")


RULE = Rule(
    name="detached-loss",
    check=check,
    summary="The loss has no graph, because an op cut it off from the parameters.",
    severity="error",
    severity_when=", when PyTorch's error ends the run or a thread, or comes in every step",
    messages=(
        "element 0 of tensors does not require grad and does not have a grad_fn",
        "One of the differentiated Tensors appears to not have been used in the graph",
    ),
    why="""
        Autograd cannot follow a result back through `detach()`, `item()`, NumPy, `argmax`, a comparison, `no_grad` or a
        frozen layer. The same holds for a reentrant checkpoint if none of its inputs requires grad. PyTorch raises at
        the backward, and does not say which op it was.

        Do not answer with `loss.requires_grad_()`. The script then runs, and trains nothing.
    """,
    bad="""
        model, labels = nn.Linear(4, 2), torch.randint(2, (8,))
        predicted = model(torch.randn(8, 4)).argmax(1).float()
        (predicted - labels).square().mean().backward()
    """,
    good="""
        model, labels = nn.Linear(4, 2), torch.randint(2, (8,))
        predicted = model(torch.randn(8, 4)).softmax(1)[:, 1]
        (predicted - labels).square().mean().backward()
    """,
    limits="""
        A value that passes through Python or NumPy arithmetic is followed only within one function. If that fails, the
        report lists the lines at which values left PyTorch.
    """,
)
