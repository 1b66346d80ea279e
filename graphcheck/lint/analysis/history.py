"""What ran, how often, and in which order."""

from __future__ import annotations

from collections import Counter, deque
from typing import TypeAlias, TypeVar

from graphcheck.base.events import (
    Backward,
    BackwardEnd,
    Clip,
    Event,
    FailedBackward,
    FreedGraph,
    GradAccumulated,
    GradientAccess,
    Graph,
    InnerCall,
    InternalError,
    Jump,
    NewOptimizer,
    Optimizer,
    RunNote,
    ScalerCall,
    Site,
    Span,
    Step,
    ThreadCrash,
    TorchError,
)
from graphcheck.lint.analysis.counting import Counted, count

Call: TypeAlias = Backward | Step | GradientAccess
_Error = TypeVar("_Error", bound=TorchError)

_TIMELINE_LENGTH = 400
_REPEATS_IN_TIMELINE = 3
_HABITUAL_FAILURES = 3


class History:
    """Counts backward calls and steps, and keeps the first and the latest calls, the notes and the errors."""

    def __init__(self) -> None:
        self.backwards = 0
        self.steps: Counter[str] = Counter()
        self.optimizers: list[Optimizer] = []  # those alive, and the last to die of each name
        self.frames: Counter[Span] = Counter()  # how often each of the user's calls led to a backward or a step
        self.recent: deque[Call] = deque(maxlen=128)
        self.timeline: list[Call] = []
        self.between: list[tuple[int, Clip | ScalerCall]] = []  # for the picture, each with the clock before it
        self._clock = 0
        self.graphs: dict[Site, tuple[Backward, Graph]] = {}
        self.reentrant: set[Site] = set()  # backward calls that cannot take `inputs=`
        self.remarks: list[str] = []
        self.internal_error: str | None = None
        self.has_jumped = False
        self.failures_in_a_row = 0  # with no backward that ran to its end in between
        self.thread_crash = ""
        self.torch_error: TorchError | None = None
        self.failed_backwards: dict[tuple[Site, str], Counted[FailedBackward]] = {}
        self._repeats: Counter[object] = Counter()

    def observe(self, event: Event) -> None:
        match event:
            case GradAccumulated():
                pass
            case Backward():
                self._clock = event.clock
                self._count_frames(event.site)
                self._add(event, event.site)
            case BackwardEnd():
                self._backward_ended(event)
            case Step():
                self._clock = event.clock
                self._count_frames(event.site)
                if not event.skipped:
                    self.steps[event.optimizer.name] += 1
                    self._add(event, (event.site, event.optimizer.name))
            case GradientAccess():
                if event.action in ("clear", "assign", "edit"):
                    self._add(event, (event.site, event.action))
            case InnerCall():
                self._count_frames(event.site)
            case Clip() | ScalerCall(method="unscale_" | "update") if self._is_new((event.site, type(event))):
                self.between.append((self._clock, event))
            case ScalerCall(method="step"):  # the line has run, also if the scaler skips the step
                self.frames.update(frame for frame in event.site.frames if frame not in self.frames)
            case Jump():  # the timeline should have whole iterations of what follows
                self._repeats.clear()
                self.has_jumped = True
            case NewOptimizer(optimizer):
                dead = {other.name: other for other in self.optimizers if not other.alive}
                self.optimizers = [o for o in self.optimizers if o.alive or dead[o.name] is o] + [optimizer]
            case ThreadCrash(text):
                self.thread_crash = self.thread_crash or text
            case RunNote(text) if text not in self.remarks:
                self.remarks.append(text)
            case InternalError(text):
                self.internal_error = self.internal_error or text
            case FailedBackward():
                self.torch_error = event
                count(self.failed_backwards, (event.site, event.kind), event)
            case FreedGraph():  # `Lifetimes` keeps each of these
                pass
            case _ if isinstance(event, TorchError):
                self.torch_error = event

    def _backward_ended(self, end: BackwardEnd) -> None:
        self.backwards += end.completed or bool(end.stale_reads)
        self.failures_in_a_row = 0 if end.completed else self.failures_in_a_row + 1
        if end.has_nested:
            self.reentrant.add(end.backward.site)
        if end.graph:
            known = self.graphs.get(end.backward.site)
            if known is None or (end.graph.shows_fault and not known[1].shows_fault):
                self.graphs[end.backward.site] = end.backward, end.graph

    def last_torch_error(self, kind: type[_Error]) -> _Error | None:
        return self.torch_error if isinstance(self.torch_error, kind) else None

    @property
    def has_torch_error(self) -> bool:
        return self.torch_error is not None

    def is_fatal(self, message: str) -> bool:
        """Whether an error stops the training though it does not end the process."""
        always_fails = not self.backwards and self.failures_in_a_row >= _HABITUAL_FAILURES
        failure = self.last_torch_error(FailedBackward)
        if failure and failure.is_out_of_memory:  # a search for the largest batch begins so
            always_fails = False
        return always_fails or message in self.thread_crash

    def short_of(self, steps: int) -> list[Optimizer]:
        """The optimizers that are alive, and have stepped fewer times than this.

        A line whose optimizers die without a step makes templates, as for the inner loop of meta-learning.
        """
        behind = [o for o in self.optimizers if not o.auxiliary and self.steps[o.name] < steps]
        templates = {o.created for o in behind if not o.alive and not self.steps[o.name]} - {None}
        return [o for o in behind if o.alive and o.created not in templates]

    def _count_frames(self, site: Site) -> None:
        for frame in site.frames:
            self.frames[frame] += 1

    def _add(self, call: Call, kind: object) -> None:
        self.recent.append(call)
        if self._is_new(kind):
            self.timeline.append(call)

    def _is_new(self, kind: object) -> bool:
        """Counts it, if the timeline has room for one more of its kind."""
        is_new = len(self.timeline) < _TIMELINE_LENGTH and self._repeats[kind] < _REPEATS_IN_TIMELINE
        if is_new:
            self._repeats[kind] += 1
        return is_new
