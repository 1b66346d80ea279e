"""The vital signs of the checked steps, with one number for each step."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from graphcheck.base.events import (
    Activity,
    LossValues,
    NewOptimizer,
    Reference,
    Site,
    Step,
    TermId,
    TermValue,
    UpdateSizes,
    WorkDone,
    all_of,
)

_MOST_WAITING = 256  # backward calls of one line that no step has applied


@dataclass
class Vitals:
    """Series by step. A term has one for each optimizer that applies it, with the mean of an accumulation."""

    terms: dict[tuple[TermId, str | None], list[TermValue]] = field(default_factory=dict)
    totals: dict[Site, list[float]] = field(default_factory=dict)  # of the whole loss, by its backward
    rates: dict[str, list[float | None]] = field(default_factory=dict)
    update_ratios: dict[str, list[float | None]] = field(default_factory=dict)  # by module; None for weights of zero
    optimizer_ratios: dict[str, list[float | None]] = field(default_factory=dict)  # of all its parameters together
    activities: dict[tuple[str, str, str], list[float]] = field(default_factory=dict)  # by kind, op and layer


class VitalsRecord:
    """Builds the series from the events, and knows how much work the script has done."""

    def __init__(self) -> None:
        self.vitals = Vitals()
        self.work = 0.0
        self._waiting: dict[Site, list[LossValues]] = {}
        self._sizes: UpdateSizes | None = None
        self._has_optimizer = False

    def observe(self, event: LossValues | UpdateSizes | WorkDone | NewOptimizer | Step) -> None:
        match event:
            case LossValues(backward):
                waiting = self._waiting.setdefault(backward.site, [])
                waiting[:] = [*waiting[-_MOST_WAITING:], event]
                if not self._has_optimizer and backward.accumulates:
                    self._add_losses([backward.site], None)
            case UpdateSizes():
                self._sizes = event
            case WorkDone(units):
                self.work = units
            case NewOptimizer():
                self._has_optimizer = True
            case Step() if self._sizes or self._waiting:
                self._add_step(event)

    def _add_step(self, step: Step) -> None:
        sizes, self._sizes = self._sizes, None
        calls = {site: waiting[-1].backward for site, waiting in self._waiting.items()}
        targets = {site: call.inputs or call.reaches for site, call in calls.items()}
        own = [site for site in calls if targets[site] & step.optimizer.parameters]
        # An `autograd.grad` counts only where it is all that there is: beside a backward, it computes a penalty.
        applied = [site for site in own if calls[site].accumulates] or own
        if not step.skipped:
            self._add_losses(applied, step.optimizer.name)
        served = step.optimizer.parameters | all_of(targets[site] for site in applied)
        for site in own:
            if (calls[site].inputs or served) <= served:  # or a later optimizer may still be given its result
                self._waiting.pop(site, None)
        if step.skipped or sizes is None:
            return
        vitals = self.vitals
        vitals.rates.setdefault(step.optimizer.name, []).append(step.rate)
        for module, (change, size) in sizes.modules.items():
            vitals.update_ratios.setdefault(module, []).append(change / size if size else None)
        change, size = (math.hypot(*(norms[index] for norms in sizes.modules.values())) for index in (0, 1))
        vitals.optimizer_ratios.setdefault(step.optimizer.name, []).append(change / size if size else None)

    def _add_losses(self, sites: list[Site], optimizer: str | None) -> None:
        vitals = self.vitals
        events: list[LossValues] = []
        for site in sites:
            events += self._waiting[site]
            if totals := [event.total for event in self._waiting.pop(site) if event.total is not None]:
                vitals.totals.setdefault(site, []).append(_mean(totals))
        for term in dict.fromkeys(term for event in events for term in event.terms):
            vitals.terms.setdefault((term, optimizer), []).append(
                _joined([each.terms[term] for each in events if term in each.terms])
            )
        activities: dict[tuple[str, str, str], list[Activity]] = {}
        for activity in (activity for event in events for activity in event.activities):
            activities.setdefault((activity.kind, activity.op, activity.after), []).append(activity)
        for key, alike in activities.items():
            vitals.activities.setdefault(key, []).append(_mean([activity.share for activity in alike]))


def _joined(values: list[TermValue]) -> TermValue:
    references = [each.reference for each in values if each.reference]
    reference = None
    if references:
        value = _mean([each.value for each in references])
        chance = _mean([each.chance for each in references])
        floor = _mean([each.floor for each in references])
        reference = Reference(value, chance, floor, references[0].why)
    weighted = _mean([each.weighted for each in values])
    return TermValue(_mean([each.value for each in values]), weighted, values[0].is_of_weights, reference)


def _mean(numbers: list[float]) -> float:
    return sum(numbers) / len(numbers)
