"""What happens to each `.grad`. The function mode gives the lines, and a look at the gradients finds what it missed."""

from __future__ import annotations

import math
import os
import threading

import torch

from graphcheck.agent.record.readers import stacks, unknown, values
from graphcheck.agent.record.readers.functions import Args, tensors_in
from graphcheck.agent.record.readers.stacks import Owner, Stack
from graphcheck.agent.record.readers.values import Region
from graphcheck.agent.record.state.context import Context, RunningBackward, Stamps
from graphcheck.agent.record.state.op import GRADIENT, Mask, union
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.torch_api import internals
from graphcheck.agent.torch_api.internals import version_of
from graphcheck.base.events import Action, Backward, Event, GradAccumulated, GradientAccess, GradientHandedOn

_ASSIGNING = ("copy_", "data.__set__", "set_", internals.COPY_EACH, "fill_", "normal_", "uniform_")
_EDITING = ("add", "sub", "lerp", "setitem")
_RESCALING = ("mul", "div")

_lock = threading.RLock()
if hasattr(os, "fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Gradients:
    """Follows each `.grad` as it is filled, read, edited and cleared.

    It emits `GradAccumulated` and `GradientAccess`.
    """

    def __init__(self, context: Context, sink: Sink, tensors: TensorTable) -> None:
        self._context = context
        self._sink = sink
        self._tensors = tensors
        self.has_grad: Mask = 0  # leaves whose `.grad` has been filled, and not seen to be cleared
        self.unstepped: Mask = 0  # filled since their own optimizer's last step
        self.since_any_step: Mask = 0
        self._addresses: dict[int, dict[int, Mask]] = {}  # by thread, the leaf for each gradient's address
        # One zero_grad() is many assignments, and becomes one event.
        self._pending: dict[tuple[Action, Stack | None, bool], Mask] = {}
        self._handed_on: dict[Stack | None, Mask] = {}  # by the `autograd.grad` that a new `.grad` comes from
        self._cleared_non_finite = False
        self.accumulated: Mask = 0
        self._sources: dict[Mask, Mask] = {}  # for a leaf that was assigned the gradient of another
        self._applied_sizes: dict[Mask, float] = {}  # of each gradient, when a step last applied it
        self._claims: dict[int, Mask] = {}  # by thread
        sink.take_gathered = self._take_events
        tensors.on_reuse.append(self._forget)

    def claim(self, mask: Mask) -> None:
        """This thread is about to use these gradients, so no other may look at them.

        PyTorch lets go of the GIL in the middle of `grad = None`, and reading that `.grad` then is a segfault.
        """
        thread = threading.get_ident()
        if mask & ~self._claims.get(thread, 0):
            with _lock:
                claims = {other: rest for other, bits in self._claims.items() if (rest := bits & ~mask)}
                self._claims = claims | {thread: claims.get(thread, 0) | mask}
                self._addresses.pop(thread, None)

    def assigning(self, tensor: torch.Tensor, value: torch.Tensor | None) -> None:
        info = self._tensors.by_id.get(id(tensor))
        if info is None or not info.bit:
            return
        self.claim(info.bit)
        if value is tensor.grad:
            return
        if value is None or (info.bit & self.has_grad and values.magnitudes([value]) == [0]):
            self.clearing(info.bit, stacks.capture())
        else:
            self._note("assign", stacks.capture(), info.bit)
            self._addresses.get(threading.get_ident(), {})[_address(value)] = info.bit
            self._note_handed_on(info.bit, [value])
            known = self._tensors.by_id.get(id(value))
            source = known.cuts.get(GRADIENT, 0) & self._tensors.parameters if known else 0
            self._sources[info.bit] = source if source.bit_count() == 1 and source != info.bit else 0

    def reading(self, tensor: torch.Tensor, gradient: torch.Tensor) -> None:
        info = self._tensors.by_id.get(id(tensor))
        if info is None:
            return
        self.claim(info.bit)
        if info.bit & self.unstepped and stacks.owner(stacks.caller()) is not Owner.PLATFORM:
            self._note("read", None, info.bit)
            if values.is_array(gradient):
                self._tensors.of(gradient).cuts = {GRADIENT: info.bit}
            if not info.leaf.is_parameter:  # an input may be gone by the next event
                self._sink.flush()

    def writing(self, name: str, targets: list[torch.Tensor], args: Args) -> None:
        if not self.accumulated or not (targets[0].is_floating_point() or targets[0].is_complex()):
            return
        by_zero = bool(args) and type(args[-1]) in (int, float) and args[-1] == 0
        zeroes = "zero_" in name or (by_zero and name in ("fill_", "mul_", "__imul__"))
        for target in targets:
            if target.requires_grad and not zeroes:
                continue
            bit = self._owner_of(target)
            if zeroes or (by_zero and name == "__setitem__" and _is_everything(args[1])):
                if zeroed := (bit or self._owners_within(target)) & self.has_grad:
                    self.clearing(zeroed, stacks.capture())
            elif not bit or (name == "data.__set__" and _address(args[1]) == _address(target)):  # ends `.data /= n`
                continue
            elif name in _ASSIGNING:
                self._note("assign", stacks.capture(), bit)
                self._note_handed_on(bit, tensors_in(args[1:]))
            elif self._context.thread.step and stacks.owner(stacks.caller()) is Owner.PLATFORM and "add" in name:
                continue  # for lists of tensors, SGD adds Nesterov's momentum to the gradient itself
            elif any(word in name for word in _EDITING):
                self._note("edit", stacks.capture(), bit)
                self._note_handed_on(bit, tensors_in(args[1:]))
            elif any(word in name for word in _RESCALING) and stacks.owner(stacks.caller()) is not Owner.PLATFORM:
                self._note("rescale", None, bit)
                if not bit & self.unstepped and bit not in self._applied_sizes:
                    self._applied_sizes[bit] = values.magnitudes([target])[0]
            elif not bit & self.unstepped:  # a clip makes it smaller too, so only what came before it counts
                self._note_decay({bit: values.magnitudes([target])[0]}, {bit: target})
                self._applied_sizes.pop(bit, None)

    def _note_handed_on(self, bit: Mask, sources: list[torch.Tensor]) -> None:
        for source in sources:
            known = self._tensors.by_id.get(id(source))
            for (kind, stack), behind in known.cuts.items() if known else ():
                if kind == "grad" and behind & bit:
                    self._handed_on[stack] = self._handed_on.get(stack, 0) | bit

    def sweep(self, mask: Mask, *, measure: Mask) -> dict[Mask, float]:
        """Report the gradients in `mask` that were cleared unseen, and give the magnitudes of those in `measure`."""
        if not mask:  # as before most backward calls
            return {}
        with _lock:
            mask &= self._claims.get(threading.get_ident(), 0)
            filled = self.claimed(mask)
        if not mask:
            return {}
        measured = {bit: gradient for bit, gradient in filled.items() if bit & measure}
        magnitudes = dict(zip(measured, values.magnitudes(list(measured.values())), strict=True))
        # A fresh gradient of zeros is still there: a loss with a weight of zero has left it, and will leave more.
        zeroed = zeros_among(magnitudes) & ~self.unstepped
        if empty := self.has_grad & mask & (~sum(filled) | zeroed):
            self._note("clear", None, empty)
        if kept := self.has_grad & mask & ~self.unstepped:
            self._note_decay({bit: size for bit, size in magnitudes.items() if bit & kept}, measured)
        return magnitudes

    def _note_decay(self, sizes: dict[Mask, float], gradients: dict[Mask, torch.Tensor]) -> None:
        """The sizes tell, as a decay may be written in many ways, and inside a step no op is seen."""
        decayed = 0
        for bit, size in sizes.items():
            applied = self._applied_sizes.get(bit)
            if applied is not None and (size != applied if unknown.of(gradients[bit]) else size < applied):
                decayed |= bit
        if decayed:
            self._note("decay", None, decayed)

    def look_before_backward(self, reached: Mask) -> None:
        """The new gradient would hide that the old one was cleared."""
        self.claim(reached)
        self.sweep(self.has_grad & reached, measure=~self.unstepped)

    def stamp(self, mask: Mask) -> Stamps:
        self.claim(mask)
        return {bit: _stamp(tensor.grad) for bit, tensor in self._tensors.live_leaves(mask)}

    def accumulation(self, backward: Backward, before: Stamps) -> Mask:
        """Report the leaves whose `.grad` has changed since `before`, and bring that up to date."""
        now = self.stamp(sum(before))
        changed = sum(bit for bit, stamp in now.items() if stamp is not None and stamp != before[bit])
        before.update(now)
        if changed:
            self.has_grad |= changed & self._tensors.parameters
            self.unstepped |= changed
            self.since_any_step |= changed
            self.accumulated |= changed & self._tensors.parameters
            self._addresses = {}
            if self._sources:
                self._sources = {bit: source for bit, source in self._sources.items() if not bit & changed}
            self._sink.emit(GradAccumulated(backward, self._tensors.leaves(changed)))
        return changed

    def settle(self, run: RunningBackward, mask: Mask) -> None:
        """Report what a running backward has accumulated so far, because a hook is about to use or clear it."""
        if part := {bit: stamp for bit, stamp in run.stamps.items() if bit & mask}:
            self.accumulation(run.backward, part)
            run.stamps.update(part)

    def sources_of(self, mask: Mask) -> Mask:
        return union(source for bit, source in self._sources.items() if bit & mask) if self._sources else 0

    def stepped(self, mask: Mask, sizes: dict[Mask, float]) -> None:
        """`sizes` are those of the gradients before the step."""
        self._applied_sizes.update(sizes)
        self.unstepped &= ~(mask | self.sources_of(mask))
        self.since_any_step = 0

    def _forget(self, bit: Mask) -> None:
        self.has_grad &= ~bit
        self.unstepped &= ~bit
        self.accumulated &= ~bit
        self._sources.pop(bit, None)
        self._applied_sizes.pop(bit, None)

    def _take_events(self) -> list[Event]:
        if not self._pending:
            return []
        pending, self._pending = self._pending, {}
        handed_on, self._handed_on = self._handed_on, {}
        non_finite = self._cleared_non_finite
        self._cleared_non_finite = False
        leaves = self._tensors.leaves
        events: list[Event] = [
            GradientAccess(action, stacks.resolve(stack), leaves(mask), in_step, non_finite)
            for (action, stack, in_step), mask in pending.items()
        ]
        for stack, mask in handed_on.items():
            events.append(GradientHandedOn(stacks.site_of(stack), leaves(mask)))
        return events

    def clearing(self, mask: Mask, stack: Stack) -> None:
        self.claim(mask)
        if run := self._context.backward():
            self.settle(run, mask)
            run.stamps = {bit: stamp for bit, stamp in run.stamps.items() if not bit & mask}
        # A gradient that is cleared before any step may have overflowed, which is a good reason to drop it.
        if unused := mask & self.since_any_step & self.has_grad:
            gradients = list(self.claimed(unused).values())
            if any(map(math.isnan, values.magnitudes(gradients))):
                self._cleared_non_finite = True
        self._note("clear", stack, mask)

    def _note(self, action: Action, stack: Stack | None, mask: Mask) -> None:
        key = action, stack, self._context.thread.step is not None
        if key in self._pending and action != "read" and self._followed(key, mask):
            self._sink.flush()
        self._pending[key] = self._pending.get(key, 0) | mask
        if action == "clear":
            self.has_grad &= ~mask
        elif action in ("assign", "edit"):
            self.has_grad |= mask & self._tensors.parameters

    def _followed(self, key: object, mask: Mask) -> bool:
        """Whether joining this access to the earlier one like it would move it past another on the same leaves."""
        for other, bits in reversed(self._pending.items()):
            if other == key:
                break
            if bits & mask and other[0] != "read":
                return True
        return False

    def _owner_of(self, tensor: torch.Tensor) -> Mask:
        """The leaf whose `.grad` this tensor is, or is an alias of."""
        if (addresses := self._addresses.get(threading.get_ident())) is None:
            addresses = {_address(gradient): bit for bit, gradient in self.claimed(self.accumulated).items()}
            self._addresses[threading.get_ident()] = addresses
        address = _address(tensor)
        if address in addresses:
            for bit, gradient in self.claimed(addresses[address]).items():
                if _address(gradient) == address and gradient.numel() == tensor.numel():
                    return bit
        return 0

    def _owners_within(self, buffer: torch.Tensor) -> Mask:
        """The leaves whose `.grad` is a part of one flat buffer."""
        if (storage := values.storage_of(buffer)) is None:
            return 0
        gradients = self.claimed(self.has_grad).items()
        inside = ((bit, gradient) for bit, gradient in gradients if values.storage_of(gradient) is storage)
        return sum(bit for bit, gradient in inside if Region.of(buffer).contains(Region.of(gradient)))

    def claimed(self, mask: Mask) -> dict[Mask, torch.Tensor]:
        """The gradients that are set, of the leaves that this thread has claimed. Another may be clearing the rest."""
        with _lock:
            leaves = self._tensors.live_leaves(mask & self._claims.get(threading.get_ident(), 0))
            return {bit: gradient for bit, leaf in leaves if (gradient := leaf.grad) is not None}


def zeros_among(magnitudes: dict[Mask, float]) -> Mask:
    return 0 if all(magnitudes.values()) else sum(bit for bit, size in magnitudes.items() if size == 0)


def _is_everything(index: object) -> bool:
    return index is ... or (type(index) is slice and index == slice(None))


def _stamp(gradient: torch.Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), 0 if gradient.is_inference() else version_of(gradient))


def _address(tensor: torch.Tensor) -> int:
    dense = values.is_array(tensor) and values.storage_of(tensor) is not None
    return tensor.data_ptr() if dense else -id(tensor)
