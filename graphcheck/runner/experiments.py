"""The one engine that runs the script again under a change, and measures it. The user's files are always protected."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from graphcheck.base.channel import Channel
from graphcheck.base.debug import hidden_output
from graphcheck.base.environment import REPEATABLE
from graphcheck.base.settings import Experiment
from graphcheck.base.torch_messages import NOT_DETERMINISTIC
from graphcheck.lint.findings import Result
from graphcheck.lint.measurements import Measurements
from graphcheck.runner import gpu
from graphcheck.runner.dry_run import dry_run
from graphcheck.runner.process import EndedRun, Launch, launched

_Outcome = TypeVar("_Outcome")


class _Dropped(Exception):
    """Ends an experiment whose outcome no longer matters."""


class BackgroundRun(Generic[_Outcome]):
    """An experiment that has been started. It can be waited for, or dropped once its outcome no longer matters."""

    def __init__(
        self, pool: ThreadPoolExecutor, work: Callable[[threading.Event], _Outcome], while_waiting: Callable[[], None]
    ) -> None:
        self._dropped = threading.Event()
        self._while_waiting = while_waiting
        self.future: Future[_Outcome] = pool.submit(work, self._dropped)

    def result(self) -> _Outcome:
        while not self.future.done():
            self._while_waiting()
            wait([self.future], timeout=0.1)
        return self.future.result()

    def drop(self) -> None:
        self.future.cancel()
        self._dropped.set()


class Experiments:
    """Runs experiments on one script in the background, up to two at once."""

    def __init__(self, launch: Launch, say: Callable[[str], None], *, has_ranks: bool) -> None:
        self._say = say
        self._said = 0
        self._launch = launch.without_real_files()
        # Two runs at once would fight over a GPU's memory, or over the port of a process group.
        self.run_in_pairs = not (has_ranks or gpu.is_present())
        self._pool = ThreadPoolExecutor(2 if self.run_in_pairs else 1)
        self._started: list[BackgroundRun[Any]] = []
        self._excuses_ops = False  # until an op turns out to have no deterministic kernel

    def close(self) -> None:
        for run in self._started:
            run.drop()
        self._pool.shutdown()

    def measure(
        self, experiment: Experiment, give_up: Callable[[Measurements], bool] = lambda so_far: False
    ) -> BackgroundRun[Measurements]:
        """For an experiment with `measures`. After each step, `give_up` may end it early."""

        def work(dropped: threading.Event) -> Measurements:
            excuses_ops = self._excuses_ops
            run = run_once(dropped, excuses_ops)
            if excuses_ops or NOT_DETERMINISTIC not in (run.failure or ""):
                return run
            self._excuses_ops = True
            return run_once(dropped, True)

        def run_once(dropped: threading.Event, excuses_ops: bool) -> Measurements:
            assert experiment.measures is not None
            wanted = replace(experiment, measures=replace(experiment.measures, excuses_ops=excuses_ops))
            log = _Log()

            def follow(_: float, channel: Channel) -> None:
                if dropped.is_set() or (log.read(channel) and give_up(log.run)):
                    raise _Dropped

            with suppress(_Dropped), self._launch_of(wanted, follow) as launch, launched(launch) as ended:
                log.read(ended.channel)
                log.run.finished = ended.how == "exited"
                log.run.failure = _failure(ended)
            return log.run

        return self._start(work)

    def lint(self, experiment: Experiment) -> BackgroundRun[Result]:
        """For an experiment without `measures`."""

        def work(dropped: threading.Event) -> Result:
            def follow(_: float, channel: Channel) -> None:
                if dropped.is_set():
                    raise _Dropped

            with self._launch_of(experiment, follow) as launch:
                return dry_run(launch)

        return self._start(work)

    def _start(self, work: Callable[[threading.Event], _Outcome]) -> BackgroundRun[_Outcome]:
        run = BackgroundRun(self._pool, work, self._show_progress)
        self._started.append(run)
        return run

    def _show_progress(self) -> None:
        """The total grows if an edit fails, and another has to be tried."""
        futures = [run.future for run in self._started if not run.future.cancelled()]
        number = sum(future.done() for future in futures) + 1
        if self._said < number <= len(futures):
            self._said = number
            self._say(f"  run {number} of {len(futures)}")

    @contextmanager
    def _launch_of(self, experiment: Experiment, follow: Callable[[float, Channel], None]) -> Iterator[Launch]:
        settings = replace(
            self._launch.settings,
            experiment=experiment,
            fail_fast=False,
            raises=False,
            draws_graphs=False,
        )
        with hidden_output() as output:
            yield replace(self._launch, settings=settings, defaults=REPEATABLE, output=output, while_waiting=follow)


class _Log:
    """Reads the measurements of a running experiment, from the files that its processes append to."""

    def __init__(self) -> None:
        self.run = Measurements()
        self._positions: dict[Path, int] = {}

    def read(self, channel: Channel) -> bool:
        """Whether there was a new step."""
        known = len(self.run.updates)
        for path in sorted(channel.folder.glob("*.observations")):
            with path.open("rb") as log, suppress(EOFError, pickle.UnpicklingError):  # the last may be half written
                log.seek(self._positions.get(path, 0))
                while True:
                    self.run.add(pickle.load(log))
                    self._positions[path] = log.tell()
        return len(self.run.updates) > known


def _failure(ended: EndedRun) -> str | None:
    if ended.how == "timeout":
        return "runs out of time"
    if ended.how != "exited" or not ended.status:
        return None
    crash = b"".join(ended.channel.received("crash")[:1]).decode().partition("\n")[0]
    return f"raises {crash}" if crash else f"exits with status {ended.status}"
