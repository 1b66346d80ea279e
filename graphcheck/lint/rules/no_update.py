from __future__ import annotations

from collections.abc import Iterator

from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.analysis.weight_changes import Progress
from graphcheck.lint.findings import Finding, Fix, Label
from graphcheck.lint.rules import _rounded_updates, _unstepped, _zero_gradients
from graphcheck.lint.rules._rule import BACKWARD, STEP, Rule, finding, labels

_STEPS_AT_ZERO_RATE = 4


def check(analysis: Analysis) -> Iterator[Finding]:
    yield from _never_stepped(analysis)
    yield from _zero_gradients.behind_zero_weights(RULE, analysis)
    for progress in analysis.weight_changes.progress.values():
        if progress.is_idle and progress.lost:
            yield from _zero_gradients.of_whole_optimizer(RULE, progress)
        elif rounded := _rounded_updates.rounded_away(RULE, progress):
            yield rounded
        elif progress.has_zero_rate and progress.steps >= _STEPS_AT_ZERO_RATE:
            yield _zero_rate(progress)


def _never_stepped(analysis: Analysis) -> Iterator[Finding]:
    for optimizer_history in _unstepped.optimizer_histories(analysis):
        optimizer = optimizer_history.optimizer
        if max(optimizer_history.drops.values(), default=0) >= _unstepped.MIN_BACKWARDS:
            continue  # gradient-discarded has the line that clears it
        for entry, calls in optimizer_history.piled_up.values():
            leaves = optimizer.parameters & entry.leaves
            if not leaves or calls < _unstepped.MIN_BACKWARDS:
                continue
            verdict = _unstepped.judge(analysis, optimizer, entry, leaves)
            if optimizer.created and verdict:
                site = entry.backward.site
                yield finding(
                    RULE,
                    verdict.severity,
                    f"{optimizer.name} never stepped, though {phrases.networks(leaves)} got gradient {calls} times",
                    optimizer.created,
                    site,
                    leaves,
                    count=calls,
                    optimizer=optimizer.name,
                    fixes=(
                        Fix(
                            "step",
                            f"call {optimizer.name}.step(); if a condition guards that, make sure that it comes true",
                        ),
                    ),
                    labels=(
                        Label(optimizer.created.span, "is made, and never steps", primary=True),
                        *labels(site, "adds gradient that nothing applies", calls=BACKWARD),
                    ),
                    notes=verdict.notes,
                    subject=_unstepped.subject(analysis, optimizer_history.optimizer),
                    only_if_finished=verdict.only_if_finished,
                    holds_for_any_values=True,
                )
                break


def _zero_rate(progress: Progress) -> Finding:
    step = progress.last
    return finding(
        RULE,
        "note",
        f"the learning rate of {step.optimizer.name} has been zero in every step",
        step.site,
        None,
        step.trainable,
        count=progress.steps,
        optimizer=step.optimizer.name,
        fixes=(
            Fix(
                "step",
                "if a warm-up starts from zero, make sure that its scheduler steps; if it does so "
                "once an epoch, the first epoch trains nothing",
            ),
        ),
        labels=tuple(labels(step.site, "changes nothing", primary=True, calls=STEP)),
    )


RULE = Rule(
    name="no-update",
    check=check,
    summary="`backward()` runs, but the weights do not change.",
    severity="warning",
    severity_when=(
        "; error when an optimizer never steps, or no gradient could move a weight; note for a rate of zero, and when "
        "it depends on the data"
    ),
    needs_steps=2,
    is_provisional=True,
    needs_whole_run=True,
    judges_values=True,
    why="""
        There are four usual causes. The optimizer never steps, as when each epoch is shorter than one round of
        accumulation. Or the gradient cancels, as when the reference model is the policy itself. Or the gradient is
        zero: behind `round` or a softmax over one value, when all advantages are zero, or when two layers in a row are
        all zeros.

        Or the update is rounded away. In bfloat16, an update below 1/512 of the weight is lost. So a norm's weights
        stay at 1.0, while the smaller weights around them learn.
    """,
    bad="""
        model = nn.Linear(16, 16).bfloat16()
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
        for x in torch.randn(3, 8, 16):
            optimizer.zero_grad()
            model(x.bfloat16()).square().mean().backward()
            optimizer.step()
    """,
    good="""
        model = nn.Linear(16, 16)
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
        for x in torch.randn(3, 8, 16):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    """,
    limits="""
        If another batch might bring a gradient, a dry run waits for one, for up to 20 times `--steps`. If a `step()` in
        your code has not run yet, it counts as missing only once the script has finished.

        Rounding is checked on about 1,000 elements of each parameter, only for PyTorch's own optimizers, and not during
        a warm-up. In float32 it is checked only under Adam, for parameters of up to 16 elements.
    """,
)
