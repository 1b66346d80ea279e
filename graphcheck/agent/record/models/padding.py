"""Whether the prediction for a sample depends on the padding that its batch has given it."""

from __future__ import annotations

from typing import NamedTuple

import torch

from graphcheck.agent.record.models import positions, trace
from graphcheck.agent.record.models.replay import Change, Lookup, Replay
from graphcheck.agent.record.models.trace import Layouts
from graphcheck.base.events import PaddingRead


class _Padded(NamedTuple):
    """The shortest sample of a padded batch."""

    token: int
    time_axis: int
    sample: int
    real: slice
    length: int


def test(replay: Replay, layouts: Layouts) -> PaddingRead | None:
    for number, lookup in enumerate(replay.unchanged.lookups):
        padded = _find(replay, lookup)
        if padded is not None:
            return _test_one(replay, number, padded, layouts)
    return None


def _test_one(replay: Replay, number: int, padded: _Padded, layouts: Layouts) -> PaddingRead | None:
    tokens = replay.unchanged.lookups[number].tokens.clone()
    row = tokens.select(1 - padded.time_axis, padded.sample)
    row.masked_fill_(row == padded.token, int(row[padded.real][padded.length // 2]))
    change = Change(lookup=number, tokens=tokens)
    moves = _of_counted(replay, replay.moves(change))
    if not moves.any():
        return None
    difference = replay.difference(change)
    op = positions.first_crossing(difference, len(row), padded.real)
    op = op or positions.first_pooling(difference, len(row), tokens.shape[1 - padded.time_axis])
    if op is None:  # only the predictions at the padding itself have moved
        return None
    described = layouts.describe(op)
    moved = float(moves.max())
    return PaddingRead(
        described, padded.token, padded.sample, padded.length, len(row), op.is_masked, moved, replay.largest
    )


def _of_counted(replay: Replay, moves: torch.Tensor) -> torch.Tensor:
    target, ignored = replay.unchanged.target, replay.unchanged.ignored
    if ignored is not None and moves.dim() == target.dim() + 1 > 1:
        moves = moves.amax(1) * (target != ignored)
    counted = replay.path.loss.counted
    return moves * counted.view(moves.shape) if counted is not None and counted.numel() == moves.numel() else moves


def _find(replay: Replay, lookup: Lookup) -> _Padded | None:
    """One token fills the end, or the start, of rows of several lengths, and the program treats it as padding."""
    tokens = lookup.tokens
    if tokens.dim() != 2 or min(tokens.shape) < 2:
        return None
    for time_axis in (1, 0):
        rows = tokens.movedim(time_axis, 1)
        for is_left in (False, True):
            aligned = rows.flip(1) if is_left else rows
            token = int(aligned[:, -1].cpu().mode().values)
            if lookup.padding is not None and bool((aligned[:, -1] == lookup.padding).any()):
                token = lookup.padding
            is_padding = aligned == token
            lengths = (~is_padding).sum(1)
            is_at_end = bool((is_padding[:, 1:] >= is_padding[:, :-1]).all())
            length = int(lengths.min())
            if not is_at_end or not 0 < length < min(int(lengths.max()), rows.shape[1] - 1):
                continue
            if len(torch.unique(tokens)) > 3 and _is_declared(replay, lookup, token):  # segment ids look like padding
                real = slice(rows.shape[1] - length, None) if is_left else slice(length)
                return _Padded(token, time_axis, int(lengths.argmin()), real, length)
    return None


def _is_declared(replay: Replay, lookup: Lookup, token: int) -> bool:
    """By the embedding, by the loss, by a mask among the inputs, or by filling much of the batch."""
    if token in (lookup.padding, replay.unchanged.ignored):
        return True
    is_padding = (lookup.tokens == token).cpu()
    for tensor in replay.path.inputs.values():
        if trace.is_plain(tensor) and tensor.shape == is_padding.shape:
            is_zero = (tensor == 0).cpu()
            is_mask = bool(((tensor == 0) | (tensor == 1)).all())
            if is_mask and (torch.equal(is_zero, is_padding) or torch.equal(is_zero, ~is_padding)):
                return True
    # Sorted rows end in their largest token too, so that alone is not enough.
    ordered = lookup.tokens.diff(dim=1) >= 0, lookup.tokens.diff(dim=1) <= 0
    return token == 0 and int(is_padding.sum()) >= 16 and not any(bool(each.all()) for each in ordered)
