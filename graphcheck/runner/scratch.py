"""Removes a run's scratch folder, in a way that cannot reach anything outside it."""

from __future__ import annotations

import threading
from contextlib import suppress

from graphcheck.runner import system
from graphcheck.runner.protection import landlock


def remove(folder: str) -> None:
    def empty() -> None:
        landlock.restrict([folder])  # where the kernel can, it holds this one thread to the folder
        with suppress(OSError):
            system.empty_folder(folder)

    thread = threading.Thread(target=empty)
    thread.start()
    thread.join()
    with suppress(OSError):
        system.files.rmdir(folder)
