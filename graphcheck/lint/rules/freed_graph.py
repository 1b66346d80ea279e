from __future__ import annotations

from collections.abc import Iterator

from graphcheck.base.events import Backward, FreedGraph, Site, Step, all_of
from graphcheck.base.torch_messages import FREED_GRAPH
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.findings import Finding, Fix, Label
from graphcheck.lint.rules._rule import BACKWARD, Rule, carried, labels, own_line
from graphcheck.source import carriers
from graphcheck.source.carriers import Carrier

COMPUTE_AFRESH = Fix("redo-forward", "compute the loss again for each backward")


def check(analysis: Analysis) -> Iterator[Finding]:
    for event in analysis.lifetimes.freed.values():
        yield _finding(event, analysis)


def _finding(event: FreedGraph, analysis: Analysis) -> Finding:
    step = analysis.lifetimes.stepped_between.get(event)
    backward = event.backward
    freed_by = event.freed_by
    entered = event.entered_at
    needing = phrases.backward(backward.site)
    notes = []
    value = phrases.code(entered.span) if entered else "a tensor"
    forward = phrases.line(entered.span, backward.site.span) if entered else "that forward"
    if step:
        notes.append(
            f"retain_graph=True is not a fix: {step.optimizer.name}.step() has since changed the weights in that graph"
        )

    if freed_by is None or entered is None:
        blame = backward.site
        message = f"{needing} runs through a graph that has been freed"
        marks = labels(backward.site, "needs tensors that a backward has freed before the check began", primary=True)
        fixes = [COMPUTE_AFRESH]
    elif freed_by is backward:
        blame = entered
        message = f"reentrant checkpoints share {value}, and the first to run backward frees its graph"
        marks = labels(
            entered, "is used inside several checkpoints without being their argument", number=1, primary=True
        )
        marks += labels(backward.site, "runs a backward of its own for each of them", number=2, calls=BACKWARD)
        notes = [f"a detach would stop the error, and with it the training of {phrases.networks(event.leads_to)}"]
        fixes = [Fix("non-reentrant", "pass use_reentrant=False to checkpoint, or pass this tensor as an argument")]
    elif freed_by.site != backward.site and backward.repeats == (freed_by.clock, freed_by.site):
        blame = own_line(freed_by.site, backward.site)
        message = f"the backward of {phrases.loss(backward.site)} runs twice, and the first frees its graph"
        marks = labels(blame, "runs it, and frees its saved tensors", number=1, primary=True, calls=BACKWARD)
        marks += labels(backward.site, "runs it again", number=2, calls=BACKWARD, apart_from=freed_by.site)
        notes = notes or ["retain_graph=True would stop the error, and add the same gradient a second time"]
        fixes = [
            Fix("delete-backward", "delete one of the two calls: one backward fills every gradient behind the loss")
        ]
    elif freed_by.site == backward.site:
        blame = entered
        message = f"{value} is carried into a later iteration, whose backward finds its graph freed"
        marks = labels(entered, "computed in an earlier iteration, and kept with its graph", number=1, primary=True)
        marks += labels(backward.site, "frees that graph, then needs it again next time", number=2, calls=BACKWARD)
        carrier = carriers.of_state(entered, backward.site)
        marks += carried(carrier)
        fixes = _for_carried(event, analysis, carrier, forward)
    else:
        first = phrases.backward(freed_by.site)
        blame = freed_by.site
        message = f"{first} frees a graph that {needing} still needs"
        marks = [Label(entered.divergence_from(freed_by.site), "both losses depend on this", number=1)]
        marks += labels(
            freed_by.site, "frees its saved tensors", number=2, primary=True, calls=BACKWARD, apart_from=backward.site
        )
        marks += labels(backward.site, "needs them again", number=3, calls=BACKWARD, apart_from=freed_by.site)
        fixes = _for_two_losses(event, freed_by, analysis, forward)
    return Finding(
        rule=RULE.name,
        severity="error",
        message=message,
        blame=blame.span,
        use=backward.site.span,
        silent=False,
        fixes=tuple(fixes),
        labels=tuple(marks),
        notes=tuple(notes),
        raised=FREED_GRAPH,
        subject=event,
        leaves=event.leads_to,
        sites=(blame, backward.site),
    )


def _for_carried(event: FreedGraph, analysis: Analysis, carrier: Carrier | None, forward: str) -> list[Fix]:
    backward = event.backward
    others = (call for call in analysis.history.recent if isinstance(call, Backward) and call.site != backward.site)
    untrained = event.only_through - all_of(call.reaches for call in others)
    where = f"the result of {forward} where it is carried over"
    if carrier:
        where = f"{carrier.name}, which {phrases.line(carrier.span, backward.site.span)} carries over"
    detach = Fix("detach", f"if it is a state or a stored value, detach {where}")
    learners = phrases.networks(untrained or event.leads_to)
    redo = Fix("redo-forward", f"if {learners} should learn through it, compute it again in every iteration")
    return [redo, detach] if untrained or not event.leads_to & backward.forwarded else [detach, redo]


def _for_two_losses(event: FreedGraph, freed_by: Backward, analysis: Analysis, forward: str) -> list[Fix]:
    """The step that follows the first backward shows what that is for."""
    first, second = phrases.loss(freed_by.site), phrases.loss(event.backward.site)
    shared = phrases.networks(event.leads_to)
    redo = Fix("redo-forward", f"run the forward of {forward} again for {second}")

    def detach(loss: str) -> Fix:
        return Fix("detach", f"if {loss} should not train {shared}, give it a detached result of {forward}")

    if step := analysis.lifetimes.stepped_between.get(event):
        return [detach(second), redo] if event.leads_to <= step.optimizer.parameters else [redo]
    call = phrases.backward(freed_by.site)
    retain = Fix("retain", f"if both losses should train it, pass retain_graph=True to {call}, or add them up")
    if any(isinstance(each, Step) and each.clock > freed_by.clock for each in analysis.history.recent):
        return [detach(first), redo, retain]
    return [retain, detach("one of them")]


def fixes_for_shared(value: str, first: Site) -> list[Fix]:
    """For a post-mortem, which knows the variable that two losses share, but not what each should train."""
    return [
        Fix("detach", f"detach {value} for the loss that should not train what lies behind it"),
        Fix("retain", f"if both should, add the losses up, or pass retain_graph=True to {phrases.backward(first)}"),
    ]


def fixes_for_carried(value: str) -> list[Fix]:
    """For a post-mortem, which knows the variable that a loop carries, but not what should learn through it."""
    return [
        Fix("detach", f"detach {value} before the next iteration uses it"),
        Fix("redo-forward", "if gradient should flow through it, compute it anew in each iteration"),
    ]


RULE = Rule(
    name="freed-graph",
    check=check,
    summary="A backward needs saved tensors that an earlier backward has freed.",
    severity="error",
    messages=(FREED_GRAPH,),
    why="""
        A backward frees the tensors that its graph has saved. A second backward needs them again if two losses share a
        forward, if a hidden state or a cached table is carried into the next iteration, or if reentrant checkpoints
        share a tensor from outside.

        PyTorch's error suggests `retain_graph=True`. That is right only if both losses should train the shared part,
        and no step lies between them.
    """,
    bad="""
        cell, state = nn.GRUCell(4, 4), torch.zeros(8, 4)
        optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
        for x in torch.randn(3, 8, 4):
            state = cell(x, state)
            optimizer.zero_grad()
            state.square().mean().backward()
            optimizer.step()
    """,
    good="""
        cell, state = nn.GRUCell(4, 4), torch.zeros(8, 4)
        optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
        for x in torch.randn(3, 8, 4):
            state = cell(x, state.detach())
            optimizer.zero_grad()
            state.square().mean().backward()
            optimizer.step()
    """,
    limits="""
        The saved tensors are gone, so even a dry run ends at this error. The code after it is not checked.
    """,
)
