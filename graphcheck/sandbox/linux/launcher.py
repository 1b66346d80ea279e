"""The first process of a protected run on Linux. It confines the user's command, and answers its stopped calls."""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from graphcheck.base import system
from graphcheck.base.channel import Channel
from graphcheck.sandbox.config import SandboxConfig
from graphcheck.sandbox.linux import file_calls, landlock, mounts, seccomp, socket_calls
from graphcheck.sandbox.network_policy import Policy

_SET_CHILD_SUBREAPER = 36  # from linux/prctl.h


def fork_confined(config: SandboxConfig, scratch: Path, writable: Sequence[Path]) -> SandboxConfig:
    """Returns only in the fork, with the guards that are in force there."""
    _load_cuda_module()
    calls = dict(socket_calls.CALLS)
    judges: dict[str, seccomp.Judge] = {}
    covered: list[Path] = []
    files = None
    if config.protects_files:
        covered = mounts.cover([Path(folder) for folder in config.projects], writable, scratch)
        config = config._replace(covered={str(folder): mounts.identity(str(folder)) for folder in covered})
        files = file_calls.FileJudge(scratch, writable, covered)
        calls |= file_calls.CALLS
        judges |= dict.fromkeys(file_calls.CALLS, files)
    judges |= dict.fromkeys(socket_calls.CALLS, socket_calls.SocketJudge(Policy(scratch, config), files))
    can_supervise = seccomp.is_available()
    # Yama lets us read only our descendants, so orphans have to become ours.
    ctypes.CDLL(None).prctl(*map(ctypes.c_long, (_SET_CHILD_SUBREAPER, 1, 0, 0, 0)))
    usual_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # a script may signal its group

    ours, theirs = socket.socketpair()
    if leader := os.fork():
        theirs.close()
        _supervise(leader, socket.recv_fds(ours, 1, 1)[1], judges, scratch)

    with ours, theirs:
        if config.protects_files:
            folders = [*map(str, (*writable, *covered)), *system.SPECIAL_FOLDERS]
            config = config._replace(landlock=landlock.restrict(folders))
        listener = seccomp.stop_calls(calls) if can_supervise else None
        if listener is not None:
            # If the launcher is killed, calls then wait for the end, and do not fail.
            os.set_inheritable(listener, True)
            socket.send_fds(theirs, [b"."], [listener])
    signal.pthread_sigmask(signal.SIG_SETMASK, usual_mask)
    return config._replace(supervised=listener is not None)


def _supervise(leader: int, listeners: list[int], judges: Mapping[str, seccomp.Judge], scratch: Path) -> NoReturn:
    _tell_parent(scratch, "launcher")
    for listener in listeners:
        threading.Thread(target=seccomp.serve, args=(listener, judges), daemon=True).start()
    # Other processes may outlive the command, and still need our answers. So the parent gets its status by a message.
    leaders_status = 0
    with suppress(ChildProcessError):
        while True:
            ended, status = os.wait()
            if ended == leader:
                leaders_status = os.waitstatus_to_exitcode(status)
                _tell_parent(scratch, "exit-status", b"%d" % leaders_status)
    system.end_as(leaders_status)


def _tell_parent(scratch: Path, kind: str, content: bytes = b"") -> None:
    with suppress(FileNotFoundError):  # nobody is listening
        Channel.inside(scratch).send(kind, content)


def _load_cuda_module() -> None:
    """CUDA does this itself at its first use after a boot, but a setuid program has no rights once it is confined."""
    if not os.path.exists("/dev/nvidia-uvm"):
        silence = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
        with suppress(OSError):  # no NVIDIA driver is installed
            words = ["nvidia-modprobe", "-u", "-c=0"]
            os.waitpid(os.posix_spawnp(words[0], words, os.environ, file_actions=silence), 0)
