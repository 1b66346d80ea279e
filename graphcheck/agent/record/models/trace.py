"""The result of each op in one call of a model, and how it differs from that in another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch

from graphcheck.agent.record.models import ops
from graphcheck.agent.record.models.tape import Storages
from graphcheck.agent.record.readers import samples, stacks
from graphcheck.agent.record.readers.functions import Args, Kwargs, argument, tensors_in
from graphcheck.agent.record.readers.stacks import Owner, Stack
from graphcheck.agent.record.readers.values import is_array
from graphcheck.agent.torch_api import internals
from graphcheck.base import op_names
from graphcheck.base.events import ModelOp

_MOST_KEPT = 2**26  # elements of one trace. The op to blame is nearly always in the first layers.
_MASKING = 1e4  # a larger value stands for infinity, and says nothing of a tensor's scale
_SMALL_WEIGHT = 0.05
_WITH_LAYOUT = (torch.nn.RNNBase, torch.nn.MultiheadAttention)


@dataclass(eq=False)
class Value:
    """One result of an op."""

    shape: tuple[int, ...]
    storages: set[int]
    copy: torch.Tensor | None
    is_float: bool
    is_needed: bool = False  # the prediction is computed from it


@dataclass(eq=False)
class TracedOp:
    """One op, or one input of the model, which has no name."""

    name: str
    stack: Stack
    operands: list[Value]
    results: list[Value]
    layer: torch.nn.Module | None = None
    innermost: torch.nn.Module | None = None
    time_axis: int | None = None  # of a recurrent or attention layer's first operand
    is_masked: bool = False
    has_small_weight: bool = False  # a norm whose weight starts near zero
    is_over_one: bool = False  # a norm or a softmax over a single element

    @property
    def is_needed(self) -> bool:
        return any(result.is_needed for result in self.results)


class Trace:
    """Is shown each op of one call."""

    def __init__(self) -> None:
        self.ops: list[TracedOp] = []
        self._values: dict[int, tuple[ref[torch.Tensor], Value]] = {}
        self._storages = Storages()
        self._kept = 0

    def add(self, name: str, stack: Stack, args: Args, kwargs: Kwargs, outputs: list[torch.Tensor]) -> None:
        operands = list(map(self._known, tensors_in((*args, *kwargs.values()))))
        op = TracedOp(name, stack, operands, list(map(self._new, outputs)))
        layers = _running_layers()
        if layers:
            op.innermost, op.layer = layers[0], layers[-1]
        if name in op_names.RECURRENT and not isinstance(args[3], (list, tuple)):  # else the sequences are packed
            op.time_axis = 1 if args[-1] else 0
        elif name == ops.MULTI_HEAD:
            op.time_axis = 0
            op.is_masked = any(kwargs.get(key) is not None for key in ("attn_mask", "key_padding_mask"))
        elif name == ops.FUSED_ATTENTION:
            op.is_masked = argument(args, kwargs, 3, "attn_mask") is not None
        elif name in ops.NORMS and isinstance(kwargs.get("weight"), torch.Tensor):
            op.has_small_weight = bool(kwargs["weight"].abs().max() < _SMALL_WEIGHT)
        op.is_over_one = _is_over_one(name, args, kwargs)
        self.ops.append(op)

    def end_at(self, prediction: torch.Tensor) -> None:
        """Marks what the prediction is computed from, so that a metric or a result that is dropped is not blamed."""
        needed = self._storages.of([prediction])
        for op in reversed(self.ops):
            for result in op.results:
                result.is_needed = bool(result.storages & needed)
            if op.is_needed:
                for operand in op.operands:
                    needed |= operand.storages

    def _known(self, tensor: torch.Tensor) -> Value:
        known = self._values.get(id(tensor))
        return known[1] if known and known[0]() is tensor else self._described(tensor)

    def _described(self, tensor: torch.Tensor) -> Value:
        shape = () if tensor.is_nested else tuple(tensor.shape)
        return Value(shape, self._storages.of([tensor]), None, tensor.is_floating_point())

    def _new(self, tensor: torch.Tensor) -> Value:
        value = self._described(tensor)
        if is_plain(tensor) and self._kept + tensor.numel() <= _MOST_KEPT:
            self._kept += tensor.numel()
            value.copy = tensor.detach().to("cpu", copy=True)
        if is_array(tensor):
            self._values[id(tensor)] = ref(tensor), value
        return value


class Difference(NamedTuple):
    """Two traces of one model, as far as they run the same ops on the same shapes."""

    ops: list[TracedOp]  # of the first
    others: dict[Value, Value]
    noise: float

    @classmethod
    def of(cls, first: Trace, second: Trace, noise: float) -> Difference:
        alike = []
        others: dict[Value, Value] = {}
        for mine, theirs in zip(first.ops, second.ops, strict=False):
            if mine.name != theirs.name or [r.shape for r in mine.results] != [r.shape for r in theirs.results]:
                break
            alike.append(mine)
            others.update(zip(mine.results, theirs.results, strict=True))
        return cls(alike, others, noise)

    def moved(self, value: Value) -> torch.Tensor | None:
        """Which of its elements differ. None if it was not kept, or is no result of this call."""
        other = self.others.get(value)
        if other is None or other.copy is None or value.copy is None:
            return None
        return moved(value.copy, other.copy, self.noise)

    def has_moved(self, value: Value) -> bool:
        elements = self.moved(value)
        return elements is not None and bool(elements.any())

    def distance(self, value: Value) -> float:
        other = self.others.get(value)
        if other is None or other.copy is None or value.copy is None:
            return 0.0
        return largest(distances(value.copy, other.copy))


def is_plain(tensor: torch.Tensor) -> bool:
    """Not a parameter, which no experiment changes."""
    return is_array(tensor) and samples.is_plain(tensor)


def distances(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Zero where one of them is not finite."""
    wide = torch.float64 if first.dtype == torch.float64 else torch.float32
    return (first.to(wide) - second.to(wide)).abs_().nan_to_num_(0.0, 0.0)


def largest(tensor: torch.Tensor) -> float:
    """The largest magnitude, without the values that mask."""
    sizes = tensor.float().abs().nan_to_num_(0.0, 0.0)
    if not sizes.numel():
        return 0.0
    return float(sizes.masked_fill(sizes >= _MASKING, 0).max()) or float(sizes.max())


def moved(first: torch.Tensor, second: torch.Tensor, noise: float) -> torch.Tensor:
    """Which elements differ by more than rounding, and than `noise`, the share by which two equal calls differ."""
    if not first.is_floating_point():
        return first != second
    share = max(1e-5, 2 * torch.finfo(first.dtype).eps, 10 * noise)
    return distances(first, second) > share * largest(first)


def _is_over_one(name: str, args: Args, kwargs: Kwargs) -> bool:
    if not args or not isinstance(args[0], torch.Tensor) or not is_plain(args[0]) or not args[0].dim():
        return False
    if name == "layer_norm":
        return set(argument(args, kwargs, 1, "normalized_shape")) == {1}
    if name == "group_norm":
        return bool(args[0][:1].numel() == argument(args, kwargs, 1, "num_groups"))
    axis = argument(args, kwargs, 1, "dim") if name in ops.SOFTMAXES else None
    return isinstance(axis, int) and args[0].shape[axis] == 1


def _running_layers() -> list[torch.nn.Module]:
    """The modules of PyTorch's own that are running below the program's last line, the innermost first."""
    layers = []
    for frame in stacks.until_user_code():
        if frame.f_code is internals.MODULE_CALL:
            module = frame.f_locals["self"]
            if not isinstance(module, torch.nn.Sequential):
                layers.append(module)
    return layers


class Layouts:
    """Where the program built each layer that has a `batch_first`."""

    def __init__(self) -> None:
        self._stacks: WeakKeyDictionary[Any, Stack] = WeakKeyDictionary()
        self._by_class: dict[tuple[type, bool], set[Stack]] = {}

    def built(self, layer: object, batch_first: bool) -> None:
        if isinstance(layer, _WITH_LAYOUT) and type(layer).__hash__ is not None:
            stack = self._stacks[layer] = stacks.capture()
            self._by_class.setdefault((type(layer), batch_first), set()).add(stack)

    def describe(self, op: TracedOp) -> ModelOp:
        site = stacks.site_of(op.stack)
        shape = op.operands[0].shape if op.operands else ()
        described = ModelOp(op.name, site, shape, op.results[0].shape, type(op.layer).__name__ if op.layer else None)
        layer = op.innermost
        if not isinstance(layer, _WITH_LAYOUT):
            return described
        # An encoder makes copies of its layer, and no constructor runs for those.
        candidates = self._by_class.get((type(layer), layer.batch_first), set())
        if layer in self._stacks:
            candidates = {self._stacks[layer]}
        sites = {stacks.resolve(stack) for stack in candidates}
        spans = {site.span for site in sites if site}
        built_at = sites.pop() if len(spans) == 1 else None
        if built_at and (built_at.library or stacks.owner(built_at.span.file) is not Owner.USER):
            built_at = None
        return described._replace(built_at=built_at, batch_first=layer.batch_first)
