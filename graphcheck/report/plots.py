"""The vital signs as small line charts, for the page and the notebook. They take the colour of the text around them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, groupby

from graphcheck.lint.vital_signs import VitalSigns, number
from graphcheck.report import vital_words
from graphcheck.report.text import as_html

_WIDTH, _HEIGHT = 300, 150
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 10, 10, 24
_MOST_TERMS = 12
# Each can be seen on white and on black. Past these, the lines are dashed.
_COLOURS = ("#3b82d6", "#d9730d", "#2f9e5b", "#b455c9", "#1596ab", "#8c8c1a", "#8b8b8b")
_NOT_FINITE = "#e5484d"

Series = Mapping[str, Sequence[float | None]]


def render(signs: VitalSigns) -> str:
    figures = "".join(_figures(signs))
    return figures and f'<div class="plots" style="display:flex;flex-wrap:wrap;gap:8px 20px">{figures}</div>'


def _figures(signs: VitalSigns) -> Iterator[str]:
    vitals = signs.vitals
    for name, series in list(signs.terms.items())[:_MOST_TERMS]:
        first = series[0]
        is_comparable = first.reference and math.isclose(first.reference.value, first.value, rel_tol=1e-3)
        chance = first.reference.chance if first.reference and is_comparable else None
        yield _figure(name, {"": [each.value for each in series]}, chance=chance)
    if vitals.rates:
        yield _figure("learning rate", dict(list(vitals.rates.items())[: len(_COLOURS)]), from_zero=True)
    if vitals.update_ratios:
        yield _figure("update / weights (log scale)", vital_words.folded(vitals.update_ratios), is_log=True)
    if shares := {f"{kind}: {op} after {layer}": each for (kind, op, layer), each in vitals.activities.items()}:
        yield _figure("share of dead or saturated units", vital_words.folded(shares), bounds=(0, 1))


class _Axes:
    """Places steps and values in the drawing."""

    def __init__(self, steps: int, low: float, high: float, *, is_log: bool) -> None:
        self.steps = steps
        self.low = low
        self.high = high
        self._scale = math.log10 if is_log else float

    def x(self, step: int) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * (step / (self.steps - 1) if self.steps > 1 else 0.5)

    def y(self, value: float) -> float:
        low, high = self._scale(self.low), self._scale(self.high)
        share = (self._scale(value) - low) / (high - low) if high > low else 0.5
        return _HEIGHT - _BOTTOM - (_HEIGHT - _TOP - _BOTTOM) * share


def _figure(
    title: str,
    table: Series,
    *,
    chance: float | None = None,
    is_log: bool = False,
    from_zero: bool = False,
    bounds: tuple[float, float] | None = None,
) -> str:
    def can_draw(value: float | None) -> bool:
        return value is not None and math.isfinite(value) and (value > 0 or not is_log)

    drawn = [value for series in table.values() for value in series if value is not None and can_draw(value)]
    drawn += [value for value in (chance, 0.0 if from_zero else None) if value is not None]
    low, high = bounds or (min(drawn, default=1.0), max(drawn, default=1.0))
    axes = _Axes(max(map(len, table.values())), low, high, is_log=is_log)
    parts = [*_frame(axes, has_values=bool(drawn))]
    if chance is not None:
        y = axes.y(chance)
        parts.append(f'<path d="M{_LEFT} {y:.1f}H{_WIDTH - _RIGHT}" stroke="currentColor" stroke-dasharray="2 4"/>')
    keys = [] if chance is None else [f"┄ chance, {number(chance)}"]
    styles = cycle([(colour, dashes) for dashes in ("none", "6 3") for colour in _COLOURS])
    for (name, series), (colour, dashes) in zip(table.items(), styles, strict=False):
        for is_drawn, stretch in groupby(enumerate(series), lambda point: can_draw(point[1])):
            points = [f"{axes.x(step):.1f},{axes.y(value or 0):.1f}" for step, value in stretch if is_drawn]
            if points:  # with round ends, a single point is a dot
                width = 2 if points[1:] else 7
                style = f'stroke="{colour}" stroke-width="{width}" stroke-linecap="round" stroke-dasharray="{dashes}"'
                parts.append(f'<polyline points="{points[0]} {" ".join(points)}" fill="none" {style}/>')
        if name:
            keys.append(f'<span style="color:{colour}">{"━" if dashes == "none" else "╍"}</span> {as_html(name)}')
    if non_finite := sorted(
        {step for series in table.values() for step, value in enumerate(series) if _is_non_finite(value)}
    ):
        parts += [f'<circle cx="{axes.x(step):.1f}" cy="{_TOP}" r="3.5" fill="{_NOT_FINITE}"/>' for step in non_finite]
        keys.append(f'<span style="color:{_NOT_FINITE}">●</span> NaN or inf, from step {non_finite[0] + 1}')
    size = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    return (
        f'<figure style="margin:0;width:{_WIDTH}px;font-size:12px;overflow-wrap:anywhere">'
        f'<figcaption style="font-weight:bold">{as_html(title)}</figcaption>'
        f'<svg {size} role="img" aria-label="{as_html(title)}, by step">{"".join(parts)}</svg>'
        f"<div>{'<br>'.join(keys)}</div></figure>"
    )


def _frame(axes: _Axes, *, has_values: bool) -> Iterator[str]:
    floor = _HEIGHT - _BOTTOM
    corner = f"M{_LEFT - 4} {_TOP}V{floor + 4}H{_WIDTH - _RIGHT}"
    yield f'<path d="{corner}" fill="none" stroke="currentColor" opacity=".4"/>'
    for value in {axes.low, axes.high} if has_values else ():
        yield _label(_LEFT - 8, axes.y(value) + 4, "end", number(value))
    yield _label(_LEFT, _HEIGHT - 5, "start", "step 1")
    if axes.steps > 1:
        yield _label(_WIDTH - _RIGHT, _HEIGHT - 5, "end", str(axes.steps))


def _label(x: float, y: float, anchor: str, words: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="11" fill="currentColor">{words}</text>'


def _is_non_finite(value: float | None) -> bool:
    return value is not None and not math.isfinite(value)
