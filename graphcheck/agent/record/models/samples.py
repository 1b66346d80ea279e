"""Whether the prediction for one sample depends on others.

Each half of the batch is replaced in turn. An element that moves both times depends on two samples, wherever the
model has put it, so nothing needs to be known of the layout of the output or of any layer.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, TypeAlias

import torch

from graphcheck.agent.record.models import ops, trace
from graphcheck.agent.record.models.replay import Change, NoVerdict, Replay
from graphcheck.agent.record.models.tape import Slot
from graphcheck.agent.record.models.trace import Difference, Layouts, TracedOp, Value
from graphcheck.base.events import SamplesJoined, Site

# The sizes that the run has shown a batch to have, and what showed it.
BatchSizes: TypeAlias = dict[int, Literal["loader", "index", "shift"]]

_NO_BATCH = "nothing shows which axis of its input is the batch"


class _Halves(NamedTuple):
    """How each op's results move with each half of the batch."""

    first: Difference
    second: Difference
    samples: int

    def is_joined(self, value: Value) -> bool:
        first = self.first.moved(value)
        second = self.second.moved(value)
        return first is not None and second is not None and bool((first & second).any())

    def axis_of(self, value: Value) -> int | None:
        """The axis that has one place for each sample, in their order."""
        first = self.first.moved(value)
        second = self.second.moved(value)
        if first is None or second is None or not (first.any() and second.any()):
            return None
        split = _split(self.samples)
        for axis, size in enumerate(value.shape):
            strays = first.movedim(axis, 0)[split:], second.movedim(axis, 0)[:split]
            if size == self.samples and not any(part.any() for part in strays):
                return axis
        return None


def main_input(replay: Replay) -> Slot:
    """The one to change: the first that looks like data, and not like a mask, a length or the targets."""
    target = replay.unchanged.target
    ranks = {}
    for slot, tensor in replay.path.inputs.items():
        if not trace.is_plain(tensor) or not tensor.dim() or not tensor.numel():
            continue
        low, high = tensor.min(), tensor.max()
        if low == high:
            continue
        is_binary = bool(((tensor == low) | (tensor == high)).all())
        is_target = tensor.numel() == target.numel() and bool((tensor.flatten().cpu() == target.flatten().cpu()).all())
        ranks[slot] = (is_target and tensor.dim() < 2, is_target, is_binary, tensor.dim() < 2)
    if not ranks:
        raise NoVerdict("none of its inputs is a tensor whose values differ")
    return min(ranks, key=ranks.__getitem__)


def test(replay: Replay, sizes: BatchSizes, layouts: Layouts) -> SamplesJoined | None:
    slot = main_input(replay)
    shape = tuple(replay.path.inputs[slot].shape)
    axes, known_from = _batch_axes(shape, tuple(replay.unchanged.target.shape), sizes)
    joined = {}
    may_be_time = False  # the first is joined, and the samples of the other stay apart
    for axis in axes:
        first, second = (replay.moves(change) for change in _halves(replay, slot, axis))
        both = torch.minimum(first, second)
        if both.any():
            joined[axis] = float(both.max())
        elif first.any() and second.any():
            if not joined:
                return None
            may_be_time = True
    axis = axes[0]
    if not joined:
        raise NoVerdict("its output does not move with each half of the batch")
    if axis not in joined or known_from is None:
        raise NoVerdict(_NO_BATCH)

    one, other = _halves(replay, slot, axis)
    halves = _Halves(replay.difference(one), replay.difference(other), shape[axis])
    earlier, op, later = _around_join(halves)
    reshape = _misplacing(halves, earlier, op)
    if may_be_time and not reshape:
        raise NoVerdict(_NO_BATCH)
    how = "reshape" if reshape else _how(halves, op, later)
    most_moved = _most_moved_sample(replay, slot, axis) if how != "other" else None
    return SamplesJoined(
        layouts.describe(op),
        how,
        layouts.describe(reshape) if reshape else None,
        axis,
        shape,
        known_from,
        most_moved[0] if most_moved else None,
        most_moved[1] if most_moved else joined[axis],
        replay.largest,
        _expecting_time_first(later, shape[axis], layouts),
    )


def _batch_axes(
    shape: tuple[int, ...], target: tuple[int, ...], sizes: BatchSizes
) -> tuple[list[int], Literal["loader", "index", "shift", "loss"] | None]:
    """The axes of the input that may be the batch, and what shows that the first of them is."""
    leading = [axis for axis in range(min(2, len(shape))) if shape[axis] > 1]
    if not leading or target[:1] in ((), (1,)):
        raise NoVerdict("its loss is given a single sample")
    # With a target for each step too, the loss does not tell the batch from time.
    is_grid = len(leading) == 2 and sorted(target[:2]) == sorted(shape[:2])
    paired = [] if is_grid else [axis for axis in leading if shape[axis] == target[0]]
    drawn = [axis for axis in leading if shape[axis] in sizes]
    if len(drawn) == 1 and paired in ([], drawn):
        return drawn, sizes[shape[drawn[0]]]
    return sorted(leading, key=lambda axis: axis not in paired), "loss" if paired else None


def _around_join(halves: _Halves) -> tuple[list[TracedOp], TracedOp, list[TracedOp]]:
    """The first op with a result that depends on both halves, with the ops before and after it."""
    needed = [op for op in halves.first.ops[: len(halves.second.ops)] if op.is_needed]
    for index, op in enumerate(needed):
        if any(result.is_needed and halves.is_joined(result) for result in op.results):
            return needed[:index], op, needed[index + 1 :]
    raise NoVerdict("its samples meet at an op that could not be found, as in the routing of experts")


def _expecting_time_first(later: list[TracedOp], samples: int, layouts: Layouts) -> tuple[Site, ...]:
    sites = []
    for op in later:
        if op.time_axis == 0 and op.operands[0].shape[0] == samples:
            layer = layouts.describe(op)
            if layer.built_at and not layer.batch_first:
                sites.append(layer.built_at)
    return tuple(sites)


def _split(samples: int) -> int:
    """It is odd, as a wrong reshape may join only the pairs of neighbours."""
    return samples // 2 | 1


def _halves(replay: Replay, slot: Slot, axis: int) -> tuple[Change, Change]:
    split = _split(replay.path.inputs[slot].shape[axis])
    return _replaced(replay, slot, axis, slice(split)), _replaced(replay, slot, axis, slice(split, None))


def _replaced(replay: Replay, slot: Slot, axis: int, samples: slice) -> Change:
    """They take the values of other samples, as only those are sure to be valid."""
    values = replay.path.inputs[slot]
    others = values.roll(values.shape[axis] // 2, axis)
    if not values.is_floating_point() and values.dim() == 2 and values.max() > 1:
        others = others.where((values != 0) & (others != 0), values)  # lengths that are read from the padding stay
    changed = values.clone()
    changed.movedim(axis, 0)[samples] = others.movedim(axis, 0)[samples]
    return Change({slot: changed})


def _most_moved_sample(replay: Replay, slot: Slot, axis: int) -> tuple[int, float] | None:
    """The other sample that moves most with sample 0, and how far, if the predictions have a row for each."""
    samples = replay.path.inputs[slot].shape[axis]
    if replay.unchanged.prediction.shape[:1] != (samples,):
        return None
    rows = replay.moves(_replaced(replay, slot, axis, slice(1))).reshape(samples, -1).amax(1)[1:]
    return (int(rows.argmax()) + 1, float(rows.max())) if rows.any() else None


def _how(
    halves: _Halves, op: TracedOp, later: list[TracedOp]
) -> Literal["sequence", "only-sequence", "softmax", "other"]:
    if not op.operands:
        return "other"
    shape = op.operands[0].shape
    axis = halves.axis_of(op.operands[0])
    if axis is not None and axis == op.time_axis:
        return "sequence" if len(shape) == 3 and shape[1 - axis] > 1 else "only-sequence"
    # One score for each is a ranking, and a square of scores compares each sample with each.
    is_for_each = math.prod(shape) > halves.samples and shape.count(halves.samples) == 1
    if axis is not None and op.name in ops.SOFTMAXES and is_for_each:
        # Weights that are then summed over the samples pool a set, and are meant.
        for each in later:
            for result in each.results:
                has_samples = halves.samples in result.shape or (result.shape or (1,))[0] % halves.samples == 0
                if not has_samples and halves.is_joined(result):
                    return "other"
        return "softmax"
    return "other"


def _misplacing(halves: _Halves, earlier: list[TracedOp], joining: TracedOp) -> TracedOp | None:
    """A reshape that gives the batch's size to another axis, and leaves the samples where they were in memory."""
    if any(halves.axis_of(operand) is not None for operand in joining.operands):
        return None
    for op in reversed(earlier):
        if op.name not in ops.RESHAPES:
            continue
        before, after = op.operands[0], op.results[0]
        is_kept = after.shape.count(halves.samples) >= before.shape.count(halves.samples)
        if is_kept and halves.axis_of(before) is not None and halves.axis_of(after) is None:
            return op
    return None
