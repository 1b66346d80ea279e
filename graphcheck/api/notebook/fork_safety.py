"""Whether a fork of the kernel would work, and how it is cut off from all that it shares with the kernel."""

from __future__ import annotations

import ctypes
import mmap
import os
import socket
import stat
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from graphcheck.runner import gpu
from graphcheck.source import files

# Their native threads would be missed, and a fork would wait for them for ever.
_WITH_THREADS = ("jax", "tensorflow", "polars")
# No cell waits for the threads of these.
_KERNELS_OWN = ("ipykernel", "IPython", "debugpy", "pydevd", "_pydev", "google.colab", "tqdm", "zmq", "prompt_toolkit")
_HELPERS = ("resource_tracker import main", "debugpy")
_MOST_SHARED_BYTES = 1 << 30
_MAP_FIXED = 0x10


class _Mapping(NamedTuple):
    """Memory in which a fork's writes would reach the kernel, or a file."""

    start: int
    size: int
    path: str


def obstacle(shell: Any) -> str | None:
    """Why the kernel cannot be forked, in words that follow "as"."""
    if sys.platform != "linux":
        return "only Linux can do that safely"
    torch = sys.modules.get("torch")
    if torch and _has_accelerator(torch):
        return "a GPU does not work in a copy"
    if torch and torch.distributed.is_available() and torch.distributed.is_initialized():
        return "it is in a process group"
    if library := next((name for name in _WITH_THREADS if name in sys.modules), None):
        return f"{library} does not work in a copy"
    if _has_workers():
        return "it has started other processes, such as a loader's workers"
    if thread := _users_thread():
        return f"it runs the thread {thread}"
    history = os.path.realpath(str(getattr(shell.history_manager, "hist_file", "")))
    for path in (*_files_being_updated(), *(mapping.path for mapping in _shared_mappings())):
        if os.path.isfile(path) and not path.startswith(history):
            return f"it has {files.shown_path(path)} open"
    if sum(mapping.size for mapping in _shared_mappings()) > _MOST_SHARED_BYTES:
        return "it has much shared memory"
    return None


def cut_off() -> None:
    """In the fork, before anything else. Descriptors are replaced and not closed, as their owners still use them."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    for start, size, _ in list(_shared_mappings()):
        content = ctypes.string_at(start, size)
        arguments = (start, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_ANON | _MAP_FIXED, -1, 0)
        if libc.mmap(*map(ctypes.c_long, arguments)) != start:
            raise OSError(ctypes.get_errno(), "cannot copy the kernel's shared memory")
        ctypes.memmove(start, content, size)
    for descriptor, status, access in list(_descriptors()):
        stand_in = _stand_in(descriptor, status, access)
        os.dup2(stand_in, descriptor, inheritable=descriptor <= 2)
        os.close(stand_in)


def _stand_in(descriptor: int, status: os.stat_result, access: int) -> int:
    if stat.S_ISSOCK(status.st_mode):  # a client finds it closed, and connects anew, past the network guard
        ours, theirs = socket.socketpair()
        theirs.close()
        return ours.detach()
    if not stat.S_ISREG(status.st_mode) or access == os.O_WRONLY or descriptor <= 2:
        return os.open(os.devnull, os.O_RDWR)
    # Even a reader shares its position with the kernel.
    own = reader = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    if access == os.O_RDWR:
        with tempfile.TemporaryFile() as copy:  # conda's Python has no `memfd_create`
            own = os.dup(copy.fileno())
        while os.sendfile(own, reader, None, 1 << 24):
            pass
        os.close(reader)
    with suppress(OSError):
        os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    return own


def _has_accelerator(torch: Any) -> bool:
    """To ask PyTorch whether one is available would start its driver."""
    if torch.version.cuda or torch.version.hip:
        return gpu.is_present()
    return bool(getattr(torch.version, "xpu", None)) or "torch_xla" in sys.modules


def _has_workers() -> bool:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.status() != psutil.STATUS_ZOMBIE and not any(
                name in " ".join(child.cmdline()) for name in _HELPERS
            ):
                return True
    return False


def _users_thread() -> str | None:
    running = sys._current_frames()
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.ident in running:
            modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(running[thread.ident])]
            outermost = next((name for name in reversed(modules) if name not in ("threading", "runpy")), "")
            is_kernels = any(name.startswith(_KERNELS_OWN) for name in (outermost, type(thread).__module__))
            if thread is not threading.main_thread() and not is_kernels:
                return thread.name
    return None


def _descriptors() -> Iterator[tuple[int, os.stat_result, int]]:
    import fcntl

    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # that of the listing is closed by now
            yield descriptor, os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE


def _files_being_updated() -> Iterator[str]:
    """As a database is, which also goes to its file by name. What is only written, as a log is, can go nowhere."""
    for descriptor, status, access in _descriptors():
        if stat.S_ISREG(status.st_mode) and access == os.O_RDWR:
            with suppress(OSError):
                yield os.readlink(f"/proc/self/fd/{descriptor}")


def _shared_mappings() -> Iterator[_Mapping]:
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        addresses, rights, _, _, _, *path = line.split(maxsplit=5)
        if rights[1] == "w" and rights[3] == "s":
            start, end = (int(address, 16) for address in addresses.split("-"))
            yield _Mapping(start, end - start, "".join(path))
