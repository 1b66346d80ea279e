"""Cuts a tour off from the network, and has its commands do nothing. Nobody asked for the code that it runs."""

from __future__ import annotations

import ctypes
import errno
import gc
import os
import platform
import socket
import struct
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from graphcheck.runner import system
from graphcheck.runner.protection import commands

_INTERNET = (socket.AF_INET, socket.AF_INET6)
# How multiprocessing names the sockets through which a loader's workers hand over their batches.
_OWN_ADDRESSES = ("pymp-", "\0listener-")

# From linux/seccomp.h, linux/filter.h and linux/prctl.h. For each machine: the numbers of `seccomp` and `socket`.
_SYSTEM_CALLS = {"x86_64": (317, 41), "aarch64": (277, 198)}
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x50000
_NUMBER, _FIRST_ARGUMENT = 0, 16
_SET_FILTER = _IN_ALL_THREADS = 1
_SET_NO_NEW_PRIVS = 38


@cache
def apply() -> None:
    """To this process and those that it starts. A script may have to download and connect before it can train."""
    commands.switch_off()
    for name in ("connect", "connect_ex", "sendto"):
        setattr(socket.socket, name, _only_to_own_workers(getattr(socket.socket, name)))
    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
        setattr(socket, name, _refuse)
    _cut_open_connections()
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):  # ranks connect on demand
        _refuse_native_sockets()


def _refuse(*_: Any, **__: Any) -> Any:
    raise PermissionError(errno.EACCES, "graphcheck allows no connection while it looks at later phases")


def _only_to_own_workers(method: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(connection: socket.socket, *args: Any) -> Any:
        if connection.family in _INTERNET:  # on Windows, that is how Python makes a pair of sockets
            is_own = sys._getframe(1).f_code is socket.socketpair.__code__
        else:
            is_own = any(part in os.fsdecode(args[-1]) for part in _OWN_ADDRESSES)
        return method(connection, *args) if is_own else _refuse()

    return guarded


def _cut_open_connections() -> None:
    """Such as a session that is kept alive."""
    for item in gc.get_objects():
        if issubclass(type(item), socket.socket) and item.fileno() >= 0 and item.family in _INTERNET:
            system.disconnect(item)


def _refuse_native_sockets() -> None:
    if sys.platform != "linux" or platform.machine() not in _SYSTEM_CALLS:
        return
    seccomp, make_socket = _SYSTEM_CALLS[platform.machine()]
    instructions = [  # an operation, how many to skip if true and if false, and its operand
        (_LOAD, 0, 0, _NUMBER),
        (_JUMP_IF_EQUAL, 0, 3, make_socket),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_JUMP_IF_EQUAL, 2, 0, socket.AF_INET),
        (_JUMP_IF_EQUAL, 1, 0, socket.AF_INET6),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _FAIL_WITH | errno.EACCES),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *each) for each in instructions))
    program = struct.pack("@HP", len(instructions), ctypes.addressof(code))
    libc = ctypes.CDLL(None)
    libc.prctl(*map(ctypes.c_long, (_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    libc.syscall(*map(ctypes.c_long, (seccomp, _SET_FILTER, _IN_ALL_THREADS)), program)
