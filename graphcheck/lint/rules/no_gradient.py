from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from graphcheck.base.events import Backward, FailedScaler, GraphCut, Leaves, Site, all_of
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.analysis.grad_history import GradHistory, OptimizerHistory
from graphcheck.lint.findings import Finding, Fix, Label, Severity
from graphcheck.lint.rules import _cuts
from graphcheck.lint.rules._rule import BACKWARD, STEP, Rule, finding, labels


def check(analysis: Analysis) -> Iterator[Finding]:
    grad_history = analysis.grad_history
    named = set()
    for optimizer_history in grad_history.optimizer_histories.values():
        step = optimizer_history.last_step
        optimizer = optimizer_history.optimizer
        if step is None and (refused := _refused_by_scaler(analysis, optimizer_history)):
            yield refused
        if step is None or optimizer_history.steps < 2 or optimizer.sharded or optimizer.name in named:
            continue
        # If all that it holds is frozen, that is a cause only where the gradient goes to no optimizer at all.
        trainable = step.trainable or (optimizer.parameters if _only_receivers(grad_history) else frozenset())
        untrained = trainable - grad_history.accumulated - optimizer_history.updated
        is_whole = untrained == trainable and not optimizer_history.updated
        if untrained and (found := _judge(analysis, optimizer_history, untrained, whole=is_whole)):
            named.add(optimizer.name)
            yield found


def _judge(
    analysis: Analysis, optimizer_history: OptimizerHistory, untrained: Leaves, *, whole: bool
) -> Finding | None:
    grad_history = analysis.grad_history
    assert optimizer_history.last_step is not None
    # Of several backward calls, the one for this optimizer is the last before its step.
    for backward in sorted(optimizer_history.cut_off.values(), key=lambda call: -call.clock):
        for cut in _cuts.likeliest_first(_cuts.reaching(backward)):
            if cut.leaves & untrained and (cut.kind == "checkpoint" or (whole and cut.kind != "frozen")):
                return _cut_off(
                    analysis, optimizer_history, cut._replace(leaves=cut.leaves & untrained), backward, "error"
                )
    if not whole:
        return _partly_cut_off(analysis, optimizer_history, untrained)
    name = optimizer_history.optimizer.name
    step = optimizer_history.last_step
    if unoptimized := _only_receivers(grad_history) or _replacements(grad_history, untrained):
        return _holds_others(optimizer_history, untrained, unoptimized, step.site, "changes nothing")
    marks = labels(step.site, f"has stepped {optimizer_history.steps} times with no gradient", primary=True, calls=STEP)
    fix = Fix("connect", "make sure that a loss depends on them; if they only idle at the start, nothing is wrong")
    return _finding(
        optimizer_history,
        "note",
        f"no gradient has reached {phrases.networks(untrained)}, the parameters of {name}",
        step.site,
        None,
        untrained,
        marks,
        fix,
    )


def _partly_cut_off(analysis: Analysis, optimizer_history: OptimizerHistory, untrained: Leaves) -> Finding | None:
    """`detach()` and `no_grad` are written to cut. The others do so as a side effect."""
    for backward in optimizer_history.cut_off.values():
        meant = all_of(cut.leaves for cut in backward.cuts if cut.kind in ("no_grad", "frozen"))
        outside_graphs = all_of(backward.off_graph.values())
        for cut in _cuts.reaching(backward):
            leaves = (cut.leaves & untrained) - meant
            if cut.kind in _cuts.CONVERSIONS_TO_PYTHON:
                if cut.site and cut.site.library:  # its source does not show where the numbers go
                    continue
                leaves -= outside_graphs
            if (
                leaves
                and backward.site in optimizer_history.fed_by
                and cut.kind in ("sample", *_cuts.CONVERSIONS_TO_PYTHON)
            ):
                return _cut_off(analysis, optimizer_history, cut._replace(leaves=leaves), backward, "warning")
    return None


def _refused_by_scaler(analysis: Analysis, optimizer_history: OptimizerHistory) -> Finding | None:
    """A scaler raises at the first step that has no gradient, so there will be no second one to wait for."""
    failure = analysis.history.last_torch_error(FailedScaler)
    if not failure or failure.call.optimizer is not optimizer_history.optimizer or failure.call.has_gradient:
        return None
    grad_history = analysis.grad_history
    untrained = optimizer_history.optimizer.parameters
    if untrained & grad_history.accumulated:
        return None
    alone = not grad_history.accumulated & grad_history.owned
    unoptimized = _only_receivers(grad_history) if alone else _replacements(grad_history, untrained)
    if unoptimized:
        found = _holds_others(
            optimizer_history, untrained, unoptimized, failure.call.site, "raises, as it finds no gradient"
        )
        return replace(found, count=1, silent=False, raised=failure.message)
    return None


def _holds_others(
    optimizer_history: OptimizerHistory, untrained: Leaves, unoptimized: Leaves, step: Site, effect: str
) -> Finding:
    name = optimizer_history.optimizer.name
    blame = optimizer_history.optimizer.created or step
    marks = [
        Label(blame.span, "takes parameters that get no gradient", primary=True),
        *labels(step, effect, calls=STEP),
    ]
    message = f"the gradient goes to {phrases.networks(unoptimized)}, but {name} holds other parameters"
    fix = Fix(
        "rebuild-optimizer",
        f"create {name} from the model that runs, after its parameters were added, replaced or moved",
    )
    return _finding(optimizer_history, "error", message, blame, None, untrained | unoptimized, marks, fix)


def _replacements(grad_history: GradHistory, untrained: Leaves) -> Leaves:
    """Parameters in no optimizer that get gradient, if there is one of the same shape for each untrained one."""
    shapes = Counter(leaf.shape for leaf in untrained)
    receivers = frozenset(
        leaf for leaf in grad_history.accumulated - grad_history.owned - grad_history.moved if leaf.shape in shapes
    )
    return receivers if shapes <= Counter(leaf.shape for leaf in receivers) else frozenset()


def _only_receivers(grad_history: GradHistory) -> Leaves:
    """The parameters that get gradient, if no optimizer gets any and nothing updates them by hand."""
    if any(optimizer_history.updated for optimizer_history in grad_history.optimizer_histories.values()):
        return frozenset()
    return frozenset(grad_history.accumulated - grad_history.owned - grad_history.moved)


def _cut_off(
    analysis: Analysis, optimizer_history: OptimizerHistory, cut: GraphCut, backward: Backward, severity: Severity
) -> Finding:
    assert optimizer_history.last_step is not None
    origin = _cuts.origin(cut, calls=(cut.kind,))
    name = optimizer_history.optimizer.name
    marks = origin.labels + labels(backward.site, "gets no further back than that line", number=2, calls=BACKWARD)
    marks += labels(optimizer_history.last_step.site, "has no gradient for them", number=3, calls=STEP)
    on_the_way = [each for call in optimizer_history.cut_off.values() for each in _cuts.reaching(call)]
    doubt = _cuts.doubt(analysis.pending_steps, (each for each in on_the_way if each.leaves & cut.leaves))
    verb = "has not trained" if doubt else "never trains"
    message = f"{name} {verb} {phrases.networks(cut.leaves)}, because {origin.words} cuts off the gradient"
    found = _finding(optimizer_history, severity, message, origin.site, backward.site, cut.leaves, marks, origin.fix)
    return replace(found, doubt=doubt, subject=cut, takes_effect_at=_cuts.blamed(cut).span)


def _finding(
    optimizer_history: OptimizerHistory,
    severity: Severity,
    message: str,
    blame: Site,
    use: Site | None,
    leaves: Leaves,
    marks: list[Label],
    fix: Fix,
) -> Finding:
    return finding(
        RULE,
        severity,
        message,
        blame,
        use,
        leaves,
        count=optimizer_history.steps,
        optimizer=optimizer_history.optimizer.name,
        fixes=(fix,),
        labels=tuple(marks),
    )


RULE = Rule(
    name="no-gradient",
    check=check,
    summary="An optimizer steps, but its parameters never get a gradient.",
    severity="error",
    severity_when=" when the cause is known, and otherwise note; warning for a part of its parameters",
    about_flow=True,
    outranks=("unoptimized-parameter", "scaler-misuse", "dead-loss-term", "unused-loss"),
    needs_steps=2,
    is_provisional=True,
    needs_whole_run=True,
    why="""
        A step silently skips parameters that have no gradient. The usual causes are a `detach()` that was meant for
        another loss, an optimizer that was built before the parameters were replaced, and a reentrant checkpoint none
        of whose inputs requires grad.
    """,
    bad="""
        encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
        optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in (encoder, head)]
        for x in torch.randn(3, 8, 4):
            head(encoder(x).detach()).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    """,
    good="""
        encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
        optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in (encoder, head)]
        for x in torch.randn(3, 8, 4):
            head(encoder(x)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    """,
    limits="""
        It needs two steps. If an optimizer also has parameters that do train, its unused ones are reported only if they
        are cut off by a checkpoint, `sample()`, `torch.tensor`, or a detour through Python or NumPy.

        If the graph is lost in one arm of an `if`, the other arm has not run, and the training may still change the
        condition, the finding is a note. It becomes an error once the whole script has run.
    """,
)
