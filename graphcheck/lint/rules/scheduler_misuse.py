from __future__ import annotations

from collections.abc import Iterator

from graphcheck.base.events import Site, Step
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.analysis.schedules import ScheduleProgress
from graphcheck.lint.findings import Finding, Fix, Label
from graphcheck.lint.rules._rule import STEP, Rule, finding, labels


def check(analysis: Analysis) -> Iterator[Finding]:
    schedules = analysis.schedules.progress.values()
    scheduled = {progress.schedule.optimizer for progress in schedules}
    for progress in schedules:
        if progress.site is None:
            continue
        if progress.is_orphaned and (step := progress.successor_step):
            if step.optimizer not in scheduled and not progress.schedule.optimizer.auxiliary:
                yield _orphaned(progress.site, step)
        elif progress.has_overrun and progress.last_step and progress.steps_often:
            yield _overrun(progress, progress.site, progress.last_step)


def _overrun(progress: ScheduleProgress, site: Site, step: Step) -> Finding:
    assert progress.schedule.length is not None
    argument, length = progress.schedule.length
    name = step.optimizer.name
    effect = (
        "the learning rate rises again"
        if progress.schedule.is_periodic
        else "the learning rate stays at its final value"
    )
    if progress.per_update > 1:
        how = f"{progress.per_update} times for each {name}.step()"
        fixes = [
            Fix("reorder", f"step the scheduler only when {name} has stepped, or count {argument} in micro-batches")
        ]
    else:
        how = f"with every {name}.step()"
        fixes = [
            Fix(
                "reorder",
                f"if {argument} counts epochs, step the scheduler once an epoch; if the cycles are meant, all is well",
            )
        ]
    return finding(
        RULE,
        "warning" if progress.per_update > 1 else "note",
        f"{phrases.code(site.span)} runs {how}, and has passed {argument}={length} while the training goes on",
        site,
        step.site,
        (),
        optimizer=name,
        fixes=tuple(fixes),
        labels=(
            *labels(
                site,
                f"ends the schedule after {phrases.plural(length // progress.per_update, 'update')}",
                number=1,
                primary=True,
                calls=STEP,
            ),
            *labels(step.site, f"goes on, and {effect}", number=2, calls=STEP),
        ),
    )


def _orphaned(site: Site, step: Step) -> Finding:
    name = step.optimizer.name
    marks = labels(site, "sets the learning rate of the old optimizer", number=2, primary=True, calls=STEP)
    marks += labels(step.site, "keeps the learning rate that it was made with", number=3, calls=STEP)
    if created := step.optimizer.created:
        marks.append(Label(created.span, "makes a new optimizer for the same parameters", number=1))
    return finding(
        RULE,
        "error",
        f"{phrases.code(site.span)} schedules an optimizer that has been replaced, and not the one that steps",
        site,
        step.site,
        (),
        optimizer=name,
        fixes=(
            Fix(
                "rebuild-scheduler",
                "make the scheduler anew with the optimizer, or keep the optimizer and use add_param_group",
            ),
        ),
        labels=tuple(marks),
    )


RULE = Rule(
    name="scheduler-misuse",
    check=check,
    summary="A learning-rate schedule runs out early, or belongs to an optimizer that no longer steps.",
    severity="warning",
    severity_when="; error when its optimizer was replaced; note for a cosine that steps once for each update",
    needs_steps=2,
    is_provisional=True,
    why="""
        A scheduler counts its own `step()` calls. If you give its length in updates and step it with every micro-batch,
        the schedule ends after a fraction of the training, and a cosine then climbs back up. A scheduler also keeps the
        optimizer that it was made with. If you replace that optimizer, the scheduler sets a rate that nothing uses.
    """,
    bad="""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=6)
        for batch in torch.randn(6, 2, 8, 4):
            for x in batch:
                model(x).square().mean().backward()
                schedule.step()
            optimizer.step()
            optimizer.zero_grad()
    """,
    good="""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=6)
        for batch in torch.randn(6, 2, 8, 4):
            for x in batch:
                model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    """,
    limits="""
        The run has to reach the schedule's end. A dry run waits for an end that is at most 20 times `--steps` away; for
        a later one, use `--to-end`. It knows the length of `CosineAnnealingLR`, `PolynomialLR` and a falling
        `LinearLR`, but not of a `LambdaLR`.
    """,
)
