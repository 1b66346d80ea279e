"""The first process of a protected run. It has the kernel confine the user's command, and starts that."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from graphcheck.base.channel import Channel
from graphcheck.sandbox import macos, programs
from graphcheck.sandbox.config import VARIABLE, SandboxConfig


def main(*command: str) -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        confine(command)
        os.execvp(command[0], list(command))
    except OSError as error:
        print(f"graphcheck: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


def confine(command: Sequence[str]) -> None:
    """Returns in the process that is to run the command. On Linux that is a fork, which this one supervises."""
    scratch = Path(os.environ[VARIABLE])
    config = SandboxConfig.read(scratch)
    writable = [scratch, *(Path(folder) for folder in config.writable if not Path(folder).is_relative_to(scratch))]
    if sys.platform == "linux":
        from graphcheck.sandbox.linux import launcher

        config = launcher.fork_confined(config, scratch, writable)
    else:
        config = config._replace(sandboxed=config.protects_files and macos.restrict([*writable, Path("/dev")], scratch))
    config.write(scratch)
    if config.relies_on_patches and (reason := programs.why_not_to_launch(command)):
        Channel.inside(scratch).send("unusable", reason.encode())
        sys.exit(2)
