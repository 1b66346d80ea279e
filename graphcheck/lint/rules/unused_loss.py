from __future__ import annotations

from collections.abc import Iterator

from graphcheck.base.events import Backward, Leaves, UnusedLoss, all_of
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.findings import Finding, Fix
from graphcheck.lint.rules._rule import BACKWARD, Rule, finding, labels


def check(analysis: Analysis) -> Iterator[Finding]:
    histories = analysis.grad_history.optimizer_histories.values()
    working = [each for each in histories if each.steps >= 2 and each.updated]
    trainable = all_of(each.last_step.trainable for each in working if each.last_step)
    untrained = trainable - analysis.grad_history.updated
    for (_, added_at), (earlier, latest) in analysis.losses.sums.items():
        if added_at or not (earlier and earlier.loss and latest.loss and latest.loss.unused):
            continue
        before = {each.site for each in earlier.loss.unused}
        unused = [each for each in latest.loss.unused if each.site in before and each.reaches & trainable]
        if totals := [each for each in unused if each.left_out]:
            yield _part_of_total(max(totals, key=lambda each: len(each.left_out)), latest)
        elif only_ways := [each for each in unused if each.reaches & untrained]:
            best = max(only_ways, key=lambda each: (len(each.reaches & untrained), phrases.is_named(each.site)))
            yield _only_way(best, best.reaches & untrained, latest)
            untrained -= best.reaches


def _part_of_total(total: UnusedLoss, backward: Backward) -> Finding:
    names = phrases.listed(map(phrases.term, total.left_out))
    message = (
        f"{phrases.backward(backward.site)} runs on only one term of {phrases.value(total.site)}, and "
        f"leaves out {names}"
    )
    return _finding(
        total, all_of(term.reaches for term in total.left_out), backward, message, "has only one of its terms"
    )


def _only_way(unused: UnusedLoss, untrained: Leaves, backward: Backward) -> Finding:
    message = (
        f"{phrases.value(unused.site)} is never backpropagated, and nothing else trains {phrases.networks(untrained)}"
    )
    return _finding(unused, untrained, backward, message, "does not include it")


def _finding(unused: UnusedLoss, leaves: Leaves, backward: Backward, message: str, lack: str) -> Finding:
    name = phrases.value(unused.site)
    return finding(
        RULE,
        "note",
        message,
        unused.site,
        backward.site,
        leaves,
        fixes=(
            Fix("connect", f"if {name} should be trained, make it the loss of the backward, or a part of that"),
            Fix("no-grad", "if it is only logged, or is left out as an ablation, compute it under torch.no_grad()"),
        ),
        labels=(
            *labels(unused.site, "is computed in every step, with a graph", number=1, primary=True),
            *labels(backward.site, lack, number=2, calls=BACKWARD),
        ),
    )


RULE = Rule(
    name="unused-loss",
    check=check,
    summary="A loss is computed in every step, and no backward runs through it.",
    severity="note",
    needs_steps=2,
    is_provisional=True,
    needs_whole_run=True,
    is_about_loss=True,
    why="""
        If you build a total and then overwrite it, or call `backward()` on the wrong variable, a loss is printed but
        never trained on. An ablation looks the same, so this is only a note.
    """,
    bad="""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(3, 8, 4):
            error = model(x).square().mean()
            loss = error + model.weight.abs().sum()
            optimizer.zero_grad()
            error.backward()
            optimizer.step()
    """,
    good="""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(3, 8, 4):
            error = model(x).square().mean()
            loss = error + model.weight.abs().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """,
    limits="""
        It needs a sign that you meant to train on the loss. Either nothing else reaches some parameters of an
        optimizer, or the backward runs on just one of its terms. Several measures of one prediction are taken for
        metrics.
    """,
)
