"""The whole command, with each run of the script in a fork, which saves importing torch. No file is protected."""

import atexit
import json
import os
import runpy
import signal
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from graphcheck.agent import dry_run
from graphcheck.base.environment import DRY_RUN
from graphcheck.cli.main import main
from graphcheck.runner import fork_server, process
from tests.support import SECONDS_FOR_A_FORK, Ran, hide_tests, in_fork

_one_fork_at_a_time = threading.Lock()  # filelock, which torch imports, refuses a fork during another


class _Fork:
    """As much of `Popen` as the runner uses."""

    def __init__(self, launch, scratch, channel):
        self._status = None
        with _one_fork_at_a_time:
            self.pid = os.fork()
        if not self.pid:
            signal.alarm(SECONDS_FOR_A_FORK)  # a fork inherits no alarm, and would keep the test waiting
            try:
                with _silenced():
                    os._exit(_run(launch, channel))
            finally:  # it must never return into the tests
                os._exit(1)
        while os.getsid(self.pid) != self.pid and self.poll() is None:  # or a run that is dropped at once is not found
            time.sleep(0.001)

    def poll(self, options=os.WNOHANG):
        if self._status is None and (ended := os.waitpid(self.pid, options))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def wait(self):
        return self.poll(0)


@contextmanager
def _silenced():
    """With new streams: another thread may have been printing, and in a fork its lock is never released."""
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
        yield


def _run(launch, channel):
    os.setsid()
    atexit._clear()
    os.environ[DRY_RUN] = str(channel.folder)
    sys.argv = ["fork"]
    try:
        dry_run.start()
        runpy.run_path(os.path.abspath(launch.command[-1]), run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())
        return 1
    finally:
        atexit._run_exitfuncs()
    return 0


def use_forks():
    """For the rest of this process."""
    process._start = _Fork
    fork_server.can_serve = lambda target: False
    process.protection.summarize = lambda scratch: None
    hide_tests()


def command_in_forks(script, *arguments):
    """For a script that writes nothing, and starts no process."""

    def work():
        os.chdir(script.parent)
        use_forks()
        with tempfile.TemporaryDirectory() as folder, open(Path(folder, "err"), "w+") as sys.stderr:
            report = Path(folder, "report.json")
            try:
                main([*arguments, "--json", str(report), script.name])
            except SystemExit as ending:
                sys.stderr.seek(0)
                return Ran(ending.code, "", sys.stderr.read(), json.loads(report.read_text()))

    return in_fork(work)
