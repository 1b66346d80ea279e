from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from graphcheck.base.events import Backward, CutValue, GraphCut, LossParts, Site, Term, all_of
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.analysis.grad_history import GradHistory
from graphcheck.lint.findings import Finding, Fix, Label
from graphcheck.lint.rules import _cuts, _measured_terms
from graphcheck.lint.rules._rule import BACKWARD, Rule, finding, labels
from graphcheck.source import files, sums

_KEEP_TENSOR = Fix("keep-graph", "add the tensor itself to the loss, and take item() only for the log")


class _DeadTerm(NamedTuple):
    """A term that trains nothing, with the cut that is the reason."""

    term: Term
    name: str
    cut: GraphCut
    is_shared: bool  # live terms pass the cut too, and may need it


def check(analysis: Analysis) -> Iterator[Finding]:
    yield from _measured_terms.dead_terms(RULE, analysis)
    reported = set()
    for (_, added_at), (earlier, latest) in analysis.losses.sums.items():
        if added_at is None or earlier is None:
            continue
        for dead in _dead_terms(analysis.grad_history, latest, added_at):
            before = [each.cut.site for each in _dead_terms(analysis.grad_history, earlier, added_at)]
            if dead.cut.site in before and (span := _cuts.blamed(dead.cut).span) not in reported:
                reported.add(span)
                found = _finding(dead, latest, analysis.losses.calls[latest.site])
                yield replace(found, doubt=_cuts.doubt(analysis.pending_steps, [dead.cut], added_at))


def _dead_terms(grad_history: GradHistory, backward: Backward, added_at: Site) -> Iterator[_DeadTerm]:
    loss = backward.loss
    assert loss is not None
    trained = all_of(
        optimizer_history.fed_by.get(backward.site, ())
        for optimizer_history in grad_history.optimizer_histories.values()
    )
    idle = [term for term in loss.terms if term.reaches.isdisjoint(trained)]
    if not idle or not trained or not any(term.added_at == added_at for term in idle):
        return
    # An optimizer that has yet to step may still apply what such a term gives it.
    undecided = grad_history.moved.union(
        *(
            o.parameters
            for o, optimizer_history in grad_history.optimizer_histories.items()
            if not optimizer_history.steps
        )
    )
    candidates = [_with_cuts(term, backward) for term in idle if term.reaches.isdisjoint(undecided)]
    if any(_value(loss, cut) is CutValue.THIS_LOSS for _, _, cuts in candidates for cut in cuts):
        return  # the value of one expression with the gradient of another
    shared = {cut.site for term in loss.terms if term not in idle for cut in term.cuts}
    for term, name, cuts in candidates:
        relevant = [cut._replace(leaves=cut.leaves & trained) for cut in cuts if cut.leaves & trained]
        cut = _cause(term, relevant, shared, loss) if term.added_at == added_at else None
        if cut and not _is_a_librarys(cut, added_at):
            yield _DeadTerm(term, name, cut, cut.site in shared and cut.kind not in ("sample", *_cuts.GATHERS))


def _is_a_librarys(cut: GraphCut, added_at: Site) -> bool:
    """A library has made the constant and added it too, as for a log-density that does not depend on the weights."""
    return bool(cut.site and cut.site.library and added_at.library)


def _value(loss: LossParts, cut: GraphCut) -> CutValue:
    return loss.cut_values.get(cut.site, CutValue.WEIGHTS) if cut.site else CutValue.WEIGHTS


def _cause(term: Term, cuts: list[GraphCut], shared: set[Site | None], loss: LossParts) -> GraphCut | None:
    own = [cut for cut in cuts if cut.site and cut.site not in shared]
    if gradient := next((cut for cut in own if cut.kind == "grad"), None):
        return gradient
    if any(_value(loss, cut) >= CutValue.OTHER_LOSS for cut in own):
        return None
    if scalar := next((cut for cut in own if _value(loss, cut) is CutValue.UNTRAINED_SCALAR), None):
        return scalar
    if term.reaches and (sample := next((cut for cut in cuts if cut.kind == "sample"), None)):
        return sample  # a critic judges the sample, and only rsample() would tell the policy
    if not term.reaches and (gather := next((cut for cut in cuts if cut.kind in _cuts.GATHERS), None)):
        return gather  # nobody gathers in order to cut
    if len(own) < len(cuts):  # it belongs to a target that the other terms use too
        is_plain = term.is_scalar and all(
            cut.kind == "detach" and _value(loss, cut) < CutValue.OTHER_LOSS for cut in cuts
        )
        return cuts[0] if is_plain and not own else None
    if not term.is_scalar and not term.reaches:  # it may be a baseline
        own = [cut for cut in own if _value(loss, cut) is CutValue.UNTRAINED]
    return next(iter(_cuts.likeliest_first(own)), None)


def _with_cuts(term: Term, backward: Backward) -> tuple[Term, str, list[GraphCut]]:
    """Where a value went through Python or NumPy, the source shows its way."""
    conversions = [(cut, cut.site) for cut in backward.conversions if cut.site]
    ends = [cut.site for cut in term.cuts if cut.kind == "rebuilt" and cut.site]
    cuts = [*term.cuts, *(cut for cut, site in conversions if any(_cuts.feeds(site, end) for end in ends))]
    if not term.is_number or not term.added_at or not (cuts or conversions):
        return term, phrases.term(term) if cuts else "", cuts
    if (number := _number_in(term.added_at, backward)) is None:
        return term, "a term", cuts
    cuts = cuts or [cut for cut, site in conversions if _cuts.feeds(site, term.added_at, number)]
    return term, phrases.code(files.span_of(sums.without_factors(number), term.added_at.span.file)), cuts


def _number_in(added_at: Site, backward: Backward) -> ast.expr | None:
    """PyTorch does not say on which side of the `+` a number stood. It is the one that no live term goes into."""
    live = [term.site for term in backward.loss.terms if term.site] if backward.loss else []
    sides = sums.operands(added_at.span)
    others = [side for side in sides if not any(_cuts.feeds(site, added_at, side) for site in live)]
    return others[0] if len(others) == 1 else None


def _finding(dead: _DeadTerm, backward: Backward, count: int) -> Finding:
    term, name, cut, is_shared = dead
    assert term.added_at is not None
    origin = _cuts.origin(cut)
    networks = phrases.networks(cut.leaves)
    loss = phrases.loss(backward.site)
    fate = (
        f"reaches only {phrases.networks(term.reaches)}, whose gradient is dropped" if term.reaches else "is a constant"
    )
    caveat = f"this is correct only if {name} is there for its value, as in a total that is logged"
    return finding(
        RULE,
        "note" if is_shared else "error" if cut.kind == "grad" else "warning",
        f"in {loss}, {name} does not train {networks}, because of {origin.words}",
        origin.site,
        backward.site,
        cut.leaves,
        count=count,
        takes_effect_at=_cuts.blamed(cut).span,
        subject=cut,
        fixes=(_KEEP_TENSOR if term.is_number else origin.fix,),
        labels=(
            *origin.labels,
            Label(term.added_at.span, f"{name} {fate}", number=2),
            *labels(backward.site, f"gives {networks} the same gradient as without it", number=3, calls=BACKWARD),
        ),
        notes=() if cut.kind == "grad" else (caveat,),
    )


RULE = Rule(
    name="dead-loss-term",
    check=check,
    summary="A term of the loss is computed from the weights, but gives them no gradient.",
    severity="warning",
    severity_when="; error for a penalty on gradients that were taken without `create_graph`",
    outranks=("needless-retain",),
    needs_steps=2,
    is_provisional=True,
    is_about_loss=True,
    why="""
        `backward()` runs as long as one term of a sum has a graph. Another term may have lost its graph, through
        `item()`, NumPy, `detach()`, `no_grad`, or `autograd.grad` without `create_graph=True`. It still shows in the
        printed loss, but trains nothing, whatever its weight. A generator's loss on `critic(fake.detach())` is one
        example.

        A dry run also measures each term's gradient. So it finds a term that has a graph, but whose gradient for some
        network is zero. Examples are a top-1 router's weight divided by itself, `(p - p).exp()`, and a softmax over one
        value.
    """,
    bad="""
        critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        optimizer = torch.optim.SGD(critic.parameters(), lr=0.1)
        for x in torch.randn(3, 8, 4):
            score = critic(x.requires_grad_()).mean()
            (slope,) = torch.autograd.grad(score, x, retain_graph=True)
            optimizer.zero_grad()
            (score + slope.square().sum()).backward()
            optimizer.step()
    """,
    good="""
        critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        optimizer = torch.optim.SGD(critic.parameters(), lr=0.1)
        for x in torch.randn(3, 8, 4):
            score = critic(x.requires_grad_()).mean()
            (slope,) = torch.autograd.grad(score, x, create_graph=True)
            optimizer.zero_grad()
            (score + slope.square().sum()).backward()
            optimizer.step()
    """,
    limits="""
        These are not reported: a copy of a loss that some backward does train, a straight-through estimator, a
        satisfied hinge, a term with a weight of zero, and a constant that an installed library both makes and adds. Nor
        is a term whose detached input also feeds a working term, as a target does; a plain `detach()` gets a note
        there.

        The finding is only a note if the term may be at its minimum. It is also a note if the graph is lost in a branch
        that the training may still leave, until the whole script has run. A measured gradient must be zero in two
        steps.

        A value that passes through Python or NumPy arithmetic is followed only within one function and its helpers.
        After 512 different graphs, new ones are not checked.
    """,
)
