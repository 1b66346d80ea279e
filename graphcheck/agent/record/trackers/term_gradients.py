"""Measures the gradient that each term of a loss gives to each parameter.

The gradient of a loss with one term is watched in the real backward. With several, each takes a backward of its own.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from graphcheck.agent.record.rerun.rerun import Refused, Rerun
from graphcheck.agent.record.state.context import Context, RunningBackward
from graphcheck.agent.record.state.graph import KEY, Edge, computing_node, edges_of, inner_edges_of, operands_of
from graphcheck.agent.record.state.op import Mask, union
from graphcheck.agent.record.state.optimizers import OptimizerTable
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.sums import Operand, is_reduction
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.record.trackers.extra_backward import (
    ExtraBackward,
    from_the_loss_down,
    inside_the_engine,
    runs_programs_code,
)
from graphcheck.agent.record.trackers.gradient_trace import GradientTrace
from graphcheck.agent.record.trackers.terms import LossTerms
from graphcheck.agent.torch_api import distributed, internals
from graphcheck.base import debug, torch_messages
from graphcheck.base.events import Backward, Site, TermGradient, TermId, TermsMeasured

_MOST_TERMS = 24
_MOST_LOSSES = 64
# Behind two layers that start at zero, as in a diffusion transformer, gradient first comes in the third step.
_STEPS_BETWEEN = 2
_MOST_WATCHED = 8
_MOST_TRIES = 32
_SECONDS_FOR_A_VOTE = 10.0


@dataclass
class _Progress:
    """How far the measuring of one term has come."""

    step: int = -1  # of the latest try
    tries: int = 0
    measured: int = 0  # the tries in which its gradient got as far as a layer, and did not overflow
    served: Mask = 0  # the parameters that have had gradient from it


class _Plan(NamedTuple):
    """A term that is to be measured."""

    term: TermId
    operands: list[Operand]
    reached: Mask
    progress: _Progress


class _Watch(NamedTuple):
    """The trace that is hooked into a running backward."""

    plan: _Plan
    trace: GradientTrace
    scale: float


@dataclass(eq=False)
class TermMeter:
    """Decides which terms to measure at each backward, and emits `TermsMeasured`."""

    _context: Context
    _sink: Sink
    _tensors: TensorTable
    _optimizers: OptimizerTable
    _terms: LossTerms
    _rerun: Rerun

    def __post_init__(self) -> None:
        self._progress: dict[Site, dict[TermId, _Progress]] = {}
        self._given_up: set[Site] = set()
        self._watches: dict[RunningBackward, _Watch] = {}

    def before(
        self, backward: Backward, outputs: Any, seeds: Any, wanted: Mask, engine: Callable[..., Any]
    ) -> _Watch | None:
        """`wanted` are the leaves that the call differentiates. Pass what this gives to `watch`."""
        wanted &= self._tensors.parameters
        edges = inner_edges_of(outputs)
        if not wanted or len(edges) != len(seeds) or backward.site in self._given_up:
            return None
        if not self._is_due(backward, wanted):
            return None
        groups, sums = self._terms.operands_by_term(edges, backward.site)
        plans = []
        for term, operands in groups.items():
            progress = self._progress[backward.site].setdefault(term, _Progress())
            if reached := wanted & union(map(self._terms.leaves_behind, operands)):
                plans.append(_Plan(term, operands, reached, progress))
        scale = _loss_scale(sums, seeds[0])
        if len(plans) == 1:
            return _Watch(plans[0], GradientTrace(self._tensors), scale)
        step = self._steps_of(wanted)
        due = [plan for plan in plans if _wants_pass(plan.progress, step)]
        if all(plan.progress.measured and not plan.reached & ~plan.progress.served for plan in due):
            due = []
        if due and wanted & self._optimizers.owned():
            self._measure_apart(backward, dict(zip(edges, seeds, strict=True)), due, sums, scale, engine)
        for plan in due:
            plan.progress.step = step
            plan.progress.tries += 1
        return None

    def _is_due(self, backward: Backward, wanted: Mask) -> bool:
        """A quick look, as taking the live loss apart costs more than a small backward."""
        if backward.loss is None or (backward.site not in self._progress and len(self._progress) >= _MOST_LOSSES):
            return False
        known = self._progress.setdefault(backward.site, {})
        terms = [term for term in backward.loss.terms if term.reaches]
        is_single = len({term.id for term in terms}) == 1
        step = self._steps_of(wanted)
        for term in terms:
            progress = known.setdefault(term.id, _Progress())
            if (term.reaches & self._tensors.leaves(wanted)) <= self._tensors.leaves(progress.served):
                continue
            if is_single and progress.step < step and progress.tries < _MOST_WATCHED:
                progress.step = step
                progress.tries += 1
                return True
            if not is_single and _wants_pass(progress, step):
                return True
        return False

    def _steps_of(self, wanted: Mask) -> int:
        steps = [tracked.steps for tracked in self._optimizers.all() if tracked.mask & wanted]
        return max(steps, default=0)

    def watch(self, run: RunningBackward, watch: _Watch | None, roots: list[Any]) -> None:
        """Also for each backward that runs inside `run`."""
        if watch:
            self._watches[run] = watch
        if run in self._watches:
            self._watches[run].trace.follow(roots, self._sink)

    def returned(self, run: RunningBackward, inputs: Any, gradients: Any) -> None:
        """`autograd.grad` runs no node for its inputs."""
        if watch := self._watches.get(run):
            for (node, _), gradient in zip(edges_of(inputs), gradients, strict=True):
                if hasattr(node, "variable"):
                    watch.trace.arrive(node, gradient)

    def after(self, run: RunningBackward, *, completed: bool) -> None:
        if watch := self._watches.pop(run, None):
            measured = self._finish(run.backward, watch.plan, watch.trace, watch.scale)
            if run.stale_saves:
                self._give_up(run.backward, "a tensor that it needs has been overwritten")
            elif watch.trace.has_gaps:
                self._give_up(run.backward, "some of its gradients could not be read")
            elif completed:
                self._sink.emit(TermsMeasured(run.backward, measured))

    def _measure_apart(
        self,
        backward: Backward,
        seeds: dict[Edge, torch.Tensor],
        plans: list[_Plan],
        sums: list[Any],
        scale: float,
        engine: Callable[..., Any],
    ) -> None:
        roots = [node for node, _ in seeds]
        order = from_the_loss_down(roots)
        reruns = self._context.has_checkpoints or any(map(runs_programs_code, order))
        if obstacle := self._obstacle(plans, reruns):
            return self._give_up(backward, obstacle)
        may_communicate = cache(partial(_all_ranks_measure, backward, plans))
        measured: list[TermGradient] = []

        def measure(plan: _Plan) -> None:
            trace = GradientTrace(self._tensors)
            trace.learn_ops(roots)
            extra = ExtraBackward(self._rerun, trace, skips_zeros=not (reruns and internals.is_distributed()))
            term = {operand.edge for operand in plan.operands}
            with ExitStack() as stack:
                if reruns:
                    undone = self._rerun.undone(may_communicate=may_communicate, backward=extra.in_place_of_engine)
                    stack.enter_context(undone)
                    stack.enter_context(internals.without_torch_function())
                extra.run(seeds, order, term, _leading_to(plan.operands, sums, order))
            measured.extend(self._finish(backward, plan, trace, scale))

        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()  # the forward may have run on other streams
        try:
            with internals.without_dispatch_modes():
                for plan in plans:
                    inside_the_engine(engine, partial(measure, plan))
        except Refused as refusal:
            return self._give_up(backward, f"a second backward {refusal}")
        except Exception as error:  # the real backward is about to say what is wrong, if anything is
            debug.swallowed(error, "a term's own backward failed")
            return self._give_up(backward, _failure(error))
        return self._sink.emit(TermsMeasured(backward, tuple(measured)))

    def _obstacle(self, plans: list[_Plan], reruns: bool) -> str | None:
        if not internals.NODES_SHOW_SHAPES:
            return "a backward for each term takes torch 2.5"
        if len(plans) > _MOST_TERMS:
            return f"it has more than {_MOST_TERMS} terms"
        if any(tracked.described.sharded for tracked in self._optimizers.all()):
            return "its parameters are sharded"
        if self._context.has_single_use_hooks:
            return "saved-tensor hooks, or a selective checkpoint, may give each tensor only once"
        if reruns and not self._context.reruns:
            return "it runs code of the script's, which must not run twice while its writes are real"
        return None

    def _give_up(self, backward: Backward, obstacle: str) -> None:
        self._given_up.add(backward.site)
        self._sink.emit(TermsMeasured(backward, (), obstacle))

    def _finish(self, backward: Backward, plan: _Plan, trace: GradientTrace, scale: float) -> tuple[TermGradient, ...]:
        norms, lost = trace.finish(plan.reached, scale)
        if backward.is_scaled and not all(math.isfinite(norm or 0) for norm in norms.values()):
            return ()  # the scaler will skip this step
        plan.progress.measured += trace.met_a_layer or bool(norms)
        plan.progress.served |= union(info.bit for info in self._tensors.each(plan.reached) if info.leaf in norms)
        return (TermGradient(plan.term, self._tensors.leaves(plan.reached), norms, lost),)


def _all_ranks_measure(backward: Backward, plans: list[_Plan]) -> bool:
    """Whether all are about to measure these same terms, so that a collective inside a backward will be answered."""
    if not internals.is_distributed():
        return False
    terms = zlib.crc32(repr([plan.term.name for plan in plans]).encode())
    return bool(distributed.lowest_vote(f"terms/{backward.clock}/{terms}", 1, _SECONDS_FOR_A_VOTE))


def _wants_pass(progress: _Progress, step: int) -> bool:
    """A try that ends before the first layer, as at a weight of zero, costs next to nothing and is repeated."""
    if progress.measured >= 2 or progress.tries >= _MOST_TRIES:
        return False
    return step >= progress.step + (_STEPS_BETWEEN if progress.measured else 1)


def _leading_to(operands: list[Operand], sums: list[Any], order: list[Any]) -> set[Any]:
    """The sums between the loss and a term. Another term may reduce the same tensors, and is left out."""
    term = {operand.edge for operand in operands}
    own: set[Any] = set()
    for operand in operands:
        above = operand.above
        while above and above not in own:
            own |= {above, above.node}
            above = above.above
    candidates = {node for node in sums if node in own or not is_reduction(node.metadata[KEY])}
    leading: set[Any] = set()
    for node in reversed(order):
        if node in candidates and any(edge in term or edge[0] in leading for edge in operands_of(node)):
            leading |= {node, computing_node(node)}
    return leading


def _loss_scale(sums: list[Any], seed: torch.Tensor) -> float:
    """The factor of a GradScaler, which the step takes out again."""
    scaling = next((node for node in sums if node.metadata[KEY].is_scaled), None)
    return 1.0 if scaling is None else float(computing_node(scaling)(torch.ones_like(seed))[0])


def _failure(error: Exception) -> str:
    message = torch_messages.first_line(error)
    if torch_messages.VERSION_ERROR in message:
        return "a tensor that it needs has been overwritten"
    return f"a second backward failed: {message}"
