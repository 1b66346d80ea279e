"""Watches one process of the test, and tells the parent how the loss falls."""

from __future__ import annotations

import atexit
import pickle
from itertools import permutations

from graphcheck.agent.check import Check
from graphcheck.agent.cpu_fallback import remapping
from graphcheck.agent.overfit.batches import RepeatedBatches
from graphcheck.agent.overfit.inputs import StepInputs
from graphcheck.agent.stopping import wait_to_be_killed
from graphcheck.agent.torch_api import internals
from graphcheck.base.channel import Channel
from graphcheck.base.events import Backward, BackwardEnd, Event, Step
from graphcheck.lint import overfit, phrases
from graphcheck.lint.analysis.grad_history import OptimizerHistory
from graphcheck.lint.findings import Overfit
from graphcheck.lint.gradient_map import GradientMap
from graphcheck.lint.vital_signs import VitalSigns
from graphcheck.source import files

_STEPS_BETWEEN_VERDICTS = 10
_STEPS_TO_COMPARE = 3


class OverfitRun:
    """Sends the verdict so far after every few steps, and waits to be killed once it is final."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._check = Check()
        self._batches = RepeatedBatches()
        self._inputs = StepInputs()
        self._steps = 0

    def begin(self) -> None:
        self._batches.install()
        internals.push_mode(self._inputs)
        self._recording = self._check.recording(
            strict=False,
            locates_non_finite=False,
            checks_functions=False,
            vital_steps=2 * overfit.MOST_STEPS,
            after_event=self._after_event,
            rewrite=remapping.remap,
        )
        self._recording.__enter__()
        atexit.register(lambda: self._steps and self._report())

    def _after_event(self, event: Event) -> None:
        if type(event) is Backward and not self._steps:
            self._channel.send("training")
        if not isinstance(event, (Step, BackwardEnd)):
            return
        steps = max(map(len, self._check.analysis.vitals.vitals.totals.values()), default=0)
        if steps > self._steps:
            self._steps = steps
            self._inputs.next_step()
            if (steps <= _STEPS_TO_COMPARE + 1 or steps % _STEPS_BETWEEN_VERDICTS == 0) and self._report():
                wait_to_be_killed(self._channel)

    def _report(self) -> bool:
        """Whether the verdict is final. If not, it is the one that holds should the run end here."""
        analysis = self._check.analysis
        signs = VitalSigns(analysis.vitals.vitals, GradientMap(analysis.flow()))
        site = self._inputs.noise
        noise = site and f"`{phrases.code(site.span)}` ({files.place(site.span)})"
        final: Overfit | None
        if obstacle := self._obstacle():
            final = overfit.does_not_apply(signs, obstacle)
        else:
            final = overfit.verdict(signs, noise=noise, has_ended=False) if self._steps > _STEPS_TO_COMPARE else None
        so_far = final or overfit.verdict(signs, noise=noise, has_ended=True)
        self._channel.send("overfit", pickle.dumps(so_far))
        return final is not None

    def _obstacle(self) -> str | None:
        histories = [each for each in self._check.analysis.grad_history.optimizer_histories.values() if each.steps]
        for history, other in permutations(histories, 2):
            if _is_judged_by(history, other):
                return (
                    f"the loss of {history.optimizer.name} is judged by a network that {other.optimizer.name} "
                    "trains, as in a GAN or an actor-critic, and so has no floor"
                )
        if self._steps > _STEPS_TO_COMPARE and not self._batches.is_training_on_one and not self._inputs.is_one_batch:
            return "the batches do not come from a DataLoader, so the first could not be repeated"
        return None


def _is_judged_by(history: OptimizerHistory, other: OptimizerHistory) -> bool:
    """Whether a loss of one optimizer ends in the other's network, without training that network."""
    for call, _ in history.applied.values():
        passes_through = call.reaches & other.optimizer.parameters and call.site not in other.fed_by
        passes_frozen = any(cut.kind == "frozen" and cut.leaves & other.updated for cut in call.cuts)
        if (passes_through or passes_frozen) and call.nearest.isdisjoint(history.updated):
            return True
    return False
