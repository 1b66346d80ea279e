"""What the parent tells the script's processes."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from graphcheck.base.channel import Channel

if TYPE_CHECKING:
    from graphcheck.base.interventions import Intervention

DEFAULT_STEPS = 6
MOST_STEPS = 50  # without --steps, while they are cheap
# Once set, sitecustomize lets a Python that is too old for us run, as any other command would.
HELPERS_ALLOWED = "GRAPHCHECK_HELPERS_ALLOWED"


@dataclass(frozen=True, kw_only=True)
class JumpPlan:
    """What a fast-forward run needs to know of the first run, and how far it may go."""

    training_names: Sequence[list[str]]  # the fields of `source.training_calls.TrainingNames`
    first: tuple[int, int]  # how many steps and backward calls the first run took
    repeats_first: bool  # it takes all of those again before it jumps
    most_backwards: int
    most_iterations: int | None = None


@dataclass(frozen=True, kw_only=True)
class Measures:
    """What an experiment measures on plain PyTorch, and for how long. The recorder and the rules stay off."""

    most_updates: int | None  # None: until the script, or its fast-forward run, ends
    counts_backwards: bool = False  # each backward is an update, for a script with no optimizer
    needs_cpu_fallback: bool = False
    excuses_ops: bool = False  # that have no deterministic kernel. It makes every op slower.
    lines_in: Sequence[str] = ()  # also note which lines of these files run


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """One more run of the script, seeded so that it can be compared with another, and under some change."""

    edited: Mapping[str, bytes] = field(default_factory=dict)  # to run in the place of these files
    interventions: Sequence[Intervention] = ()
    measures: Measures | None = None  # None: run the rules, as a dry run does


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options that matter inside the script's processes."""

    steps: int | None  # None: to the end
    takes_extra_steps: bool = False  # while they are cheap
    has_baseline: bool = False  # a finding may be an accepted one, and so is no reason to stop
    overfit: bool = False
    fail_fast: bool = False
    raises: bool = False  # where PyTorch would, because files are real
    compile: bool = False
    no_weights: bool = False
    select: list[str] | None = None
    ignore: list[str] = field(default_factory=list)
    draws_graphs: bool = False
    has_real_files: bool = False  # some, at least, so no code of the script's may run twice
    may_jump: bool = False  # a fast-forward run can follow this run
    jump_plan: JumpPlan | None = None
    experiment: Experiment | None = None

    def send(self, channel: Channel) -> None:
        channel.write("settings", pickle.dumps(self))

    @classmethod
    def received(cls, channel: Channel) -> Settings:
        settings: Settings = pickle.loads(channel.read("settings"))
        return settings
