"""Starts the script's process tree, waits for it, and leaves none of it behind."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import psutil

from graphcheck.runner import protection
from graphcheck.runner.settings import VARIABLE, Channel, Settings

_POLL_SECONDS = 0.02
# A parked rank blocks the others in their next collective, so they are not waited for any longer than this.
_SECONDS_FOR_OTHER_RANKS = 10
# These two remove shared memory once their clients are gone. Killing them would leave it behind.
_JANITORS = ("resource_tracker import main", "torch_shm_manager")


@dataclass(frozen=True, kw_only=True)
class Launch:
    command: Sequence[str]
    settings: Settings
    timeout: float | None
    protect: bool = True
    writable: Sequence[Path] = ()
    output: IO[bytes] | None = None  # takes stdout and stderr, and closes stdin; otherwise the script has ours
    while_waiting: Callable[[float, Channel], None] = lambda seconds, channel: None


@dataclass(frozen=True)
class Ending:
    how: Literal["exited", "parked", "timeout", "interrupted"]
    status: int | None
    channel: Channel
    protection: protection.Protection | None


@contextmanager
def launched(launch: Launch) -> Iterator[Ending]:
    """Run the command until it ends, parks or runs out of time. Its files can be read inside the block."""
    with tempfile.TemporaryDirectory(prefix="gc-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder).resolve()
        channel = Channel(scratch / "run")
        channel.folder.mkdir()
        channel.write_settings(launch.settings)
        with channel.parent_lock.open() as lock, _termination_interrupts():
            fcntl.flock(lock, fcntl.LOCK_EX)
            child = _start(launch, scratch, channel)
            try:
                how = _wait(child, launch, channel)
            except KeyboardInterrupt:
                how = "interrupted"
            finally:
                status = child.poll()
                _end_tree(child, str(channel.folder))
            yield Ending(how, status, channel, protection.summarize(scratch) if launch.protect else None)


def _start(launch: Launch, scratch: Path, channel: Channel) -> subprocess.Popen[bytes]:
    environment, command = dict(os.environ), list(launch.command)
    environment[VARIABLE] = str(channel.folder)
    for name, ours, separator in (
        ("PYTHONPATH", str(Path(__file__).with_name("startup")), os.pathsep),
        ("PYTHONWARNINGS", "ignore:resource_tracker:UserWarning", ","),
        ("PATH", str(Path(sys.executable).parent), os.pathsep),  # so that a shell script's `python` is ours
    ):
        environment[name] = separator.join(filter(None, [ours, environment.get(name)]))
    if launch.protect:
        environment |= protection.prepare(scratch, launch.writable)
        command = protection.command(command)
    stdin = subprocess.DEVNULL if launch.output else None
    # In a session of its own it can still read the terminal, but Ctrl-C comes to us and not to its handlers.
    return subprocess.Popen(
        command, env=environment, stdin=stdin, stdout=launch.output, stderr=launch.output, start_new_session=True
    )


def _wait(
    child: subprocess.Popen[bytes], launch: Launch, channel: Channel
) -> Literal["exited", "parked", "timeout", "interrupted"]:
    started, first_parked = time.monotonic(), None
    while child.poll() is None:
        seconds = time.monotonic() - started
        if parked := channel.senders("parked"):
            first_parked = first_parked or seconds
            running = [pid for pid in channel.senders("training") - parked if psutil.pid_exists(pid)]
            if not running or seconds - first_parked > _SECONDS_FOR_OTHER_RANKS:
                return "parked"
        elif launch.timeout is not None and seconds > launch.timeout:
            return "timeout"
        launch.while_waiting(seconds, channel)
        time.sleep(_POLL_SECONDS)
    return "exited"


def _end_tree(child: subprocess.Popen[bytes], mark: str) -> None:
    """Suspend all before killing any, so that no process sees another die and runs its handlers."""
    victims: set[psutil.Process] = set()
    janitors: set[psutil.Process] = set()
    while found := set(_members(child.pid, mark)) - victims - janitors:
        for process in found:
            with suppress(psutil.Error):
                is_janitor = any(name in " ".join(process.cmdline()) for name in _JANITORS)
                (janitors if is_janitor else victims).add(process)
                if not is_janitor:
                    process.suspend()
        victims |= found - janitors
    for process in victims:
        with suppress(psutil.Error):
            process.kill()
    child.wait()
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and any(map(_is_running, victims | janitors)):
        time.sleep(_POLL_SECONDS / 4)
    for process in filter(_is_running, janitors):
        with suppress(psutil.Error):
            process.kill()


def _members(leader: int, mark: str) -> Iterator[psutil.Process]:
    """torchrun's ranks leave the session, and orphans leave the tree, but all keep our environment variable."""
    with suppress(psutil.Error):
        yield from psutil.Process(leader).children(recursive=True)
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == leader or process.environ().get(VARIABLE) == mark:
                yield process


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@contextmanager
def _termination_interrupts() -> Iterator[None]:
    """A CI job that is cancelled, or a terminal that is closed, ends the run as Ctrl-C does."""
    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    previous = {
        n: signal.signal(n, signal.default_int_handler) for n in numbers if signal.getsignal(n) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
