from __future__ import annotations

from collections.abc import Iterator

from graphcheck.base.events import InputLost, ModelTested
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.findings import Finding, Fix
from graphcheck.lint.rules import _models
from graphcheck.lint.rules._rule import Rule, finding, on_purpose

_NORMS = ("layer_norm", "group_norm", "instance_norm")
_REDUCTIONS = ("mean", "sum", "adaptive_avg_pool1d", "adaptive_avg_pool2d")
_SELECTIONS = ("__getitem__", "select")


def check(analysis: Analysis) -> Iterator[Finding]:
    for test, lost in analysis.model_tests.facts(InputLost):
        advice = _advice(lost)
        if advice is not None:
            yield _finding(test, lost, advice)


def _advice(lost: InputLost) -> str | None:
    """None for an op that erases these values but not all, such as a threshold or a codebook. Training may end that."""
    name = lost.op.name
    if lost.how == "dropped":
        return "use this result: the prediction is computed without it"
    if lost.how == "repeated":
        return "make the copies differ, as by adding an embedding of their position"
    if name in _NORMS:
        return "a norm over one element gives only its bias: normalise over several features, or leave the norm out"
    if name in _models.SOFTMAXES and 1 in lost.op.shape:
        return "a softmax over one element is always 1: use the axis of the classes, or a sigmoid for a single score"
    if name in _REDUCTIONS:
        return "values that were normalised along an axis always have the same mean along it: pool over another axis"
    if name in _SELECTIONS and not lost.moved_after:
        return "take a position that has seen the input: in a causal model the last, and not the first"
    return None


def _finding(test: ModelTested, lost: InputLost, advice: str) -> Finding:
    name = _models.op(lost.op)
    if lost.op.layer and lost.op.name in _NORMS and "Norm" not in name:
        name = f"the norm in {name}"
    same = "for every input"
    among = f"{lost.size} rows of a batch"
    if lost.how == "repeated":
        same = f"all along axis {lost.axis}"
        among = f"{lost.size} places on that axis"
        text = "makes identical copies"
        notes = []
    elif lost.how == "dropped":
        text = f"{name} reads the input, and its result never reaches the prediction"
        notes = [f"on other samples its result moved by {lost.moved_before:.2g}, and the prediction did not"]
    else:
        text = f"{name} loses the input, which comes as {phrases.shape(lost.op.shape)}"
        notes = [
            f"on other samples its input moved by {lost.moved_before:.2g}, "
            f"and nothing after it by more than {lost.moved_after:.2g}"
        ]
    evidence = (
        f"among the {among}, the predictions differ by {lost.spread:.2g} and the targets by {lost.target_spread:.2g}; "
        "they were as alike three backward calls before, so the model can learn only the targets' average"
    )
    return finding(
        RULE,
        "warning",
        f"{_models.model(test)} predicts the same {same}",
        lost.op.site,
        test.loss,
        test.parameters,
        labels=tuple(_models.marks(lost.op, text)),
        notes=(evidence, *notes),
        fixes=(Fix("keep-input", advice), on_purpose(RULE)),
    )


_EXAMPLE = """
        model = nn.Sequential(nn.Linear(4, {width}), nn.LayerNorm({width}), nn.Linear({width}, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(6, 16, 4):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x[:, :1] + 3).backward()
            optimizer.step()
"""

RULE = Rule(
    name="constant-output",
    check=check,
    summary="The prediction ignores the input, or is the same along an axis on which the targets differ.",
    severity="warning",
    why="""
        Such a model learns the average target, and then its loss stops falling. If the predictions are all alike at the
        second backward and again at the fifth, a dry run calls the model on other samples. It reports the op at which
        the difference between the samples is lost.
    """,
    bad=_EXAMPLE.format(width=1),
    good=_EXAMPLE.format(width=8),
    limits=_models.NEEDS
    + """
        It reports only causes that training cannot undo: a norm, a softmax, a mean, an index, or a result that is never
        used. It does not report weights near zero, dead units, collapsed codebooks, or a model that never reads its
        input. It misses the bug if the model adds noise.
    """,
)
