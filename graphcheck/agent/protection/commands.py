"""Decides about the programs that the script of a dry run starts.

It notes those that run outside our patches, refuses those that nothing would contain, and lets any of them start in a
folder that was held back.
"""

from __future__ import annotations

import os
import shlex
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from graphcheck.agent.protection.patches import Patch
from graphcheck.agent.torch_api import file_functions
from graphcheck.base import system
from graphcheck.base.environment import DRY_RUN, STARTUP_FOLDER
from graphcheck.base.patching import FOR_GOOD, patch
from graphcheck.sandbox import command_log, notes, programs
from graphcheck.sandbox.command_log import Command
from graphcheck.sandbox.config import VARIABLE, SandboxConfig
from graphcheck.sandbox.redirection import Redirection

_OFF = "GRAPHCHECK_NO_COMMANDS"
_REFUSED = 126  # the status that a shell gives for a command that it may not run
# These ask the system about itself, or run a compiler in our scratch folder.
_TRUSTED_CALLERS = ("platform", "ctypes.util", "uuid", "triton", *file_functions.COMPILING_MODULES)


def switch_off() -> None:
    """From now on each command but a compiler seems to succeed, and does nothing. Child processes inherit that."""
    os.environ[_OFF] = "1"


class Decision(NamedTuple):
    """What becomes of a command. By default it runs."""

    status: int | None = None  # with which it is to end, without running
    noted: Command | None = None  # the policy wants to hear if it fails


class DryRunPolicy:
    """The rules for the commands of a dry run. `redirection` is None if files are not protected."""

    def __init__(self, scratch: Path, config: SandboxConfig, redirection: Redirection | None) -> None:
        self._scratch = scratch
        self._config = config
        self._redirection = redirection
        self._log = command_log.of(scratch)
        self._not_sent = notes.not_sent(scratch)
        self._ours = {name: os.environ[name] for name in (VARIABLE, DRY_RUN) if name in os.environ}

    def decide(self, command: Any, directory: Any = None) -> Decision:
        """`command` is a line for the shell, or a list of words."""
        if self._is_trusted(directory):  # also once commands are off: a kernel is compiled at its first launch
            return Decision()
        if _OFF in os.environ:
            return Decision(status=0)
        if isinstance(command, str | bytes | os.PathLike):
            line = os.fsdecode(command).strip()
            parts = programs.of_line(line)
        else:
            parts = [[os.fsdecode(word) for word in command]]
            line = shlex.join(parts[0])
        if not line or (parts and all(map(programs.protects_itself, parts))):
            return Decision()
        config = self._config
        if not (config.allows_network or config.supervised) and (sender := programs.sender_in(line)):
            self._not_sent.add(f"the command {sender}")
            return Decision(status=_REFUSED)
        is_harmless = parts and all(programs.only_reads(part) or programs.protects_itself(part) for part in parts)
        if config.relies_on_patches and not is_harmless:
            self._log.add(Command(line, ".", refused=True))
            return Decision(status=_REFUSED)
        try:
            noted = Command(line, os.path.abspath(os.fsdecode(directory or ".")))
        except FileNotFoundError:  # the working directory was deleted
            noted = Command(line, "/")
        self._log.add(noted)
        return Decision(noted=noted)

    def _is_trusted(self, directory: Any) -> bool:
        discarded = [str(self._scratch), *self._config.covered]
        if directory is not None and not any(map(Path(os.fsdecode(directory)).is_relative_to, discarded)):
            return False
        for frame, _ in traceback.walk_stack(None):
            module = frame.f_globals.get("__name__") or ""
            if not module.startswith(("graphcheck.", "subprocess", "os")):
                return any(module == name or module.startswith(name + ".") for name in _TRUSTED_CALLERS)
        return False

    def environment_for(self, environment: Mapping[Any, Any]) -> dict[str, str]:
        """A Python that is given an environment of its own has to load us all the same."""
        given = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
        if DRY_RUN in self._ours:
            given["PYTHONPATH"] = _with_startup_folder(given.get("PYTHONPATH", ""))
        return given | self._ours | {"PYTHONDONTWRITEBYTECODE": "1"} if self._redirection else given | self._ours

    def note_failure(self, command: Command) -> None:
        self._log.add(command._replace(failed=True))

    def directory_for(self, given: Any) -> Any:
        if self._redirection is None or self._redirection.is_empty():
            return given
        return self._redirection.location_of(os.fsdecode(given))


def keep_startup_folder() -> None:
    """A script may replace PYTHONPATH for the workers that it starts."""
    patch(FOR_GOOD, os, "putenv", Patch(system.native.putenv, _putenv))


def _putenv(name: Any, value: Any) -> None:
    if os.fsdecode(name) == "PYTHONPATH" and DRY_RUN in os.environ:
        name, value = "PYTHONPATH", _with_startup_folder(os.fsdecode(value))
    system.native.putenv(name, value)


def _with_startup_folder(path: str) -> str:
    entries = path.split(os.pathsep) if path else []
    return os.pathsep.join(entries if STARTUP_FOLDER in entries else [STARTUP_FOLDER, *entries])
