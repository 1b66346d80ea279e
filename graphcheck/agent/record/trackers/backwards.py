"""Describes a backward call as it begins: what it reaches, through which layers, and past which cuts."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from graphcheck.agent.record.readers import stacks, values
from graphcheck.agent.record.state import sums
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.graph import KEY, Edge, walk
from graphcheck.agent.record.state.op import FROZEN, Mask, Op, union
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.record.trackers.dependencies import Dependencies
from graphcheck.agent.record.trackers.names import NameFinder
from graphcheck.agent.record.trackers.non_finite_values import NonFiniteValues
from graphcheck.agent.record.trackers.terms import LossTerms
from graphcheck.agent.torch_api.internals import sequence_number_of
from graphcheck.base.events import Backward, Layer, Leaf, Scope, Site

_SITES_WITH_SCOPES = 64


@dataclass(eq=False)
class Backwards:
    """Builds the `Backward` event, from what the other trackers know of the loss."""

    _context: Context
    _tensors: TensorTable
    _names: NameFinder
    _dependencies: Dependencies
    _terms: LossTerms
    _non_finite_values: NonFiniteValues

    def __post_init__(self) -> None:
        self._layers: dict[tuple[Site, Mask], tuple[Layer, ...]] = {}
        self._walks: Counter[tuple[Site, Mask]] = Counter()
        self._scopes: dict[Site, tuple[Scope, ...]] = {}

    def describe(
        self,
        outputs: Any,
        edges: list[Edge],
        loss: Op,
        wanted: Op | None,
        accumulates: bool,
        retains: bool,
        creates_graph: bool,
    ) -> Backward:
        tensors = self._tensors
        roots = [node for node, _ in edges]
        site = stacks.here()
        self._names.name_new(loss.upstream | union((*loss.cuts.values(), *self._dependencies.conversions.values())))
        if site not in self._scopes and len(self._scopes) < _SITES_WITH_SCOPES:
            self._scopes[site] = self._names.scopes()
        self._context.clock += 1
        losses = [output for output in outputs if isinstance(output, torch.Tensor)]
        is_read = self._context.locates_non_finite or torch.is_anomaly_enabled()
        is_finite = not is_read or not any(map(values.is_non_finite, losses))
        multiples = list(sums.multiples(roots[0])) if len(roots) == 1 else []
        repeats = None
        if multiples and accumulates:
            repeats = multiples[-1].differentiated
            multiples[-1].differentiated = self._context.clock, site
        return Backward(
            clock=self._context.clock,
            site=site,
            accumulates=accumulates,
            retains=retains,
            creates_graph=creates_graph,
            inputs=tensors.leaves(wanted.upstream) if wanted else None,
            loss_is_finite=is_finite,
            is_from_scalars=all(each.numel() == 1 for each in losses),
            first_non_finite=None if is_finite else self._non_finite_values.origin_of(outputs),
            loss=self._terms.describe(site, edges, loss, accumulates),
            is_scaled=any(op.is_scaled for op in multiples),
            repeats=repeats,
            divisor=sums.divisor_of(roots[0], multiples) if len(multiples) > 1 else 1,
            built=max((op.clock for root in roots if (op := root.metadata.get(KEY))), default=self._context.clock - 1),
            reaches=tensors.leaves(loss.upstream),
            nearest=tensors.leaves(loss.uses or loss.nearest),
            layers=self._layers_at(site, loss.upstream & tensors.parameters, roots),
            cuts=self._dependencies.describe(loss.cuts),
            conversions=self._dependencies.describe(self._dependencies.conversions),
            switched=self._switched_since_forward(loss),
            forwarded=tensors.leaves(self._dependencies.take_forwarded()),
            off_graph=self._dependencies.take_off_graph(),
            scopes=self._scopes.get(site, ()),
        )

    def _switched_since_forward(self, loss: Op) -> dict[Leaf, Site | None]:
        """The parameters whose `requires_grad` is no longer what the forward saw, each with the line that set it."""
        tensors = self._tensors
        only_frozen = loss.cuts.get(FROZEN, 0) & ~loss.upstream
        switched = {}
        for info in tensors.each((loss.upstream | only_frozen) & tensors.parameters & tensors.flagged):
            tensor = info()
            was_frozen = bool(info.bit & only_frozen)
            if tensor is not None and info.flag_set is not None and tensor.requires_grad == was_frozen:
                switched[info.leaf] = stacks.resolve(info.flag_set)
        return switched

    def _layers_at(self, site: Site, parameters: Mask, roots: list[Any]) -> tuple[Layer, ...]:
        """Walks the graph, but only twice for each line and set of parameters: the second may reach into the first."""
        if self._walks[site, parameters] < 2:
            if len(self._layers) > 256:
                self._layers.clear()
                self._walks.clear()
            self._walks[site, parameters] += 1
            tensors = self._tensors
            bits = {info.leaf: info.bit for info in tensors.each(parameters)}
            ops = {op: sequence_number_of(node) for node in walk(roots) if (op := node.metadata.get(KEY)) and op.uses}
            distinct = {(op.stack, op.uses, op.behind, op.nearest): op for op in sorted(ops, key=ops.__getitem__)}
            self._layers[site, parameters] = tuple(
                Layer(stacks.resolve(op.stack), op.clock, tensors.leaves(op.uses), op.behind, op.nearest, bits)
                for op in distinct.values()
            )
        return self._layers[site, parameters]
