"""The words about a run's vital signs: the lines that end a report, and the table of `-v`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from graphcheck.base.events import TermValue
from graphcheck.lint import phrases
from graphcheck.lint.analysis.model_tests import ModelCoverage
from graphcheck.lint.findings import Result
from graphcheck.lint.gradient_map import GradientMap, State
from graphcheck.lint.vital_signs import VitalSigns, number

_MOST_HINTS = 3
_MOST_TERMS = 3
_MOST_MODULES = 3
_LONGEST_NAME = 30
_MOST_ROWS = 12  # of modules, and of activations
_VERBOSE = "-v shows what each term trains, and how far each module moves"


def closing_lines(result: Result, signs: VitalSigns, gradient_map: GradientMap) -> Iterator[tuple[str, str]]:
    """Each with its heading. A user who has a finding should mend that first, and gets only the hints."""
    is_quiet = bool(signs.terms) and not result.status
    if is_quiet:
        yield from (("note", text) for text in _without_gradient(gradient_map))
        yield "examined", _examined(result, gradient_map)
        yield "loss", _losses(signs)
    for hint in signs.hints[: 1 if result.status == 1 else _MOST_HINTS]:
        yield "hint", hint
    if result.overfit:
        yield "overfit", result.overfit.words
    if is_quiet and (advice := _next(result, signs)):
        yield "next", advice


def _examined(result: Result, gradient_map: GradientMap) -> str:
    terms = phrases.plural(len(gradient_map.trains), "loss term")
    parameters = phrases.plural(len(gradient_map.having(State.TRAINED)), "parameter")
    seen = f"the graph of {terms} and {parameters}" if gradient_map.trains else "the graph of each backward"
    if gradient_map.trains and not gradient_map.inferred:
        seen = f"the gradients of {terms} for {parameters}"
    tested = [model for model in result.models if not model.untested]
    partly = [model for model in result.models if model.untested]
    unseen = "the quality of your data, or the accuracy"
    if partly:
        unseen = ", ".join([*_untested(partly), unseen])
    elif not tested:
        unseen = f"the model's forward, {unseen}"
    parts = [seen, "the order of the calls", *([_forward_of(tested)] if tested else [])]
    return f"{phrases.listed(parts)}; not {unseen}"


def _untested(models: list[ModelCoverage]) -> Iterator[str]:
    alike: dict[tuple[bool, str], list[ModelCoverage]] = {}
    for model in models:
        alike.setdefault((bool(model.tested), next(iter(model.untested.values()))), []).append(model)
    for (is_in_part, reason), group in alike.items():
        yield f"{'all of ' if is_in_part else ''}{_forward_of(group)} ({reason})"


def _forward_of(models: list[ModelCoverage]) -> str:
    return f"the forward of {phrases.listed((name for model in models for name in model.modules), _MOST_MODULES)}"


def _without_gradient(gradient_map: GradientMap) -> Iterator[str]:
    """No rule reports these, as an unused head or a fixed teacher is often meant."""
    for optimizer, parameters in gradient_map.unreached.items():
        modules = phrases.listed(gradient_map.patterns.folded(parameters), _MOST_MODULES)
        yield f"{optimizer} had no gradient for {modules} in the steps that ran"


def _losses(signs: VitalSigns) -> str:
    by_weight = sorted(signs.terms.items(), key=lambda item: -abs(item[1][0].weighted))
    parts = [_course(_short(name) if len(by_weight) > 1 else "", series) for name, series in by_weight[:_MOST_TERMS]]
    more = [f"and {len(by_weight) - _MOST_TERMS} more (-v)"] if len(by_weight) > _MOST_TERMS else []
    return "; ".join([*parts, *more])


def _course(name: str, series: list[TermValue]) -> str:
    first = series[0]
    chance = ""
    if reference := first.reference:
        chance = f"chance is {number(reference.chance)}, {reference.why}"
        if not math.isclose(reference.value, first.value, rel_tol=1e-3):  # the term is a sum, or has a factor
            chance = f"{number(reference.value)} for each target; {chance}"
    words = [name, f"{number(first.value)} at first", f"({chance})" if chance else ""]
    last = f", {number(series[-1].value)} at step {len(series)}" if series[1:] else ""
    return " ".join(filter(None, words)) + last


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."


def _next(result: Result, signs: VitalSigns) -> str | None:
    if not result.is_of_whole_program:
        return None if signs.hints else "if it does not learn, train on one batch: the loss should fall to near zero"
    if result.overfit is None:
        if signs.hints:
            return "follow the hint; then `graphcheck run --overfit` shows whether the model can fit one batch"
        return "if it does not learn, `graphcheck run --overfit` shows whether the model can fit one batch"
    if result.overfit.fits:
        return "model, loss and optimizer work together, so look at the data, the labels and the evaluation"
    if result.overfit.fits is False:
        return f"try a learning rate 10 times higher or lower; {_VERBOSE}"
    return _VERBOSE


def table(signs: VitalSigns) -> list[tuple[str, ...]]:
    vitals = signs.vitals
    rows: list[tuple[str, ...]] = []
    for name, values in signs.losses.items():
        rows.append(("loss", name, *_columns(values)))
    for name, rates in vitals.rates.items():
        rows.append(("rate", name, *_columns(rates)))
    for name, ratios in folded(vitals.update_ratios).items():
        rows.append(("update / weights", name, *_columns(ratios)))
    for kind in ("dead", "saturated"):
        shares = {f"{op} after {after}": each for (own, op, after), each in vitals.activities.items() if own == kind}
        for name, series in folded(shares).items():
            rows.append((f"{kind} units", name, *_columns(series, as_share=True)))
    return [("sign", "of", "first", "last", "lowest", "highest"), *rows] if rows else []


def _columns(series: Sequence[float | None], *, as_share: bool = False) -> list[str]:
    finite = [value for value in series if value is not None and math.isfinite(value)]
    cells = series[0], series[-1], min(finite, default=None), max(finite, default=None)
    return [f"{value:.0%}" if as_share and value is not None else number(value) for value in cells]


def folded(table: Mapping[str, Sequence[float | None]]) -> dict[str, list[float | None]]:
    """With many, the like layers of a stack share a row, with their median. Then those in the middle are left out."""
    if len(table) <= _MOST_ROWS:
        return {name: list(series) for name, series in table.items()}
    groups: dict[str, list[Sequence[float | None]]] = {}
    for name, series in table.items():
        groups.setdefault(re.sub(r"\.\d+(?=\.)", ".*", name), []).append(series)
    joined = {name: [_median(step) for step in zip(*alike, strict=False)] for name, alike in groups.items()}
    ranked = sorted(joined, key=lambda name: _median(joined[name]) or 0)
    left_out = ranked[_MOST_ROWS // 2 : -_MOST_ROWS // 2] if len(ranked) > _MOST_ROWS + 1 else []
    kept = {name: series for name, series in joined.items() if name not in left_out}
    if left_out:
        steps = zip(*(joined[name] for name in left_out), strict=False)
        kept[f"({len(left_out)} more, between these)"] = [_median(step) for step in steps]
    return kept


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
