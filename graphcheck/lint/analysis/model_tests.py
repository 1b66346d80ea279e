"""What the experiments on each model showed, and which of them could not be made."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from graphcheck.base.events import Leaves, ModelTest, ModelTested

_Fact = TypeVar("_Fact")

_RULES: dict[ModelTest, tuple[str, ...]] = {
    "samples": ("samples-mixed",),
    "order": ("future-leak", "misaligned-labels"),
    "input": ("constant-output",),
}


class ModelCoverage(NamedTuple):
    """For which rules one model was tested. One whose targets are not its input has passed the two on order."""

    modules: tuple[str, ...]  # their names
    tested: tuple[str, ...]
    untested: dict[str, str]  # for each other rule the reason, as a clause in which "it" is the model

    @staticmethod
    def joined(*runs: Iterable[ModelCoverage]) -> tuple[ModelCoverage, ...]:
        """Of each model, the run that tested it most."""
        best: dict[tuple[str, ...], ModelCoverage] = {}
        for run in runs:
            for model in run:
                if model.modules not in best or len(model.tested) > len(best[model.modules].tested):
                    best[model.modules] = model
        return tuple(best.values())


class ModelTests:
    """Keeps the latest outcome for each parameter. The recorder tests only a few models, so there are few."""

    def __init__(self) -> None:
        self._tests: list[ModelTested] = []

    def observe(self, event: ModelTested) -> None:
        kept = []
        for earlier in self._tests:
            rest = earlier.parameters - event.parameters
            if earlier.loss is not None:
                kept.append(earlier)
            elif rest:
                kept.append(earlier._replace(parameters=rest))
        self._tests = [*kept, event]

    def facts(self, kind: type[_Fact]) -> Iterator[tuple[ModelTested, _Fact]]:
        for test in self._tests:
            for fact in test.facts:
                if isinstance(fact, kind):
                    yield test, fact

    def coverage(self, names_of: Callable[[Leaves], Iterable[str]]) -> tuple[ModelCoverage, ...]:
        models = []
        for test in self._tests:
            tested: list[str] = []
            untested = {}
            for kind, rules in _RULES.items():
                if kind in test.obstacles:
                    untested.update(dict.fromkeys(rules, test.obstacles[kind]))
                else:
                    tested += rules
            if test.parameters:
                models.append(ModelCoverage(tuple(names_of(test.parameters)), tuple(tested), untested))
        return tuple(models)
