"""Ends every process of a run."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import suppress

import psutil

from graphcheck.base import system
from graphcheck.base.channel import Channel
from graphcheck.base.environment import DRY_RUN

# These remove shared memory once their clients are gone. Killing them would leave it behind.
_MEMORY_CLEANERS = ("resource_tracker import main", "torch_shm_manager")
_SECONDS_FOR_CLEANERS = 5


def end(leader: int | None, channel: Channel) -> None:
    """Suspend all before killing any, so that no process sees another die and runs its handlers."""
    if system.end_tree(leader):
        return
    launchers = channel.senders("launcher")  # they have to answer the system calls of the cleaners
    to_kill: set[psutil.Process] = set()
    cleaners: set[psutil.Process] = set()
    while found := set(_members(leader, str(channel.folder))) - to_kill - cleaners:
        for process in found:
            with suppress(psutil.Error):
                if process.pid in launchers or any(name in " ".join(process.cmdline()) for name in _MEMORY_CLEANERS):
                    cleaners.add(process)
                else:
                    process.suspend()
        to_kill |= found - cleaners
    for process in to_kill:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _SECONDS_FOR_CLEANERS
    while time.monotonic() < deadline and any(map(is_running, to_kill | cleaners)):
        time.sleep(0.005)
    for process in filter(is_running, cleaners):
        with suppress(psutil.Error):
            process.kill()


def _members(leader: int | None, mark: str) -> Iterator[psutil.Process]:
    """torchrun's ranks leave the session, and orphans leave the tree, but all keep our environment variable."""
    if leader is not None:
        with suppress(psutil.Error):
            yield from psutil.Process(leader).children(recursive=True)
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if os.getsid(pid) == leader or process.environ().get(DRY_RUN) == mark:
                yield process


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
