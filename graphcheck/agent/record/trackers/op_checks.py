"""Shows ops to the checks of a model and its loss, but only while there is something new to see."""

from __future__ import annotations

from typing import Any

import torch

from graphcheck.agent.record.readers.functions import Args, Kwargs, TorchFunction
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.op import FROZEN, Op
from graphcheck.agent.record.state.optimizers import OptimizerTable
from graphcheck.agent.record.state.seen_op import SeenOp
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.record.trackers.activations import Activations
from graphcheck.agent.record.trackers.broadcasts import Broadcasts
from graphcheck.agent.record.trackers.loaded_weights import LoadedWeights
from graphcheck.agent.record.trackers.loss_inputs import LossInputs
from graphcheck.agent.record.trackers.modes import Modes
from graphcheck.agent.record.trackers.names import NameFinder
from graphcheck.agent.record.trackers.saved_weights import SavedWeights
from graphcheck.agent.record.trackers.target_counts import TargetCounts
from graphcheck.agent.record.trackers.train_mode_scores import TrainModeScores
from graphcheck.base.events import Backward

# After a new kind of loss, the checks last until that kind has come back and some steps were taken.
_RETURNS = 2
_STEPS = 4
_MOST_BACKWARDS = 256
_MOST_KINDS = 16


class OpChecks:
    """The function mode calls `saw` for the ops that have a mode, and for all others while `is_on`.

    That is in the first steps of each kind of loss, between a load and the next backward, and after a forward in train
    mode without gradients. So a step of a training that has settled pays next to nothing.
    """

    def __init__(
        self, context: Context, sink: Sink, tensors: TensorTable, optimizers: OptimizerTable, names: NameFinder
    ) -> None:
        self.is_on = True
        self.activations = Activations(tensors)
        self.loads = LoadedWeights(context, sink, tensors)
        self.saves = SavedWeights(context, sink, tensors, optimizers)
        self._scores = TrainModeScores(sink, tensors)
        self.modes = Modes(context, sink, names, self._scores)
        self._of_losses = (
            Broadcasts(context, sink, tensors),
            LossInputs(context, sink, tensors, self.activations),
            TargetCounts(context, sink, tensors),
            self.activations,
        )
        self._context = context
        self._optimizers = optimizers
        self._kinds: set[object] = set()
        self._awaited: dict[object, int] = {}  # how often each new kind has yet to come back
        self._is_early = True
        self._backwards_left = self._until_step = 0

    def saw(
        self,
        function: TorchFunction,
        op: Op,
        args: Args,
        kwargs: Kwargs,
        inputs: list[torch.Tensor],
        outputs: list[Any],
    ) -> None:
        if not outputs or outputs[0].is_nested or any(map(torch.nn.parameter.is_lazy, [outputs[0], *inputs])):
            return
        seen = SeenOp(op, args, kwargs, inputs, outputs[0])
        if function.has_mode:
            self.modes.saw(seen)
            self.is_on |= bool(self._scores.open)
        if not self.is_on or any(tensor.is_nested for tensor in inputs):
            return
        if self._is_early and not self._context.running:
            for tracker in self._of_losses:
                tracker.saw(seen)
        if self._scores.open:
            self._scores.saw(seen, compares=function.compares)
        if self.loads.untrained:
            self.loads.saw(seen)

    def backward_begins(self, backward: Backward, loss: Op) -> None:
        if not backward.accumulates:
            return
        frozen = loss.cuts.get(FROZEN, 0)
        self.modes.backward_begins()
        self.saves.backward_begins(loss.upstream, frozen)
        kind = backward.site, backward.loss and len(backward.loss.terms)
        if kind not in self._kinds and len(self._kinds) < _MOST_KINDS:
            self._kinds.add(kind)
            self._awaited[kind] = _RETURNS + 1
            self._backwards_left = _MOST_BACKWARDS
            self._until_step = self._steps() + _STEPS
            self.is_on = self._is_early = True
        if not self.is_on:
            return
        self._scores.close()
        self.loads.backward_begins(loss.upstream | frozen)
        if self._is_early:
            self._backwards_left -= 1
            if kind in self._awaited:
                self._awaited[kind] -= 1
            needs_steps = bool(self._optimizers.by_id) and self._steps() < self._until_step
            has_seen_all = not needs_steps and all(count <= 0 for count in self._awaited.values())
            if has_seen_all or self._backwards_left <= 0:
                self._is_early = False
                self._awaited.clear()
        self.is_on = self._is_early

    def _steps(self) -> int:
        return sum(tracked.steps for tracked in self._optimizers.all())
