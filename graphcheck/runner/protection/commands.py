"""Note the subprocesses that run outside the overlay, and let any subprocess start in a folder made inside it."""

from __future__ import annotations

import _io
import functools
import os
import posix
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..imports import when_imported
from .overlay import Overlay
from .patches import Patch

_PYTHON = r"python[\d.]*t?"
_SKIPS_SITECUSTOMIZE = r"-[bBdiOPqsuv]*[IES][a-zA-Z]*"


def install(overlay: Overlay, log: str, variable: str) -> None:
    """Append to `log` each command but a Python that inherits `variable`, and so protects itself."""

    def note(command: Any, environment: Mapping[Any, Any] | None = None) -> None:
        is_line = isinstance(command, str | bytes | os.PathLike)
        words = [os.fsdecode(word) for word in ([command] if is_line else command)]
        if not (_runs_sitecustomize(words) and variable in (os.environ if environment is None else environment)):
            with _io.open(log, "ab", buffering=0) as file:
                file.write(os.fsencode(words[0] if is_line else shlex.join(words)) + b"\0")

    def system(command: Any) -> int:
        note(command)
        return posix.system(command)

    def launch(name: str, /, path: Any, argv: Any, *environment: Any, **options: Any) -> Any:
        note(argv, environment[0] if environment else options.get("env"))
        return getattr(posix, name)(path, argv, *environment, **options)

    def patch_popen(subprocess: Any) -> None:
        original = subprocess.Popen._execute_child

        @functools.wraps(original)
        def execute_child(
            self: Any, args: Any, executable: Any, preexec: Any, close: Any, keep: Any, cwd: Any, env: Any, *rest: Any
        ) -> None:
            args = args if isinstance(args, str | bytes | os.PathLike) else list(args)
            note(args, env)
            if cwd is not None and not overlay.is_empty():
                cwd = overlay.locate(overlay.resolve(os.fsdecode(cwd)))
            original(self, args, executable, preexec, close, keep, cwd, env, *rest)

        subprocess.Popen._execute_child = execute_child

    os.system = Patch(posix.system, system)
    for name in ("execv", "execve", "posix_spawn", "posix_spawnp"):
        setattr(os, name, Patch(getattr(posix, name), functools.partial(launch, name)))
    when_imported("subprocess", patch_popen)


def read(log: Path) -> tuple[str, ...]:
    """The distinct commands in `log`, in the order of their first run."""
    return tuple(dict.fromkeys(os.fsdecode(log.read_bytes()).split("\0")[:-1]))


def _runs_sitecustomize(words: Sequence[str]) -> bool:
    if not words or not re.fullmatch(_PYTHON, os.path.basename(words[0])):
        return False
    for word in words[1:]:
        if word in ("-c", "-m") or not word.startswith("-"):
            break
        if re.fullmatch(_SKIPS_SITECUSTOMIZE, word):
            return False
    return True
