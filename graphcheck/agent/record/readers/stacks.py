"""Whose code is running. A stack is captured cheaply for every op, and turned into source spans only when needed."""

from __future__ import annotations

import os
import sys
import sysconfig
import traceback
from collections.abc import Container, Iterable, Iterator
from enum import Enum
from functools import cache, lru_cache, partial
from itertools import dropwhile
from pathlib import PurePath
from threading import get_ident
from types import CodeType, FrameType
from typing import NamedTuple, TypeAlias

import torch

from graphcheck.agent.record.readers import variables
from graphcheck.agent.torch_api import internals
from graphcheck.base.events import PACKAGE_FOLDER, Site, Span
from graphcheck.source import positions

# One int a frame, innermost first: the code's index in the high bits, the instruction's offset in the low. If a
# library has called a layer, the negative of that layer's `built_at` stands before the user's first frame.
Stack: TypeAlias = tuple[int, ...]
_OFFSET_BITS = 32

UNKNOWN = Site((Span("<unknown>", 0, 0),))


class Owner(Enum):
    """Whose code a file is."""

    USER = "user"
    LIBRARY = "library"
    PLATFORM = "platform"  # Python, torch and graphcheck


class ThreadStart(NamedTuple):
    """Where a thread was started. One that runs no code of the user's has only this line to show."""

    stack: Stack
    is_for_a_call: bool  # PyTorch has started it for that call, as DataParallel does for each replica


started_at: dict[int, ThreadStart] = {}  # by thread
built_at: dict[int, int] = {}  # by the id of a module: the user's innermost frame when it was made

_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep  # on Windows, sysconfig spells it in another case
_SCRIPTS = sysconfig.get_path("scripts")

_codes: list[CodeType] = []  # holding them keeps their ids from being reused
_bases: dict[int, int] = {}  # by id, as hashing a code object is slow; -1 for the platform's
_MODULE_CALL = -2  # in `_bases`
_users: set[int] = set()  # the indices of the user's code


@cache
def owner(file: str) -> Owner:
    if file.startswith((_TORCH, PACKAGE_FOLDER, "<frozen", "<eval_with_key>")):
        return Owner.PLATFORM
    if {"site-packages", "dist-packages"} & set(PurePath(file).parts):
        return Owner.LIBRARY
    # "<string>" is the bootstrap line of a spawned process, or generated code: there is no source to show.
    if file.startswith(_STANDARD_LIBRARY) or file == "<string>":
        return Owner.PLATFORM
    return Owner.LIBRARY if os.path.dirname(file) == _SCRIPTS else Owner.USER


def owner_of_function(function: object) -> Owner:
    function = function.func if isinstance(function, partial) else function
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return owner(code.co_filename) if code else Owner.PLATFORM


def capture() -> Stack:
    stack = []
    layer = None
    frame: FrameType | None = sys._getframe(1)
    while frame:
        try:
            base = _bases[id(frame.f_code)]
        except KeyError:
            base = _register(frame.f_code)
        if base >= 0:
            stack.append(base + frame.f_lasti)
        elif base == _MODULE_CALL and layer is None:
            layer = frame, len(stack)
        frame = frame.f_back
    if layer and stack and stack[0] >> _OFFSET_BITS not in _users:
        _add_building_line(stack, *layer)
    if started_at and (start := started_at.get(get_ident())) and (start.is_for_a_call or not stack):
        return (*stack, *start.stack)
    return tuple(stack)


def _add_building_line(stack: list[int], call: FrameType, inside: int) -> None:
    """Otherwise every op of a model that a library runs would have the one line that calls `fit()`."""
    first_own = next((index for index, entry in enumerate(stack) if entry >> _OFFSET_BITS in _users), 0)
    if inside >= first_own or not _is_run_by_a_library(call):
        return
    if entry := built_at.get(id(variables.locals_of(call).get("self"))):
        stack.insert(first_own, -entry)


def _is_run_by_a_library(call: FrameType) -> bool:
    """Whether one stands between the outermost module and the user, who may also call a library's model."""
    is_between = False
    frame: FrameType | None = call
    while frame and (base := _bases[id(frame.f_code)]) >> _OFFSET_BITS not in _users:
        is_between = base >= 0 or (is_between and base != _MODULE_CALL)
        frame = frame.f_back
    return is_between


def own_frame(stack: Stack) -> int | None:
    """The user's innermost, as an entry for `built_at`."""
    return next((entry for entry in stack if entry >> _OFFSET_BITS in _users), None)


def of(positions: Iterable[tuple[FrameType, int]]) -> Stack:
    """For frames that are not running, each with the offset of its instruction."""
    bases = ((_bases.get(id(frame.f_code)) or _register(frame.f_code), offset) for frame, offset in positions)
    return tuple(base + offset for base, offset in bases if base >= 0)


def around(call: FrameType) -> Stack:
    """That of the line which has made a running call."""
    return of((frame, frame.f_lasti) for frame, _ in traceback.walk_stack(call) if frame is not call)


def _register(code: CodeType) -> int:
    _codes.append(code)
    index = next(index for index in reversed(range(len(_codes))) if _codes[index] is code)  # threads may interleave
    # A tensor subclass only passes on the call that its caller has made.
    whose = Owner.PLATFORM if code.co_name == "__torch_function__" else owner(code.co_filename)
    if whose is Owner.USER:
        _users.add(index)
    base = -1 if whose is Owner.PLATFORM else index << _OFFSET_BITS
    _bases[id(code)] = _MODULE_CALL if code is internals.MODULE_CALL else base
    return _bases[id(code)]


def frames() -> Iterator[FrameType]:
    """The running frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def caller() -> str:
    """The file of the innermost frame that is not graphcheck's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frame = frame.f_back
    return frame.f_code.co_filename


def thread_start() -> ThreadStart | None:
    """None for a thread of one of Python's pools, which will work for other lines too."""
    file = caller()
    is_pytorchs = file.startswith(_TORCH)
    return None if owner(file) is Owner.PLATFORM and not is_pytorchs else ThreadStart(capture(), is_pytorchs)


def inside_fsdp() -> bool:
    return any(frame.f_globals.get("__name__", "").startswith(internals.FSDP_MODULES) for frame in until_user_code())


def inside_distributions() -> bool:
    return any(frame.f_globals.get("__name__", "").startswith("torch.distributions") for frame in until_user_code())


def inside_initialiser() -> bool:
    return any(frame.f_globals.get("__name__") == "torch.nn.init" for frame in until_user_code())


def in_one_call(first: Stack, second: Stack) -> bool:
    """Whether two stacks differ only in the instruction of their innermost frame."""
    return first[1:] == second[1:] and all(
        a >> _OFFSET_BITS == b >> _OFFSET_BITS for a, b in zip(first, second, strict=False)
    )


def until_user_code() -> Iterator[FrameType]:
    for frame in frames():
        if owner(frame.f_code.co_filename) is not Owner.PLATFORM:
            return
        yield frame


def outside(codes: Container[object], stack: Stack) -> Stack:
    """The stack without its innermost frames that run this code."""
    return tuple(dropwhile(lambda entry: entry >= 0 and _codes[entry >> _OFFSET_BITS] in codes, stack))


def here() -> Site:
    return site_of(capture())


def site_of(stack: Stack | None) -> Site:
    return resolve(stack) or UNKNOWN


@lru_cache(maxsize=8192)
def resolve(stack: Stack | None) -> Site | None:
    spans = [_span(abs(entry)) for entry in stack or ()]
    own = tuple(span for span in spans if owner(span.file) is Owner.USER)
    if not own:
        return Site(tuple(spans)) if spans else None
    return Site(own, None if spans[0] is own[0] else spans[0], min(stack or (0,)) < 0)


def resolve_with_libraries(stack: Stack | None) -> Site | None:
    """As if the libraries' files were the user's."""
    return Site(tuple(_span(entry) for entry in stack if entry >= 0)) if stack else None


@cache
def _span(entry: int) -> Span:
    index, offset = divmod(entry, 1 << _OFFSET_BITS)
    code = _codes[index]
    return positions.span_at(code, offset, file_of(code))


def file_of(code: CodeType) -> str:
    """A relative name would lose its meaning when the script changes directory."""
    return os.path.abspath(code.co_filename) if os.path.exists(code.co_filename) else code.co_filename
