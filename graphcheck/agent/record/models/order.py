"""For a model whose targets are its own input: which positions each prediction sees, and which one it is to predict."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from graphcheck.agent.record.models import ops, positions, trace
from graphcheck.agent.record.models.replay import Change, NoVerdict, Replay
from graphcheck.agent.record.models.tape import Slot
from graphcheck.agent.record.models.trace import Layouts
from graphcheck.base.events import FutureRead, TargetsOffset

_SHORTEST = 3
_BY_CHANCE = 1e-6
_LEAST_LEAK = 1e-4  # of the largest prediction. Convolutions by FFT leak rounding errors.
_SHOWN = 6


class Sequence(NamedTuple):
    """An input that the targets repeat. Its tensors are laid out as [sample, position, feature]."""

    source: int | Slot  # the number of a lookup, or an input of real numbers
    original: torch.Tensor
    is_time_first: bool
    is_target_time_first: bool
    offset: int  # the target in column j is the input's value at j + offset
    targets: torch.Tensor
    counted: torch.Tensor  # [sample, position]: the targets that the loss learns from

    @property
    def values(self) -> torch.Tensor:
        return _laid_out(self.original, self.is_time_first)

    def changed(self, columns: slice) -> Change:
        changed = self.original.clone(memory_format=torch.contiguous_format)
        part = _laid_out(changed, self.is_time_first)[:, columns]
        # Each value becomes the next larger one that occurs, or one half the range away, so all stay valid.
        occurring = torch.unique(self.original)
        distance = 1 if isinstance(self.source, int) else len(occurring) // 2
        part.copy_(occurring[(torch.searchsorted(occurring, part.contiguous()) + distance) % len(occurring)])
        if isinstance(self.source, int):
            return Change(lookup=self.source, tokens=changed)
        return Change({self.source: changed})

    def by_position(self, moves: torch.Tensor) -> torch.Tensor:
        """How far the prediction for each target has moved."""
        if isinstance(self.source, int):
            moves = moves.amax(1)
        return _as_rows(moves, len(self.counted), self.counted.shape[1], self.is_target_time_first).amax(2).cpu()


def _laid_out(tensor: torch.Tensor, is_time_first: bool) -> torch.Tensor:
    if tensor.dim() == 1:
        return tensor.view(1, -1, 1)
    tensor = tensor.reshape(*tensor.shape[:2], -1)
    return tensor.transpose(0, 1) if is_time_first else tensor


def _as_rows(tensor: torch.Tensor, samples: int, width: int, is_time_first: bool) -> torch.Tensor:
    return tensor.reshape(width, samples, -1).transpose(0, 1) if is_time_first else tensor.reshape(samples, width, -1)


def sequences(replay: Replay) -> list[list[Sequence]]:
    """For each input that the targets repeat, the ways to read it. The last comes first, as a decoder runs last.

    Either axis may be time if the targets are not shifted, or if the samples are windows that slide by one.
    """
    outcome = replay.unchanged
    candidates: dict[int | Slot, torch.Tensor] = {}
    if replay.path.loss.name in ops.CLASS_LOSSES and not outcome.target.is_floating_point():
        if outcome.prediction.dim() > 1:
            for number, lookup in enumerate(outcome.lookups):
                if lookup.tokens.dim() in (1, 2):
                    candidates[number] = lookup.tokens
    elif outcome.prediction.shape == outcome.target.shape:
        for slot, tensor in replay.path.inputs.items():
            if trace.is_plain(tensor) and tensor.is_floating_point() and tensor.dim() > 1:
                candidates[slot] = tensor
    found = []
    for source, tensor in reversed(candidates.items()):
        readings: dict[bool, Sequence] = {}
        for sequence in _alignments(replay, source, tensor) if tensor.numel() else ():
            # Several offsets fit data that repeats itself, and then the usual one is the likeliest.
            known = readings.get(sequence.is_time_first)
            if known is None or (sequence.offset == 1 and known.offset != 1):
                readings[sequence.is_time_first] = sequence
        if readings:
            found.append(list(readings.values()))
    return found


def _alignments(replay: Replay, source: int | Slot, tensor: torch.Tensor) -> Iterator[Sequence]:
    target = replay.unchanged.target.cpu()
    counted = torch.ones_like(target, dtype=torch.bool)
    if replay.unchanged.ignored is not None:
        counted &= target != replay.unchanged.ignored
    if replay.path.loss.counted is not None and replay.path.loss.counted.numel() == target.numel():
        counted &= replay.path.loss.counted.cpu().reshape(target.shape)
    for is_time_first in (False, True)[: min(2, tensor.dim())]:
        values = _laid_out(tensor.cpu(), is_time_first)
        samples, length, features = values.shape
        width, rest = divmod(target.numel(), samples * features)
        if rest or width < _SHORTEST or not length - 2 <= width <= length:
            continue
        for is_target_time_first in (is_time_first, not is_time_first):
            targets = _as_rows(target, samples, width, is_target_time_first)
            rows = _as_rows(counted, samples, width, is_target_time_first).any(2)
            for offset in (0, 1, 2) if isinstance(source, int) else (1,):
                overlap = min(width, length - offset)
                chosen = rows[:, :overlap]
                if _is_repeat(targets[:, :overlap][chosen], values[:, offset : offset + overlap][chosen]):
                    yield Sequence(source, tensor, is_time_first, is_target_time_first, offset, targets, rows)


def _is_repeat(targets: torch.Tensor, values: torch.Tensor) -> bool:
    if not targets.numel() or not bool((targets == values).all()):
        return False
    counts = torch.unique(targets, return_counts=True)[1]
    chance = float(counts.max()) / targets.numel()
    return bool(chance ** targets.numel() < _BY_CHANCE)


def test(
    replay: Replay, found: list[list[Sequence]], layouts: Layouts, *, has_other_losses: bool
) -> FutureRead | TargetsOffset | None:
    """If the decoder of an autoencoder is in order, its encoder may see all."""
    faults: list[FutureRead | TargetsOffset] = []
    for readings in found[:2]:
        in_order = 0
        for sequence in readings:
            start = _first_changed(sequence)
            moves = sequence.by_position(replay.moves(sequence.changed(slice(start, None))))
            moves = moves * sequence.counted * (moves > _LEAST_LEAK * replay.largest)
            # The prediction in column j sees the input up to j + sight.
            sight = start - int(moves.any(0).nonzero()[0]) if moves.any() else -1
            if sight < 0 or sequence.offset - sight == 1:
                in_order += 1
                continue
            was_sliced = sight <= sequence.values.shape[1] - sequence.targets.shape[1]
            fault: FutureRead | TargetsOffset | None = None
            if sequence.offset == 1:
                fault = _leak(replay, sequence, start, moves, layouts)
            if fault is None and was_sliced and isinstance(sequence.source, int):
                fault = _offset(replay, sequence, start, sight, has_other_losses)
            elif fault is None and sequence.offset == 1:
                raise NoVerdict("it reads later input at an op that could not be found")
            if fault:
                faults.append(fault)
        if in_order == len(readings):
            return None
    return faults[0] if faults else None


def _first_changed(sequence: Sequence) -> int:
    """The middle of the trained positions. It is odd, so as to lie inside a chunk or a stride."""
    columns = sequence.counted.nonzero()[:, 1]
    start = int(columns.median()) | 1
    if start - 1 < int(columns.min()):
        start += 1
    return min(max(start, 2), sequence.values.shape[1] - 1)


def _leak(replay: Replay, sequence: Sequence, start: int, moves: torch.Tensor, layouts: Layouts) -> FutureRead | None:
    samples, length, _ = sequence.values.shape
    difference = replay.difference(sequence.changed(slice(start, None)))
    crossing = positions.first_crossing(difference, length, slice(start))
    pooling = positions.first_pooling(difference, length, samples)
    op = crossing or pooling
    if op is None:
        return None
    has_noise = any(each.name in ops.NOISE and each.is_needed for each in difference.ops)
    earlier = moves[:, :start]
    earliest = int(earlier.any(0).nonzero()[0])
    is_summary = pooling is not None or has_noise
    return FutureRead(
        layouts.describe(op), start, earliest, is_summary, op.is_masked, float(earlier.max()), replay.largest
    )


def _offset(replay: Replay, sequence: Sequence, start: int, sight: int, has_other_losses: bool) -> TargetsOffset | None:
    """A model that looks at each token alone is not causal, but an autoencoder of tokens."""
    moves = sequence.by_position(replay.moves(sequence.changed(slice(start))))
    if not moves[:, start:].any():
        return None
    traced = replay.difference(sequence.changed(slice(start))).ops
    has_code = any(op.is_needed and op.name in ops.CODING for op in traced)
    row = int(sequence.counted.sum(1).argmax())
    columns = sequence.counted[row].nonzero()[:_SHOWN, 0]
    tokens = sequence.values.cpu()[row, columns + sight, 0].tolist()
    targets = sequence.targets[row, columns, 0].tolist()
    length = sequence.values.shape[1]
    compared = int(sequence.counted[:, : length - sequence.offset].sum())
    return TargetsOffset(sequence.offset - sight, compared, tuple(tokens), tuple(targets), has_other_losses, has_code)
