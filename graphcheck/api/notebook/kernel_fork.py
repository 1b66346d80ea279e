"""A fork of the kernel as the process tree of a dry run: its launcher, and the process that runs the cell."""

from __future__ import annotations

import atexit
import builtins
import gc
import io
import os
import random
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any, NoReturn

from graphcheck.agent import dry_run, tracebacks
from graphcheck.api.notebook import fork_safety
from graphcheck.base import system
from graphcheck.sandbox import launcher


class KernelFork:
    """Starts the fork, and is to the runner what a `Popen` is."""

    def __init__(
        self,
        shell: Any,
        cell: Callable[[], object],
        outputs: tuple[IO[bytes], IO[bytes]],
        environment: Mapping[str, str],
    ) -> None:
        self._shell = shell
        self._cell = cell
        self._status: int | None = None
        self._random_state = random.getstate()  # Python seeds each fork anew
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which `fork_safety` has looked at
            self.pid = os.fork()
        if self.pid == 0:
            _end_after(lambda: self._launch([output.name for output in outputs], environment))

    def poll(self) -> int | None:
        return self._wait(os.WNOHANG)

    def wait(self) -> int | None:
        return self._wait(0)

    def _wait(self, options: int) -> int | None:
        if self._status is None:
            ended, status = os.waitpid(self.pid, options)
            self._status = os.waitstatus_to_exitcode(status) if ended else None
        return self._status

    def _launch(self, outputs: list[str], environment: Mapping[str, str]) -> None:
        gc.freeze()  # the kernel's garbage is the kernel's to finalize
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in system.STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        try:
            fork_safety.cut_off()
        finally:  # or nobody would see why that has failed
            for descriptor, name in enumerate(outputs, 1):
                os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), descriptor)
        self._leave_jupyter()
        os.environ.clear()
        os.environ.update(environment)
        launcher.confine([sys.executable])
        self._run_cell()

    def _run_cell(self) -> None:
        # A new Python would take these from its environment.
        tempfile.tempdir = None
        sys.dont_write_bytecode = True
        sys.excepthook = sys.__excepthook__
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP would wait for the kernel's threads
        atexit._clear()
        dry_run.start()
        tracebacks.name_cells()
        random.setstate(self._random_state)
        try:
            self._cell()
        except SystemExit:
            raise
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
            sys.exit(1)
        finally:
            atexit._run_exitfuncs()

    def _leave_jupyter(self) -> None:
        """All output becomes text, which the kernel passes on. A logger may still hold the old streams."""
        for descriptor, name in enumerate(("stdout", "stderr"), 1):
            stream = open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
            old = getattr(sys, name)
            with suppress(AttributeError):
                old.write, old.flush = stream.write, stream.flush
            setattr(sys, name, stream)
        shell = self._shell
        shell.display_pub.publish = lambda data, *_, **__: print(data.get("text/plain", ""))
        shell.display_pub.clear_output = lambda *_, **__: None
        shell.system = shell.system_raw
        shell.showtraceback = _raise_again  # %run and %time would show an error, and go on
        if session := getattr(getattr(shell, "kernel", None), "session", None):
            session.send = lambda *_, **__: None
        builtins.input = _no_input


def _raise_again(*_: object, **__: object) -> None:
    if error := sys.exc_info()[1]:
        raise error


def _no_input(prompt: object = "") -> NoReturn:
    raise EOFError("a dry cell cannot ask for input")


def _end_after(work: Callable[[], None]) -> NoReturn:
    """A fork must never return into the kernel's code."""
    status = 1
    try:
        work()
        status = 0
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        try:
            for stream in (sys.stdout, sys.stderr):
                if isinstance(stream, io.TextIOWrapper):  # Jupyter's would wait for a thread
                    stream.flush()
        finally:
            os._exit(status)
