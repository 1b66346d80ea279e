"""Notices which elements of a gradient the program sets to zero: by a write, an assignment or a hook."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from graphcheck.agent.record.readers import samples, stacks
from graphcheck.agent.record.readers.stacks import Owner
from graphcheck.agent.record.readers.values import storage_of
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.op import Mask
from graphcheck.agent.record.state.optimizers import OptimizerTable
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.record.trackers.gradients import Gradients
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import Site, Span

__tracebackhide__ = True  # hides this file's frames from pytest's tracebacks

SAMPLED_ELEMENTS = 32_768
_STEPS_WITH_NO_ZEROS = 2  # a line that only scales or clamps is left alone after these
_MOST_STEPS = 6


class Zeroed(NamedTuple):
    """The sampled elements of one gradient that a line has turned to zero."""

    site: Site
    elements: torch.Tensor
    write: Site | None = None  # for a hook that zeroes in place, the line in it that does


class _Write(NamedTuple):
    """A gradient, as it was before a write."""

    bit: Mask
    gradient: torch.Tensor
    site: Site
    before: torch.Tensor


class GradientMasks:
    """Compares a gradient before and after the program changes it, in the first few steps of each line.

    So it tells an element that was set to zero from one that had no gradient, as most rows of an embedding have.
    """

    def __init__(
        self, context: Context, sink: Sink, tensors: TensorTable, optimizers: OptimizerTable, gradients: Gradients
    ) -> None:
        self._context = context
        self._sink = sink
        self._tensors = tensors
        self._optimizers = optimizers
        self._gradients = gradients
        self.fetched: Mask = 0  # parameters whose `.grad` was read since the last backward, and before their step
        self.in_hook = False
        self._hook_write: Site | None = None
        self._located: Mask = 0
        self._by_storage: dict[int, Mask] = {}  # for those that are located, by the id of their gradient's storage
        self._zeroed: dict[Mask, Zeroed] = {}
        self._looked_at: dict[Mask, set[Site]] = {}  # in this step
        self._steps_left: dict[tuple[Site, Mask], int] = {}
        self._steps_with_zeros: Counter[tuple[Site, Mask]] = Counter()
        self._wrapped: list[tuple[dict[int, Any], int, Any, Any]] = []

    def reading(self, tensor: torch.Tensor) -> None:
        info = self._tensors.by_id.get(id(tensor))
        # After its step, a write of zeros is only a clear.
        if info is not None and (info.bit & self._gradients.unstepped or self._context.running):
            self.fetched |= info.bit & self._tensors.parameters

    def _locate(self) -> None:
        """Only when the program itself writes, so that PyTorch's clipping pays nothing."""
        for bit, gradient in self._gradients.claimed(self.fetched & ~self._located).items():
            if (storage := storage_of(gradient)) is not None:
                self._by_storage[id(storage)] = bit
        self._located |= self.fetched

    def before_write(self, targets: list[torch.Tensor]) -> list[_Write]:
        if self._context.thread.step or stacks.owner(stacks.caller()) is Owner.PLATFORM:
            return []
        if self.in_hook:
            self._hook_write = Site(stacks.here().frames[:1])
            return []
        self._locate()
        bits = [self._by_storage.get(id(storage_of(target)), 0) & self.fetched for target in targets]
        if not any(bits):
            return []
        site = stacks.here()
        writes = []
        for bit in bits:
            gradient = self._gradients.claimed(bit).get(bit) if bit and self._is_due(site, bit) else None
            before = samples.take(gradient, SAMPLED_ELEMENTS)
            if gradient is not None and before is not None:
                writes.append(_Write(bit, gradient, site, before))
        return writes

    def after_write(self, writes: list[_Write]) -> None:
        for bit, gradient, site, before in writes:
            self._compare(bit, site, before, gradient)

    def assigning(self, tensor: torch.Tensor, value: torch.Tensor | None) -> None:
        info = self._tensors.by_id.get(id(tensor))
        if value is None or info is None or not info.bit & self._tensors.parameters or value is tensor.grad:
            return
        if info.bit & self._gradients.unstepped or self._context.running:
            self._located &= ~info.bit
            site = stacks.here()
            if self._is_due(site, info.bit):
                self._compare(info.bit, site, samples.take(tensor.grad, SAMPLED_ELEMENTS), value)

    def backward_begins(self, receivers: Mask) -> None:
        """Forgets what this backward will fill again, and stands in for the parameters' hooks until it ends."""
        self.fetched = self._located = 0
        self._by_storage = {}
        for bit in list(self._zeroed):
            if bit & receivers:
                self._zeroed.pop(bit, None)
        for info in self._tensors.each(receivers & self._tensors.parameters):
            hooks = internals.hooks_of(info())
            if not hooks:
                continue
            for key, hook in list(hooks.items()):
                site = _last_line_of(hook)
                if site and self._is_due(site, info.bit):
                    hooks[key] = partial(self._run_hook, hook, info.bit, site)
                    self._wrapped.append((hooks, key, hook, hooks[key]))

    def backward_ended(self) -> None:
        while self._wrapped:
            hooks, key, hook, stand_in = self._wrapped.pop()
            if hooks.get(key) is stand_in:  # it may have removed itself
                hooks[key] = hook

    def take(self, mask: Mask) -> dict[Mask, Zeroed]:
        """What was zeroed in these parameters' gradients, for the step that is about to apply them."""
        self.fetched &= ~mask
        taken = {}
        for bit in [bit for bit in list(self._looked_at) if bit & mask]:
            if zeroed := self._zeroed.pop(bit, None):
                taken[bit] = zeroed
            for site in self._looked_at.pop(bit):
                key = site, bit
                if zeroed and zeroed.site == site:
                    self._steps_with_zeros[key] += 1
                    self._steps_left[key] = _MOST_STEPS - self._steps_with_zeros[key]
                else:
                    self._steps_left[key] = self._steps_left.get(key, _STEPS_WITH_NO_ZEROS) - 1
        return taken

    def _is_due(self, site: Site, bit: Mask) -> bool:
        if self._steps_left.get((site, bit), _STEPS_WITH_NO_ZEROS) <= 0:
            return False
        return bool(bit & self._optimizers.owned())  # without steps, it would never use its looks up

    def _run_hook(self, hook: Callable[[Any], Any], bit: Mask, site: Site, gradient: Any) -> Any:
        before = None
        with self._sink.guard():
            before = samples.take(gradient, SAMPLED_ELEMENTS)
        self.in_hook, self._hook_write = True, None
        try:
            result = hook(gradient)
        finally:
            self.in_hook = False
        with self._sink.guard():
            self._compare(bit, site, before, gradient if result is None else result)
            zeroed = self._zeroed.get(bit)
            if zeroed and zeroed.site == site:
                self._zeroed[bit] = zeroed._replace(write=self._hook_write)
        return result

    def _compare(self, bit: Mask, site: Site, before: torch.Tensor | None, gradient: torch.Tensor | None) -> None:
        self._looked_at.setdefault(bit, set()).add(site)
        after = samples.take(gradient, SAMPLED_ELEMENTS)
        if before is None or after is None or before.shape != after.shape:
            return
        with internals.without_torch_dispatch():
            before = before.cpu()
            elements = (before != 0) & before.isfinite() & (after.cpu() == 0)
            if not elements.any():
                return
            earlier = self._zeroed.get(bit)
            self._zeroed[bit] = Zeroed(earlier.site, earlier.elements | elements) if earlier else Zeroed(site, elements)


def _last_line_of(hook: object) -> Site | None:
    """Where a hook of the user's returns its gradient."""
    while isinstance(hook, partial):
        hook = hook.func
    function = hook if inspect.isroutine(hook) else type(hook).__call__
    code = getattr(function, "__code__", None)
    if code is None or stacks.owner(code.co_filename) is not Owner.USER:
        return None
    line = max(line or 0 for _, _, line in code.co_lines())
    return Site((Span(stacks.file_of(code), line, line),))
