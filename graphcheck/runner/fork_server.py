"""The parent's side of the fork server, which spares the further runs of a command the import of PyTorch."""

from __future__ import annotations

import atexit
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property

import psutil

from graphcheck.base import system
from graphcheck.base.channel import Channel
from graphcheck.base.debug import hidden_output
from graphcheck.base.environment import REPEATABLE
from graphcheck.base.events import PACKAGE_FOLDER
from graphcheck.base.import_record import ImportRecord
from graphcheck.runner import gpu, process_tree
from graphcheck.runner.janitor import Janitor
from graphcheck.runner.target import Target

# It leaves `__main__` empty for the script, and loads this very graphcheck without putting its folder on the path.
_SERVE = """
import sys
sys.path[:] = filter(None, sys.path)
from importlib import util
spec = util.spec_from_file_location("graphcheck", {package!a})
sys.modules["graphcheck"] = util.module_from_spec(spec)
from graphcheck.agent import fork_server
fork_server.serve({descriptor})
"""
_SECONDS_FOR_AN_ANSWER = 60


def can_serve(target: Target) -> bool:
    """Only a plain script, in the Python whose start-up code we have run ourselves. A GPU does not work in a fork."""
    is_plain_script = target.command[:2] == (sys.executable, "--") and target.command[2].endswith(".py")
    return is_plain_script and sys.platform == "linux" and not gpu.is_present()


class ForkServer:
    """It imports while the first run is going, and lasts until the command ends.

    The first run always starts as the user would start it, and shows whether a fork would be the same to the script.
    """

    def __init__(self, target: Target) -> None:
        self._script: ImportRecord | None = None
        self._lock = threading.Lock()
        lifetime = self._lifetime = ExitStack()
        atexit.register(lifetime.close)
        janitor = lifetime.enter_context(Janitor())
        folder = str(janitor.scratch)
        environment = {**REPEATABLE, **os.environ, "PYTHONPATH": "", "TMPDIR": folder}
        environment |= {"TORCHINDUCTOR_CACHE_DIR": folder, "PYTHONDONTWRITEBYTECODE": "1"}
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_SECONDS_FOR_AN_ANSWER)
        code = _SERVE.format(package=os.path.join(PACKAGE_FOLDER, "__init__.py"), descriptor=theirs.fileno())
        with theirs, hidden_output() as output:
            process = system.start_tree(
                [sys.executable, "-c", f"exec({code!a}, {{}})", *target.command[2:]],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )
        janitor.tree_started(process.pid)
        lifetime.enter_context(self._socket)
        self._answers = lifetime.enter_context(self._socket.makefile("rb"))
        for end in (janitor.tree_ended, process.wait, process.kill):
            lifetime.callback(end)

    def learn_from(self, channel: Channel) -> None:
        """From a run that has ended."""
        self._script = self._script or next(map(pickle.loads, channel.received("imports")), None)

    def fork(self, environment: Mapping[str, str]) -> Fork | None:
        """None if the run has to start anew."""
        with self._lock:
            try:
                if self._socket.fileno() < 0 or not self._script or not self._script.allows(self._server):
                    return None
                self._socket.sendall(pickle.dumps((environment, self._script.path)))
                return Fork(pickle.load(self._answers))
            except (EOFError, OSError):  # the server has ended, or hangs
                self._lifetime.close()
                return None

    @cached_property
    def _server(self) -> ImportRecord:
        record: ImportRecord = pickle.load(self._answers)
        return record


class Fork:
    """Is to the runner what a `Popen` is. The server reaps no fork, so its id stays its own."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._process = psutil.Process(pid)

    def poll(self) -> int | None:
        """A launcher that ends in order has told the script's status."""
        return None if process_tree.is_running(self._process) else 1

    def wait(self) -> int | None:
        return self.poll()
