"""The verdict of `--overfit`: whether the loss on one repeated batch has fallen to near its floor."""

from __future__ import annotations

import math
from typing import NamedTuple

from graphcheck.base.events import TermValue
from graphcheck.lint import phrases
from graphcheck.lint.findings import Overfit
from graphcheck.lint.vital_signs import VitalSigns, number

MOST_STEPS = 1000
_NEAR = 0.05  # of the way from the floor to the start
_SMALL_SHARE = 0.02  # a term with no known floor may keep so much of the first loss
_PLATEAU_STEPS = 100
_PLATEAU = 0.005


class _Term(NamedTuple):
    """How far one term has come."""

    name: str
    last: float
    floor: float | None  # None if it is not known
    left: float  # the share of its way down that it has not gone
    earlier: float  # the same, some steps ago


def verdict(signs: VitalSigns, *, noise: str | None, has_ended: bool) -> Overfit | None:
    """None while more steps could change it. `noise` is a line that draws random numbers in each step."""
    totals = max(signs.vitals.totals.values(), key=len, default=[])
    steps = len(totals)
    if not steps:
        return does_not_apply(signs, "no loss was seen") if has_ended else None

    def decided(fits: bool | None, words: str) -> Overfit:
        return Overfit(totals[0], totals[-1], steps, fits, words)

    way = f"from {number(totals[0])} to {number(totals[-1])} in {phrases.plural(steps, 'step')}"
    if not math.isfinite(totals[-1]):
        return decided(False, f"the model does not fit one batch: the loss went {way}; try a lower learning rate")
    terms = [_progress(name, series, totals[0]) for name, series in signs.terms.items() if not series[0].is_of_weights]
    if below := [term.name for term in terms if term.floor is None and term.last < 0 and term.left]:
        return decided(None, f"the test does not apply, as {phrases.listed(below)} is negative, and has no known floor")
    staying = [term for term in terms if term.left > _NEAR]
    if terms and not staying:
        return decided(True, f"the model fits one batch: the loss fell {way}")
    is_warming_up = any(len(rates) > 1 and (rates[-1] or 0) > (rates[-2] or 0) for rates in signs.vitals.rates.values())
    is_falling = steps <= _PLATEAU_STEPS or any(term.earlier - term.left > _PLATEAU for term in staying)
    if not has_ended and steps < MOST_STEPS and (is_falling or is_warming_up):
        return None
    if noise:
        return decided(None, f"the test does not apply, as {noise} draws fresh noise in each step; the loss went {way}")
    if is_warming_up or (is_falling and steps < MOST_STEPS):
        reason = "the learning rate was still warming up" if is_warming_up else "the run ended too soon"
        return decided(None, f"the test is undecided, as {reason}; the loss went {way}")
    stays = phrases.listed(f"{term.name} stays at {number(term.last)}{_floor_of(term)}" for term in staying)
    if is_falling:
        stays += "; it is still falling, so the learning rate may be too low"
    return decided(False, f"the model does not fit one batch: the loss went {way}, and {stays or 'no term has data'}")


def does_not_apply(signs: VitalSigns, reason: str) -> Overfit:
    totals = max(signs.vitals.totals.values(), key=len, default=[])
    first, last = (totals[0], totals[-1]) if totals else (None, None)
    return Overfit(first, last, len(totals), None, f"the test does not apply, as {reason}")


def _progress(name: str, series: list[TermValue], first_total: float) -> _Term:
    earlier = series[: max(len(series) - _PLATEAU_STEPS, 1)]
    first, last = series[0], series[-1]
    if first.reference and last.reference:
        floor = first.reference.floor
        # From a start far above chance, the first steps would look like a fit.
        way = min(first.reference.value, first.reference.chance) - floor
        lowest = [min(each.reference.value for each in part if each.reference) for part in (series, earlier)]
        left, before = ((value - floor) / way if way > 0 else 0.0 for value in lowest)
        return _Term(name, last.reference.value, floor, left, before)
    if abs(last.weighted) <= _SMALL_SHARE * abs(first_total) and abs(first.weighted) <= _NEAR * abs(first_total):
        return _Term(name, last.value, None, 0.0, 0.0)
    start = abs(first.value) or 1.0
    left, before = (min(abs(each.value) for each in part) / start for part in (series, earlier))
    return _Term(name, last.value, None, left or float(last.value < 0), before)


def _floor_of(term: _Term) -> str:
    return " (its floor is not known, and was taken to be 0)" if term.floor is None else f" (floor {term.floor:.2g})"
