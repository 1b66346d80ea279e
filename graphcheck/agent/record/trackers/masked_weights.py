"""Measures whether steps move the elements of a weight whose gradient the program has set to zero."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from graphcheck.agent.record.readers import samples
from graphcheck.agent.record.readers.values import storage_of
from graphcheck.agent.record.state.op import Mask
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.record.trackers.gradient_masks import SAMPLED_ELEMENTS, GradientMasks, Zeroed
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import MaskedDrift, MaskWithdrawn, Site

_MOST_STEPS = 6


@dataclass(eq=False)
class _Masked:
    """Samples of one parameter, from the steps since a line first zeroed a part of its gradient."""

    site: Site
    start: torch.Tensor
    zeroed: torch.Tensor  # in some step
    passed: torch.Tensor  # had a gradient in some step
    before: torch.Tensor  # the latest step
    after: torch.Tensor | None = None
    drifted: torch.Tensor | None = None
    steps: int = 0
    is_repeated: bool = False  # some element was zeroed in two steps
    is_written: bool = False  # by the program, outside a step


class MaskedWeights:
    """Follows masked elements from one step to the next, as the program may put them back in between.

    It emits `MaskedDrift` and `MaskWithdrawn`.
    """

    def __init__(self, sink: Sink, tensors: TensorTable, masks: GradientMasks) -> None:
        self._sink = sink
        self._tensors = tensors
        self._masks = masks
        self.followed: dict[Mask, _Masked] = {}
        self._done: set[tuple[Site, Mask]] = set()
        tensors.on_reuse.append(self._forget)

    def before_step(self, optimizer: torch.optim.Optimizer, mask: Mask) -> None:
        zeroed = self._masks.take(mask)
        if not zeroed and not self.followed:
            return
        for bit in dict.fromkeys([*zeroed, *self.followed]):
            for info in self._tensors.each(bit & mask):
                parameter = info()
                if parameter is not None:
                    with internals.without_torch_dispatch():
                        self._look(optimizer, bit, parameter, zeroed.get(bit))

    def _look(self, optimizer: torch.optim.Optimizer, bit: Mask, parameter: torch.Tensor, new: Zeroed | None) -> None:
        masked = self.followed.get(bit)
        if masked and masked.steps >= _MOST_STEPS:
            if masked.drifted is None:
                self._finish(bit)
            return
        weights, gradient = _sample(parameter), _sample(parameter.grad)
        if weights is None or gradient is None or (masked and masked.start.shape != weights.shape):
            self.followed.pop(bit, None)
            return
        has_gradient = gradient.abs() > 0  # a mask turns an overflow into NaN
        if masked is None:
            if new is None or (new.write or new.site, bit) in self._done:
                return
            masked = self.followed[bit] = _Masked(new.write or new.site, weights, new.elements, has_gradient, weights)
        elif new:
            masked.is_repeated |= bool((masked.zeroed & new.elements).any())
            masked.zeroed = masked.zeroed | new.elements
        masked.passed = masked.passed | has_gradient
        masked.steps += 1
        if (masked.zeroed & masked.passed).any():
            # A mask that changes from step to step thins the gradient out. One that has ended says nothing.
            if new:
                self._sink.emit(MaskWithdrawn(masked.site, None))
            self._finish(bit)
            return
        if masked.after is not None:
            self._judge_last_step(optimizer, parameter, masked, weights)
        masked.before, masked.after = weights, None

    def after_step(self, mask: Mask) -> None:
        for bit, masked in list(self.followed.items()):
            for info in self._tensors.each(bit & mask) if masked.steps < _MOST_STEPS else ():
                masked.after = _sample(info())

    def _judge_last_step(
        self, optimizer: torch.optim.Optimizer, parameter: torch.Tensor, masked: _Masked, weights: torch.Tensor
    ) -> None:
        assert masked.after is not None
        drifted = masked.zeroed & (masked.after != masked.before) & (weights == masked.after)
        if not masked.is_repeated or not drifted.any():
            return
        masked.drifted = drifted
        positions = drifted.nonzero().view(-1) * samples.spacing(parameter.numel(), SAMPLED_ELEMENTS)
        row_length = parameter.numel() // len(parameter) if parameter.dim() else 1
        groups = (group for group in optimizer.param_groups if any(each is parameter for each in group["params"]))
        decay = next(groups, {}).get("weight_decay")
        self._sink.emit(
            MaskedDrift(
                site=masked.site,
                leaf=self._tensors.of_leaf(parameter).leaf,
                zeroed=int(masked.zeroed.sum()),
                moved=len(positions),
                rows=(int(positions[0]) // row_length, int(positions[-1]) // row_length),
                is_sample=len(weights) < parameter.numel(),
                change=(masked.after - masked.before)[drifted].abs().max().item(),
                weight_decay=decay if isinstance(decay, (int, float)) else 0.0,
                is_written=masked.is_written,
            )
        )

    def written(self, targets: list[torch.Tensor]) -> None:
        """The program may put the elements back only now and then, or when the training is over."""
        storages = {id(storage_of(target)) for target in targets}
        for bit, masked in list(self.followed.items()):
            for info in self._tensors.each(bit):
                parameter = info()
                if parameter is None or id(storage_of(parameter)) not in storages:
                    continue
                masked.is_written = True
                if _is_put_back(parameter, masked):
                    self._sink.emit(MaskWithdrawn(masked.site, info.leaf))
                    self._finish(bit)

    def _finish(self, bit: Mask) -> None:
        self._done.add((self.followed.pop(bit).site, bit))

    def _forget(self, bit: Mask) -> None:
        self.followed.pop(bit, None)


def _sample(tensor: torch.Tensor | None) -> torch.Tensor | None:
    sample = samples.take(tensor, SAMPLED_ELEMENTS)
    with internals.without_torch_dispatch():
        return None if sample is None else sample.cpu()


def _is_put_back(parameter: torch.Tensor, masked: _Masked) -> bool:
    weights = None if masked.drifted is None else _sample(parameter)
    if weights is None or weights.shape != masked.start.shape:
        return False
    with internals.without_torch_dispatch():
        return bool((weights == masked.start)[masked.drifted].all())
