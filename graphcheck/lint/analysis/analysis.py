"""All the summaries of one run, together."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, get_type_hints

from graphcheck.base.events import Event
from graphcheck.lint.analysis.accumulations import Accumulations
from graphcheck.lint.analysis.by_hand import ByHand
from graphcheck.lint.analysis.clips import Clips
from graphcheck.lint.analysis.evidence import GatheredEvidence
from graphcheck.lint.analysis.flows import GradientFlow, GradientFlows
from graphcheck.lint.analysis.grad_history import GradHistory
from graphcheck.lint.analysis.history import History
from graphcheck.lint.analysis.lifetimes import Lifetimes
from graphcheck.lint.analysis.losses import Losses
from graphcheck.lint.analysis.masked_drifts import MaskedDrifts
from graphcheck.lint.analysis.measured_terms import MeasuredTerms
from graphcheck.lint.analysis.model_tests import ModelTests
from graphcheck.lint.analysis.non_finite import NonFiniteSpread
from graphcheck.lint.analysis.observed_ops import ObservedOps
from graphcheck.lint.analysis.overwrites import Overwrites
from graphcheck.lint.analysis.pending_steps import PendingSteps
from graphcheck.lint.analysis.rank_log import RankLog
from graphcheck.lint.analysis.replicas import Replicas
from graphcheck.lint.analysis.scaling import Scaling
from graphcheck.lint.analysis.schedules import Schedules
from graphcheck.lint.analysis.skipped_steps import SkippedSteps
from graphcheck.lint.analysis.vitals import VitalsRecord
from graphcheck.lint.analysis.weight_changes import WeightChanges
from graphcheck.lint.analysis.wrong_gradients import WrongGradients


class Analysis:
    """All that is known of a run so far. Each part sums up the events of one subject, and the rules read the parts."""

    def __init__(self, loaded_files: Callable[[], list[str]] = list) -> None:
        self.history = History()
        self.overwrites = Overwrites(self.history)
        self.grad_history = GradHistory()
        self.flows = GradientFlows()
        self.lifetimes = Lifetimes()
        self.losses = Losses()
        self.measured_terms = MeasuredTerms()
        self.vitals = VitalsRecord()
        self.non_finite = NonFiniteSpread()
        self.weight_changes = WeightChanges()
        self.masked_drifts = MaskedDrifts()
        self.clips = Clips()
        self.scaling = Scaling()
        self.skipped_steps = SkippedSteps()
        self.schedules = Schedules()
        self.replicas = Replicas()
        self.rank_log = RankLog()
        self.by_hand = ByHand()
        self.wrong_gradients = WrongGradients()
        self.model_tests = ModelTests()
        self.observed = ObservedOps()
        self.evidence = GatheredEvidence()
        self.accumulations = Accumulations()
        self._parts = list(vars(self).values())
        self._observers: dict[type, list[Callable[[Event], None]]] = {}
        self.pending_steps = PendingSteps(self.history, loaded_files)

    def observe(self, event: Event) -> None:
        kind = type(event)
        if kind not in self._observers:
            self._route([*self._observers, kind])
        for observe in self._observers[kind]:
            observe(event)

    def _route(self, kinds: list[type]) -> None:
        """A part is given the kinds of event that its `observe` is annotated with.

        One that names some in `begins_with` is given nothing before the first of those, so an unused feature is free.
        """
        begun = [
            part for part in self._parts if any(issubclass(k, getattr(part, "begins_with", object)) for k in kinds)
        ]
        self._observers = {
            kind: [part.observe for part in begun if issubclass(kind, _wanted_by(type(part).observe))] for kind in kinds
        }

    def flow(self) -> GradientFlow:
        return self.flows.flow(self.grad_history, self.losses, self.measured_terms)


@cache
def _wanted_by(observe: Callable[..., None]) -> Any:
    return get_type_hints(observe)["event"]
