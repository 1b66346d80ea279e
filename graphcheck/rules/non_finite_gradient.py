from __future__ import annotations

from collections.abc import Iterator

from graphcheck import phrases
from graphcheck.analysis import Analysis
from graphcheck.findings import Finding, Fix, Severity
from graphcheck.rules._rule import BACKWARD, STEP, Rule, labels, tensors
from graphcheck.trace import Backward, Leaves, Site, Step

# GradScaler halves its scale at each overflow, so by then no scale that float16 could need is left.
_HOPELESS_OVERFLOWS = 32

_CURES = {
    "Sqrt": "keep its input away from zero: (x + eps).sqrt(), or x.clamp_min(eps).sqrt()",
    "Pow": "keep the base away from zero: x.clamp_min(eps) ** p",
    "Log": "keep its input above zero with clamp_min(eps), or use log_softmax or logsigmoid",
    "Div": "make the divisor safe before dividing; masking the result afterwards leaves 0 * inf in the gradient",
    "Acos": "clamp its input to just inside -1 and 1",
    "Exp": "clamp its input before it overflows; masking the result afterwards leaves 0 * inf in the gradient",
}


def check(analysis: Analysis) -> Iterator[Finding]:
    ledger = analysis.ledger
    if spoil := ledger.spoil:
        yield _finding("error", spoil.backward, spoil.leaves, spoil.origin, spoil.step)
    elif ledger.overflows >= _HOPELESS_OVERFLOWS and (entry := ledger.last_overflow) and entry.backward.loss_is_finite:
        origin = next(iter(entry.origins.values()), None)
        yield _finding("warning", entry.backward, frozenset(entry.origins) or entry.backward.reaches, origin, None)


def _finding(
    severity: Severity, backward: Backward, leaves: Leaves, origin: tuple[str, Site | None] | None, step: Step | None
) -> Finding:
    loss = phrases.loss(backward.site)
    node, made_at = origin or ("", None)
    marks = labels(
        backward.site, "2. passes it on" if made_at else "gives NaN or inf", primary=not made_at, calls=BACKWARD
    )
    if made_at:
        marks += labels(made_at, f"1. its gradient, {node}, is NaN or inf", primary=True)
        cure = "make its input safe before this op; masking the result afterwards leaves NaN in the gradient"
        fix = Fix("guard", _CURES.get(node.rpartition("Backward")[0], cure))
    else:
        fix = Fix("locate", f"to find the op, select this rule by name: --select {RULE.name}")
    if step:
        marks += labels(step.site, f"{'3. ' * bool(made_at)}writes it into {phrases.networks(leaves)}", calls=STEP)
    fate = f"{step.optimizer.name}.step() applies it" if step else "every step is skipped"
    blame = made_at or backward.site
    return Finding(
        rule=RULE.name,
        severity=severity,
        message=f"{loss} is finite but its gradient is not, and {fate}",
        blame=blame.span,
        use=backward.site.span,
        optimizer=step.optimizer.name if step else None,
        tensors=tensors(leaves),
        fixes=(fix,),
        labels=tuple(marks),
        leaves=leaves,
        sites=(blame, backward.site),
    )


RULE = Rule(
    name="non-finite-gradient",
    check=check,
    summary="A finite loss gives a NaN or infinite gradient, and a step applies it.",
    severity="error; warning when GradScaler skips every step because of it",
    about_flow=True,
    why="""
        `sqrt` at zero, or a division that `where` masks afterwards, has a finite value and an infinite slope. The loss
        looks healthy, the step makes the weights NaN, and the loss shows it only one iteration later, far from the
        cause.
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
        Finding the op takes a hook on every node. That is done in a dry run that is bounded by `--steps`, and wherever
        this rule is selected by name. Otherwise the backward is blamed.
    """,
)
