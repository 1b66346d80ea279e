from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from graphcheck.base.events import ScalerCall, Site, Span
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.analysis.scaling import Misuse, ScalerMisuse
from graphcheck.lint.findings import Finding, Fix, Label
from graphcheck.lint.rules import _casts
from graphcheck.lint.rules._rule import BACKWARD, Rule, finding, labels


class _Words(NamedTuple):
    """The message, labels and advice for one kind of misuse. `{optimizer}` stands for the optimizer's name."""

    message: str
    here: str
    earlier: str
    fix: Fix


_UPDATE = Fix("update-scaler", "call the scaler's update() once in every iteration, also when the step is skipped")
_SCALES = "gives gradients that are multiplied by the scale"
_WORDS = {
    Misuse.CLIP_SCALED: _Words(
        "clips gradients that are still scaled, so the step gets next to nothing",
        "cuts them down to the bound, and the scaler then divides them by the scale",
        _SCALES,
        Fix("unscale", "call the scaler's unscale_() on the optimizer before the clip"),
    ),
    Misuse.STEP_SCALED: _Words(
        "applies gradients that are still scaled",
        "neither divides them by the scale nor skips an overflow",
        _SCALES,
        Fix("step-through-scaler", "step through the scaler: step({optimizer}), and then update()"),
    ),
    Misuse.NEVER_SCALED: _Words(
        "unscales gradients that were never scaled",
        "divides them by the scale",
        "runs on a loss that has not passed through scale()",
        Fix("scale", "pass the loss through the scaler's scale() before its backward"),
    ),
    Misuse.UNSCALED_TWICE: _Words(
        "unscales the gradients of {optimizer} a second time, with no update() in between",
        "does so again",
        "unscales them, and no update() follows",
        Fix("update-scaler", "unscale once, just before the step, and call update() also when the step is skipped"),
    ),
    Misuse.STEPPED_TWICE: _Words(
        "steps {optimizer} a second time, with no update() in between", "does so again", "steps it", _UPDATE
    ),
    Misuse.UNSCALED_LATE: _Words(
        "unscales the gradients of {optimizer} after its step, with no update() in between",
        "comes too late",
        "steps it",
        Fix("update-scaler", "unscale before the step, and call update() after it"),
    ),
    Misuse.NO_GRADIENT: _Words(
        "steps {optimizer}, none of whose parameters has a gradient in this iteration",
        "finds nothing to check for overflow",
        "",
        Fix("connect", "if they should learn in every iteration, make the loss depend on them; if not, skip this step"),
    ),
    Misuse.NO_STEP: _Words(
        "updates a scaler that has stepped no optimizer since its last update",
        "finds that no gradient was checked for overflow",
        "",
        Fix("update-scaler", "call update() only in the iterations that step, right after the scaler's step()"),
    ),
    Misuse.HALF_WEIGHTS: _Words(
        "is given {optimizer}, whose parameters are in float16",
        "refuses their gradients",
        "",
        Fix("float32-weights", "keep the trained parameters in float32, and leave the casting to autocast"),
    ),
}
_CALLS = ("clip", "step", "unscale", "update", *BACKWARD)


def check(analysis: Analysis) -> Iterator[Finding]:
    for counted in analysis.scaling.faults.values():
        yield _finding(counted.first, counted.count)
    blamed = {site for _, site in analysis.scaling.faults}
    tests = set()
    for unscale, update in analysis.scaling.updates_after.values():
        if unscale.site in blamed:
            continue
        test = analysis.pending_steps.test_that_skips_update(unscale.site, update)
        if test and test not in tests:
            tests.add(test)
            yield _may_skip_update(unscale, test, update)


def _may_skip_update(unscale: ScalerCall, test: Span, update: Site) -> Finding:
    return finding(
        RULE,
        "warning",
        f"{phrases.code(unscale.site.span)} will raise once `{phrases.code(test)}` has skipped "
        f"{phrases.code(update.span)}",
        unscale.site,
        None,
        unscale.leaves,
        optimizer=unscale.optimizer.name if unscale.optimizer else None,
        silent=False,
        fixes=(
            Fix("update-scaler", "call the scaler's update() after every unscale_(), also when the step is skipped"),
        ),
        labels=(
            *labels(unscale.site, "may run only once between two updates", number=1, primary=True, calls=_CALLS),
            Label(test, "can lead to the next iteration with no update", number=2),
            *labels(update, "is then left out", number=3, calls=_CALLS),
        ),
        notes=("this is read from the source: the checked steps did not take that branch",),
    )


def _finding(fault: ScalerMisuse, count: int) -> Finding:
    words = _WORDS[fault.kind]
    name = fault.optimizer.name if fault.optimizer else None
    marks = labels(fault.earlier, words.earlier, number=1, calls=_CALLS) if fault.earlier else []
    message = f"{phrases.code(fault.site.span)} {words.message.format(optimizer=name or 'an optimizer')}"
    if cast := _casts.line_of(fault.leaves) if fault.kind is Misuse.HALF_WEIGHTS else None:
        marks = labels(cast, "casts the trained parameters too", number=1, primary=True)
        message += f" because of {phrases.code(cast.span)}"
    marks += labels(fault.site, words.here, number=2 if marks else None, primary=not cast, calls=_CALLS)
    raises_on_gpu = (
        not fault.scaler.is_on and isinstance(fault.kind.value, str) and fault.kind is not Misuse.NEVER_SCALED
    )
    note = "this scaler does nothing without a GPU; with one, " + (
        "it raises here" if raises_on_gpu else "this happens"
    )
    return finding(
        RULE,
        "error",
        message,
        cast or fault.site,
        None,
        fault.leaves,
        takes_effect_at=fault.site.span,
        count=count,
        subject=fault,
        optimizer=name,
        silent=not (fault.message or raises_on_gpu),
        fixes=(Fix(words.fix.kind, words.fix.summary.format(optimizer=name or "optimizer")),),
        labels=tuple(marks),
        notes=() if fault.scaler.is_on else (note,),
        raised=fault.message,
        only_if_fatal=bool(fault.message) and fault.kind is not Misuse.STEP_SCALED,
    )


RULE = Rule(
    name="scaler-misuse",
    check=check,
    summary="A GradScaler's calls come in the wrong order, or gradients are used while they are scaled.",
    severity="error",
    severity_when="; warning for a branch that can skip `update()`, and has not yet",
    messages=tuple(kind.value for kind in Misuse if isinstance(kind.value, str)),
    why="""
        The right order is `scale(loss).backward()`, `unscale_`, clip, `step`, `update`. Before `unscale_`, the
        gradients are 65,536 times too large. If you clip them there, the scaler then shrinks the result to almost
        nothing. A plain `optimizer.step()` applies them at that size. If you leave out `update()` after a skipped step,
        the next iteration raises.
    """,
    bad="""
        model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    """,
    good="""
        model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    """,
    limits="""
        Without a GPU, a CUDA scaler is checked as if there were one. A scaler with `enabled=False` is not checked, nor
        is a subclass with its own methods, such as FSDP's. If your code calls `get_scale()` first, or divides the
        gradients itself, it is taken to allow for the scale. A branch that can skip `update()` is found only if the
        loop has one such call.
    """,
)
