"""What a command says while it works."""

from __future__ import annotations

import sys

from graphcheck.report import terminal
from graphcheck.runner.channel import Channel


def say(text: str) -> None:
    terminal.write([terminal.line((f"graphcheck: {text}", "dim"))], sys.stderr)


class Heartbeat:
    """Plain lines at growing intervals: the script writes to the same terminal, so a spinner would garble it."""

    def __init__(self, *, trains_for_long: bool) -> None:
        self._due = 8.0
        self._trains_for_long = trains_for_long

    def __call__(self, seconds: float, channel: Channel) -> None:
        if seconds >= self._due:
            self._due += min(self._due, 60)
            if not channel.senders("training"):
                say(f"waiting for the first backward ({seconds:.0f} s)")
            elif not self._trains_for_long:
                say(f"watching the first steps ({seconds:.0f} s); Ctrl-C reports what has been seen")
