"""Redirect the libraries that open files in native code, where the patches of `os` do not reach."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any, NamedTuple

from graphcheck import patching
from graphcheck.runner import system
from graphcheck.runner.imports import when_imported
from graphcheck.runner.protection.redirection import Redirection
from graphcheck.torch_api import file_functions

_LONGEST_SOCKET = 107
_READ = os.O_RDONLY
_UPDATE = os.O_RDWR | os.O_CREAT
_REPLACE = _UPDATE | os.O_TRUNC
_H5PY_MODES = {"r+": os.O_RDWR, "a": _UPDATE, "w": _REPLACE, "w-": _UPDATE | os.O_EXCL, "x": _UPDATE | os.O_EXCL}


class _Opener(NamedTuple):
    """A function that takes a file name."""

    attribute: str
    position: int  # counting `self`
    keyword: str
    flags: int | Callable[..., int]  # how it opens the file, or a function of its arguments that tells


def _mapping_flags(filename: Any = None, shared: bool = False, *args: Any, **kwargs: Any) -> int:
    return _UPDATE if shared else _READ


def _h5py_flags(self: Any, name: Any = None, mode: str = "r", *args: Any, **kwargs: Any) -> int:
    return _H5PY_MODES.get(mode, _READ)


_OPENERS = {
    "torch": [
        *(_Opener(*function, _REPLACE) for function in file_functions.WRITERS),
        *(_Opener(*function, _READ) for function in file_functions.READERS),
        *(_Opener(*function, _UPDATE) for function in file_functions.UPDATERS),
        *(_Opener(*function, _mapping_flags) for function in file_functions.MAPPERS),
    ],
    "safetensors": [_Opener("serialize_file", 1, "filename", _REPLACE), _Opener("safe_open", 0, "filename", _READ)],
    "tokenizers": [_Opener("Tokenizer.save", 1, "path", _REPLACE), _Opener("Tokenizer.from_file", 0, "path", _READ)],
    "h5py": [_Opener("File.__init__", 1, "name", _h5py_flags)],
}


def install(redirection: Redirection, undo: ExitStack) -> None:
    for library, openers in _OPENERS.items():
        when_imported(library, functools.partial(_adapt_library, redirection, undo, openers), undo)
    when_imported("sqlite3", functools.partial(_adapt_sqlite, redirection, undo), undo)
    if sys.platform == "linux":
        when_imported("multiprocessing.connection", functools.partial(_shorten_sockets, undo), undo)


def _shorten_sockets(undo: ExitStack, connection: Any) -> None:
    """Our temporary folder lies deeper than the user's. A loader would wait for ever if its socket did not fit."""
    choose = connection.arbitrary_address

    def arbitrary_address(family: str) -> Any:
        address = choose(family)
        is_too_long = family == "AF_UNIX" and len(os.fsencode(address)) > _LONGEST_SOCKET
        return f"\0listener-{os.urandom(16).hex()}" if is_too_long else address  # a name that is no file

    patching.patch(undo, connection, "arbitrary_address", arbitrary_address)


def _locate(redirection: Redirection, name: Any, flags: int) -> Any:
    is_name = isinstance(name, str | bytes | os.PathLike)
    if not is_name or not redirection.applies() or (flags == _READ and redirection.is_empty()):
        return name
    try:
        return system.outer(redirection.locate_for_open(redirection.resolve(os.fsdecode(name)), flags))
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(name)) from None


def _adapt_library(redirection: Redirection, undo: ExitStack, openers: list[_Opener], module: ModuleType) -> None:
    for opener in openers:
        *parents, name = opener.attribute.split(".")
        try:
            owner = functools.reduce(getattr, parents, module)
            original = getattr(owner, name)
        except AttributeError:  # not in this version or build
            continue
        adapted: Any = _adapt(redirection, opener, original)
        if isinstance(original, type):
            undo.callback(setattr, module, name, original)
            patching.replace_class(module, name, adapted)
            continue
        if owner is module:
            adapted.__module__ = module.__name__  # where pickle will look
            adapted.__qualname__ = name
        elif isinstance(inspect.getattr_static(owner, name), staticmethod):
            adapted = staticmethod(adapted)
        patching.patch(undo, owner, name, adapted)


def _adapt(redirection: Redirection, opener: _Opener, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original, updated=())
    def adapted(*args: Any, **kwargs: Any) -> Any:
        flags = opener.flags if isinstance(opener.flags, int) else opener.flags(*args, **kwargs)
        arguments = list(args)
        if opener.position < len(arguments):
            arguments[opener.position] = _locate(redirection, arguments[opener.position], flags)
        elif opener.keyword in kwargs:
            kwargs[opener.keyword] = _locate(redirection, kwargs[opener.keyword], flags)
        return original(*arguments, **kwargs)

    return adapted


def _adapt_sqlite(redirection: Redirection, undo: ExitStack, sqlite3: Any) -> None:
    original = sqlite3.connect

    def locate(name: str) -> str:
        if name in ("", ":memory:") or not redirection.applies():
            return name
        # Even a reader writes beside a database, and committed rows may still be in its log.
        if redirection.locate(path := redirection.resolve(name)) == path:
            for sidecar in filter(os.path.exists, (path + "-wal", path + "-journal")):
                redirection.copy_up(sidecar)
        return str(_locate(redirection, name, _UPDATE))

    @functools.wraps(original)
    def connect(database: Any, *args: Any, **kwargs: Any) -> Any:
        from urllib.parse import quote, unquote, urlsplit

        name = os.fsdecode(database)
        if not (name.startswith("file:") and kwargs.get("uri")):
            name = locate(name)
        elif "mode=memory" not in (uri := urlsplit(name)).query:
            name = f"file:{quote(locate(unquote(uri.path)))}?{uri.query}"
        return original(name, *args, **kwargs)

    connect.__module__ = sqlite3.__name__
    for module in (sqlite3, sqlite3.dbapi2):
        patching.patch(undo, module, "connect", connect)
