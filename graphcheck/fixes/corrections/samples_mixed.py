"""Corrects `samples-mixed`: tell a recurrent or attention layer that the batch comes first."""

from __future__ import annotations

from collections.abc import Iterator

from graphcheck.base.events import SamplesJoined, Span
from graphcheck.fixes import layout
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.lint import phrases
from graphcheck.lint.findings import Finding

_LAYERS = (
    *("RNN", "LSTM", "GRU", "MultiheadAttention"),
    *("Transformer", "TransformerEncoderLayer", "TransformerDecoderLayer"),
)


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    joined = finding.subject
    if not isinstance(joined, SamplesJoined) or joined.how != "sequence":
        raise NotApplicable
    if joined.op.built_at is None or joined.op.batch_first:
        raise NotApplicable
    first = joined.op.built_at.span
    # Layers behind it that are given the same layout would go on mixing, so they are tried together first.
    together = list(dict.fromkeys([first, *(site.span for site in joined.later_layers)]))
    if len(together) > 1:
        yield _with_batch_first(program, together)
    yield _with_batch_first(program, [first])


def _with_batch_first(program: Program, spans: list[Span]) -> Edit:
    splices = []
    for span in spans:
        file, call = program.call_at(span, *_LAYERS)
        splices.append(layout.with_keyword(file, call, "batch_first", "True"))
    return Edit(
        f"pass batch_first=True on {phrases.listed(program.sources[span.file].line_name(span.line) for span in spans)}",
        tuple(splices),
        "mended",
        "the model now runs along each sample's own steps; weights that were trained before do not suit that",
    )
