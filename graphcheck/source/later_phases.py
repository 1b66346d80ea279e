"""Whether a program that was stopped after its first steps has later phases, as far as its source tells."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from itertools import pairwise

from graphcheck.base.events import Site, Span
from graphcheck.source.counter_conditions import LoopAnalysis, Purpose, remainder_in
from graphcheck.source.counting_up import counts_up, is_below
from graphcheck.source.project import Function, last_name, own_nodes
from graphcheck.source.training_calls import RunFacts
from graphcheck.source.unreached import Coverage


class LaterPhases:
    """Decides from the source whether a fast-forward run could reach training, or a use of the model, that is new.

    A second run costs as much as the first, so the parent asks before it makes one.
    """

    def __init__(self, run_facts: RunFacts) -> None:
        self._run_facts = run_facts
        self._coverage = Coverage(run_facts)
        self._calls = self._coverage.calls
        self._project = self._calls.project
        self._loop_analysis = LoopAnalysis(self._calls)

    def has_later_phase(self, sites: Iterable[Site], steps: int, *, is_called_in_loop: bool) -> bool:
        """`sites` have trained, each at least `steps` times."""
        can_jump = is_called_in_loop
        for site in sites:
            if site.library and self._run_facts.has_trainer:
                return True
            loops = self._loops_around(site)
            can_jump |= bool(loops)
            if any(not self._has_restarted(outer, inner, site) for (outer, _), (inner, _) in pairwise(loops)):
                return True
            if loops and self._has_sequel(site, *loops[-1]):
                return True
        return can_jump and self.has_pending_condition(steps)

    def are_likely(self, steps: int) -> bool:
        """With no run to go by, as if each call in the source that may train had run."""
        sites = (Site((self._project.span(call),)) for call in self._calls.leading)
        return self.has_later_phase(sites, steps, is_called_in_loop=False)

    def has_pending_condition(self, steps: int) -> bool:
        """Whether some condition may yet change the training."""
        return any(
            self._may_still_flip(condition, purpose, steps)
            for condition, purpose in self._loop_analysis.conditions.items()
        )

    def _loops_around(self, site: Site) -> list[tuple[ast.stmt, Span]]:
        """Outermost first, each with the frame that is in it."""
        nodes = ((node, frame) for frame in reversed(site.frames) for node in self._project.enclosing(frame))
        return [
            (node, frame) for node, frame in nodes if isinstance(node, ast.stmt) and node in self._loop_analysis.loops
        ]

    def _has_restarted(self, outer: ast.stmt, inner: ast.stmt, site: Site) -> bool:
        """Whether the first run saw the inner loop end and begin again."""
        runs = self._coverage.runs
        on_the_way = {node for frame in site.frames for node in self._project.enclosing(frame)}
        beside = (node for node in own_nodes(outer) if isinstance(node, ast.Call) and node not in on_the_way)
        outside = (call for call in beside if inner not in self._project.ancestors(call))
        if any(runs(call) > 1 for call in outside):
            return True
        length = _literal_length(inner.iter) if isinstance(inner, ast.For) else None
        return length is not None and self._run_facts.frames.get(site.span, 0) > length

    def _has_sequel(self, site: Site, loop: ast.stmt, frame: Span) -> bool:
        frames = (self._project.span(loop), *site.frames[site.frames.index(frame) + 1 :])
        if self._loop_analysis.model_uses.last_after(frames):
            return True
        return not all(map(self._coverage.ran, self._calls.training_after(frames)))

    def _may_still_flip(self, condition: ast.expr, purpose: Purpose, steps: int) -> bool:
        around = list(self._project.ancestors(condition))
        can_repeat = any(isinstance(node, Function | ast.For | ast.While) for node in around)
        if purpose is Purpose.END or not can_repeat or not self._loop_analysis.is_movable(condition):
            return False
        remainder = remainder_in(condition) if isinstance(condition, ast.Compare) else condition
        if isinstance(remainder, ast.BinOp):
            branches = (each for each in self._loop_analysis.guarded_by(condition) if each not in around)
            guarded = [each for each in branches if self._calls.may_train(each)]
            calls = (node for each in guarded for node in ast.walk(each) if node in self._calls.leading)
            has_shown_all = guarded and all(self._coverage.runs(call) > 1 for call in calls)
            return not has_shown_all and not is_below(remainder.right, steps)
        match condition:
            case ast.Compare(left=count, comparators=[limit]) if counts_up(self._project, count):
                return not is_below(limit, min(steps - 1, 2))  # a count of epochs is left to the loops' nesting
        return True


def _literal_length(items: ast.expr) -> int | None:
    match items:
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            return len(parts)
        case ast.Call(func=callee, args=[ast.Constant(value=int(length))]) if last_name(callee) == "range":
            return length
    return None
