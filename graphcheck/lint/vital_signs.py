"""The vital signs by the user's names, and the hints about those that lie far outside the usual range."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

from graphcheck.base.events import TermValue
from graphcheck.lint import phrases
from graphcheck.lint.analysis.vitals import Vitals
from graphcheck.lint.gradient_map import GradientMap

# Healthy steps change weights by 1e-4 to 1e-1 of their size.
_LARGE_UPDATE = 0.5
_SMALL_UPDATE = 1e-6
_FAR_ABOVE_CHANCE = 3
_FAR_ABOVE_GUESS = 100  # a regression may start far off, and still be healthy
_GROWN = 10
_STILL = 1e-4
_FEWEST_STEPS = 4
_MOSTLY = {"dead": 0.9, "saturated": 0.6}
_OF_UNITS = {
    "dead": "zero for a whole batch; try a lower learning rate, or leaky_relu",
    "saturated": "saturated, and pass on next to no gradient; scale the inputs or the initial weights down",
}


class VitalSigns:
    """What the terminal, the JSON report and the plots share."""

    def __init__(self, vitals: Vitals, gradient_map: GradientMap) -> None:
        self.vitals = vitals
        self.terms: dict[str, list[TermValue]] = {}
        first_to_apply: dict[str, str | None] = {}
        for (term, optimizer), series in vitals.terms.items():
            label = gradient_map.labels.get(term, term.name)
            if first_to_apply.setdefault(label, optimizer) == optimizer:  # or its steps would count twice
                self.terms.setdefault(label, []).extend(series)

    @property
    def losses(self) -> dict[str, list[float]]:
        return {name: [each.value for each in series] for name, series in self.terms.items()}

    @cached_property
    def hints(self) -> list[str]:
        """The likeliest cause first."""
        return [*self._about_updates(), *self._about_losses(), *self._about_units()]

    def _about_updates(self) -> Iterator[str]:
        for optimizer, ratios in self.vitals.optimizer_ratios.items():
            rates = self.vitals.rates[optimizer]
            known = [(ratio, step) for step, ratio in enumerate(ratios) if ratio is not None and math.isfinite(ratio)]
            if len(known) < len(ratios):  # weights that start at zero have no size to compare with
                continue
            largest, step = max(known)
            rate = "" if rates[step] is None else f"its learning rate of {rates[step]:.2g}"
            is_warming_up = (rates[-1] or 0) > (rates[0] or 0)
            if largest > _LARGE_UPDATE and not self._is_converging():
                change = f"{largest:.2g} times" if largest >= 1.5 else f"{largest:.0%} of"
                yield (
                    f"step {step + 1} of {optimizer} changed the weights by {change} their size, where below 10% is "
                    f"usual; {rate or 'its learning rate'} is probably too high"
                )
            elif 0 < largest < _SMALL_UPDATE and len(ratios) >= _FEWEST_STEPS and not is_warming_up:
                yield (
                    f"no step of {optimizer} changed the weights by more than {largest:.0e} of their size, where 1e-04 "
                    f"or more is usual; {rate or 'its learning rate'} is probably too low"
                )

    def _is_converging(self) -> bool:
        """Weights that start small, or that go to zero, change by much of their size on a healthy way."""
        series = self.vitals.totals.values()
        return bool(series) and all(each[-1] < each[0] / 2 and max(each) < 2 * each[0] for each in series)

    def _about_losses(self) -> Iterator[str]:
        for name, series in self.terms.items():
            values = [each.value for each in series]
            if not all(map(math.isfinite, values)):
                continue
            first, last = series[0].reference, series[-1].reference
            is_regression = first is not None and first.why.endswith("mean")
            far = _FAR_ABOVE_GUESS if is_regression else _FAR_ABOVE_CHANCE
            if first and first.value > far * first.chance:
                cause = "scale the inputs and the targets" if is_regression else "the first outputs are far too large"
                yield f"{name} starts at {number(first.value)}, where chance is {number(first.chance)}; {cause}"
            elif first and last and last.value > _GROWN * max(first.value, last.chance):
                yield f"{name} has grown from {number(values[0])} to {number(values[-1])}; try a lower learning rate"
            elif len(values) >= _FEWEST_STEPS and _stands_still(series) and (first or len(self.terms) == 1):
                at_chance = first and math.isclose(first.value, first.chance, rel_tol=1e-3)
                cause = ", which is exactly chance: the model only guesses" if at_chance else ""
                yield f"{name} has stood at {values[0]:.4g} in all {len(values)} steps{cause}"

    def _about_units(self) -> Iterator[str]:
        for kind, threshold in _MOSTLY.items():
            bad: dict[tuple[str, str], float] = {}
            for (own_kind, op, layer), shares in self.vitals.activities.items():
                # An output may saturate as the model grows sure, so the first step counts too.
                share = shares[-1] if kind == "dead" else min(shares[0], shares[-1])
                if own_kind == kind and share >= threshold:
                    bad[op, layer] = share
            if bad:
                op, _ = next(iter(bad))
                layers = phrases.listed((layer for _, layer in bad), 3)
                yield f"{min(bad.values()):.0%} of the units of the {op} after {layers} are {_OF_UNITS[kind]}"


def _stands_still(series: list[TermValue]) -> bool:
    values = [each.value for each in series]
    return values[0] != 0 and max(values) - min(values) <= _STILL * abs(values[0])


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if 100 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:#.3g}".rstrip(".") if 0.1 <= abs(value) < 100 else f"{value:.3g}"
