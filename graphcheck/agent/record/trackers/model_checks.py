"""Decides when each model is tested, and runs the experiments on it once a backward is over."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from graphcheck.agent.record.models import constancy, ops, order, padding, samples
from graphcheck.agent.record.models.replay import NoVerdict, Replay
from graphcheck.agent.record.models.tape import Loss, PathToLoss, Tape
from graphcheck.agent.record.models.trace import Layouts
from graphcheck.agent.record.readers import stacks, values
from graphcheck.agent.record.rerun.rerun import Rerun
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.op import Mask
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import MODEL_TESTS, Backward, ModelFact, ModelTest, ModelTested

# A model is tested at its second backward, as a layer that starts at zero hides all before it in the first.
# If its output is still constant then, the test is made at the fifth.
_FIRST_TRY = 2
_SECOND_TRY = 5
_MOST_MODELS = 32
_MOST_LOSSES = 16
_MOST_WAITED = 20  # backward calls of other models, while the tape is on for this one


@dataclass(eq=False)
class _Waiting:
    """Parameters that a backward has reached, and that no experiment has covered."""

    parameters: Mask
    backwards: int = 1
    due: int = _FIRST_TRY
    waited: int = 0


@dataclass(eq=False)
class ModelChecks:
    """Emits `ModelTested` for all parameters that are trained, with the reason if they could not be tested."""

    _context: Context
    _sink: Sink
    _tensors: TensorTable
    _rerun: Rerun
    _tape: Tape
    _layouts: Layouts

    def __post_init__(self) -> None:
        self.watch_modules: Callable[[bool], None] = lambda is_on: None
        self.loader_sizes: set[int] = set()  # of the loaders that shuffle
        self._waiting: list[_Waiting] = []
        self._seen: Mask = 0
        self._covered: Mask = 0
        self._models = 0

    def backward_ended(self, backward: Backward, reached: Mask) -> None:
        new = reached & self._tensors.parameters & ~self._seen
        if not new and not self._waiting:
            return
        losses = [loss for loss in self._tape.losses if loss.is_trained]
        if not backward.accumulates and not losses and backward.creates_graph:
            return  # the gradient is a part of the forward pass, as for a penalty
        due = []
        for waiting in self._waiting:
            if waiting.parameters & reached:
                waiting.backwards += 1
                if waiting.backwards == waiting.due:
                    due.append(waiting)
            elif self._tape.is_on:
                waiting.waited += 1
        try:
            if due:
                self._test_all(due, losses, reached)
            if new:
                self._add(new)
        finally:
            self._waiting = [each for each in self._waiting if each.backwards < each.due and each.waited < _MOST_WAITED]
            self._tape.clear()
            self._tape.is_on = any(each.backwards + 1 == each.due for each in self._waiting)
            self.watch_modules(self._tape.is_on)

    def _add(self, parameters: Mask) -> None:
        self._seen |= parameters
        self._models += 1
        obstacle = self._obstacle()
        if self._models > _MOST_MODELS:
            obstacle = f"only the first {_MOST_MODELS} models are tested"
        if obstacle is None:
            self._waiting.append(_Waiting(parameters))
        if self._models <= 2 * _MOST_MODELS:
            self._not_tested(parameters, obstacle or "it was not trained for a second step")

    def _obstacle(self) -> str | None:
        if not self._context.reruns:
            return "it would have to run again, which only a dry run with weights and no real files allows"
        if not self._context.checks_models:
            return "these rules are switched off"
        if values.is_capturing() or internals.has_compiled():
            return "the program is compiled"
        return None

    def _not_tested(self, parameters: Mask, reason: str) -> None:
        self._sink.emit(ModelTested(self._tensors.leaves(parameters), dict.fromkeys(MODEL_TESTS, reason)))

    def _test_all(self, due: list[_Waiting], losses: list[Loss], reached: Mask) -> None:
        """One loss is enough for each model, and the largest is taken for its main one."""
        obstacle = self._obstacle() or self._tape.obstacle
        if not obstacle and self._tape.is_empty:
            obstacle = "no forward was seen since the previous backward"
        has_other_losses = sum(loss.name in ops.CLASS_LOSSES for loss in losses) > 1
        postponed = 0
        for loss in [] if obstacle else sorted(losses, key=lambda loss: -loss.size)[:_MOST_LOSSES]:
            if not loss.behind & self._tensors.parameters & ~self._covered & ~postponed:
                continue
            path = self._tape.path_to(loss)
            parameters = path.parameters
            untested = parameters & ~self._covered & ~postponed
            served = [waiting for waiting in due if waiting.parameters & untested]
            if not served or 2 * untested.bit_count() < (parameters & served[0].parameters).bit_count():
                continue  # another head on a tested body would cost as much again
            is_last_try = served[0].due == _SECOND_TRY
            with torch.no_grad(), internals.without_autocast():
                is_done = self._test(path, reached, is_last_try, has_other_losses)
            if is_done:
                self._covered |= parameters
            else:
                postponed |= parameters
        for waiting in due:
            rest = waiting.parameters & ~self._covered & ~postponed
            if rest and rest != waiting.parameters:
                self._not_tested(rest, "only what leads to the main loss, and can be run again, is tested")
            elif rest:
                self._not_tested(rest, obstacle or "no loss function pairs its output with targets")
            if waiting.parameters & postponed:
                waiting.due = _SECOND_TRY

    def _test(self, path: PathToLoss, reached: Mask, is_last_try: bool, has_other_losses: bool) -> bool:
        """False if the output is constant, and may yet come to life."""
        parameters = path.parameters
        try:
            replay = Replay(path, self._rerun)
        except NoVerdict as reason:
            self._not_tested(parameters, str(reason))
            return True
        obstacles: dict[ModelTest, str] = {}
        facts: list[ModelFact | None] = []

        @contextmanager
        def trying(test: ModelTest) -> Iterator[None]:
            try:
                yield
            except NoVerdict as reason:
                obstacles[test] = str(reason)

        with trying("input"):
            axis = constancy.flat_axis(replay)
            if axis is not None and not is_last_try:
                self._not_tested(parameters, constancy.STARTS_FLAT)
                return False
            if axis is not None:
                trains_others = bool(reached & self._tensors.parameters & ~path.loss.behind)
                facts.append(constancy.explain(replay, axis, self._layouts, trains_others=trains_others))

        sizes: samples.BatchSizes = dict.fromkeys(self._tape.picked, "index")
        sizes.update(dict.fromkeys(self.loader_sizes, "loader"))
        sequences = order.sequences(replay)
        if sequences and len(sequences[0]) == 1:
            (sequence,) = sequences[0]
            if sequence.offset and isinstance(sequence.source, int):
                sizes = {len(sequence.counted): "shift"}
        with trying("order"):
            facts.append(order.test(replay, sequences, self._layouts, has_other_losses=has_other_losses))
        with trying("samples"):
            joined = samples.test(replay, sizes, self._layouts)
            facts.append(joined)
            if not any(facts):  # any of those faults would carry the padding along too
                facts.append(padding.test(replay, self._layouts))

        found = tuple(fact for fact in facts if fact is not None)
        self._sink.emit(
            ModelTested(self._tensors.leaves(parameters), obstacles, stacks.resolve(path.loss.stack), found)
        )
        return True
