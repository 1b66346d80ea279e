"""Whether the prediction is the same for all samples, or all along another axis, and which op makes it so."""

from __future__ import annotations

import torch

from graphcheck.agent.record.models import ops, trace
from graphcheck.agent.record.models.replay import Change, NoVerdict, Replay
from graphcheck.agent.record.models.trace import Difference, Layouts, TracedOp
from graphcheck.agent.record.readers.functions import ADDING
from graphcheck.base.events import InputLost

_LOST = 1e-3  # a norm over one element leaves rounding errors, which it has multiplied by 300
_FEWEST_ROWS = 4
STARTS_FLAT = "its output hardly depends on its input yet, as when a layer starts at zero"


def _spread(tensor: torch.Tensor, axis: int) -> float:
    return trace.largest(trace.distances(tensor, tensor.narrow(axis, 0, 1)))


def flat_axis(replay: Replay) -> int | None:
    """An axis along which the targets differ, and the predictions do not. This costs no call."""
    prediction, target = replay.unchanged.prediction, replay.unchanged.target
    if not target.dim() or prediction.shape[:1] != target.shape[:1] or len(target) < 2:
        raise NoVerdict("its loss is given a single sample")
    if _spread(prediction, 0) <= _LOST * replay.largest:
        if len(target) < _FEWEST_ROWS or not _spread(target, 0):
            raise NoVerdict("its output is the same for all samples, but they are few or have one target")
        return 0
    if prediction.shape == target.shape:
        for axis in range(1, target.dim()):
            if _spread(target, axis) and _spread(prediction, axis) <= 1e-6 * replay.largest:
                return axis
    return None


def explain(replay: Replay, axis: int, layouts: Layouts, *, trains_others: bool) -> InputLost | None:
    """If the backward `trains_others`, a result that this loss does not use may be for another."""
    prediction, target = replay.unchanged.prediction, replay.unchanged.target
    difference = replay.difference(_next_samples(replay))
    spreads = axis, prediction.shape[axis], _spread(prediction, axis), _spread(target, axis)
    is_held_back = any(_shrinks(difference, op) for op in difference.ops)
    if axis and is_held_back:
        raise NoVerdict(STARTS_FLAT)
    if axis:
        repeating = _repeating(difference, prediction.shape[axis])
        return InputLost(layouts.describe(repeating), "repeated", *spreads) if repeating else None

    needed = [op for op in difference.ops if op.is_needed and op.name]
    after = 0.0  # the most that any later result moves
    erasing = None
    is_for_good = False  # whatever the weights are
    for op in reversed(needed):
        after = max(after, *(difference.distance(result) for result in op.results if result.is_needed))
        if after > _LOST:
            break
        before = max(map(difference.distance, op.operands), default=0.0)
        if before and (op.is_over_one or (after <= _LOST * before and not is_for_good)):
            erasing = InputLost(layouts.describe(op), "op", *spreads, before, after)
            is_for_good = op.is_over_one
    if erasing and (is_for_good or not is_held_back):
        return erasing
    if after or is_held_back:
        raise NoVerdict(STARTS_FLAT)
    # A layer has read the input, and nothing reads its result. A model that never looks at it is unconditional.
    for op in () if trains_others else reversed(difference.ops):
        if op.name in ops.WEIGHTED and any(map(difference.has_moved, op.results)):
            return InputLost(layouts.describe(op), "dropped", *spreads, difference.distance(op.results[0]))
    return None


def _next_samples(replay: Replay) -> Change:
    """Each sample gets the inputs of its neighbour."""
    rows = len(replay.unchanged.target)
    inputs = {}
    for slot, tensor in replay.path.inputs.items():
        if trace.is_plain(tensor) and tensor.dim():
            is_second = tensor.shape[0] != rows and tensor.shape[1:2] == (rows,)
            inputs[slot] = tensor.roll(1, 1 if is_second else 0)
    return Change(inputs)


def _shrinks(difference: Difference, op: TracedOp) -> bool:
    """A weight or a gate near zero holds the input back for now, and training may open it."""
    if not op.is_needed or not (op.name in ops.SCALING or op.has_small_weight):
        return False
    before = max((difference.distance(operand) for operand in op.operands if operand.is_float), default=0.0)
    return before > _LOST and difference.distance(op.results[0]) < 10 * _LOST * before


def _repeating(difference: Difference, size: int) -> TracedOp | None:
    """Copies that go straight into the loss are meant. Those that layers then work on were to become different."""
    has_layers = False
    for op in reversed(difference.ops):
        if not op.is_needed:
            continue
        if op.name in ops.REPEATS and op.results[0].shape.count(size) > op.operands[0].shape.count(size):
            return op if has_layers else None
        if op.name in ADDING and any(size in each.shape and not difference.has_moved(each) for each in op.operands):
            return None  # an embedding of the position, which may start at zero
        has_layers = has_layers or op.name in ops.WEIGHTED
    return None
