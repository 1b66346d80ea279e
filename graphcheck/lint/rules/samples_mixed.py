from __future__ import annotations

from collections.abc import Iterator

from graphcheck.base import op_names
from graphcheck.base.events import ModelTested, PaddingRead, SamplesJoined
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.findings import Finding, Fix
from graphcheck.lint.rules import _models
from graphcheck.lint.rules._rule import Rule, finding, labels, on_purpose

_KNOWN_FROM = {
    "loader": "a loader draws that many samples in random order",
    "index": "that many rows are drawn in random order",
    "shift": "the targets are the input, shifted along the other axis",
    "loss": "the loss pairs it with the targets",
}
# Not a sum or a convolution, which padding that is embedded as zeros leaves as they are.
_READS_PADDING = (*_models.ATTENTION, *_models.SOFTMAXES, *op_names.RECURRENT, "mean", "max", "amax", "__getitem__")
_HARM = "so the model learns from a sample's neighbours in the batch, and predicts something else for a sample alone"


def check(analysis: Analysis) -> Iterator[Finding]:
    for test, joined in analysis.model_tests.facts(SamplesJoined):
        if _may_be_a_slip(joined):
            found = _joined(test, joined)
            doubt = _doubt(joined)
            yield found.as_note(doubt) if doubt else found
    for test, read in analysis.model_tests.facts(PaddingRead):
        if read.op.name in _READS_PADDING:
            yield _padding(test, read)


def _may_be_a_slip(joined: SamplesJoined) -> bool:
    """A statistic, a product of rows or an index joins samples in so many words. So does one long sequence."""
    if joined.how == "only-sequence":
        return joined.known_from == "loader"
    return joined.how != "other"


def _doubt(joined: SamplesJoined) -> str | None:
    is_attention = joined.op.name not in op_names.RECURRENT
    if joined.how == "only-sequence" and is_attention:
        return "this is right if the samples are meant to attend to each other, as a set"
    is_turned = joined.how == "sequence" and joined.op.batch_first and joined.axis == 0
    if is_turned and is_attention and joined.known_from == "loss":
        return "this is right if these are not samples but parts of one, which are meant to attend to each other"
    return None


def _joined(test: ModelTested, joined: SamplesJoined) -> Finding:
    op = joined.op
    name = _models.op(op)
    samples = joined.shape[joined.axis]
    blame = op.site
    if joined.reshape:
        blame = joined.reshape.site
        before, after = phrases.shape(joined.reshape.shape), phrases.shape(joined.reshape.result)
        message = f"{_models.op(joined.reshape)} from {before} to {after} mixes the samples of a batch"
        marks = _models.marks(joined.reshape, "gives the axes new sizes, and moves no value")
        if op.site.span != blame.span:
            marks += _models.marks(op, f"{name} then joins parts of different samples", primary=False)
        fix = Fix("transpose", "swap the axes with transpose() or permute(), and only then reshape")
    elif joined.how == "softmax":
        message = f"{name} runs across the {samples} samples of a batch"
        marks = _models.marks(op, f"is given {phrases.shape(op.shape)}, and normalises over the samples")
        fix = Fix("softmax-axis", "give it the axis of the classes or the positions, which is often dim=-1")
    else:
        message = f"{name} takes the {samples} samples of a batch for the steps of a sequence"
        blame = op.built_at or op.site
        marks = _models.marks(op, "runs along the samples", primary=op.built_at is None)
        if op.built_at:
            expected = "the batch" if op.batch_first else "time"
            marks += labels(op.built_at, f"expects {expected} on the first axis", primary=True)
        fix = _layout_fix(joined)
    amount = _models.amount(joined.moved, joined.largest)
    evidence = f"replacing sample 0 moved the prediction for sample {joined.witness} {amount}"
    if joined.witness is None:
        evidence = f"replacing either half of the batch moved the same predictions, {amount}"
    batch = f"axis {joined.axis} of the input {phrases.shape(joined.shape)} is the batch: "
    batch += _KNOWN_FROM[joined.known_from]
    fixes = (fix, on_purpose(RULE))
    return finding(
        RULE,
        "warning",
        message,
        blame,
        test.loss,
        (),
        labels=tuple(marks),
        notes=(evidence, _HARM, batch),
        fixes=fixes,
        subject=joined,
    )


def _layout_fix(joined: SamplesJoined) -> Fix:
    if joined.how == "only-sequence":
        return Fix("time-axis", "give each sample its own axis of time: [batch, time, features], with batch_first=True")
    if joined.op.batch_first:
        return Fix("transpose", "give it [batch, time, features], as batch_first=True says; it gets time first")
    return Fix("batch-first", "build the layer with batch_first=True, or give it [time, batch, features]")


def _padding(test: ModelTested, read: PaddingRead) -> Finding:
    name = _models.op(read.op)
    is_attention = read.op.name in (*_models.ATTENTION, *_models.SOFTMAXES)
    if not is_attention:
        advice = "pack the sequences, or mask the padding before it is pooled"
    elif read.is_masked:
        advice = (
            "its mask does not hide the padding: True hides a position in key_padding_mask, "
            "and keeps it in scaled_dot_product_attention"
        )
    else:
        advice = "hide the padding by key_padding_mask or attention_mask, or by scores of -inf before the softmax"
    evidence = (
        f"sample {read.sample} has {phrases.plural(read.length, 'token')}, and is padded to {read.padded_length} with "
        f"token {read.token}; other tokens there moved its predictions {_models.amount(read.moved, read.largest)}"
    )
    harm = "so a sample's result depends on how far its batch is padded, and differs when the sample runs alone"
    found = finding(
        RULE,
        "warning",
        f"{name} mixes the padding into a sample's prediction",
        read.op.site,
        test.loss,
        (),
        labels=tuple(_models.marks(read.op, "reads the padded positions")),
        notes=(evidence, harm),
        fixes=(Fix("mask-padding", advice), on_purpose(RULE)),
    )
    return found if is_attention else found.as_note("this does little harm if every input is padded to one length")


_EXAMPLE = """
        rnn, head = nn.LSTM(3, 8{option}), nn.Linear(8, 2)
        optimizer = torch.optim.SGD([*rnn.parameters(), *head.parameters()], lr=0.1)
        for sequences in torch.randn(3, 16, 5, 3):
            logits = head(rnn(sequences)[0][:, -1])
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, torch.randint(2, (16,))).backward()
            optimizer.step()
"""

RULE = Rule(
    name="samples-mixed",
    check=check,
    summary="The prediction for one sample depends on the other samples of its batch, or on its padding.",
    severity="warning",
    severity_when="; note for attention that may be meant for a set, and for padding outside attention",
    why="""
        A missing `batch_first=True`, a `view` in place of a `transpose`, and a softmax over the wrong axis all give the
        right shapes, and the loss still falls a little.

        A dry run calls the model again, with each half of the batch replaced in turn. It reports the first op with a
        value that depends on both halves. It also puts other tokens into one sample's padding. For these calls dropout
        is off, and batch norm keeps the statistics of the real batch.
    """,
    bad=_EXAMPLE.format(option=""),
    good=_EXAMPLE.format(option=", batch_first=True"),
    limits=_models.NEEDS
    + """
        If samples are first combined by a statistic, a product of rows or an index, that is taken to be intended, and a
        bug after that op is missed. If each position has a target, graphcheck can tell the batch from time only by a
        loader that shuffles, a shuffled index, or shifted targets. Padding is recognised only in tokens.
    """,
)
