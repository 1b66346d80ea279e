"""Tells a validation in train mode from the other forwards that run in that mode without gradients."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from graphcheck.agent.record.readers import running_modules, samples, stacks
from graphcheck.agent.record.readers.running_modules import ModuleCall
from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.state.op import CutKey
from graphcheck.agent.record.state.seen_op import SeenOp
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.base.events import Site
from graphcheck.base.events.evidence import ScoredInTrainMode, Withdrawn

_SPREADS = ("var", "std", "var_mean", "std_mean")


@dataclass(eq=False)
class _Stretch:
    """The forwards from one line since the last backward. Their results all carry one cut."""

    counted_by: object  # the first op with a mode
    layer: str
    site: Site
    undone: tuple[Stack, Stack] | None
    is_new_shape: bool
    batches: set[tuple[float, ...]] = field(default_factory=set)
    difference: int | None = None  # the id of the latest result of a prediction minus a target
    scored: Site | None = None
    emitted: ScoredInTrainMode | None = None
    is_refuted: bool = False


@dataclass(eq=False)
class TrainModeScores:
    """Emits `ScoredInTrainMode`.

    A teacher's or a rollout's results go on into a graph, samples are compared with no target, and Monte Carlo dropout
    runs one batch again and again. A validation does none of these.
    """

    _sink: Sink
    _tensors: TensorTable

    def __post_init__(self) -> None:
        self.open: dict[CutKey, _Stretch] = {}

    def close(self) -> None:
        self.open.clear()

    def forward(
        self, seen: SeenOp, calls: list[ModuleCall], undone: tuple[Stack, Stack] | None, *, is_new_shape: bool
    ) -> None:
        cuts = [key for key in self._cuts_of(seen.result) if key[0] == "no_grad"]
        if not cuts:
            return
        layer = calls[0].module
        counted_by = id(layer), seen.stack
        stretch = self.open.get(cuts[-1])
        if stretch is None:
            stretch = _Stretch(counted_by, type(layer).__name__, seen.site, undone, is_new_shape)
            self.open[cuts[-1]] = stretch
        if stretch.counted_by != counted_by or stretch.is_refuted:
            return
        batch = tuple(value for given in calls[-1].inputs[:2] for value in samples.elements(given, 128))
        if not batch or batch in stretch.batches:
            self._refute(stretch)
        stretch.batches.add(batch)

    def _cuts_of(self, tensor: torch.Tensor) -> list[CutKey]:
        info = self._tensors.by_id.get(id(tensor))
        return [] if info is None else list(info.cuts)

    def saw(self, seen: SeenOp, *, compares: bool) -> None:
        for tensor in seen.inputs:
            for key in self._cuts_of(tensor):
                stretch = self.open.get(key)
                if stretch is None or stretch.is_refuted:
                    continue
                if seen.has_graph or seen.op.name in _SPREADS:
                    self._refute(stretch)
                elif self._is_score(seen, stretch, compares=compares):
                    stretch.scored = stretch.scored or seen.site
                    self._emit(stretch)

    def _is_score(self, seen: SeenOp, stretch: _Stretch, *, compares: bool) -> bool:
        name = seen.op.name
        if name in ("pow", "square", "abs"):
            return id(seen.inputs[0]) == stretch.difference
        stretch.difference = None
        if len(seen.inputs) < 2 or sum(bool(self._cuts_of(each)) for each in seen.inputs[:2]) != 1:
            return False
        if compares or name == "nll_loss":
            return seen.result.ndim == 0
        is_pairing = seen.inputs[0].numel() == seen.inputs[1].numel() > 1
        if name == "sub" and is_pairing and not running_modules.calls(most=1):
            stretch.difference = id(seen.result)
        return name in ("eq", "__eq__") and is_pairing

    def _emit(self, stretch: _Stretch) -> None:
        # One batch of the usual shape may be the training batch, which is measured again after its step.
        is_other_data = stretch.is_new_shape or len(stretch.batches) > 1
        if stretch.emitted or stretch.scored is None or not (stretch.undone or is_other_data):
            return
        undone = None
        if stretch.undone:
            evaluation, training = (stacks.resolve(stack) or stacks.UNKNOWN for stack in stretch.undone)
            undone = evaluation, training
        stretch.emitted = ScoredInTrainMode(
            site=stretch.site, layer=stretch.layer, scored=stretch.scored, undone=undone
        )
        self._sink.emit(stretch.emitted)

    def _refute(self, stretch: _Stretch) -> None:
        stretch.is_refuted = True
        if stretch.emitted:
            self._sink.emit(Withdrawn(stretch.emitted))
