"""Starts the script's process tree, waits for it, and leaves none of it behind."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Literal, Protocol, TypeAlias

import psutil

from graphcheck.base import system
from graphcheck.base.channel import Channel
from graphcheck.base.environment import DRY_RUN, STARTUP_FOLDER
from graphcheck.base.errors import GraphcheckError
from graphcheck.base.events import RankState
from graphcheck.base.settings import HELPERS_ALLOWED, Settings
from graphcheck.lint.analysis.mismatches import mismatch
from graphcheck.runner import gpu, interpreter, process_tree
from graphcheck.runner.fork_server import ForkServer
from graphcheck.runner.janitor import Janitor
from graphcheck.runner.protection import lifecycle as protection
from graphcheck.sandbox import programs

DEFAULT_TIMEOUT = 600
_POLL_SECONDS = 0.02
# A rank that is done blocks the others in their next collective, so they are not waited for any longer than this.
_SECONDS_FOR_OTHER_RANKS = 10
_SECONDS_BETWEEN_LOOKS_AT_RANKS = 0.5

How: TypeAlias = Literal["exited", "done", "hung", "timeout", "interrupted"]


class Leader(Protocol):
    """The first process of a run."""

    pid: int

    def poll(self) -> int | None: ...

    def wait(self) -> int | None: ...


@dataclass(frozen=True, kw_only=True)
class Launch:
    """A command to run under graphcheck, with its settings, its time limit and its protection."""

    command: Sequence[str]
    python: str = sys.executable  # whose environment the command runs in
    start: Callable[[Mapping[str, str]], Leader] | None = None  # in place of the command; it is given the environment
    fork_server: ForkServer | None = None  # for the further runs of this command
    subject: str = "script"  # as the report calls it
    calls_in_loop: bool = False  # as for SCRIPT:FUNCTION
    defaults: Mapping[str, str] = field(default_factory=dict)  # for variables that the user has not set
    settings: Settings
    timeout: float | None
    protect: bool = True
    allows_network: bool = False
    writable: Sequence[Path] = ()
    projects: Sequence[Path] = ()  # the folders in which even native programs should see their writes
    output: IO[bytes] | None = None  # takes stdout and stderr, and closes stdin; otherwise the script has ours
    errors: IO[bytes] | None = None  # takes stderr instead
    while_waiting: Callable[[float, Channel], None] = lambda seconds, channel: None

    def without_real_files(self) -> Launch:
        """The same launch, but writes to the `--writable` folders are redirected as those to the project are."""
        return replace(self, protect=True, writable=(), projects=(*self.projects, *self.writable))


@dataclass(frozen=True)
class EndedRun:
    """How a launch ended, and where its messages are."""

    how: How
    status: int | None
    channel: Channel
    protection: protection.Protection | None


@contextmanager
def launched(launch: Launch) -> Iterator[EndedRun]:
    """Run the command until it exits, has seen enough or runs out of time. Its files can be read inside the block."""
    with _interruptions() as interrupted, Janitor() as janitor:
        scratch = janitor.scratch
        channel = janitor.channel
        launch.settings.send(channel)
        child = _start(launch, scratch, channel)
        janitor.tree_started(child.pid)
        try:
            how = _wait(child, launch, channel, interrupted)
        finally:
            status = _status(child, channel)
            process_tree.end(child.pid, channel)
            child.wait()
            janitor.tree_ended()
        if launch.fork_server:
            launch.fork_server.learn_from(channel)
        yield EndedRun(how, status, channel, protection.summarize(scratch))


def _start(launch: Launch, scratch: Path, channel: Channel) -> Leader:
    environment = {**launch.defaults, **os.environ}
    command = list(launch.command)
    environment[DRY_RUN] = str(channel.folder)
    environment["PATH"] = interpreter.path_for(launch.python)  # for a shell script's `python`
    environment.pop(HELPERS_ALLOWED, None)
    if launch.settings.no_weights:
        environment["CUDA_VISIBLE_DEVICES"] = "-1"  # on Windows, an empty value hides nothing
    for name, ours, separator in (
        ("PYTHONPATH", STARTUP_FOLDER, os.pathsep),
        ("PYTHONWARNINGS", "ignore:resource_tracker:UserWarning", ","),
    ):
        environment[name] = separator.join(filter(None, [ours, environment.get(name)]))
    environment |= protection.prepare(
        scratch,
        launch.writable,
        launch.projects,
        protects_files=launch.protect,
        allows_network=launch.allows_network,
        kernels=gpu.kernel_folder() if launch.protect else None,
    )
    if launch.start:
        return launch.start(environment)
    is_further_run = launch.output and launch.protect
    if launch.fork_server and is_further_run and (fork := launch.fork_server.fork(environment)):
        return fork
    if sys.platform == "win32" and launch.protect and (reason := programs.why_not_to_launch(command)):
        raise GraphcheckError(reason)  # elsewhere only the launcher learns what the kernel can do
    if launch.protect or not launch.allows_network:
        command = protection.command(command)
    stdin = subprocess.DEVNULL if launch.output else None
    return system.start_tree(
        command, env=environment, stdin=stdin, stdout=launch.output, stderr=launch.errors or launch.output
    )


def _status(child: Leader, channel: Channel) -> int | None:
    """Of the user's command, once it has ended. The launcher that waits for it may live longer."""
    own = child.poll()
    told = channel.received("exit-status")
    return int(told[0]) if told else own


def _wait(child: Leader, launch: Launch, channel: Channel, interrupted: threading.Event) -> How:
    started = time.monotonic()
    first_done = None
    looked_at_ranks = 0.0
    while _status(child, channel) is None and not interrupted.is_set():
        seconds = time.monotonic() - started
        if channel.senders("unusable"):
            return "done"
        if seconds > looked_at_ranks + _SECONDS_BETWEEN_LOOKS_AT_RANKS:
            looked_at_ranks = seconds
            if has_hung(channel):
                return "hung"
        if done := channel.senders("done"):
            first_done = first_done or seconds
            running = [pid for pid in channel.senders("training") - done if psutil.pid_exists(pid)]
            if not running or seconds - first_done > _SECONDS_FOR_OTHER_RANKS:
                return "done"
        elif launch.timeout is not None and seconds > launch.timeout:
            return "timeout"
        launch.while_waiting(seconds, channel)
        time.sleep(_POLL_SECONDS)
    return "interrupted" if interrupted.is_set() else "exited"


def has_hung(channel: Channel) -> bool:
    """If so, the states that show it are kept, as the ranks may yet replace them."""
    states = rank_states(channel)
    if not mismatch({state.rank: state for state in states}, has_crashed=False):
        return False
    channel.send("hung", pickle.dumps(states))
    return True


def rank_states(channel: Channel) -> list[RankState]:
    kept: list[list[RankState]] = list(map(pickle.loads, channel.received("hung")))
    return kept[0] if kept else list(map(pickle.loads, channel.received("collectives")))


@contextmanager
def _interruptions() -> Iterator[threading.Event]:
    """Ctrl-C, a cancelled CI job or a closed terminal sets a flag. An exception could cut the clean-up short."""
    interrupted = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, lambda *_: interrupted.set())
        for number in system.STOP_SIGNALS
        if is_main and signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
