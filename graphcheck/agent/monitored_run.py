"""Sets up each Python process of `graphcheck monitor`. It is a real run, so nothing is redirected or replaced."""

from __future__ import annotations

import os
import pickle
import sys
from pathlib import Path
from types import ModuleType

from graphcheck.agent.imports import when_imported
from graphcheck.base import debug
from graphcheck.base.channel import Channel
from graphcheck.base.environment import MONITOR
from graphcheck.base.settings import Settings


def start() -> None:
    when_imported("torch", _begin)


def _begin(_: ModuleType) -> None:
    try:
        from graphcheck.agent.check import LOCATING_RULES
        from graphcheck.agent.monitor import launch
        from graphcheck.lint.selection import Selection

        channel = Channel(Path(os.environ[MONITOR]))
        settings = Settings.received(channel)
        selection = Selection.of_settings(settings)
        launch.start(
            lambda rank, result: channel.send("result", pickle.dumps((rank, result))),
            locates_non_finite=any(map(selection.allows, LOCATING_RULES)),
        )
    except Exception as error:
        debug.swallowed(error, "the monitor could not start")
        print(f"graphcheck: monitoring is off, and the training goes on: {error}", file=sys.stderr)
