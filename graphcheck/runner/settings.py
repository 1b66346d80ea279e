"""What the parent tells the script's processes."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from graphcheck.runner.channel import Channel

# Once set, sitecustomize lets a Python that is too old for us run, as any other command would.
HELPERS_ALLOWED = "GRAPHCHECK_HELPERS_ALLOWED"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options that matter inside the script's processes."""

    steps: int | None  # None: to the end
    fail_fast: bool = False
    strict: bool = False  # raise where PyTorch would, because files are real
    compile: bool = False
    select: list[str] | None = None
    ignore: list[str] = field(default_factory=list)
    draws_graphs: bool = False
    # A module whose `start(channel, settings)` each process calls before the script, and what to tell it.
    probe: str = "graphcheck.runner.observer"
    payload: dict[str, Any] = field(default_factory=dict)

    def send(self, channel: Channel) -> None:
        channel.write("settings", json.dumps(asdict(self)).encode())

    @classmethod
    def received(cls, channel: Channel) -> Settings:
        return cls(**json.loads(channel.read("settings")))
