from __future__ import annotations

from collections.abc import Iterator

from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.analysis.clips import Unclipped
from graphcheck.lint.findings import Finding, Fix, Severity
from graphcheck.lint.rules._rule import BACKWARD, STEP, Rule, finding, labels

_CLIP = ("clip",)


def check(analysis: Analysis) -> Iterator[Finding]:
    clips = analysis.clips
    for site, counted in clips.wasted.items():
        if site not in clips.effective:
            yield _wasted(counted.first, counted.count)
    for counted in clips.early.values():
        yield _early(counted.first, counted.count)


def _wasted(unclipped: Unclipped, count: int) -> Finding:
    clip, _, step, _, was_applied = unclipped
    if was_applied:
        effect = "clips gradient that the step has already applied"
    else:
        effect = "clips gradient that is then cleared" if clip.with_gradient else "finds no gradient yet"
    message = (
        f"{phrases.code(clip.site.span)} has no effect, and {step.optimizer.name}.step() applies unclipped gradient"
    )
    return _finding(
        unclipped, count, "error", message, (effect, "computes the gradient after that", "applies it unclipped")
    )


def _early(unclipped: Unclipped, count: int) -> Finding:
    message = f"{phrases.code(unclipped.clip.site.span)} clips a gradient that is still being added to"
    texts = "clips a partial sum", "adds to it at full size", "applies a sum in which the earlier parts count for less"
    return _finding(unclipped, count, "warning", message, texts)


def _finding(
    unclipped: Unclipped, count: int, severity: Severity, message: str, texts: tuple[str, str, str]
) -> Finding:
    clip, backward, step, leaves, _ = unclipped
    caveat = "this is correct only if the parts are meant to be bounded one by one"
    return finding(
        RULE,
        severity,
        message,
        clip.site,
        step.site,
        leaves,
        count=count,
        subject=unclipped,
        optimizer=step.optimizer.name,
        fixes=(Fix("reorder", f"clip once, after the last backward and just before {step.optimizer.name}.step()"),),
        labels=(
            *labels(clip.site, texts[0], number=1, primary=True, calls=_CLIP),
            *labels(backward.site, texts[1], number=2, calls=BACKWARD),
            *labels(step.site, texts[2], number=3, calls=STEP),
        ),
        notes=(caveat,) if severity == "warning" else (),
    )


RULE = Rule(
    name="misplaced-clip",
    check=check,
    summary="Gradients are clipped too early or too late to limit the step.",
    severity="error",
    severity_when="; warning when a backward adds to the clipped gradient",
    needs_steps=2,
    is_provisional=True,
    why="""
        A clip changes what `.grad` holds at that moment. Before the backward there is nothing to clip, and after the
        step it is too late. Neither raises. A clip after each micro-batch shrinks the earlier ones again and again.
        Clip once, just before the step.
    """,
    bad="""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(3, 8, 4):
            optimizer.zero_grad()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            model(x).square().mean().backward()
            optimizer.step()
    """,
    good="""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(3, 8, 4):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    """,
    limits="""
        It sees `clip_grad_norm_`, `clip_grads_with_norm_` and `clip_grad_value_`. With `watch()`, it misses the last
        two if they were imported by name before the block. A bound of a million or more is taken for a way to log the
        norm.
    """,
)
