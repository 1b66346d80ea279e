"""Redirect the libraries that open files in native code, where the patches of `os` do not reach."""

from __future__ import annotations

import errno
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from graphcheck.agent.imports import when_imported
from graphcheck.agent.torch_api import file_functions
from graphcheck.base import patching, system
from graphcheck.sandbox.redirection import Redirection

_LONGEST_SOCKET = 107
_READ = os.O_RDONLY
_UPDATE = os.O_RDWR | os.O_CREAT
_REPLACE = _UPDATE | os.O_TRUNC
_FILL_FOLDER = -1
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


def _mode_flags(path: Any = None, mode: str = "r", *args: Any, **kwargs: Any) -> int:
    """For a mode like that of `open`. One that only adds or updates needs the old contents."""
    return _READ if mode in ("r", "rb") else _UPDATE


def _sound_flags(self: Any, file: Any = None, mode: str | None = "r", *args: Any, **kwargs: Any) -> int:
    return _mode_flags(file, mode or "r")


def _opencv_flags(filename: Any = None, flags: int = 0, *args: Any, **kwargs: Any) -> int:
    writes, in_memory = 0b11, 0b100
    return _UPDATE if flags & writes and not flags & in_memory else _READ


_OPENERS = {
    "torch": [
        *(_Opener(*function, _REPLACE) for function in file_functions.WRITERS),
        *(_Opener(*function, _READ) for function in file_functions.READERS),
        *(_Opener(*function, _UPDATE) for function in file_functions.UPDATERS),
        *(_Opener(*function, _mapping_flags) for function in file_functions.MAPPERS),
    ],
    "safetensors": [_Opener("serialize_file", 1, "filename", _REPLACE), _Opener("safe_open", 0, "filename", _READ)],
    "tokenizers": [
        _Opener("Tokenizer.save", 1, "path", _REPLACE),
        _Opener("Tokenizer.from_file", 0, "path", _READ),
        _Opener("models.Model.save", 1, "folder", _FILL_FOLDER),
    ],
    "sentencepiece": [_Opener("SentencePieceProcessor.LoadFromFile", 1, "arg", _READ)],
    "h5py": [_Opener("File.__init__", 1, "name", _h5py_flags)],
    "cv2": [
        *(_Opener(name, 0, "filename", _READ) for name in ("imread", "imreadmulti", "VideoCapture")),
        *(_Opener(name, 0, "filename", _REPLACE) for name in ("imwrite", "imwritemulti", "VideoWriter")),
        _Opener("writeOpticalFlow", 0, "path", _REPLACE),
        _Opener("FileStorage", 0, "filename", _opencv_flags),
    ],
    "pyarrow": [
        _Opener("memory_map", 0, "path", _mode_flags),
        _Opener("OSFile", 0, "path", _mode_flags),
        _Opener("create_memory_map", 0, "path", _REPLACE),
        _Opener("input_stream", 0, "source", _READ),
        _Opener("output_stream", 0, "source", _REPLACE),
    ],
    "pyarrow.ipc": [
        *(_Opener(f"RecordBatch{kind}Writer.__init__", 1, "sink", _REPLACE) for kind in ("File", "Stream")),
        *(_Opener(f"RecordBatch{kind}Reader.__init__", 1, "source", _READ) for kind in ("File", "Stream")),
    ],
    "pyarrow.parquet": [
        _Opener("ParquetWriter.__init__", 1, "where", _REPLACE),
        _Opener("ParquetFile.__init__", 1, "source", _READ),
        _Opener("read_table", 0, "source", _READ),
    ],
    "pyarrow.dataset": [_Opener("write_dataset", 1, "base_dir", _FILL_FOLDER)],
    "pyarrow.feather": [_Opener("write_feather", 1, "dest", _REPLACE), _Opener("read_table", 0, "source", _READ)],
    "pyarrow.csv": [_Opener("write_csv", 1, "output_file", _REPLACE), _Opener("read_csv", 0, "input_file", _READ)],
    "polars": [
        *(_Opener(f"DataFrame.write_{kind}", 1, "file", _REPLACE) for kind in ("csv", "ipc", "json", "parquet")),
        *(_Opener(f"read_{kind}", 0, "source", _READ) for kind in ("csv", "ipc", "json", "parquet")),
    ],
    "SimpleITK": [_Opener("WriteImage", 1, "fileName", _REPLACE), _Opener("ReadImage", 0, "fileName", _READ)],
    "av": [_Opener("open", 0, "file", _mode_flags)],
    "faiss": [_Opener("write_index", 1, "", _REPLACE), _Opener("read_index", 0, "", _READ)],
    "soundfile": [_Opener("SoundFile.__init__", 1, "file", _sound_flags)],
    "torchvision.io.image": [_Opener("write_file", 0, "filename", _REPLACE), _Opener("read_file", 0, "path", _READ)],
}


def install(redirection: Redirection, undo: ExitStack) -> None:
    for library, openers in _OPENERS.items():
        when_imported(library, functools.partial(_adapt_library, redirection, undo, openers), undo)
    when_imported("sqlite3", functools.partial(_adapt_sqlite, redirection, undo), undo)
    when_imported("lmdb", functools.partial(_adapt_lmdb, redirection, undo), undo)
    if sys.platform == "linux":
        when_imported("multiprocessing.shared_memory", functools.partial(_adapt_shared_memory, undo), undo)
        when_imported("multiprocessing.connection", functools.partial(_adapt_sockets, redirection, undo), undo)


def _adapt_sockets(redirection: Redirection, undo: ExitStack, connection: Any) -> None:
    """A loader waits for ever if its socket's folder is redirected, or lies as deep as our temporary one can."""
    choose = connection.arbitrary_address

    def arbitrary_address(family: str) -> Any:
        if family != "AF_UNIX":
            return choose(family)
        address = _locate(redirection, choose(family), _UPDATE)
        is_too_long = len(os.fsencode(address)) > _LONGEST_SOCKET
        return f"\0listener-{os.urandom(16).hex()}" if is_too_long else address  # a name that is no file

    patching.patch(undo, connection, "arbitrary_address", arbitrary_address)


def _locate(redirection: Redirection, name: Any, flags: int) -> Any:
    is_name = isinstance(name, str | bytes | os.PathLike)
    if not is_name or (flags == _READ and redirection.is_empty()):
        return name
    if flags == _FILL_FOLDER:
        return name if "://" in os.fsdecode(name) else _folder_to_fill(redirection, os.fsdecode(name))
    try:
        path = redirection.resolve(os.fsdecode(name))
        location = redirection.locate_for_open(path, flags)
    except (FileNotFoundError, NotADirectoryError):
        if _is_real_place(name):  # the script has deleted a folder on the way
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(name)) from None
        return name  # it may be an address. If not, the library fails in its own way
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(name)) from None
    return name if location == path else system.outer(location)


def _folder_to_fill(redirection: Redirection, name: str) -> str:
    os.makedirs(name, exist_ok=True)
    path = redirection.resolve(name)
    return name if redirection.is_exempt(path + "/") else system.outer(redirection.copy_up(path))


def _is_real_place(name: Any) -> bool:
    return bool(name) and bool(system.native.access(os.path.dirname(os.fsdecode(name)) or ".", os.F_OK))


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
        if name in ("", ":memory:"):
            return name
        if os.path.exists(name) and not os.access(name, os.W_OK):
            return str(_locate(redirection, name, _READ))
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


def _adapt_lmdb(redirection: Redirection, undo: ExitStack, lmdb: Any) -> None:
    """A database is a folder or a file. Even a reader writes to the lock file beside its data."""
    original = lmdb.open

    def open_environment(path: Any, *args: Any, **options: Any) -> Any:
        options = dict(zip(("map_size", "subdir", "readonly"), args, strict=False)) | options
        has_folder, is_readonly = options.get("subdir", True), options.get("readonly", False)
        name = os.fsdecode(path)
        if has_folder and not is_readonly and options.get("create", True):
            os.makedirs(name, exist_ok=True)
        data = os.path.join(name, "data.mdb") if has_folder else name
        location = _locate(redirection, data, _READ if is_readonly else _UPDATE)
        if is_readonly and location == data and not redirection.is_exempt(redirection.resolve(name) + "/"):
            options["lock"] = False  # rather than copy a whole dataset
        return original(os.path.dirname(location) if has_folder else location, **options)

    def adapted(path: Any, *args: Any, **options: Any) -> Any:
        return (open_environment if len(args) <= 3 else original)(path, *args, **options)

    undo.callback(setattr, lmdb, "Environment", lmdb.Environment)
    patching.replace_class(lmdb, "Environment", adapted)
    patching.patch(undo, lmdb, "open", lmdb.Environment)


def _adapt_shared_memory(undo: ExitStack, module: Any) -> None:
    """On Linux a block is a file in /dev/shm, and may hold the data of another job."""

    def path_of(name: str) -> str:
        return f"/dev/shm/{name.lstrip('/')}"

    def unless_shared_memory(tell: Callable[[str, str], None]) -> Callable[[str, str], None]:
        return lambda name, kind: None if kind == "shared_memory" else tell(name, kind)

    as_files = SimpleNamespace(
        shm_open=lambda name, flags, mode=0o777: os.open(path_of(name), flags, mode),
        shm_unlink=lambda name: os.unlink(path_of(name)),
    )
    patching.patch(undo, module, "_posixshmem", as_files)
    tracker = importlib.import_module("multiprocessing.resource_tracker")  # at its end, it would remove the real one
    for name in ("register", "unregister"):
        patching.patch(undo, tracker, name, unless_shared_memory(getattr(tracker, name)))
