"""Tells the parent of a dry run which collectives this rank has begun, and whether it still moves.

Each is told before it begins, as gloo aborts a process that receives a message of the wrong size.
"""

from __future__ import annotations

import _thread
import atexit
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, Literal

import torch

from graphcheck.agent.record.readers import stacks
from graphcheck.agent.record.readers.functions import tensors_in
from graphcheck.agent.stopping import when_worker_ends
from graphcheck.agent.torch_api import distributed, internals
from graphcheck.base import debug, garbage
from graphcheck.base.channel import Channel
from graphcheck.base.events import PACKAGE_FOLDER, Collective, Collectives, Group, RankState, RankStatus, Site
from graphcheck.base.patching import FOR_GOOD, wrap

_KEPT = 64  # collectives of each group
_SECONDS_BETWEEN_LOOKS = 0.25
_LOOKS_TO_STALL = 8
_IDLE_SHARE = 0.05  # of one core
_OF_EQUAL_SIZE = ("all_reduce", "broadcast", "reduce")


@dataclass
class _Log:
    """Numbers the collectives of one group as all of its ranks do."""

    native_calls: int = 0  # by the backend's own count, when it was last read
    count: int = 0
    latest: dict[int, Collective] = field(default_factory=dict)

    def add(self, collective: Collective) -> None:
        self.count += 1
        self.latest[self.count] = collective
        self.latest.pop(self.count - _KEPT, None)


def watch(channel: Channel) -> None:
    if torch.distributed.is_available():
        CollectiveWatch(channel).install()


class CollectiveWatch:
    """Patches process groups, and has a thread that looks at the main one. It makes no collective of its own."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._has_patched = False
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._place: tuple[int, int] | None = None  # the rank and the world's size, while there is a default group
        self._logs: dict[tuple[str, Group], _Log] = {}
        self._inside: Collective | None = None
        self._calls = 0  # of a group's methods that have not returned
        self._waits = 0  # that have ended
        self._sent = b""
        self._is_watching = False

    def install(self) -> None:
        wrap(FOR_GOOD, torch.distributed.distributed_c10d, distributed.DEFAULT_GROUP_SETTER, self._set_default_group)
        if hasattr(os, "fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _patch(self) -> None:
        """Only in a process that is one of several."""
        self._has_patched = True
        group = torch.distributed.ProcessGroup
        for name in (*distributed.COLLECTIVE_METHODS, *distributed.PAIRWISE_METHODS):
            if hasattr(group, name):
                wrap(FOR_GOOD, group, name, partial(self._call, distributed.COLLECTIVE_METHODS.get(name)))
        for owner, name in distributed.native_broadcasts():
            wrap(FOR_GOOD, owner, name, partial(self._call_native, "broadcast"))
        wrap(FOR_GOOD, *internals.PATCHES["engine"], partial(self._call_native, "all_reduce"))
        wrap(FOR_GOOD, torch.distributed.Work, "wait", self.wait)

    @contextmanager
    def _looking(self) -> Iterator[None]:
        try:
            with self._lock, internals.without_torch_function():
                yield
        except Exception as error:
            debug.swallowed(error, "collectives could not be followed")
            self._place = None

    def _set_default_group(self, original: Callable[[Any], None], group: Any) -> None:
        self._end()
        original(group)
        if group is not None and group.size() > 1:
            self._place, self._logs = (group.rank(), group.size()), {}
            if not self._has_patched:
                self._patch()
            if not self._is_watching:
                self._is_watching = True
                _thread.start_new_thread(self._watch, (threading.get_ident(),))
                atexit.register(self._end)
                when_worker_ends(self._end)

    def _end(self) -> None:
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        has_failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        with self._looking():
            self._catch_up()
            self._send("failed" if has_failed else "finished", stacks.resolve(stacks.capture()))
            self._place = None

    def _call(self, kind: str | None, original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._place is None or internals.is_compiling():
            return original(group, *args, **kwargs)
        log = None
        with self._looking():
            self._catch_up()
            self._calls += 1
            log = next((self._logs[name] for name, each in distributed.groups().items() if each is group), None)
            if log and kind:
                log.add(_described(kind, args, in_backward=bool(self._inside and self._inside.in_backward)))
                self._send("running", None)
        try:
            return original(group, *args, **kwargs)
        finally:
            with self._looking():
                self._calls -= 1
                if log:
                    log.native_calls = distributed.calls_made(group)

    def _call_native(self, kind: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._place is None or self._inside or internals.is_compiling():
            return original(*args, **kwargs)
        with self._looking():
            self._catch_up()
            self._inside = Collective(kind, stacks.here(), "DDP", in_backward=kind == "all_reduce")
            self._send("running", None)
        try:
            return original(*args, **kwargs)
        finally:
            with self._looking():
                self._catch_up()
                self._inside = None
                self._send("running", None)

    def wait(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Its frame shows that a thread is waiting for other ranks."""
        try:
            return original(*args, **kwargs)
        finally:
            with self._looking():
                self._waits += 1
                self._send("running", None)

    def _catch_up(self) -> None:
        """Adds what native code has begun since the last look."""
        if not self._place or self._calls:
            return
        for name, group in distributed.groups().items():
            log = self._logs.setdefault(name, _Log())
            made = distributed.calls_made(group)
            for _ in range(made - log.native_calls):
                log.add(self._inside or Collective(None, None))
            log.native_calls = made

    def _send(self, status: RankStatus, site: Site | None) -> None:
        if self._place:
            groups = {name: Collectives(log.count, log.latest) for name, log in self._logs.items()}
            message = pickle.dumps(RankState(*self._place, groups, self._inside, site, status))
            if message != self._sent:
                self._sent = message
                self._channel.send("collectives", message)

    def _watch(self, thread: int) -> None:
        before, still_for, cpu_seconds = None, 0, 0.0
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            with self._looking():
                self._catch_up()
                frames = list(_frames_of(thread))
                now = (
                    [(id(frame), frame.f_lasti) for frame in frames],
                    [self._waits, *(log.count for log in self._logs.values())],
                )
                is_idle = time.process_time() - cpu_seconds < _IDLE_SHARE * _SECONDS_BETWEEN_LOOKS
                cpu_seconds = time.process_time()
                still_for = still_for + 1 if now == before else 0
                before = now
                if still_for < _LOOKS_TO_STALL:
                    self._send("running", None)
                else:
                    site = stacks.resolve(stacks.of((frame, frame.f_lasti) for frame in frames))
                    self._send("waiting" if is_idle and _waits_for_ranks(frames) else "stalled", site)
                del frames  # they hold the script's tensors


def _described(kind: str, args: tuple[Any, ...], *, in_backward: bool) -> Collective:
    tensors = tensors_in(args[:1]) if kind in _OF_EQUAL_SIZE else []
    sizes = tuple(each.numel() * each.element_size() for each in tensors if each.layout is torch.strided)
    torchs = [frame for frame in stacks.until_user_code() if not frame.f_code.co_filename.startswith(PACKAGE_FOLDER)]
    is_called_directly = bool(torchs) and distributed.is_public_collective(torchs[-1])
    maker: Literal["script", "torch"] = "script" if is_called_directly else "torch"
    return Collective(kind, stacks.here(), maker, sizes, in_backward)


def _frames_of(thread: int) -> Iterator[FrameType]:
    with garbage.paused():  # a collection in there can deadlock Python 3.11
        frame = sys._current_frames().get(thread)
    while frame:
        yield frame
        frame = frame.f_back


def _waits_for_ranks(frames: list[FrameType]) -> bool:
    for frame in frames:
        if (
            frame.f_code is CollectiveWatch.wait.__code__
            or distributed.is_communicating(frame)
            or internals.is_engine_frame(frame)
        ):
            return True
        if frame.f_code.co_filename not in (__file__, wrap.__code__.co_filename):
            return False
    return False
