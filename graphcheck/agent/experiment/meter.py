"""Measures every step and every loss, and appends each measurement to a file as it is made."""

from __future__ import annotations

import atexit
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from graphcheck.agent.experiment.live_modules import LiveModules, parameters_of
from graphcheck.agent.experiment.sketches import plain, sketch
from graphcheck.agent.fast_forward.controller import Controller
from graphcheck.agent.stopping import wait_to_be_killed
from graphcheck.agent.torch_api import internals
from graphcheck.base.channel import Channel
from graphcheck.base.patching import after_method, wrap
from graphcheck.base.settings import Measures
from graphcheck.lint.measurements import Loss, Observation, Snapshot, Update


class Meter:
    """Hooks into optimizers and autograd, and sends the parent each loss, each step's gradients and the weights."""

    def __init__(self, channel: Channel, controller: Controller | None, measures: Measures) -> None:
        self._channel = channel
        self._controller = controller
        self._limit = measures.most_updates
        self._by_backward = measures.counts_backwards
        self._numbers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._next_number = count()
        self._schedulers: weakref.WeakValueDictionary[int, LRScheduler] = weakref.WeakValueDictionary()
        self._live_modules = LiveModules()
        self._updates = self._depth = self._rank = self._snapshot_at = 0
        self._has_just_stepped = False

    def install(self, undo: ExitStack) -> None:
        if self._controller:
            self._controller.on_finish = lambda: wait_to_be_killed(self._channel)
        after_method(undo, Optimizer, "__init__", self._number)
        after_method(undo, LRScheduler, "__init__", self._note_scheduler)
        register_module_forward_pre_hook(self._before_forward)
        atexit.register(self._snapshot, is_final=True)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        wrap(undo, torch.autograd, "backward", partial(self._differentiate, "tensors"))
        wrap(undo, torch.autograd, "grad", partial(self._differentiate, "outputs"))
        # Nothing can be read during a capture, and no replay is seen. So the steps before it are all there is.
        wrap(undo, torch.cuda.CUDAGraph, "capture_begin", lambda *_, **__: wait_to_be_killed(self._channel))
        self._live_modules.install(undo)

    def _number(self, optimizer: Optimizer) -> int:
        if optimizer not in self._numbers:
            self._numbers[optimizer] = next(self._next_number)
            if self._controller:
                self._controller.note_optimizer(self._numbers[optimizer])
        return self._numbers[optimizer]

    def _note_scheduler(self, scheduler: LRScheduler) -> None:
        self._schedulers.setdefault(id(scheduler), scheduler)

    def _before_forward(self, *_: object) -> None:
        if self._has_just_stepped and not internals.transforms_active():  # whatever follows a step is done by now
            self._snapshot()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not _has_closure(args, kwargs) and not _is_skipped(optimizer):
            self._measure_step(optimizer)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if _has_closure(args, kwargs):  # its backward ran inside the step
            self._measure_step(optimizer)
        self._snapshot()
        self._has_just_stepped = True

    def _measure_step(self, optimizer: Optimizer) -> None:
        gradients = [parameter.grad for parameter in parameters_of(optimizer)]
        rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        epochs = [s.last_epoch for s in self._schedulers.values() if getattr(s, "optimizer", None) is optimizer]
        if not self._by_backward:  # or else an edit has added this step
            self._update(self._number(optimizer), type(optimizer).__name__, gradients, (*rates, *epochs))
        if self._controller:
            self._controller.note_step(self._number(optimizer))

    def _differentiate(self, first: str, differentiate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`first` is the keyword of the first argument, which gives the losses."""
        given = args[0] if args else kwargs.get(first)
        if self._depth or internals.transforms_active():
            return differentiate(*args, **kwargs)
        if self._controller:
            self._controller.note_backward()
        if self._snapshot_at != self._updates:
            self._snapshot_at = self._updates
            self._snapshot()
        roots = [r for r in (given if isinstance(given, (list, tuple)) else [given]) if isinstance(r, torch.Tensor)]
        for root in roots:
            self.send(Loss(float(plain(root).cpu().double().sum())))
        leaves = list(_leaves(roots)) if self._by_backward else []
        self._depth += 1
        try:
            result = differentiate(*args, **kwargs)
        finally:
            self._depth -= 1
        if self._by_backward:
            self._update(0, "backward", result or [leaf.grad for leaf in leaves], ())
        return result

    def _update(
        self, number: int, label: str, gradients: Sequence[torch.Tensor | None], schedule: tuple[float, ...]
    ) -> None:
        trained = tuple(gradient is not None and bool(plain(gradient).any()) for gradient in gradients)
        sketches = tuple(() if gradient is None else sketch(gradient) for gradient in gradients)
        self._rank = internals.rank() or 0
        self.send(Update((self._rank, number), label, sketches, trained, schedule))
        self._updates += 1
        if self._updates == 1:
            self._channel.send("training")
        if self._limit is not None and self._updates >= self._limit:
            wait_to_be_killed(self._channel)

    def _snapshot(self, *, is_final: bool = False) -> None:
        self._has_just_stepped = False
        if self._updates:
            self.send(Snapshot(self._rank, self._updates, self._live_modules.sketches(), is_final))

    def send(self, observation: Observation) -> None:
        self._channel.append("observations", pickle.dumps(observation))


def _is_skipped(optimizer: Optimizer) -> bool:
    """After an overflow, GradScaler still calls a fused optimizer's `step`, and tells it to do nothing."""
    overflow = getattr(optimizer, "found_inf", None)
    return isinstance(overflow, torch.Tensor) and bool(overflow.any())


def _has_closure(args: Sequence[object], kwargs: dict[str, object]) -> bool:
    return any(map(callable, (*args[1:], kwargs.get("closure"))))


def _leaves(roots: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Depth first, an order that an added clone leaves as it is."""
    stack: list[Any] = [root.grad_fn for root in roots]
    seen = {None}
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            stack += [child for child, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
