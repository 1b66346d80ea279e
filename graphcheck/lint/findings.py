"""The data that every report is written from: a `Finding` of a rule, and the `Result` of a whole check."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Literal, NamedTuple

from graphcheck.base.events import Backward, Clip, Graph, Leaves, ScalerCall, Site, Span
from graphcheck.lint.analysis.flows import GradientFlow
from graphcheck.lint.analysis.grad_history import Training
from graphcheck.lint.analysis.history import Call
from graphcheck.lint.analysis.model_tests import ModelCoverage
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.lint.analysis.rank_log import RankLog
from graphcheck.lint.analysis.remedies import Advice
from graphcheck.lint.analysis.vitals import Vitals
from graphcheck.source import files
from graphcheck.source.training_calls import RunFacts
from graphcheck.source.unreached import Coverage, Unreached

Severity = Literal["error", "warning", "note"]


class Ending(Enum):
    """How the checked code ended."""

    STILL_RUNNING = auto()
    FINISHED = auto()
    STEPS_TAKEN = auto()
    FAIL_FAST = auto()
    INTERRUPTED = auto()
    TIMEOUT = auto()
    CRASHED = auto()
    POST_MORTEM = auto()  # nothing was watched: the findings are from what an error left behind


class Label(NamedTuple):
    """Words that a report pins to a stretch of source."""

    span: Span
    text: str
    primary: bool = False
    number: int | None = None  # its place in the order of events

    @property
    def caption(self) -> str:
        return f"{self.number}. {self.text}" if self.number else self.text


class DiffLine(NamedTuple):
    """One line of an edit, as a terminal shows it."""

    sign: Literal["+", "-", " "]
    file: str
    line: int | None  # None for an added line
    text: str
    position: files.Position  # as the user finds it, in the old or the new version

    @property
    def number(self) -> str:
        return str(self.position.line) if self.line else ""


@dataclass(frozen=True)
class Fix:
    """One piece of advice in a finding. The fields that `repr` shows are public."""

    kind: str  # a short name for programs to match; reuse one of another rule's where it fits
    summary: str
    diff: str | None = None  # an untested edit, for `patch -p0`
    lines: tuple[DiffLine, ...] = field(default=(), repr=False)  # of that edit, for a terminal


@dataclass(frozen=True)
class Tensor:
    """A tensor that a finding is about. Only an overwritten one has the last four fields."""

    name: str | None
    shape: tuple[int, ...]
    op: str | None = None
    saved_at: Span | None = None
    saved_version: int | None = None
    version: int | None = None


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One problem that a rule reports: its cause, the call that it hurts, and what to do about it.

    The fields that `repr` shows are public, and are those of the JSON report.
    """

    rule: str
    severity: Severity
    message: str
    blame: Span  # the cause
    use: Span | None = None  # the call that it hurts
    count: int = 1
    silent: bool = True  # PyTorch would not have raised
    optimizer: str | None = None
    retained_at: Span | None = None
    tensors: tuple[Tensor, ...] = ()
    fixes: tuple[Fix, ...] = ()
    ranks: tuple[int, ...] = ()
    phase: Span | None = None  # the condition or the loop that a fast-forward run jumped to reach it

    # Where the blamed line does its harm, if that is another. A comment may stand on either; a baseline notes this.
    takes_effect_at: Span | None = field(default=None, repr=False)
    labels: tuple[Label, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)
    raised: str | None = field(default=None, repr=False)  # words from the error that PyTorch raises for it
    ends_run: bool = field(default=False, repr=False)  # by a hang, or by an error that differs with the backend
    only_if_fatal: bool = field(default=False, repr=False)  # a program may provoke that error, and catch it
    may_be_of_imitation: bool = field(default=False, repr=False)  # a real device, or real weights, may not raise it
    only_if_finished: bool = field(default=False, repr=False)  # what it misses may yet come
    holds_for_any_values: bool = field(default=False, repr=False)  # though its rule judges values
    doubt: str | None = field(default=None, repr=False)  # the code that may yet refute it, which makes it a note
    if_finished: Finding | None = field(default=None, repr=False)  # for such a note, once that code can no longer run
    leaves: Leaves = field(default=frozenset(), repr=False)  # the parameters that it is about
    sites: tuple[Site | None, Site | None] = field(default=(None, None), repr=False)  # behind blame and use
    conflicts: tuple[Conflict, ...] = field(default=(), repr=False)
    subject: object = field(default=None, repr=False, compare=False)  # the fact behind it, for a repair
    advice: Advice | None = field(default=None, repr=False)  # with conflicts: what `fixes` puts in words

    @property
    def identity(self) -> object:
        """The same for the same fault, in whichever process or run it was seen."""
        return self.rule, self.severity, self.blame, self.use, self.optimizer, self.sites

    @property
    def place_key(self) -> object:
        """As `identity`, but without names, which may differ between the windows of a monitor."""
        return self.rule, self.fails, self.blame, self.use

    @property
    def message_key(self) -> object:
        """The same in two versions of a program, in which lines have moved."""
        return self.rule, self.optimizer, re.sub(r"\d", "", self.message)

    @property
    def source_key(self) -> object:
        """As `message_key`, but it tells apart the lines that one message would fit. It reads the current source."""
        spans = [span for span in (self.blame, self.use) if span]
        return self.rule, *(files.line(span.file, span.line).strip().partition("(")[0] for span in spans)

    @property
    def fails(self) -> bool:
        return self.severity != "note"

    @property
    def has_diff(self) -> bool:
        return any(fix.diff for fix in self.fixes)

    def as_note(self, reason: str) -> Finding:
        """The same finding where it may not hold, so that it no longer fails a run."""
        return replace(self, severity="note", notes=(*self.notes, reason))

    def explains(self, error_text: str) -> bool:
        """Whether it is about the error with this text."""
        return self.ends_run or bool(self.raised and self.raised in error_text)


def by_cause(found: Iterable[Finding]) -> list[list[Finding]]:
    """Those of one cause are shown together, and count as one."""
    causes: dict[object, list[Finding]] = {}
    for finding in found:
        causes.setdefault((finding.rule, finding.blame, finding.optimizer, finding.severity), []).append(finding)
    return list(causes.values())


class Placeholder(NamedTuple):
    """A line at which `--no-weights` made up a value that may have decided a branch of the script."""

    span: Span
    may_mislead: bool  # it may have kept a branch of the user's from running


class Overfit(NamedTuple):
    """What became of the loss when the first batch was repeated."""

    first: float | None
    last: float | None
    steps: int
    fits: bool | None  # None where the test does not apply, or could not decide
    words: str


@dataclass(frozen=True)
class FastForward:
    """How far the fast-forward run has got, and which later phases of the training it has reached."""

    phases: tuple[Span, ...] = ()  # the conditions that it made true or false, and the loops that it went beyond
    iterations: int = 0
    goal: Span | None = None  # of the last jump
    is_complete: bool = False
    obstacle: str | None = None  # why it gave up, where the script is not at fault
    withdrawn: frozenset[object] = frozenset()  # the identities of findings that it made at first, and then refuted
    first_steps: dict[str, int] = field(default_factory=dict)  # of the run before it
    first_backwards: int = 0


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of a check: its findings, how much it saw and how it ended. Every report is written from one."""

    findings: tuple[Finding, ...] = ()
    backwards: int = 0
    steps: dict[str, int] = field(default_factory=dict)
    subject: str = "script"  # or the notebook, the block, the cell, the test
    ending: Ending = Ending.FINISHED
    detail: str | None = None  # of a crash or a timeout, in words that follow the subject
    crash: str = ""  # the error that ended it, and those that led to that
    crashed_at: Span | None = None  # the innermost line of the user's
    ran_on_cpu: bool = False  # though it asked for CUDA
    placeholders: frozenset[Placeholder] = frozenset()
    not_sent: tuple[str, ...] = ()  # the requests and connections that were refused
    suppressed: tuple[Finding, ...] = ()
    lagging: tuple[str, ...] = ()  # optimizers that fell short of the steps asked for
    unreached: tuple[Unreached, ...] = ()
    must_reach_all: bool = False  # --strict
    unjudged: tuple[str, ...] = ()  # rules that need more steps than were taken
    fast_forward: FastForward | None = None
    misses_phases: bool = False  # a fast-forward run did not reach them all, or reached none
    all_backwards: int | None = None  # under a monitor, which checks only some
    remarks: tuple[str, ...] = ()
    internal_error: str | None = None  # a failure of graphcheck's own
    training: tuple[Training, ...] = ()
    models: tuple[ModelCoverage, ...] = ()  # which were tested by experiment, and which could not be
    flow: GradientFlow = field(default_factory=GradientFlow)
    vitals: Vitals = field(default_factory=Vitals)
    overfit: Overfit | None = None
    timeline: tuple[Call, ...] = ()  # the first calls of each kind, in order
    between: tuple[tuple[int, Clip | ScalerCall], ...] = ()  # more calls for the picture, with the clock before each
    clock: int = 0  # how many backward calls and steps had ended in the run that the timeline is of
    run_facts: RunFacts = field(default_factory=RunFacts)
    reentrant: frozenset[Site] = frozenset()  # backward calls that cannot take `inputs=`
    graphs: tuple[tuple[Backward, Graph], ...] = ()
    rank_log: RankLog | None = None  # of one of several ranks, until it has been compared with another

    @property
    def status(self) -> int:
        if any(finding.fails for finding in self.findings):
            return 1
        return 2 if self.is_unchecked or (self.must_reach_all and self.unreached) else 0

    @property
    def torch_steps(self) -> dict[str, int]:
        """Without those of foreign optimizers, which experiments and jumps do not see."""
        foreign = {row.optimizer.name for row in self.training if row.optimizer.is_foreign}
        return {name: count for name, count in self.steps.items() if name not in foreign}

    @property
    def is_of_whole_program(self) -> bool:
        return self.subject in ("script", "notebook")

    @property
    def is_unchecked(self) -> bool:
        return bool(self.internal_error) or not self.backwards or self.was_cut_off

    @property
    def is_partial(self) -> bool:
        """Whether some of the training, or some of the rules, were left out."""
        return bool(self.unreached or self.lagging or self.unjudged or self.misses_phases)

    @property
    def was_cut_off(self) -> bool:
        return self.ending in (Ending.INTERRUPTED, Ending.TIMEOUT, Ending.CRASHED)

    def with_unreached(self, *, whole_files: bool = True) -> Result:
        """This reads the user's files, so a front end asks for it once, at the end."""
        return replace(self, unreached=Coverage(self.run_facts).unreached(whole_files=whole_files))

    def ended(self, ending: Ending, detail: str | None = None, error_text: str = "") -> Result:
        """Drops the explanations of errors that did not end the run. A crash may have left no text."""
        has_seen_all = ending is Ending.FINISHED and self.is_of_whole_program
        findings = []
        for finding in self.findings:
            was_fatal = ending is Ending.CRASHED and (not error_text or (finding.raised or "") in error_text)
            if finding.only_if_fatal and not was_fatal:
                continue
            if finding.only_if_finished and ending is not Ending.FINISHED:
                continue
            findings.append(finding.if_finished if finding.if_finished and has_seen_all else finding)
        return replace(self, findings=tuple(findings), ending=ending, detail=detail, crash=error_text)
