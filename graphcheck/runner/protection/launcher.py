"""The first process of a protected run. It has the kernel confine it, and then becomes the user's command."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path

from graphcheck.runner.protection import landlock, mounts
from graphcheck.runner.protection.terms import VARIABLE, Terms


def main(*command: str) -> None:
    scratch = Path(os.environ[VARIABLE])
    terms = Terms.read(scratch)
    writable = [scratch, *(Path(folder) for folder in terms.writable if not Path(folder).is_relative_to(scratch))]
    try:
        covered = mounts.cover([Path(folder) for folder in terms.projects], writable, scratch)
        version = landlock.restrict(map(str, (*writable, *covered)))
        identities = {str(folder): mounts.identity(str(folder)) for folder in covered}
        terms._replace(covered=identities, landlock=version).write(scratch)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvp(command[0], command)
    except OSError as error:
        print(f"graphcheck: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)
