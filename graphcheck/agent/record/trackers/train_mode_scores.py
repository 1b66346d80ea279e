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
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import Site
from graphcheck.base.events.evidence import ScoredInTrainMode, Withdrawn

_SPREADS = ("var", "std", "var_mean", "std_mean")


@dataclass(eq=False)
class _Forwards:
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
        self.open: dict[CutKey, _Forwards] = {}

    def close(self) -> None:
        self.open.clear()

    def forward(
        self, seen: SeenOp, calls: list[ModuleCall], undone: tuple[Stack, Stack] | None, *, is_new_shape: bool
    ) -> None:
        cuts = [key for key in self._cuts_of(seen.result) if key[0] == "no_grad"]
        if not cuts or not internals.MODES_SEE_INDEXING:  # or `labels[mask]` would hide that they go into a graph
            return
        layer = calls[0].module
        counted_by = id(layer), seen.stack
        forwards = self.open.get(cuts[-1])
        if forwards is None:
            forwards = _Forwards(counted_by, type(layer).__name__, seen.site, undone, is_new_shape)
            self.open[cuts[-1]] = forwards
        if forwards.counted_by != counted_by or forwards.is_refuted:
            return
        batch = tuple(value for given in calls[-1].inputs[:2] for value in samples.elements(given, 128))
        if not batch or batch in forwards.batches:
            self._refute(forwards)
        forwards.batches.add(batch)

    def _cuts_of(self, tensor: torch.Tensor) -> list[CutKey]:
        info = self._tensors.by_id.get(id(tensor))
        return [] if info is None else list(info.cuts)

    def saw(self, seen: SeenOp, *, compares: bool) -> None:
        for tensor in seen.inputs:
            for key in self._cuts_of(tensor):
                forwards = self.open.get(key)
                if forwards is None or forwards.is_refuted:
                    continue
                if seen.has_graph or seen.op.name in _SPREADS:
                    self._refute(forwards)
                elif self._is_score(seen, forwards, compares=compares):
                    forwards.scored = forwards.scored or seen.site
                    self._emit(forwards)

    def _is_score(self, seen: SeenOp, forwards: _Forwards, *, compares: bool) -> bool:
        name = seen.op.name
        if name in ("pow", "square", "abs"):
            return id(seen.inputs[0]) == forwards.difference
        forwards.difference = None
        if len(seen.inputs) < 2 or sum(bool(self._cuts_of(each)) for each in seen.inputs[:2]) != 1:
            return False
        if compares or name == "nll_loss":
            return seen.result.ndim == 0
        is_pairing = seen.inputs[0].numel() == seen.inputs[1].numel() > 1
        if name == "sub" and is_pairing and not running_modules.calls(most=1):
            forwards.difference = id(seen.result)
        return name in ("eq", "__eq__") and is_pairing

    def _emit(self, forwards: _Forwards) -> None:
        # One batch of the usual shape may be the training batch, which is measured again after its step.
        is_other_data = forwards.is_new_shape or len(forwards.batches) > 1
        if forwards.emitted or forwards.scored is None or not (forwards.undone or is_other_data):
            return
        undone = None
        if forwards.undone:
            evaluation, training = (stacks.site_of(stack) for stack in forwards.undone)
            undone = evaluation, training
        forwards.emitted = ScoredInTrainMode(
            site=forwards.site, layer=forwards.layer, scored=forwards.scored, undone=undone
        )
        self._sink.emit(forwards.emitted)

    def _refute(self, forwards: _Forwards) -> None:
        forwards.is_refuted = True
        if forwards.emitted:
            self._sink.emit(Withdrawn(forwards.emitted))
