"""Looks at the values that each loss is given, in its first few calls."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch

from graphcheck.agent.record.readers import samples
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.graph import KEY, node_of, operands_of
from graphcheck.agent.record.state.marks import Activation
from graphcheck.agent.record.state.seen_op import SeenOp, when_trained
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable, shape_of
from graphcheck.agent.record.trackers.activations import BOUNDS, Activations
from graphcheck.agent.torch_api import internals
from graphcheck.base import op_names
from graphcheck.base.events.evidence import InputFault, LossInput, Shape

_CALLS_READ = 3  # of each line
_LOSSES = frozenset(
    (*op_names.LOSSES_ON_LOGITS, *op_names.REGRESSION_LOSSES, "nll_loss", "kl_div", "binary_cross_entropy")
)
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "conv_transpose2d")
_DIFFERENCE_KEY = "graphcheck.difference"  # in a node's metadata
# Noise and smoothed labels may pass a bound a little. This is a share of the range, or of the targets' size.
_MARGIN = 0.25
_LEAST_SHARE_OUTSIDE = 0.1


@dataclass(eq=False)
class LossInputs:
    """Emits `LossInput` when a backward passes through a loss that was given something else than it is defined on."""

    _context: Context
    _sink: Sink
    _tensors: TensorTable
    _activations: Activations

    def __post_init__(self) -> None:
        self._calls: Counter[object] = Counter()
        self._just_drawn: int | None = None  # the id of the last op's result, if that is noise

    def saw(self, seen: SeenOp) -> None:
        name = seen.op.name
        if name in _LOSSES and len(seen.inputs) > 1 and self._is_due(seen):
            activation = self._activations.of(seen.inputs[0])
            self._emit_if_trained(seen, _fault(seen, activation), activation)
        elif name == "sub" and len(seen.inputs) == 2:
            self._difference(seen)
        elif name in ("mean", "sum") and seen.has_graph:
            self._reduction(seen)
        self._just_drawn = id(seen.result) if name in ("randn", "randn_like") else None

    def _is_due(self, seen: SeenOp) -> bool:
        if not seen.has_graph:
            return False
        key = seen.stack, seen.op.nearest
        self._calls[key] += 1
        return self._calls[key] <= _CALLS_READ

    def _difference(self, seen: SeenOp) -> None:
        """It is a loss that is written by hand, if its square or its size is then averaged."""
        for prediction, target in (seen.inputs, seen.inputs[::-1]):
            activation = self._activations.of(prediction)
            if activation and prediction.shape == target.shape and self._is_data(target) and self._is_due(seen):
                found = _out_of_range(seen, activation, prediction, target)
                if found:
                    node_of(seen.result).metadata[_DIFFERENCE_KEY] = found, activation

    def _reduction(self, seen: SeenOp) -> None:
        node = node_of(seen.inputs[0])
        op = node and node.metadata.get(KEY)
        if op and op.name in ("pow", "square", "abs") and (inner := operands_of(node)[0][0]) is not None:
            self._emit_if_trained(seen, *inner.metadata.get(_DIFFERENCE_KEY, (None, None)))

    def _is_data(self, tensor: torch.Tensor) -> bool:
        """A network's output may only have to be approached. Noise that was drawn for the loss alone is a dummy."""
        info = self._tensors.by_id.get(id(tensor))
        return not tensor.requires_grad and id(tensor) != self._just_drawn and (info is None or not info.cuts)

    def _emit_if_trained(self, seen: SeenOp, found: LossInput | None, activation: Activation | None) -> None:
        if found is None:
            return
        if found.fault == "out of range" and seen.op.name in _LOSSES and not self._is_data(seen.inputs[1]):
            return
        if found.fault == "single class":
            found = replace(found, leaves=self._tensors.leaves(seen.op.upstream & self._tensors.parameters))

        def emit(_gradient: object) -> None:
            # Only now is it known what else uses the activation's result.
            described = self._activations.describe(activation) if activation else None
            self._sink.emit(replace(found, activation=described))

        when_trained(self._context, self._sink, seen.result, emit)


def _found(seen: SeenOp, fault: InputFault, **facts: Any) -> LossInput:
    return LossInput(site=seen.site, loss=seen.op.name, fault=fault, shape=shape_of(seen.inputs[0]), **facts)


def _fault(seen: SeenOp, activation: Activation | None) -> LossInput | None:
    name = seen.op.name
    scores, target = seen.inputs[:2]
    if activation and activation.name == op_names.LOSSES_ON_LOGITS.get(name):
        return _found(seen, "repeated")
    if activation and activation.is_over_one_element and scores.numel() > 1:
        return _found(seen, "single class")
    if name == "cross_entropy":
        return _classes(seen) or _not_logits(seen, activation) or _class_axis(seen)
    if name == "nll_loss":
        return _classes(seen) or _not_log_probabilities(seen) or _class_axis(seen)
    if name == "kl_div":
        return _not_log_probabilities(seen) or _divergence_target(seen)
    if name == "binary_cross_entropy_with_logits":
        return _not_logits(seen, activation) or _bad_labels(seen)
    if name in op_names.REGRESSION_LOSSES and activation and _is_reduced(seen):
        return _out_of_range(seen, activation, scores, target)
    return None


def _is_reduced(seen: SeenOp) -> bool:
    """Otherwise the program may mask the result, or use the function only to pick elements."""
    return seen.result.ndim == 0


def _last_layer(tensor: torch.Tensor) -> tuple[str, Shape]:
    """The op that computed these values, in this order, and the shape that it gave them."""
    node, number = node_of(tensor), tensor.output_nr
    while node is not None:
        op = node.metadata.get(KEY)
        if op and op.name not in op_names.KEEP_ORDER:
            return op.name, internals.shape_taken_by(node, number) or ()
        node, number = node.next_functions[0] if node.next_functions else (None, 0)
    return "", ()


def _classes(seen: SeenOp) -> LossInput | None:
    scores, target = seen.inputs[:2]
    layer, source = _last_layer(scores)
    if scores.ndim == 1:
        labels = samples.elements(target) if target.shape == scores.shape else []
        is_one_for_each = all(label == int(label) for label in labels if math.isfinite(label)) and sum(labels) > 1
        if layer == "linear" and source[-1:] == (1,) and is_one_for_each:
            return _found(seen, "batch as classes")
        return None
    if scores.shape[1] == 1 and scores.numel() > 1 and layer in ("linear", *_CONVOLUTIONS):
        return _found(seen, "single class") if layer != "linear" or source[-1:] == (1,) else None
    ignored = seen.kwargs.get("ignore_index")
    if scores.shape[1] == 2 and ignored in (0, 1) and not target.is_floating_point():
        labels = samples.elements(target)
        if ignored in labels:
            return _found(seen, "ignored class", number=ignored, share=labels.count(ignored) / len(labels))
    return None


def _not_logits(seen: SeenOp, activation: Activation | None) -> LossInput | None:
    scores = seen.inputs[0]
    sample = samples.elements(scores)
    if not sample:
        return None
    extremes = min(sample), max(sample)
    if activation and activation.name in ("relu", "relu6") and extremes[0] >= 0:
        return _found(seen, "rectified", share=sample.count(0) / len(sample), extremes=extremes)
    if activation and activation.name in ("sigmoid", "softmax", "tanh"):
        return _found(seen, "squashed", extremes=extremes, bounds=BOUNDS[activation.name])
    is_written_out = _last_layer(scores)[0] in ("div", "exp") and scores.ndim > 1
    if seen.op.name == "cross_entropy" and is_written_out and samples.is_distribution(scores, 1):
        return _found(seen, "squashed", extremes=extremes, bounds=(0.0, 1.0))
    return None


def _not_log_probabilities(seen: SeenOp) -> LossInput | None:
    scores = seen.inputs[0]
    sample = samples.elements(scores)
    if not sample or max(sample) <= 0 or (seen.op.name == "nll_loss" and not _is_reduced(seen)):
        return None
    extremes = min(sample), max(sample)
    layer = _last_layer(scores)[0]
    if layer == "sigmoid" or samples.distribution_axes(scores):
        return _found(seen, "probabilities", extremes=extremes)
    if layer in ("linear", "relu", *_CONVOLUTIONS):
        return _found(seen, "raw scores", extremes=extremes, share=sum(each > 0 for each in sample) / len(sample))
    return None


def _class_axis(seen: SeenOp) -> LossInput | None:
    scores, target = seen.inputs[:2]
    if scores.ndim < 2:
        return None
    if seen.op.name == "nll_loss":
        axes = samples.distribution_axes(scores, in_logs=True)
        if axes and 1 not in axes:
            return _found(seen, "normalised axis", number=axes[-1])
    if target.shape == scores.shape and scores.ndim > 2:
        axes = samples.distribution_axes(target)
        if axes and 1 not in axes:
            return _found(seen, "target axis", number=axes[-1])
        return None
    layer, source = _last_layer(scores)
    shape = shape_of(scores)
    if len(source) < 3:
        return None
    if layer == "linear" and len(shape) > 2 and shape[1] == source[-1] > 1 and math.prod(shape[2:]) > 1:
        if shape == source:
            return _found(seen, "feature axis", number=len(shape) - 1) if shape[1] == shape[-1] else None
        return _found(seen, "scrambled", source_shape=source, number=len(source) - 1)
    if layer in _CONVOLUTIONS and len(shape) == 2 and shape[1] == source[1] != source[-1] and math.prod(source[2:]) > 1:
        return _found(seen, "scrambled", source_shape=source, number=1)
    return None


def _divergence_target(seen: SeenOp) -> LossInput | None:
    target = seen.inputs[1]
    if seen.kwargs.get("log_target") and samples.distribution_axes(target):
        sample = samples.elements(target)
        return _found(seen, "log target", extremes=(min(sample), max(sample)))
    if seen.inputs[0].shape != target.shape:
        return None
    own = samples.distribution_axes(seen.inputs[0], in_logs=True)
    wanted = samples.distribution_axes(target, in_logs=bool(seen.kwargs.get("log_target")))
    if own and wanted and set(own).isdisjoint(wanted):
        return _found(seen, "normalised axis", number=own[-1])
    return None


def _bad_labels(seen: SeenOp) -> LossInput | None:
    if seen.kwargs.get("weight") is not None or not _is_reduced(seen):
        return None
    labels = samples.elements(seen.inputs[1])
    outside = [label for label in labels if label < -_MARGIN or label > 1 + _MARGIN]
    if not outside:
        return None
    return _found(seen, "bad labels", share=len(outside) / len(labels), extremes=(min(labels), max(labels)))


def _out_of_range(
    seen: SeenOp, activation: Activation, prediction: torch.Tensor, target: torch.Tensor
) -> LossInput | None:
    low, high = BOUNDS[activation.name]
    targets = list(filter(math.isfinite, samples.elements(target)))
    predictions = samples.elements(prediction)
    if not targets or not predictions or min(predictions) < low or max(predictions) > high:
        return None
    size = math.hypot(*targets) / math.sqrt(len(targets))
    margin = _MARGIN * (1.0 if math.isfinite(high - low) else size)
    share = sum(each < low - margin or each > high + margin for each in targets) / len(targets)
    if share < _LEAST_SHARE_OUTSIDE:
        return None
    share = sum(not low <= each <= high for each in targets) / len(targets)
    return _found(seen, "out of range", share=share, extremes=(min(targets), max(targets)), bounds=(low, high))
