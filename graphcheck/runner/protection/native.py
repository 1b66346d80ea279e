"""Redirect the libraries that open files in native code, where the patches of `os` do not reach."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from ..imports import when_imported
from .overlay import Overlay
from .patches import StandIn

_READ = os.O_RDONLY
_UPDATE = os.O_RDWR | os.O_CREAT
_REPLACE = _UPDATE | os.O_TRUNC
_H5PY_MODES = {"r+": os.O_RDWR, "a": _UPDATE, "w": _REPLACE, "w-": _UPDATE | os.O_EXCL, "x": _UPDATE | os.O_EXCL}


class _Entry(NamedTuple):
    """A function that takes a file name."""

    attribute: str
    position: int  # counting `self`
    keyword: str
    flags: int | Callable[..., int]  # how it opens the file, or a function of its arguments that tells


def _mapping_flags(filename: Any = None, shared: bool = False, *args: Any, **kwargs: Any) -> int:
    return _UPDATE if shared else _READ


def _h5py_flags(self: Any, name: Any = None, mode: str = "r", *args: Any, **kwargs: Any) -> int:
    return _H5PY_MODES.get(mode, _READ)


_ENTRIES = {
    "torch": [
        _Entry("_C.PyTorchFileWriter.__init__", 1, "file_name", _REPLACE),
        _Entry("_C.PyTorchFileReader.__init__", 1, "file_name", _READ),
        _Entry("_C.ScriptModule.save", 1, "filename", _REPLACE),
        _Entry("_C.ScriptModule._save_for_mobile", 1, "filename", _REPLACE),
        _Entry("_C.ScriptFunction.save", 1, "filename", _REPLACE),
        _Entry("_C.import_ir_module", 1, "filename", _READ),
        _Entry("_C._distributed_c10d.FileStore.__init__", 1, "file_name", _UPDATE),
        _Entry("UntypedStorage.from_file", 0, "filename", _mapping_flags),
        _Entry("from_file", 0, "filename", _mapping_flags),
    ],
    "safetensors": [_Entry("serialize_file", 1, "filename", _REPLACE), _Entry("safe_open", 0, "filename", _READ)],
    "tokenizers": [_Entry("Tokenizer.save", 1, "path", _REPLACE), _Entry("Tokenizer.from_file", 0, "path", _READ)],
    "h5py": [_Entry("File.__init__", 1, "name", _h5py_flags)],
}


def install(overlay: Overlay) -> None:
    for library, entries in _ENTRIES.items():
        when_imported(library, functools.partial(_adapt_library, overlay, entries))
    when_imported("sqlite3", functools.partial(_adapt_sqlite, overlay))


def _locate(overlay: Overlay, name: Any, flags: int) -> Any:
    if not isinstance(name, str | bytes | os.PathLike) or (flags == _READ and overlay.is_empty()):
        return name
    try:
        return overlay.locate_for_open(overlay.resolve(os.fsdecode(name)), flags)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(name)) from None


def _adapt_library(overlay: Overlay, entries: list[_Entry], module: ModuleType) -> None:
    for entry in entries:
        *parents, name = entry.attribute.split(".")
        try:
            owner = functools.reduce(getattr, parents, module)
            original = getattr(owner, name)
        except AttributeError:  # not in this version or build
            continue
        adapted: Any = _adapt(overlay, entry, original)
        if isinstance(original, type):
            adapted = _adapt_class(original, adapted, module)
        elif owner is module:
            adapted.__module__, adapted.__qualname__ = module.__name__, name  # where pickle will look
        elif isinstance(inspect.getattr_static(owner, name), staticmethod):
            adapted = staticmethod(adapted)
        setattr(owner, name, adapted)


def _adapt(overlay: Overlay, entry: _Entry, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original, updated=())
    def adapted(*args: Any, **kwargs: Any) -> Any:
        flags = entry.flags if isinstance(entry.flags, int) else entry.flags(*args, **kwargs)
        arguments = list(args)
        if entry.position < len(arguments):
            arguments[entry.position] = _locate(overlay, arguments[entry.position], flags)
        elif entry.keyword in kwargs:
            kwargs[entry.keyword] = _locate(overlay, kwargs[entry.keyword], flags)
        return original(*arguments, **kwargs)

    return adapted


def _adapt_class(native: type, construct: Callable[..., Any], module: ModuleType) -> type:
    """It has to stay a class, for annotations and `isinstance`, but cannot be subclassed."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return construct(*args, **kwargs)

    return StandIn(native.__name__, (), {"native": native, "__new__": new, "__module__": module.__name__})


def _adapt_sqlite(overlay: Overlay, sqlite3: Any) -> None:
    original = sqlite3.connect

    def locate(name: str) -> str:
        if name in ("", ":memory:"):
            return name
        # Even a reader writes beside a database, and committed rows may still be in its log.
        if overlay.locate(path := overlay.resolve(name)) == path:
            for sidecar in filter(os.path.exists, (path + "-wal", path + "-journal")):
                overlay.copy_up(sidecar)
        return str(_locate(overlay, name, _UPDATE))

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
    sqlite3.connect = sqlite3.dbapi2.connect = connect
