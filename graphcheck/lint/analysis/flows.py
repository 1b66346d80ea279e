"""The facts behind the gradient map: which losses the steps applied, the parameters, and what was measured."""

from __future__ import annotations

from typing import NamedTuple

from graphcheck.base.events import Backward, Leaves, Optimizer, ParameterInfo, ParameterList, Site
from graphcheck.lint.analysis.grad_history import GradHistory
from graphcheck.lint.analysis.losses import Losses
from graphcheck.lint.analysis.measured_terms import MeasuredTerm, MeasuredTerms


class Application(NamedTuple):
    """An optimizer's steps have applied gradient from this kind of backward to these parameters."""

    optimizer: Optimizer
    backward: Backward | None  # None: the program or a library set `.grad`, from no known backward
    leaves: Leaves
    is_by_hand: bool = False


class GradientFlow(NamedTuple):
    """The data of the gradient map: which backward calls fed which optimizers and parameters.

    The map goes by names, so the data of several runs may simply be put together.
    """

    optimizers: tuple[Optimizer, ...] = ()
    applications: tuple[Application, ...] = ()
    backwards: tuple[Backward, ...] = ()  # the latest of each kind, applied or not
    members: tuple[ParameterInfo, ...] = ()
    measured: tuple[MeasuredTerm, ...] = ()
    obstacles: tuple[tuple[Site, str], ...] = ()  # why a backward's terms were not measured

    def joined(self, later: GradientFlow) -> GradientFlow:
        return GradientFlow(
            self.optimizers + later.optimizers,
            self.applications + later.applications,
            self.backwards + later.backwards,
            self.members + later.members,
            self.measured + later.measured,
            self.obstacles + later.obstacles,
        )


class GradientFlows:
    """Collects the parameters, and builds the run's `GradientFlow`."""

    def __init__(self) -> None:
        self._members: dict[str, ParameterInfo] = {}

    def observe(self, event: ParameterList) -> None:
        # A GAN freezes each network in turn, which makes neither a frozen one.
        members = {}
        for member in event.members:
            known = self._members.get(member.name)
            if known is None or not known.is_trainable:
                members[member.name] = member
        self._members.update(members)

    def flow(self, grad_history: GradHistory, losses: Losses, measured: MeasuredTerms) -> GradientFlow:
        applications: list[Application] = []
        for optimizer, optimizer_history in grad_history.optimizer_histories.items():
            for call, leaves in optimizer_history.applied.values():
                applications.append(Application(optimizer, call, frozenset(leaves)))
            for call, leaves in optimizer_history.applied_by_hand.values():
                applications.append(Application(optimizer, call, frozenset(leaves), is_by_hand=True))
            known = (*optimizer_history.applied.values(), *optimizer_history.applied_by_hand.values())
            unexplained = optimizer_history.fed_by.get(None, set()).difference(*(leaves for _, leaves in known))
            # A shard has the name of the whole parameter that the graph leads to.
            names = {leaf.name for _, leaves in known for leaf in leaves if leaf.name} if optimizer.sharded else ()
            if by_hand := [leaf for leaf in unexplained if leaf.name not in names]:
                applications.append(Application(optimizer, None, frozenset(by_hand), is_by_hand=True))
        return GradientFlow(
            tuple(row.optimizer for row in grad_history.training()),
            tuple(applications),
            tuple(dict.fromkeys(seen.latest for seen in losses.sums.values())),
            tuple(self._members.values()),
            tuple(measured.terms.values()),
            tuple(measured.obstacles.items()),
        )
