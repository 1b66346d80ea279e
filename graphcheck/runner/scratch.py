"""Removes a run's scratch folder, in a way that cannot reach anything outside it."""

from __future__ import annotations

import os
import posix  # unlike `os`, never redirected by a dry run
import stat
import threading
from contextlib import suppress

from graphcheck.runner.protection import landlock


def remove(folder: str) -> None:
    def empty() -> None:
        landlock.restrict([folder])  # where the kernel can, it holds this one thread to the folder
        with suppress(OSError):
            _empty(folder, None, posix.lstat(folder).st_dev)

    thread = threading.Thread(target=empty)
    thread.start()
    thread.join()
    with suppress(OSError):
        posix.rmdir(folder)


def _empty(name: str, parent: int | None, device: int) -> None:
    """Goes from descriptor to descriptor, so it follows no link, and it stays out of whatever is mounted here."""
    status = posix.lstat(name, dir_fd=parent)
    if not stat.S_ISDIR(status.st_mode) or status.st_dev != device:
        return
    if status.st_mode & stat.S_IRWXU != stat.S_IRWXU:  # the script may have left a folder read-only
        posix.chmod(name, stat.S_IRWXU, dir_fd=parent)
    folder = posix.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        for entry in posix.listdir(folder):
            with suppress(OSError):
                if stat.S_ISDIR(posix.lstat(entry, dir_fd=folder).st_mode):
                    _empty(entry, folder, device)
                    posix.rmdir(entry, dir_fd=folder)
                else:
                    posix.unlink(entry, dir_fd=folder)
    finally:
        posix.close(folder)
