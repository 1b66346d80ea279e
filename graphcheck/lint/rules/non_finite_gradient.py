from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from graphcheck.base.events import Backward, Leaves, NanGradient, Site, Step
from graphcheck.base.torch_messages import NAN_GRADIENT
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.findings import Finding, Fix, Severity
from graphcheck.lint.rules._rule import BACKWARD, STEP, Rule, finding, labels

_CURES = {
    "Sqrt": "keep its input away from zero: (x + eps).sqrt(), or x.clamp_min(eps).sqrt()",
    "Pow": "keep the base away from zero: x.clamp_min(eps) ** p",
    "Log": "keep its input above zero with clamp_min(eps), or use log_softmax or logsigmoid",
    "Div": "make the divisor safe before dividing; masking the result afterwards leaves 0 * inf in the gradient",
    "Acos": "clamp its input to just inside -1 and 1",
    "Exp": "clamp its input before it overflows; masking the result afterwards leaves 0 * inf in the gradient",
}


def check(analysis: Analysis) -> Iterator[Finding]:
    non_finite = analysis.non_finite.found
    stopped = analysis.history.last_torch_error(NanGradient)
    if non_finite and non_finite.backward.loss_is_finite:
        yield _finding("error" if non_finite.step else "warning", *non_finite)
    elif stopped and stopped.backward.loss_is_finite:
        found = _finding(
            "error", stopped.backward, frozenset(), stopped.origin, None, "anomaly mode stops the backward"
        )
        yield replace(found, silent=False, raised=stopped.message, only_if_fatal=True)


def _finding(
    severity: Severity,
    backward: Backward,
    leaves: Leaves,
    origin: tuple[str, Site | None] | None,
    step: Step | None,
    fate: str = "every step is skipped",
) -> Finding:
    loss = phrases.loss(backward.site)
    node, made_at = origin or ("", None)
    if made_at:
        marks = labels(backward.site, "passes it on", number=2, calls=BACKWARD)
        marks += labels(made_at, f"its gradient, {node}, is NaN or inf", number=1, primary=True)
        cure = "make its input safe before this op; masking the result afterwards leaves NaN in the gradient"
        fix = Fix("guard", _CURES.get(node.rpartition("Backward")[0], cure))
    else:
        marks = labels(backward.site, "gives NaN or inf", primary=True, calls=BACKWARD)
        fix = Fix(
            "locate",
            "no op was seen to produce it: look at your hooks, and at any gradient that you pass to backward()",
        )
    if step:
        marks += labels(
            step.site, f"writes it into {phrases.networks(leaves)}", number=3 if made_at else None, calls=STEP
        )
    fate = f"{step.optimizer.name}.step() applies it" if step else fate
    blame = made_at or backward.site
    return finding(
        RULE,
        severity,
        f"{loss} is finite but its gradient is not, and {fate}",
        blame,
        backward.site,
        leaves,
        optimizer=step.optimizer.name if step else None,
        fixes=(fix,),
        labels=tuple(marks),
    )


RULE = Rule(
    name="non-finite-gradient",
    check=check,
    summary="A finite loss gives a NaN or infinite gradient, and a step applies it.",
    severity="error",
    severity_when="; warning when GradScaler skips every step because of it",
    messages=(NAN_GRADIENT,),
    about_flow=True,
    judges_values=True,
    why="""
        `sqrt` at zero has a finite value and an infinite slope. So has a division by zero that `where` masks
        afterwards. The loss looks healthy, and the step makes the weights NaN. The loss shows that only one iteration
        later, far from the cause.
    """,
    bad="""
        points = nn.Parameter(torch.randn(4, 2))
        optimizer = torch.optim.SGD([points], lr=0.1)
        squared = (points[:, None] - points[None]).square().sum(2)
        squared.sqrt().mean().backward()
        optimizer.step()
    """,
    good="""
        points = nn.Parameter(torch.randn(4, 2))
        optimizer = torch.optim.SGD([points], lr=0.1)
        squared = (points[:, None] - points[None]).square().sum(2)
        (squared + 1e-12).sqrt().mean().backward()
        optimizer.step()
    """,
    limits="""
        After the first steps, a long check follows only the ops that are known for infinite slopes, such as `sqrt` and
        division. If another op is the cause, the report names only the backward.
    """,
)
