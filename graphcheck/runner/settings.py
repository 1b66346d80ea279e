"""What the parent tells the script's processes, and the files through which they answer."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

VARIABLE = "GRAPHCHECK_RUN"


@dataclass(frozen=True, kw_only=True)
class Settings:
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


class Channel:
    """A folder in which each process keeps its files, named `<pid>.<kind>`. A file appears whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def inherited(cls) -> Channel | None:
        folder = os.environ.get(VARIABLE)
        return cls(Path(folder)) if folder and os.path.isdir(folder) else None

    @property
    def parent_lock(self) -> Path:
        """Locked for as long as the parent lives, however it dies."""
        return self.folder / "settings"

    def write_settings(self, settings: Settings) -> None:
        self.parent_lock.write_text(json.dumps(asdict(settings)))

    def read_settings(self) -> Settings:
        return Settings(**json.loads(self.parent_lock.read_text()))

    def send(self, kind: str, content: bytes = b"") -> None:
        draft = self.folder / f"{os.getpid()}.{kind}.draft"
        draft.write_bytes(content)
        draft.replace(draft.with_suffix(""))

    def senders(self, kind: str) -> set[int]:
        return {int(path.stem) for path in self.folder.glob(f"*.{kind}")}

    def received(self, kind: str) -> list[bytes]:
        return [(self.folder / f"{pid}.{kind}").read_bytes() for pid in sorted(self.senders(kind))]
