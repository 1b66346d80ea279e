"""Note the subprocesses that run outside the redirection, and let any subprocess start in a folder made inside it."""

from __future__ import annotations

import _io
import functools
import json
import os
import shlex
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from graphcheck.runner import system
from graphcheck.runner.imports import when_imported
from graphcheck.runner.protection.patches import Patch
from graphcheck.runner.protection.redirection import Redirection
from graphcheck.runner.protection.terms import VARIABLE
from graphcheck.runner.python_options import runs_sitecustomize

_OFF = "GRAPHCHECK_NO_COMMANDS"


def switch_off() -> None:
    """From now on each command seems to succeed, and does nothing. Processes that this one starts inherit that."""
    os.environ[_OFF] = "1"


def are_off() -> bool:
    return _OFF in os.environ


class Command(NamedTuple):
    """A command line that the script ran, and in which working directory."""

    line: str
    directory: str
    failed: bool = False


def install(redirection: Redirection, log: str) -> None:
    """Append to `log` each command but a Python that inherits `VARIABLE`, and so protects itself."""

    def write(command: Command) -> None:
        with _io.open(log, "ab", buffering=0) as file:
            file.write(json.dumps(command).encode() + b"\n")

    def note(command: Any, environment: Mapping[Any, Any] | None = None, directory: Any = None) -> Command | None:
        if any(frame.f_globals.get("__name__") == "platform" for frame, _ in traceback.walk_stack(None)):
            return None  # Python asks the system for its version
        is_line = isinstance(command, str | bytes | os.PathLike)
        words = [os.fsdecode(word) for word in ([command] if is_line else command)]
        line = (words[0] if is_line else shlex.join(words)).strip()
        if not line or (runs_sitecustomize(words) and VARIABLE in (os.environ if environment is None else environment)):
            return None
        try:
            noted = Command(line, os.path.abspath(os.fsdecode(directory or ".")))
        except FileNotFoundError:  # the working directory was deleted
            noted = Command(line, "/")
        write(noted)
        return noted

    def run_line(command: Any) -> int:
        if are_off():
            return 0
        noted = note(command)
        status = system.native.system(command)
        if noted and status:
            write(noted._replace(failed=True))
        return status

    def launch(name: str, /, path: Any, argv: Any, *environment: Any, **options: Any) -> Any:
        if are_off():
            path = (argv := system.do_nothing())[0]
        note(argv, environment[0] if environment else options.get("env"))
        return getattr(system.native, name)(path, argv, *environment, **options)

    def patch_popen(subprocess: Any) -> None:
        original = subprocess.Popen._execute_child
        original_wait = subprocess.Popen.wait
        running: WeakKeyDictionary[Any, Command] = WeakKeyDictionary()

        @functools.wraps(original)
        def execute_child(
            self: Any, args: Any, executable: Any, preexec: Any, close: Any, keep: Any, cwd: Any, env: Any, *rest: Any
        ) -> None:
            if are_off():
                args, executable = system.do_nothing(), None
            args = args if isinstance(args, str | bytes | os.PathLike) else list(args)
            if noted := note(args, env, cwd):
                running[self] = noted
            if cwd is not None and not redirection.is_empty():
                cwd = redirection.location_of(os.fsdecode(cwd))
            original(self, args, executable, preexec, close, keep, cwd, env, *rest)

        @functools.wraps(original_wait)
        def wait(self: Any, timeout: float | None = None) -> int:
            status: int = original_wait(self, timeout)
            if (noted := running.pop(self, None)) and status > 0:
                write(noted._replace(failed=True))
            return status

        subprocess.Popen._execute_child = execute_child
        subprocess.Popen.wait = wait

    os.system = Patch(system.native.system, run_line)
    for name in ("execv", "execve", "posix_spawn", "posix_spawnp"):
        if hasattr(os, name):
            setattr(os, name, Patch(getattr(system.native, name), functools.partial(launch, name)))
    when_imported("subprocess", patch_popen)


def read(log: Path) -> tuple[Command, ...]:
    """The distinct commands in `log`, in the order of their first run."""
    noted = (Command(*json.loads(line)) for line in log.read_bytes().split(b"\n")[:-1])
    return tuple({command.line: command for command in noted}.values())
