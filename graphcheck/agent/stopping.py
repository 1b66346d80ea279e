"""How a process of a dry run stops: when it has seen enough, or when its torch is one that we cannot work with."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import NoReturn

from graphcheck.agent.imports import when_imported
from graphcheck.agent.torch_api import versions
from graphcheck.base import garbage
from graphcheck.base.channel import Channel


def when_torch_is_imported(channel: Channel, set_up: Callable[[ModuleType], None]) -> None:
    """If we cannot work with this torch the run ends here, where the script cannot catch that and seem clean."""

    def guarded(torch: ModuleType) -> None:
        try:
            versions.require_supported()
            importlib.import_module("graphcheck.agent.torch_api.internals")
            with garbage.paused():  # it imports the recorder
                set_up(torch)
        except Exception as error:
            version = str(getattr(torch, "__version__", ""))
            reason = str(error) if version in str(error) else f"cannot work with torch {version}: {error}"
            channel.send("unusable", reason.encode())
            wait_to_be_killed(channel)

    when_imported("torch", guarded)


def wait_to_be_killed(channel: Channel) -> NoReturn:
    """Raising an exception would run the script's handlers, and those save checkpoints."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    channel.send("done")
    while True:
        with suppress(BaseException):
            time.sleep(60)


def when_worker_ends(callback: Callable[[], object]) -> None:
    """A worker of `multiprocessing` ends without running `atexit`."""
    if workers := sys.modules.get("multiprocessing.util"):
        workers.Finalize(None, callback, exitpriority=0)
