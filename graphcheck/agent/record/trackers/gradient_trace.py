"""Follows one gradient from node to node: how much of it reaches each parameter, and where the rest is lost."""

from __future__ import annotations

import heapq
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from graphcheck.agent.record.readers import stacks, values
from graphcheck.agent.record.readers.nodes import FLAT_NODES
from graphcheck.agent.record.state.graph import KEY, unwrapped, walk, walk_ops
from graphcheck.agent.record.state.op import Mask, Op
from graphcheck.agent.record.state.saves import Save
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import Leaf, Leaves, LossReason, LostGradient, Site

# `x / (x + 1e-6)` is as good as constant, though what is left of its gradient is more than rounding.
_NEARLY_CANCELLED = 1e-4
_MOST_SEARCHES = 16

Gradients = Sequence[torch.Tensor | None]


@dataclass
class _Parts:
    """What was sent to one input of a node."""

    size: float = 0.0  # the sum of their norms, without those that are noise
    senders: list[Any] = field(default_factory=list)
    has_noise: bool = False
    first: weakref.ref[torch.Tensor] | None = None  # if it arrives as it is, it need not be read again


class _Loss(NamedTuple):
    """A place at which gradient was lost, before it is known whether the leaves behind it got some by another way."""

    reason: LossReason
    op: Op | None
    node: str
    zero_weights: Mask = 0


class GradientTrace:
    """Is shown what each node of one backward takes and gives, by hooks or by a caller that runs the nodes itself.

    Parts that add up to their own rounding error count as zero, and so does all that is computed from that error.
    """

    def __init__(self, tensors: TensorTable) -> None:
        self._tensors = tensors
        self._parts: dict[tuple[Any, int], _Parts] = defaultdict(_Parts)
        self._senders: dict[Any, list[Any]] = {}
        self._order: dict[Any, int] = {}
        self._ops: dict[Any, Op | None] = {}
        self._carries_noise: set[Any] = set()
        self._carries_signal: set[Any] = set()
        self._losses: dict[_Loss, Mask] = defaultdict(int)
        self._norms: dict[Mask, float | None] = {}
        self._began_empty: Mask = 0  # leaves that had no `.grad`
        self._read_weights: Mask = 0
        self._zeros: Mask = 0  # of those, the matrices and kernels that are all zero
        self._forks: list[Any] = []
        self._handles: list[Any] = []
        self.has_gaps = False  # a hook has failed, as for lack of memory, so gradient may have flowed unseen
        self.met_a_layer = False

    def learn_ops(self, roots: list[Any]) -> None:
        self._ops.update(walk_ops(roots))

    def follow(self, roots: list[Any], sink: Sink) -> None:
        """Hook the real backward. One that it runs inside itself, as a reentrant checkpoint does, is added too."""
        for node, op in walk_ops(roots):
            if node in self._ops:
                continue
            self._ops[node] = op
            if hasattr(node, "variable"):
                self._handles.append(node.register_prehook(sink.guarded(partial(self._look, self._before_leaf, node))))
            else:
                self._handles.append(node.register_hook(sink.guarded(partial(self._look, self._after_node, node))))

    def _look(self, hook: Callable[..., None], *arguments: Any) -> None:
        try:
            if not self.has_gaps:
                hook(*arguments)
        except Exception:
            self.has_gaps = True
            raise

    def _before_leaf(self, node: Any, given: Gradients) -> None:
        self.arrive(node, given[0], earlier=node.variable.grad)

    def _after_node(self, node: Any, results: Gradients, given: Gradients) -> None:
        self.receive(node, given)
        self.send(node, given, results)

    def receive(self, node: Any, given: Gradients) -> bool:
        """Whether any of it is more than zeros and noise."""
        self._order[node] = len(self._order)
        senders = self._senders[node] = []
        for number, gradient in enumerate(given):
            parts = self._parts.pop((node, number), None) or _Parts()
            is_as_sent = gradient is not None and len(parts.senders) == 1 and parts.first and parts.first() is gradient
            size = parts.size if is_as_sent else _size(gradient)
            is_noise = parts.has_noise and not parts.size
            if gradient is not None and len(parts.senders) > 1 and (loss := self._cancellation(parts, gradient, size)):
                self._losses[loss] |= self._behind(node)
                is_noise = True
            if size and is_noise:
                self._carries_noise.add(node)
            elif size:
                self._carries_signal.add(node)
                senders += parts.senders
        return node in self._carries_signal

    def send(self, node: Any, given: Gradients, results: Gradients) -> None:
        has_signal = node in self._carries_signal
        op = self._ops.get(node)
        self.met_a_layer |= has_signal and op is not None and bool(op.uses)
        is_constant = has_signal and _sums_probabilities(node, given[0], results[0])
        is_noise = is_constant or (not has_signal and node in self._carries_noise)
        for edge, result in zip(node.next_functions, results, strict=True):
            if edge[0] is None:
                continue
            size = _size(result)
            if size and is_noise:
                self._parts[edge].has_noise = True
            elif size and result is not None:
                self._parts[edge].first = weakref.ref(result)
                self._parts[edge].size += size
                self._parts[edge].senders.append(node)
            if has_signal and (is_noise or not size):
                behind = self._behind(edge[0])
                self._losses[self._why_zero(node, given[0], behind)] |= behind

    def arrive(self, node: Any, gradient: torch.Tensor | None, earlier: torch.Tensor | None = None) -> None:
        """`earlier` is the leaf's `.grad`, as a checkpoint's gradient arrives apart from the rest."""
        info = self._tensors.by_id.get(id(node.variable))
        self._carries_signal.discard(node)
        has_signal = self.receive(node, [gradient])
        if info is None or not info.bit:
            return
        if earlier is None:
            self._began_empty |= info.bit
        if not has_signal or gradient is None:
            return
        if info.bit not in self._norms:
            self._norms[info.bit] = values.norm(gradient)
        elif earlier is not None and info.bit & self._began_empty:
            self._norms[info.bit] = values.norm(earlier.detach() + gradient.detach())
        else:
            self._norms[info.bit] = None

    def finish(self, reached: Mask, scale: float = 1.0) -> tuple[dict[Leaf, float | None], tuple[LostGradient, ...]]:
        """The norms of those of the leaves that got gradient, and the places where that of the others was lost."""
        for handle in self._handles:
            handle.remove()
        if self.has_gaps:
            return {}, ()
        tensors = self._tensors
        norms = {}
        for info in tensors.each(reached & sum(self._norms)):
            norm = self._norms[info.bit]
            norms[info.leaf] = norm and norm / scale
        dead = reached & ~sum(self._norms)
        lost: dict[tuple[LossReason, str, Site | None, Leaves], Mask] = defaultdict(int)
        for (reason, op, node, zero_weights), behind in self._losses.items():
            if behind & dead:
                zero_weights |= self._zero_matrices(behind & dead) if zero_weights else 0
                site = stacks.resolve(op.stack) if op else None
                lost[reason, node, site, tensors.leaves(zero_weights)] |= behind & dead
        return norms, tuple(LostGradient(*place, tensors.leaves(mask)) for place, mask in lost.items())

    def _behind(self, start: Any) -> Mask:
        mask = 0
        for node in walk([start], stop_at_ops=True):
            if op := node.metadata.get(KEY):
                mask |= op.upstream
            elif (info := self._tensors.by_id.get(id(getattr(node, "variable", None)))) is not None:
                mask |= info.bit
        return mask

    def _why_zero(self, node: Any, given: torch.Tensor | None, behind: Mask) -> _Loss:
        name = node.name()
        op = self._ops.get(node)
        if name in FLAT_NODES:
            return _Loss("flat", op, name)
        if "SoftmaxBackward" in name and given is not None:
            if _is_constant_softmax(node, given):
                return _Loss("attention" if self._is_attention(node) else "softmax", op, name)
            cancels = name.startswith("Log") and not _has_hard_targets(node, given)
            return _Loss("cancelled" if cancels else "values", op, name)
        if op and behind & ~op.uses and (weight := self._zero_weight(op)):
            return _Loss("weights", op, name, weight)
        if name.startswith("MulBackward"):
            return _Loss("factors" if _has_many_factors(node) else "weight of term", op, name)
        return _Loss("values", op, name)

    def _zero_weight(self, op: Op) -> Mask:
        """The largest of an op's parameters, if it is all zeros. A bias of zeros stops nothing."""
        used = [(info.bit, tensor) for info in self._tensors.each(op.uses) if (tensor := info()) is not None]
        if not used:
            return 0
        bit, weight = max(used, key=lambda pair: (pair[1].dim(), pair[1].numel()))
        return bit if values.magnitudes([weight.detach()]) == [0] else 0

    def _zero_matrices(self, mask: Mask) -> Mask:
        if unread := mask & ~self._read_weights:
            self._read_weights |= unread
            for info in self._tensors.each(unread):
                if (weight := info()) is not None and weight.dim() > 1 and values.magnitudes([weight.detach()]) == [0]:
                    self._zeros |= info.bit
        return mask & self._zeros

    def _is_attention(self, node: Any) -> bool:
        """Attention to a single token is common, and works. Its scores are a product of two activations."""
        for _ in range(8):
            node = next((child for child, _ in node.next_functions if child is not None), None)
            if node is None or "mmBackward" in node.name() or "MmBackward" in node.name():
                break
        return node is not None and node.name().startswith(("Bmm", "Baddbmm"))

    def _cancellation(self, parts: _Parts, gradient: torch.Tensor, size: float) -> _Loss | None:
        precision = torch.finfo(gradient.dtype)
        rounding = precision.eps * (8 if precision.bits >= 32 else 0.5)
        if not size < parts.size * max(rounding, _NEARLY_CANCELLED):
            return None
        # When two copies of a network cancel, they do so at each parameter, and all go back to one node.
        if len(self._forks) < _MOST_SEARCHES:
            self._forks.append(self._fork_of(parts.senders))
        fork = self._forks[-1]
        reason = _kind_of_fork(fork)
        if reason == "ratio" or size < parts.size * rounding:
            return _Loss(reason, self._ops.get(fork), fork.name())
        return None

    def _fork_of(self, senders: list[Any]) -> Any:
        """The last node that all these parts of the gradient passed together."""
        seen = set(senders)
        waiting = [(-self._order[node], node) for node in seen]
        heapq.heapify(waiting)
        while len(waiting) > 1:
            _, latest = heapq.heappop(waiting)
            for sender in set(self._senders[latest]) - seen:
                seen.add(sender)
                heapq.heappush(waiting, (-self._order[sender], sender))
        return waiting[0][1]


def _size(gradient: torch.Tensor | None) -> float:
    """NaN, or a tensor that cannot be read, counts as a gradient."""
    if gradient is None:
        return 0.0
    norm = values.norm(gradient)
    return 1.0 if norm is None else norm


def _kind_of_fork(node: Any) -> LossReason:
    """Parts also cancel at a minimum, which training may leave. These two cancel wherever the weights are."""
    edges = [unwrapped(edge) for edge in node.next_functions if edge[0] is not None]
    if len(edges) == 2:
        first, second = (internals.shape_taken_by(*edge) for edge in edges)
        if node.name().startswith("DivBackward") and first is not None and first == second:
            return "ratio"
        if node.name().startswith("SubBackward") and edges[0][0].name() == edges[1][0].name():
            return "difference"
    return "cancelled"


def _sums_probabilities(node: Any, given: torch.Tensor | None, result: torch.Tensor | None) -> bool:
    """A softmax cancels inside its node, where no parts can be seen."""
    if given is None or "SoftmaxBackward" not in node.name():
        return False
    if node.name().startswith("Log"):
        is_rounding = given.dtype.itemsize >= 4 and _size(result) < 8 * torch.finfo(given.dtype).eps * _size(given)
        return is_rounding and not _has_hard_targets(node, given)
    return _is_constant_softmax(node, given)


def _has_readable_axes(given: torch.Tensor) -> bool:
    return values.is_array(given) and values.storage_of(given) is not None and given.dim() > 0


def _has_hard_targets(node: Any, given: torch.Tensor) -> bool:
    """With one class for each sample, a gradient of nothing means that the model is sure and right."""
    if not _has_readable_axes(given):
        return False
    with torch.no_grad(), internals.without_torch_dispatch():
        return bool((given.count_nonzero(internals.axis_of(node)) <= 1).all())


def _is_constant_softmax(node: Any, given: torch.Tensor) -> bool:
    """It is over one value, or the loss is given only the sum of its probabilities."""
    if not _has_readable_axes(given):
        return False
    axis = internals.axis_of(node)
    if given.shape[axis] == 1:
        return True
    with torch.no_grad(), internals.without_torch_dispatch():
        return not node.name().startswith("Log") and torch.equal(given.amin(axis), given.amax(axis))


def _has_many_factors(node: Any) -> bool:
    """As advantages and masks are. One number is the weight of a term, which is set to zero on purpose."""
    for slot in ("self", "other") if internals.SLOTS_SHOW_CONTENT else ():
        for raw in internals.raw_slots(node, slot):
            save = raw.data
            if isinstance(save, Save) and save.tensor is not None and save.tensor.numel() > 1:
                return values.magnitudes([save.tensor.detach()]) == [0]
    return False
