from __future__ import annotations

from collections.abc import Iterator

from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.analysis.grad_history import ShortGroup
from graphcheck.lint.findings import Finding, Fix
from graphcheck.lint.rules import _unstepped
from graphcheck.lint.rules._rule import BACKWARD, CLEAR, STEP, Rule, finding, labels


def check(analysis: Analysis) -> Iterator[Finding]:
    habitual = list(_before_steps(analysis))
    yield from habitual
    for counted in analysis.grad_history.short_groups.values():
        found = _short_group(counted.first, counted.count)
        if not any(other.blame == found.blame for other in habitual):
            yield found
    yield from _with_no_step(analysis)


def _with_no_step(analysis: Analysis) -> Iterator[Finding]:
    for optimizer_history in _unstepped.optimizer_histories(analysis):
        name = optimizer_history.optimizer.name
        for (clear, site), (entry, leaves, _) in optimizer_history.dropped.items():
            if optimizer_history.drops[site] < _unstepped.MIN_BACKWARDS:
                continue
            verdict = _unstepped.judge(analysis, optimizer_history.optimizer, entry, leaves)
            if clear and verdict:
                yield finding(
                    RULE,
                    verdict.severity,
                    f"{name} never steps, and {phrases.code(clear.span)} throws away each gradient of "
                    f"{phrases.loss(site)}",
                    clear,
                    site,
                    leaves,
                    count=optimizer_history.drops[site],
                    optimizer=name,
                    fixes=(Fix("step", f"call {name}.step() after {phrases.backward(site)}"),),
                    labels=(
                        *labels(site, f"computes gradients for {phrases.networks(leaves)}", number=1, calls=BACKWARD),
                        *labels(
                            clear, "clears them, and no step has come between", number=2, primary=True, calls=CLEAR
                        ),
                    ),
                    notes=verdict.notes,
                    subject=_unstepped.subject(analysis, optimizer_history.optimizer),
                    only_if_finished=verdict.only_if_finished,
                )
                break


def _short_group(group: ShortGroup, count: int) -> Finding:
    (clear, backward, leaves, step, _), dropped, applied = group
    name = step.optimizer.name
    blame = clear or step.site
    return finding(
        RULE,
        "warning",
        f"{phrases.code(blame.span)} throws away {dropped} of the {dropped + applied} batches that "
        f"{name}.step() should apply",
        blame,
        backward.site,
        leaves,
        count=count,
        optimizer=name,
        fixes=(
            Fix(
                "reorder",
                f"clear the gradients only right after {name}.step(), or reset the count of micro-batches here",
            ),
        ),
        labels=(
            *labels(backward.site, "starts to accumulate gradient", number=1, calls=BACKWARD),
            *labels(blame, "clears it, but the count of micro-batches goes on", number=2, primary=True, calls=CLEAR),
            *labels(step.site, f"applies only the last {applied}", number=3, calls=STEP),
        ),
    )


def _before_steps(analysis: Analysis) -> Iterator[Finding]:
    for counted in analysis.grad_history.discards.values():
        clear, backward, leaves, step, total = counted.first
        name = step.optimizer.name
        steps = analysis.history.steps[name] - counted.steps_before
        # Once is a warm-up or a sanity check, and now and then is the odd end of an epoch.
        habitual = counted.count >= 2 and counted.count * 2 >= steps
        if not (habitual or (total and counted.count == analysis.history.steps[name])):
            continue
        blame = clear or step.site
        clearing = phrases.code(clear.span) if clear and phrases.makes_call(clear, *CLEAR) else "clearing .grad"
        left = "has nothing left to apply" if total else "applies only the last of them"
        yield finding(
            RULE,
            "error" if total else "warning",
            f"{clearing} throws away the gradient of {phrases.loss(backward.site)} before {name}.step() applies it",
            blame,
            backward.site,
            leaves,
            count=counted.count,
            optimizer=name,
            fixes=(
                Fix(
                    "reorder",
                    f"clear the gradients right after {name}.step(), and nowhere between a backward and its step",
                ),
            ),
            labels=(
                *labels(backward.site, f"computes gradients for {phrases.networks(leaves)}", number=1, calls=BACKWARD),
                *(labels(clear, "clears them", number=2, primary=True, calls=CLEAR) if clear else ()),
                *labels(step.site, left, number=3, primary=not clear, calls=STEP),
            ),
            notes=() if total else ("this is correct only if those batches are dropped on purpose",),
            subject=counted.first,
        )


RULE = Rule(
    name="gradient-discarded",
    check=check,
    summary="Gradient is cleared before any optimizer has applied it.",
    severity="error",
    severity_when=" when the step is left with nothing; warning when it is left with a part",
    about_flow=True,
    outranks=("no-gradient",),
    needs_steps=2,
    is_provisional=True,
    why="""
        `zero_grad()` between a backward and its step leaves the step nothing to apply. If `step()` is forgotten, every
        gradient is lost that way. With gradient accumulation, a `zero_grad()` before each micro-batch keeps only the
        last one, so the model trains on a fraction of the data.
    """,
    bad="""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for index, x in enumerate(torch.randn(6, 8, 4), start=1):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            if index % 2 == 0:
                optimizer.step()
    """,
    good="""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for index, x in enumerate(torch.randn(6, 8, 4), start=1):
            model(x).square().mean().backward()
            if index % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
    """,
    limits="""
        There is no warning if your code has read the gradient first, as SAM and PCGrad do, or if the gradient was not
        finite. Nor is there one if it happens before fewer than half of the steps, and the next step still gets a whole
        group of micro-batches.

        Finding a forgotten step takes three iterations. If one backward serves two optimizers, either the script has to
        finish, or its source must have no call that could step the second.
    """,
)
