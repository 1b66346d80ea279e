"""Whether what `torch.save` is given holds any of the weights that have been trained."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import torch

from graphcheck.agent.record.readers import samples, stacks
from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.readers.values import storage_of
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.op import Mask, union
from graphcheck.agent.record.state.optimizers import OptimizerTable
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import Site
from graphcheck.base.events.evidence import Saved, SavedUntrained, Withdrawn

_SAVES_READ = 8  # of each line
_SAMPLE = 16


@dataclass
class _Content:
    """What is in an object that is saved, apart from an optimizer's state."""

    tensors: list[torch.Tensor] = field(default_factory=list)
    has_empty_entry: bool = False
    has_unknown: bool = False  # an object that may hold anything

    def add(self, value: object, depth: int = 6) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif isinstance(value, torch.nn.Module):
            self.tensors += internals.parameters_in(value)
        elif isinstance(value, dict) and depth:
            self.has_empty_entry |= not dict.__len__(value)
            if not dict.__contains__(value, "param_groups"):
                for member in dict.values(value):
                    self.add(member, depth - 1)
        elif type(value) in (list, tuple) and isinstance(value, list | tuple) and depth and len(value) < 10_000:
            for member in value:
                self.add(member, depth - 1)
        elif not isinstance(value, str | int | float | None):
            self.has_unknown = True


@dataclass(eq=False)
class SavedWeights:
    """Emits `Saved` and `SavedUntrained`."""

    _context: Context
    _sink: Sink
    _tensors: TensorTable
    _optimizers: OptimizerTable

    def __post_init__(self) -> None:
        self._reached: Mask = 0
        self._frozen: Mask = 0
        self._first_values: set[tuple[float, ...]] = set()
        self._saves: Counter[Stack] = Counter()
        self._taken: tuple[int, Site] | None = None  # the clock and the line of the latest `state_dict()`
        self._kept_at = -1  # the clock when trained weights were last saved
        self._reported: list[tuple[int, SavedUntrained]] = []

    def backward_begins(self, reached: Mask, frozen: Mask) -> None:
        if not self._reached and self._context.measures:
            self._first_values = {_sample(parameter) for parameter in self._parameters(reached)}
        self._reached |= reached
        self._frozen |= frozen

    def _parameters(self, mask: Mask) -> list[torch.Tensor]:
        alive = (info() for info in self._tensors.each(mask & self._tensors.parameters))
        return [parameter for parameter in alive if parameter is not None]

    def _trained(self) -> Mask:
        return self._reached & union(tracked.mask for tracked in self._optimizers.all() if tracked.has_stepped)

    def state_taken(self) -> None:
        if self._reached:
            self._taken = self._context.clock, stacks.here()

    def saving(self, value: object) -> None:
        stack = stacks.capture()
        self._saves[stack] += 1
        trained = self._trained()
        if not trained or (self._saves[stack] > _SAVES_READ and not self._reported):
            return
        site = stacks.site_of(stack)
        self._sink.emit(Saved(site=site))
        content = _Content()
        content.add(value)
        holds = self._held(value, content, trained)
        # A library's checkpoint has many small files, and its weights may go through safetensors.
        if holds and not site.library and self._kept_at != self._context.clock and self._saves[stack] <= _SAVES_READ:
            evidence = SavedUntrained(
                site=site,
                holds=holds,
                tensors=len(content.tensors),
                trained=self._tensors.leaves(trained),
                taken_at=self._taken[1] if self._taken else None,
            )
            self._reported.append((self._context.clock, evidence))
            self._sink.emit(evidence)

    def _held(
        self, value: object, content: _Content, trained: Mask
    ) -> Literal["nothing", "an empty entry", "other weights", "first values"] | None:
        """None if it may hold trained weights, or is not meant to, as a file of metrics is not."""
        parameters = self._parameters(trained)
        sizes = {parameter.numel() for parameter in parameters}
        fixed = {id(storage_of(parameter)) for parameter in self._parameters(self._frozen & ~trained)}
        fixed -= {id(None), *(id(storage_of(parameter)) for parameter in parameters)}
        others = [tensor for tensor in content.tensors if id(storage_of(tensor)) not in fixed]
        candidates = [tensor for tensor in others if tensor.numel() in sizes and tensor.is_floating_point()]
        if content.has_unknown or any(map(internals.is_sharded, parameters)):
            return None
        if candidates:
            if self._are_first_values(candidates, parameters):
                return "first values"
            self._note_kept()
            return None
        if self._taken is None or self._taken[0] != self._context.clock:
            return None
        if len(others) < len(content.tensors):
            return "other weights"
        if content.has_empty_entry and not content.tensors:
            return "nothing" if isinstance(value, dict) and not dict.__len__(value) else "an empty entry"
        return None

    def _are_first_values(self, candidates: list[torch.Tensor], parameters: list[torch.Tensor]) -> bool:
        if not self._first_values:
            return False
        outdated = None
        for tensor in candidates:
            sample = _sample(tensor)
            if sample not in self._first_values:
                return False
            if outdated is None:
                outdated = self._first_values - {_sample(parameter) for parameter in parameters}
            if len(set(sample)) > 1 and sample not in outdated:  # the training has not moved it either
                return False
        return any(len(set(_sample(tensor))) > 1 for tensor in candidates)

    def _note_kept(self) -> None:
        """A checkpoint may consist of several files."""
        self._kept_at = self._context.clock
        for clock, evidence in self._reported:
            if clock == self._kept_at:
                self._sink.emit(Withdrawn(evidence))
        self._reported = []


def _sample(tensor: torch.Tensor) -> tuple[float, ...]:
    return tuple(samples.elements(tensor, _SAMPLE))
