"""Holds one call's backward against its forward, and tells a deliberate difference from a mistake."""

from __future__ import annotations

import statistics

import torch

from graphcheck.agent.record import signals
from graphcheck.agent.record.derivatives.calls import Differentiable, FirstOrder, RealCall, SecondOrder, Tensors
from graphcheck.agent.record.derivatives.slopes import Slope, Slopes
from graphcheck.agent.record.rerun.rerun import Refused, Rerun
from graphcheck.base import debug
from graphcheck.base.events import Mismatch

_MOST_TRACED = 2  # elements of one input along which a jump is sought, for 50 calls each


class _Deliberate(Exception):
    """The backward is not meant to be the derivative."""


def compare(real: RealCall, rerun: Rerun, deadline: float) -> list[Mismatch] | None:
    """None if it differs on purpose. Raises `Refused` if there is no verdict."""
    if _passes_through(real):
        return []
    reason = "does not run on copies of its inputs, in float64 or float32"
    for dtype in (torch.float64, torch.float32):
        try:
            return _Comparison(real, FirstOrder(real, rerun, dtype, deadline)).run()
        except _Deliberate:
            return None
        except Exception as error:
            if signals.is_from_handler(error):
                raise
            debug.swallowed(error, f"{real.function.__name__} could not be differentiated in {dtype}")
            reason = str(error) if isinstance(error, Refused) else reason
    raise Refused(reason)


def _passes_through(real: RealCall) -> bool:
    """A forward that is the identity is there only for its backward. One that hands its gradient on is a shortcut."""
    for index in real.used:
        output, upstream = real.outputs[index], real.upstream[index]
        assert output is not None and upstream is not None
        for position, gradient in zip(real.positions, real.gradients, strict=True):
            given = real.args[position]
            if given.numel() == output.numel() and torch.equal(given.reshape(-1).to(output), output.reshape(-1)):
                return True
            if len(real.positions) == 1 and gradient is not None and _is_masked(gradient, upstream):
                return True
    return False


def _is_masked(gradient: torch.Tensor, upstream: torch.Tensor) -> bool:
    if gradient.shape != upstream.shape or not gradient.any():
        return False
    return bool(((gradient == upstream.to(gradient)) | (gradient == 0)).all())


class _Comparison:
    """The comparison in one dtype."""

    def __init__(self, real: RealCall, first: FirstOrder) -> None:
        self._real = real
        self._first = first
        self._upstream: Tensors = [first.cast(real.upstream[index]) for index in real.used]
        self._generator = torch.Generator().manual_seed(0)

    def run(self) -> list[Mismatch]:
        first, real = self._first, self._real
        self._require_same_results()
        positions: list[int | None] = list(real.positions)
        found = self._differences(first, first.inputs, positions, self._upstream)
        is_other = not found
        if is_other:  # a backward may be right only while all outputs have the same weight
            found = self._differences(first, first.inputs, positions, self._random_like(self._upstream))
        if found:
            if first.approximates or self._is_nonlinear_in_upstream() or self._has_backward_only_input():
                raise _Deliberate
            return [each._replace(needs_other_upstream=is_other) for each in found]
        if not real.has_second_order:
            return []
        if real.upstream_has_graph:
            positions += [None] * len(self._upstream)
        inputs = [*first.inputs, *self._upstream]
        found = self._differences(SecondOrder(first), inputs, positions, self._random_like(first.inputs))
        return [each._replace(order=2) for each in found]

    def _require_same_results(self) -> None:
        """Otherwise it is not the program's own call that would be judged."""
        first, real = self._first, self._real
        outputs = first.values(first.inputs)
        if not _are_close(outputs, first.values(first.inputs), 1e-6):
            raise Refused("gives other results each time")
        gradients = first.gradients(first.inputs, self._upstream)
        if first.is_random or first.approximates:
            return
        pairs = [(mine, real.outputs[index]) for mine, index in zip(outputs, real.used, strict=True)]
        pairs += zip(gradients, real.gradients, strict=True)  # type: ignore[arg-type]
        for mine, theirs in pairs:
            if theirs is not None and (mine is None or not _are_close([mine], [theirs], 0.05)):
                raise Refused("gives other results when it is run again")

    def _differences(
        self, function: Differentiable, inputs: Tensors, positions: list[int | None], upstream: Tensors
    ) -> list[Mismatch]:
        found = []
        has_right_input = False
        gradients = function.gradients(inputs, upstream)
        for which, (position, gradient) in enumerate(zip(positions, gradients, strict=False)):
            tensor = inputs[which]
            if not tensor.numel() or _is_symmetric(tensor):
                continue
            slopes = Slopes(function, inputs, which, upstream, gradient)
            if slopes.agree():
                has_right_input |= gradient is not None and bool(gradient.any())
                continue
            sample = slopes.sample()
            wrong = [slope for slope in sample if slopes.is_wrong(slope)]
            if not wrong:
                continue
            flat = [slope for slope in wrong if slope.is_flat]
            sloped = [slope for slope in wrong if not slope.is_flat]
            if not sloped and function is self._first and self._is_filled(which, gradient, upstream):
                continue
            if self._first.approximates or any(map(slopes.is_in_a_step, flat + sloped[:_MOST_TRACED])):
                raise _Deliberate
            factor = _common_factor(sample)
            if self._is_argument(factor or _ratio(wrong[0])) and (factor or tensor.numel() == 1):
                raise _Deliberate
            worst = max(wrong, key=lambda slope: abs(slope.numeric - slope.claimed))
            has_right_part = any(slope.claimed and abs(_ratio(slope) - 1) < 0.01 for slope in sample)
            found.append(
                Mismatch(
                    position=position,
                    shape=tuple(tensor.shape),
                    element=tuple(map(int, torch.unravel_index(torch.tensor(worst.element), tensor.shape or 1))),
                    numeric=worst.numeric,
                    claimed=worst.claimed,
                    wrong=len(wrong),
                    tried=len(sample),
                    is_missing=gradient is None or not gradient.any(),
                    factor=factor,
                    is_bounded=has_right_part and all(slope.numeric and 0 <= _ratio(slope) < 1 for slope in wrong),
                )
            )
        if has_right_input:
            return [each._replace(is_slip=_is_sign_or_size(each.factor, [*inputs, *upstream])) for each in found]
        return found

    def _is_filled(self, which: int, gradient: torch.Tensor | None, upstream: Tensors) -> bool:
        """Whether the input is a buffer that comes back with some places filled, and gets its gradient unchanged.

        Those places held nothing yet, so the gradient that is handed on for them reaches nothing.
        """
        buffer = self._first.inputs[which]
        return gradient is not None and any(
            torch.equal(gradient, given.to(gradient)) and bool((output == buffer).any())
            for output, given in zip(self._first.values(self._first.inputs), upstream, strict=True)
        )

    def _is_argument(self, factor: float) -> bool:
        """Whether the Function was handed this factor, as a layer that scales or reverses gradients is."""
        for value in (*self._real.args, *self._real.kwargs.values()):
            is_constant = isinstance(value, torch.Tensor) and value.numel() == 1 and value.is_floating_point()
            is_handed = type(value) is float or (is_constant and not self._is_input(value))
            if is_handed and factor and abs(abs(float(value) / factor) - 1) < 1e-3:
                return True
        return False

    def _is_input(self, value: object) -> bool:
        return any(value is self._real.args[position] for position in self._real.positions)

    def _is_nonlinear_in_upstream(self) -> bool:
        """A derivative is linear in the upstream gradient. Clipping it is not, and ignoring it is a mistake."""
        factors = (1.0, -1.0, 1e3, 1e-3)
        runs = [self._gradients_for([gradient * factor for gradient in self._upstream]) for factor in factors]
        for results in zip(*runs, strict=True):
            unscaled = [result / factor for result, factor in zip(results, factors, strict=True)]
            is_linear = _are_close(unscaled, [results[0]] * len(factors), 0.02)
            if not is_linear and not all(torch.equal(results[0], result) for result in results):
                return True
        return False

    def _has_backward_only_input(self) -> bool:
        """Whether a tensor steers the backward and not the forward, as a fixed feedback matrix does."""
        first = self._first
        outputs, gradients = first.values(first.inputs), self._gradients_for(self._upstream)
        for position, value in enumerate(first.args):
            if position in self._real.positions or not (isinstance(value, torch.Tensor) and value.is_floating_point()):
                continue
            first.args[position] = value * (1 + 0.1 * self._random_like([value])[0])
            try:
                is_unused = all(map(torch.equal, first.values(first.inputs), outputs))
                if is_unused and not all(map(torch.equal, self._gradients_for(self._upstream), gradients)):
                    return True
            finally:
                first.args[position] = value
        return False

    def _gradients_for(self, upstream: Tensors) -> Tensors:
        return [gradient for gradient in self._first.gradients(self._first.inputs, upstream) if gradient is not None]

    def _random_like(self, tensors: Tensors) -> Tensors:
        return [torch.randn(tensor.shape, generator=self._generator).to(tensor) for tensor in tensors]


def _ratio(slope: Slope) -> float:
    return slope.claimed / slope.numeric if slope.numeric else 0.0


def _common_factor(sample: list[Slope]) -> float | None:
    ratios = [_ratio(slope) for slope in sample if slope.numeric or slope.claimed]
    factor = statistics.median(ratios)
    is_common = len(ratios) > 1 and all(abs(ratio - factor) < 0.02 * abs(factor) for ratio in ratios)
    return factor if is_common else None


def _is_sign_or_size(factor: float | None, tensors: Tensors) -> bool:
    """Such a factor comes from a lost minus, or from a mean in the place of a sum."""
    if factor is None:
        return False
    sizes: set[int] = set()
    for tensor in tensors:
        sizes.update(tensor.shape)
        sizes.update(tensor.shape[:end].numel() for end in range(tensor.dim() + 1))
    candidates = [-1.0, *(value for size in sizes if size > 2 for value in (size, 1 / size))]
    return any(abs(factor / candidate - 1) < 1e-3 for candidate in candidates)


def _is_symmetric(tensor: torch.Tensor) -> bool:
    """One element cannot move alone in it, and the gradient of such a matrix is a matter of convention."""
    if tensor.dim() < 2 or tensor.shape[-1] != tensor.shape[-2] or tensor.shape[-1] < 2 or not tensor.any():
        return False
    return _are_close([tensor], [tensor.mT], 1e-5)


def _are_close(first: Tensors, second: Tensors, tolerance: float) -> bool:
    for one, other in zip(first, second, strict=True):
        one, other = one.nan_to_num(0, 0, 0), other.to(one).nan_to_num(0, 0, 0)
        if one.shape != other.shape or (one - other).norm() > tolerance * other.norm():
            return False
    return True
