from __future__ import annotations

from collections.abc import Iterator

from graphcheck.base.events import TargetsOffset
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.findings import Finding, Fix
from graphcheck.lint.rules import _models
from graphcheck.lint.rules._rule import Rule, finding, labels, on_purpose

_SHIFT = "give the model tokens[:, :-1] and the loss tokens[:, 1:], or begin a decoder's input with a start token"
_SHIFT_LESS = "shift only once: a causal model of Transformers shifts by itself, and takes labels=input_ids"


def check(analysis: Analysis) -> Iterator[Finding]:
    for test, offset in analysis.model_tests.facts(TargetsOffset):
        # Beside the loss for the next token, one for the token after it is a second head.
        if test.loss is None or (offset.has_other_losses and offset.ahead > 1):
            continue
        if offset.ahead > 1:
            wanted = "the token after the next"
            harm = "so it learns to skip a token, and generates text with gaps"
        else:
            wanted = "the token that it was just given" if offset.ahead == 0 else "a token that it has already seen"
            harm = "so it learns to copy its input: the loss falls to zero, and generation repeats tokens"
        evidence = (
            f"the model is causal, and all {offset.compared} targets that were compared are such tokens: "
            f"after {list(offset.tokens)} it is to predict {list(offset.targets)}"
        )
        found = finding(
            RULE,
            "warning",
            f"{_models.model(test)} is trained to predict {wanted}",
            test.loss,
            None,
            (),
            labels=tuple(labels(test.loss, "pairs each position with that token", primary=True, calls=_LOSSES)),
            notes=(evidence, harm),
            fixes=(Fix("shift-labels", _SHIFT_LESS if offset.ahead > 1 else _SHIFT), on_purpose(RULE)),
        )
        if offset.has_other_losses:
            found = found.as_note("this is right if this loss is meant to reconstruct the input, beside the others")
        elif offset.has_code:
            found = found.as_note("this is right if the model is an autoencoder, as its noisy or discrete code hints")
        yield found


_LOSSES = ("cross_entropy", "nll_loss", "gather")
_EXAMPLE = """
        embed, rnn, head = nn.Embedding(10, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 10)
        optimizer = torch.optim.SGD(nn.ModuleList([embed, rnn, head]).parameters(), lr=0.1)
        for tokens in torch.randint(10, (3, 4, 10)):
            logits = head(rnn(embed(tokens[:, :-1]))[0])
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, {targets}]).backward()
            optimizer.step()
"""

RULE = Rule(
    name="misaligned-labels",
    check=check,
    summary="A causal model's labels are not shifted, or are shifted twice.",
    severity="warning",
    severity_when="; note beside other losses over classes, and for a model with a noisy or discrete code",
    why="""
        Some models shift the labels themselves, and others expect you to. If the labels are the model's own input
        tokens, a dry run changes some tokens and calls the model again. That shows the last token that each prediction
        can see. Its label has to be the token after that.
    """,
    bad=_EXAMPLE.format(targets=":-1"),
    good=_EXAMPLE.format(targets="1:"),
    limits=_models.NEEDS
    + """
        It does not check masked models, models that see the whole sequence, or models that see each token alone. Nor
        does it check real-valued targets, or an extra head that predicts the token after the next.
    """,
)
