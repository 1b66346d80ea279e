from __future__ import annotations

from collections.abc import Iterator

from graphcheck.base import op_names
from graphcheck.base.events import FutureRead
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.findings import Finding, Fix
from graphcheck.lint.rules import _models
from graphcheck.lint.rules._rule import Rule, finding, labels, on_purpose

_HARM = "each target is the input's next value, so the model learns to copy it: the loss falls, and generation fails"
_SUMMARY = "this is right if the model is meant to encode the whole sequence, as an autoencoder does"


def check(analysis: Analysis) -> Iterator[Finding]:
    for test, read in analysis.model_tests.facts(FutureRead):
        marks = _models.marks(read.op, "lets later positions reach earlier ones")
        if test.loss and test.loss.span != read.op.site.span:
            marks += labels(test.loss, "asks for the next position")
        last = read.changed_from - 1
        moved = f"position {last}" if read.earliest == last else f"positions {read.earliest} to {last}"
        evidence = (
            f"changing the input from position {read.changed_from} on moved the predictions at {moved} "
            f"{_models.amount(read.moved, read.largest)}"
        )
        found = finding(
            RULE,
            "warning",
            f"{_models.model(test)} sees what it is to predict, through {_models.op(read.op)}",
            read.op.site,
            test.loss,
            (),
            labels=tuple(marks),
            notes=(evidence, _HARM),
            fixes=(Fix("make-causal", _advice(read)), on_purpose(RULE)),
        )
        yield found.as_note(_SUMMARY) if read.is_summary else found


def _advice(read: FutureRead) -> str:
    name = read.op.name
    if name in op_names.RECURRENT:
        return "let it run forward in time only, without bidirectional=True"
    if name.startswith("conv"):
        return "pad on the left only, by dilation * (kernel_size - 1), and give the convolution no padding of its own"
    if name not in (*_models.ATTENTION, *_models.SOFTMAXES):
        return "compute each position from itself and earlier ones only"
    if read.earliest == read.changed_from - 1 > 0:
        return "the mask is off by one: hide all above the diagonal, as triu(1) does, and keep the rest, as tril() does"
    if name in _models.SOFTMAXES:
        return "set the scores of later positions to -inf before the softmax over the keys, and use the masked result"
    if read.is_masked:
        return "its mask does not hide later positions: hide all above the diagonal, by -inf if the mask is of floats"
    if name == "scaled_dot_product_attention":
        return "pass is_causal=True; in a library's model, build it as a decoder"
    return "pass a causal mask, such as nn.Transformer.generate_square_subsequent_mask(length)"


_EXAMPLE = """
        embed, head = nn.Embedding(10, 8), nn.Linear(8, 10)
        optimizer = torch.optim.SGD([*embed.parameters(), *head.parameters()], lr=0.1)
        for tokens in torch.randint(10, (3, 4, 10)):
            x = embed(tokens[:, :-1])
            logits = head(nn.functional.scaled_dot_product_attention(x, x, x{option}))
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:]).backward()
            optimizer.step()
"""

RULE = Rule(
    name="future-leak",
    check=check,
    summary="A model that is trained to predict the next token can see it.",
    severity="warning",
    severity_when="; note when the sequence is pooled or noise is drawn, as for a latent code",
    why="""
        If the causal mask is lost, or off by one, the loss falls very fast and the model generates nonsense. When the
        targets are the model's input shifted by one, a dry run changes the second half of that input and calls the
        model again. The predictions for the first half must stay the same, where the loss counts them. The report
        blames the first op through which they change.
    """,
    bad=_EXAMPLE.format(option=""),
    good=_EXAMPLE.format(option=", is_causal=True"),
    limits=_models.NEEDS
    + """
        The input must be tokens that one embedding call looks up, or real numbers with batch and time as the first two
        axes. Only one position is tested, so a leak at other positions alone is missed. So is a leak through batch
        norm, or through the capacity limit of experts.
    """,
)
