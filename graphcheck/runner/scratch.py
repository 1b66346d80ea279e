"""Removes a run's scratch folder, in a way that cannot reach anything outside it."""

from __future__ import annotations

import errno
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
            _empty(folder)

    thread = threading.Thread(target=empty)
    thread.start()
    thread.join()
    with suppress(OSError):
        posix.rmdir(folder)


def _empty(root: str) -> None:
    """Goes from descriptor to descriptor, so it follows no link. It enters no mount, as `rmdir` calls those busy."""
    opened = [_open(root, None)]
    while opened:
        name, folder, entries = opened[-1]
        if not entries:
            posix.close(opened.pop()[1])
            with suppress(OSError, IndexError):
                posix.rmdir(name, dir_fd=opened[-1][1])
            continue
        entry = entries.pop()
        try:
            is_folder = stat.S_ISDIR(posix.lstat(entry, dir_fd=folder).st_mode)
            (posix.rmdir if is_folder else posix.unlink)(entry, dir_fd=folder)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                with suppress(OSError):
                    opened.append(_open(entry, folder))


def _open(name: str, parent: int | None) -> tuple[str, int, list[str]]:
    mode = posix.lstat(name, dir_fd=parent).st_mode
    if stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:  # the script may have left it read-only
        posix.chmod(name, stat.S_IRWXU, dir_fd=parent)
    folder = posix.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    return name, folder, posix.listdir(folder)
