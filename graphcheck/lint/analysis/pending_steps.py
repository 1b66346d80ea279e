"""What the source says of the training that has not run yet."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable

from graphcheck.base.events import Backward, GraphCut, Optimizer, Site, Span, Step, all_of
from graphcheck.lint.analysis.history import History
from graphcheck.source.branches import Branches
from graphcheck.source.changes import Changes
from graphcheck.source.counter_conditions import LoopAnalysis
from graphcheck.source.holders import Holders
from graphcheck.source.optimizer_uses import OptimizerUses
from graphcheck.source.skipped_updates import SkippedUpdates
from graphcheck.source.step_receivers import are_all_taken
from graphcheck.source.syntax import covers
from graphcheck.source.training_calls import RunFacts, TrainingCalls
from graphcheck.source.unreached import Coverage, Obstacle
from graphcheck.source.weight_updates import ManualUpdates, WeightUpdates

# Each makes its optimizer only once it begins to train, and by no line of the user's.
_TRAINERS = ("lightning.pytorch", "pytorch_lightning", "transformers.trainer")


class PendingSteps:
    """Reads the source to tell which backward calls, steps and updates may still come.

    The budget asks it what is worth waiting for, and a rule asks it before it says "never". It reads lazily.
    """

    def __init__(self, history: History, loaded_files: Callable[[], list[str]] = list) -> None:
        self._history = history
        self._loaded_files = loaded_files
        self._known: tuple[int, Coverage] | None = None
        self._thresholds: tuple[Coverage, list[Span]] | None = None
        self._changes: tuple[object, TrainingCalls, Changes] | None = None
        self._updates: dict[str, ManualUpdates] = {}
        self._stepless: dict[Site, bool] = {}

    def run_facts(self) -> RunFacts:
        names = [*self._history.steps, *(optimizer.name for optimizer in self._history.optimizers)]
        return RunFacts(self._loaded_files(), dict(self._history.frames), names, self.expects_optimizer())

    def _coverage(self) -> Coverage:
        if self._known is None or self._known[0] != len(self._history.frames):
            self._known = len(self._history.frames), Coverage(self.run_facts())
        return self._known[1]

    def next_call(self) -> Span | None:
        """A backward or step that nothing but time keeps from running."""
        ahead = (call.span for call in self._coverage().unreached() if call.why.obstacle is Obstacle.LATER)
        return next(ahead, None)

    def has_unrun_step(self) -> bool:
        coverage = self._coverage()
        return any(coverage.why(call) for call in coverage.calls.leading_to_steps)

    def has_no_step_call(self, optimizer: Optimizer) -> bool:
        """Whether the source shows that no call, run or not, can step this optimizer."""
        created = optimizer.created
        if created is None:
            return False
        calls, changes = self._source(frame.file for frame in created.frames)
        if created not in self._stepless:
            self._stepless[created] = not OptimizerUses(calls, created).may_step()
        if self._stepless[created]:
            return True
        stepped_at = {call.site.span for call in self._history.recent if isinstance(call, Step)}
        return not self._history.steps[optimizer.name] and are_all_taken(calls, changes, stepped_at)

    def later_write(self, path: str) -> Span | None:
        """A line that may write a part of the parameter of this name, once the training has begun."""
        calls, changes = self._source(())
        return WeightUpdates(calls, changes).later_write(Holders(calls.project, [path]), path.rpartition(".")[2])

    def test_that_skips_update(self, unscale: Site, update: Site) -> Span | None:
        calls, changes = self._source(frame.file for frame in (*unscale.frames, *update.frames))
        return SkippedUpdates(calls.project, changes).test_between(unscale, update)

    def is_all_behind_thresholds(self) -> bool:
        """Whether each step call that has not run waits for a count that a fast-forward run can jump to."""
        coverage = self._coverage()
        project = coverage.calls.project
        if self._thresholds is None or self._thresholds[0] is not coverage:
            self._thresholds = coverage, [project.span(test) for test in LoopAnalysis(coverage.calls).thresholds]
        reasons = [why for call in coverage.calls.steps if (why := coverage.why(call))]
        tests = ([node for each in why.conditions for node in project.enclosing(each.span)[-1:]] for why in reasons)
        spans = self._thresholds[1]
        return bool(reasons) and all(
            any(covers(test, span) for test in own for span in spans if span.file == project.span(test).file)
            for own in tests
        )

    def open_test(self, cut: GraphCut, added_at: Site | None) -> Span | None:
        """The test of a branch around the cut, if the training may yet take its other arm."""
        if cut.site is None:
            return None
        seen = set(self._history.frames)
        latest = {(call.site, id(call.loss)): call for call in self._backwards()}
        for call in latest.values():
            sites = [layer.site for layer in call.layers] + [each.site for each in call.cuts]
            for site in filter(None, sites):
                seen.update(site.frames)
        branches = Branches(*self._source(frame.file for frame in cut.site.frames))
        return branches.open_test(cut.site, seen, added_at, is_switch=cut.kind == "no_grad")

    def manual_updates(self, path: str) -> ManualUpdates:
        """What the source does to the network of this name between iterations of the training."""
        calls, changes = self._source(())
        if path not in self._updates:
            self._updates[path] = WeightUpdates(calls, changes).during_training(Holders(calls.project, [path]))
        return self._updates[path]

    def _source(self, files: Iterable[str]) -> tuple[TrainingCalls, Changes]:
        """Under `watch()`, only the files that called a backward or a step are known without being named."""
        coverage = self._coverage()
        more = sorted(set(files).difference(coverage.calls.project.trees))
        if self._changes is None or self._changes[0] != (coverage, more):
            training_names = self.run_facts().training_names()
            calls = (
                TrainingCalls(training_names._replace(files=[*training_names.files, *more])) if more else coverage.calls
            )
            self._changes = (coverage, more), calls, Changes(calls)
            self._updates.clear()
            self._stepless.clear()
        return self._changes[1:]

    def expects_optimizer(self) -> bool:
        return any(name in sys.modules for name in _TRAINERS)

    def lagging(self, steps: int) -> list[Optimizer]:
        """The optimizers with fewer steps than this, except those not meant to step, such as a target network's."""
        behind = self._history.short_of(steps)
        if max(self._history.steps.values(), default=0) < 2:  # too early to tell, and not worth reading the source
            return behind
        return [optimizer for optimizer in behind if self._waits_for_step(optimizer) or self.may_step(optimizer)]

    def may_step(self, optimizer: Optimizer) -> bool:
        history = self._history
        if not history.steps or history.steps[optimizer.name] or optimizer.created is None:
            return True
        coverage = self._coverage()
        if coverage.calls.is_never_stepped(optimizer.created.span) or self.has_no_step_call(optimizer):
            return False
        # One line makes both networks and their optimizers, and one line steps. Then only the run can tell.
        stepping = {call.optimizer for call in history.recent if isinstance(call, Step)}
        has_twin = any(other.created and other.created.span == optimizer.created.span for other in stepping)
        is_target = optimizer.moves_unseen or self._only_gives_values(optimizer)
        if not has_twin or self._waits_for_step(optimizer) or not is_target:
            return True
        pending = (coverage.why(call) for call in coverage.calls.leading_to_steps)
        return any(why and why.obstacle is not Obstacle.UNCALLED for why in pending)

    def is_undecided(self, optimizer: Optimizer, backwards: int) -> bool:
        """Whether it has had gradient and no step, but from too few calls of any line to say that it never steps."""
        calls = Counter(call.site for call in self._backwards() if not call.reaches.isdisjoint(optimizer.parameters))
        return not optimizer.moves_unseen and 0 < max(calls.values(), default=0) < backwards

    def _waits_for_step(self, optimizer: Optimizer) -> bool:
        """A target network may get gradient too, if nobody detached it, but it is moved by hand."""
        return not optimizer.moves_unseen and any(
            not call.reaches.isdisjoint(optimizer.parameters) for call in self._backwards()
        )

    def _only_gives_values(self, optimizer: Optimizer) -> bool:
        off_graph = all_of(leaves for call in self._backwards() for leaves in call.off_graph.values())
        cut = all_of(each.leaves for call in self._backwards() for each in (*call.cuts, *call.conversions))
        return not optimizer.parameters.isdisjoint(off_graph | cut)

    def _backwards(self) -> list[Backward]:
        return [call for call in self._history.recent if isinstance(call, Backward)]
