"""What to say about a cut in the graph, for the rules that blame one."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from typing import NamedTuple

from graphcheck.base import op_names
from graphcheck.base.events import Backward, GraphCut, Site, Span
from graphcheck.lint import phrases
from graphcheck.lint.analysis.pending_steps import PendingSteps
from graphcheck.lint.findings import Fix, Label
from graphcheck.lint.rules._rule import labels
from graphcheck.source import carriers, files, grad_switches
from graphcheck.source.syntax import parameters_of

_ADVICE = {
    "no_grad": ("leave-no-grad", "run this forward outside no_grad"),
    "checkpoint": (
        "non-reentrant",
        "pass use_reentrant=False: a reentrant checkpoint needs an input that requires grad",
    ),
    "grad_mode": ("leave-no-grad", "switch gradients on again before training, or use a `with` block"),
    "frozen": ("unfreeze", "set requires_grad=True on the parameters to train, before the forward"),
    "detach": ("keep-graph", "drop this detach, or detach only the copy that must not train them"),
    "Variable": ("keep-graph", "use the tensor itself: wrapping it in Variable starts a new graph"),
    "grad": ("create-graph", "pass create_graph=True, so that these gradients have a graph of their own"),
    "sample": (
        "rsample",
        "draw with rsample(), which keeps the graph; for a discrete choice, use log_prob or gumbel_softmax",
    ),
    "data": ("keep-graph", "use the tensor itself, not its .data"),
}
GATHERS = ("all_gather", "all_gather_into_tensor", "all_gather_single")
CONVERSIONS_TO_PYTHON = (*op_names.CONVERSIONS_TO_PYTHON, *op_names.REBUILDS)
_CHOICES = ("argmax", "argmin", "max", "min", "argsort", "topk", "sort", "multinomial")


def blamed(cut: GraphCut) -> Site:
    """For no_grad, the line inside that block, and not the layer that it calls."""
    assert cut.site is not None
    switched = _switched_off(cut)
    return switched.site if switched else cut.site


def _switched_off(cut: GraphCut) -> grad_switches.SwitchedCall | None:
    return grad_switches.innermost(cut.site) if cut.site and cut.kind == "no_grad" else None


class Origin(NamedTuple):
    """The line that is to blame for a cut, which may be another than the one that makes it."""

    site: Site
    words: str  # that follow "because of"
    labels: list[Label]
    fix: Fix


def origin(cut: GraphCut, *, primary: bool = True, calls: tuple[str, ...] = ()) -> Origin:
    at = blamed(cut)
    switch, _, function = _switched_off(cut) or (None, None, None)
    if switch and cut.site and (cache := carriers.of_cache(Site(cut.site.frames[: -len(at.frames)]))):
        marks = [
            Label(switch, "an earlier call ran under this"),
            Label(cache.span, "keeps that call's result, which has no graph", primary, 1),
        ]
        fix = Fix(
            "clear-cache", f"reset {cache.name} before the training goes on, or fill it only while gradients are on"
        )
        return Origin(Site((cache.span,)), f"what {cache.name} has kept from a call without gradients", marks, fix)
    if switch and function:
        marks = [Label(switch, f"switches gradients off in {function}", primary, 1), Label(at.span, effect(cut))]
        fix = Fix("leave-no-grad", f"remove this decorator, and use a `with` block where {function} needs no gradient")
        return Origin(Site((switch,)), f"@{phrases.code(switch)} on {function}", marks, fix)
    marks = labels(at, effect(cut), number=1, primary=primary, calls=calls)
    marks += [Label(switch, "switches them off")] if switch else []
    return Origin(at, phrases.code(at.span), marks, advice(cut))


def doubt(pending_steps: PendingSteps, cuts: Iterable[GraphCut], added_at: Site | None = None) -> str | None:
    """Why one of these cuts may not last. If they are those of a loss term, `added_at` adds the term."""
    for cut in cuts:
        if cut.site and (test := pending_steps.open_test(cut, added_at)):
            place = phrases.line(test, blamed(cut).span)
            condition = f"`{phrases.code(test)}` ({place})"
            return f"whether the graph is broken there depends on {condition}, which may change later in the training"
    return None


def effect(cut: GraphCut) -> str:
    networks = phrases.networks(cut.leaves)
    return {
        "no_grad": f"runs {networks} with gradients switched off",
        "checkpoint": f"has no input that requires grad, so it records nothing for {networks}",
        "grad_mode": "switches gradients off, and they are still off",
        "frozen": f"freezes {networks}",
        "sample": f"draws a sample with no graph, so that nothing leads back to {networks}",
        "grad": "gives gradients that have no graph of their own",
    }.get(cut.kind, f"cuts the graph here, so that nothing leads back to {networks}")


def advice(cut: GraphCut) -> Fix:
    if cut.kind in _ADVICE:
        return Fix(*_ADVICE[cut.kind])
    if cut.kind in CONVERSIONS_TO_PYTHON:
        return Fix("keep-graph", "compute on the tensors themselves, with torch ops; torch.stack joins several")
    if cut.kind in GATHERS:
        return Fix("keep-graph", "gather with torch.distributed.nn.all_gather, whose results have a graph")
    if cut.kind in _CHOICES:
        return Fix(
            "soften",
            f"the indices of {cut.kind} have no gradient: use probabilities in the "
            "loss, from softmax or gumbel_softmax",
        )
    return Fix(
        "soften",
        f"the result of {cut.kind.strip('_')} has no gradient: use a smooth function in the "
        "loss, such as sigmoid for a threshold",
    )


def likeliest_first(cuts: list[GraphCut]) -> list[GraphCut]:
    """A target is cut on purpose, nearly always by detach or no_grad, so any other kind of cut comes first."""
    return sorted(cuts, key=lambda cut: cut.kind in ("detach", "no_grad", "grad"))


def reaching(backward: Backward) -> list[GraphCut]:
    """The cuts on the way to a loss. Where a value went through Python or NumPy, the source shows its way."""
    found = [cut for cut in backward.cuts if cut.site and cut.leaves]
    ends = [cut.site for cut in backward.cuts if cut.kind == "rebuilt" and cut.site]
    if not any(leaf.is_parameter for leaf in backward.reaches) and all(cut.kind == "frozen" for cut in found):
        ends.append(backward.site)
    for cut in backward.conversions:
        if cut.site is None:
            continue
        own_ends = [*ends, backward.site] if _is_in_old_constructor(cut.site) else ends
        if any(feeds(cut.site, end) for end in own_ends):
            found.append(cut)
    return found


def _is_in_old_constructor(site: Site) -> bool:
    """The recorder does not see `torch.Tensor(...)` or `torch.FloatTensor(...)`, only the numbers that they take."""
    calls = (node for node in files.enclosing(site.span) if isinstance(node, ast.Call))
    return any(re.fullmatch(r"torch\.(cuda\.)?(Float|Double|Half)?Tensor", ast.unparse(call.func)) for call in calls)


def feeds(start: Site, end: Site, part: ast.expr | None = None) -> bool:
    """Whether variables and return values lead from one call to the other, or to a part of its expression."""
    for frame in start.frames:
        function = files.function_at(frame)
        for index, goal in enumerate(end.frames):
            if goal.file == frame.file and files.function_at(goal) is function:
                arrives = all(map(_uses_an_argument, end.frames[:index]))
                if part and not index and files.statement_at(frame) is files.statement_at(goal):
                    return part in files.enclosing(frame)
                return arrives and files.statement_at(frame) in files.statements_feeding(goal, None if index else part)
        returns = [node for node in ast.walk(function) if isinstance(node, ast.Return)] if function else []
        feeding = [s for node in returns for s in files.statements_feeding(files.span_of(node, frame.file))]
        if files.statement_at(frame) not in feeding:
            return False
    return False


def _uses_an_argument(span: Span) -> bool:
    function = files.function_at(span)
    arguments = parameters_of(function)
    names = (node for statement in files.statements_feeding(span) for node in ast.walk(statement))
    return any(isinstance(node, ast.Name) and node.id in arguments - {"self"} for node in names)
