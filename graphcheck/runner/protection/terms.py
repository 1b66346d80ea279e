"""What protection is asked to do and what the kernel took on, as the processes of a run share it."""

from __future__ import annotations

import _io
import json
import os
from pathlib import Path
from typing import NamedTuple

VARIABLE = "GRAPHCHECK_OVERLAY"  # names the scratch folder, in every protected run, with or without a mount


class Terms(NamedTuple):
    """The parent writes it, and the launcher fills in the last two fields."""

    writable: list[str]
    made: list[str]  # writable folders that did not exist before the run
    projects: list[str]  # folders to cover with a mount, the most wanted first
    covered: dict[str, str]  # those that are, each with its `mounts.identity`
    landlock: int  # the version in force, or 0

    def write(self, scratch: Path) -> None:
        (scratch / "terms").write_text(json.dumps(self))

    @classmethod
    def read(cls, scratch: Path) -> Terms:
        with _io.open(os.path.join(scratch, "terms"), "rb") as file:  # never through the redirection
            return cls(*json.load(file))
