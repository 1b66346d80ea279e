from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from graphcheck.base.events import Backward, FirstNonFinite, Leaves, NanGradient, Step
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.findings import Finding, Fix
from graphcheck.lint.rules._rule import BACKWARD, STEP, Rule, finding, labels

# By the op's name, without the underscores around it.
_CURES = {
    "r?sqrt|[ri]?pow|float_power": "keep its input above zero, with softplus, exp or clamp_min(eps)",
    "log(2|10|1p)?|xlogy": "keep its input above zero with clamp_min(eps), or use log_softmax or logsigmoid",
    "[ri]?(true|floor)?div|(true_|floor_)?divide|reciprocal": (
        "keep the divisor away from zero, with an eps or clamp_min"
    ),
    "exp(2|m1)?": "clamp its input, or use logsumexp, softplus or softmax, which cannot overflow",
    "acos|asin|atanh": "clamp its input to just inside -1 and 1",
    "kl_div": "give it probabilities as targets, or pass log_target=True if they are logarithms",
    "(nan|std_|var_)?mean|std|var|.*cross_entropy.*|.*nll_loss": (
        "make sure that it has enough elements, and that not all are masked or ignored"
    ),
}
_STILL_FINITE = (
    "the weights stay finite, but the gradient of those values means nothing, and neither does a logged mean of the "
    "loss or a comparison with it"
)


def check(analysis: Analysis) -> Iterator[Finding]:
    non_finite = analysis.non_finite.found
    stopped = analysis.history.last_torch_error(NanGradient)
    if non_finite and not non_finite.backward.loss_is_finite:
        fate = (
            f"{non_finite.step.optimizer.name}.step() writes that into {phrases.networks(non_finite.leaves)}"
            if non_finite.step
            else "every step is skipped"
        )
        yield _finding(non_finite.backward, non_finite.leaves, non_finite.step, fate, None)
    elif stopped and not stopped.backward.loss_is_finite:
        yield _finding(stopped.backward, frozenset(), None, "anomaly mode stops its backward", stopped.message)
    elif loss_only := analysis.non_finite.loss_only:
        backward, step = loss_only
        fate = f"{step.optimizer.name}.step() goes ahead all the same" if step else "stays so"
        found = _finding(backward, frozenset(), None, fate, None)
        yield replace(found, optimizer=step.optimizer.name, notes=(_STILL_FINITE,)) if step else found


def _finding(backward: Backward, leaves: Leaves, step: Step | None, fate: str, raised: str | None) -> Finding:
    origin = backward.first_non_finite
    blame = origin.site if origin and origin.site else backward.site
    if origin and origin.site:
        text, fix = _words(origin)
        marks = labels(blame, text, number=1, primary=True, calls=(origin.op,))
        marks += labels(backward.site, "backpropagates it", number=2, calls=BACKWARD)
    else:
        fix = Fix("locate", "the op was not seen: it ran before the check began, or in compiled or scripted code")
        marks = labels(backward.site, "backpropagates NaN or inf", number=1, primary=True, calls=BACKWARD)
    if step:
        marks += labels(
            step.site, "writes NaN or inf into the weights", number=3 if origin and origin.site else 2, calls=STEP
        )
    return finding(
        RULE,
        "error" if step or raised else "warning",
        f"{phrases.loss(backward.site)} is NaN or infinite, and {fate}",
        blame,
        backward.site,
        leaves,
        optimizer=step.optimizer.name if step else None,
        silent=raised is None,
        fixes=(fix,),
        labels=tuple(marks),
        raised=raised,
        only_if_fatal=raised is not None,
    )


def _words(origin: FirstNonFinite) -> tuple[str, Fix]:
    op = origin.op.strip("_")
    if origin.cause == "parameter":
        fix = "check how it was initialised or loaded; in float16, an optimizer's default eps is zero"
        return f"{origin.name or 'a parameter'} already holds NaN or inf here", Fix("check-weights", fix)
    if origin.cause == "input":
        fix = "drop or fill those values before the forward; masking the loss afterwards leaves NaN in the gradient"
        return f"{origin.name or 'an input'} brings NaN or inf in here", Fix("check-data", fix)
    if origin.cause == "infinity":
        fix = "mask with a large finite number, and make sure that no row is masked entirely"
        return f"{op} makes NaN of an infinite input", Fix("guard", fix)
    overflow = (
        "its values are too large for their dtype: lower the learning rate, scale the inputs, or use more precision"
    )
    if origin.cause == "unread":
        return f"the first NaN seen is in the result of {op}; earlier ops were not checked", Fix("guard", overflow)
    cure = next((cure for names, cure in _CURES.items() if re.fullmatch(names, op)), overflow)
    return f"{op} makes NaN or inf from finite values", Fix("guard", cure)


RULE = Rule(
    name="non-finite-loss",
    check=check,
    summary="The loss is NaN or infinite, and the script does not skip it.",
    severity="error",
    severity_when="; warning when GradScaler skips every step because of it, or when the weights stay finite",
    judges_values=True,
    is_about_loss=True,
    why="""
        One step on such a loss makes the weights NaN, and nothing raises. The report blames the first op whose NaN or
        infinity reached the loss, or the input that brought one in. Multiplying by a mask does not help, as 0 times NaN
        is NaN. With some ops the gradient stays finite, and the training goes on with a NaN loss.
    """,
    bad="""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.randn(64, 4) * 10).sqrt().mean().backward()
        optimizer.step()
    """,
    good="""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        nn.functional.softplus(model(torch.randn(64, 4) * 10)).sqrt().mean().backward()
        optimizer.step()
    """,
    limits="""
        A dry run of a few steps reads the result of every op, which makes it wait for a GPU. To avoid that, ignore this
        rule and `non-finite-gradient`. After the first steps, a longer check reads only the losses and ops such as
        `log`, so it places an overflow in another op only roughly.
    """,
)
