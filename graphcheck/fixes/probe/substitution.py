"""Runs edited source in place of the user's files, under their own names, and without touching them."""

from __future__ import annotations

import base64
import importlib.machinery
import importlib.util
import io
import linecache
import os
import sys
from types import CodeType
from typing import IO, Any

_RUN_SCRIPT = (
    "import os, runpy, sys; del sys.argv[0]; script = os.path.abspath(sys.argv[0]);"
    "sys.path[:not sys.flags.safe_path] = [os.path.dirname(os.path.realpath(script))] * (not sys.flags.safe_path);"
    "runpy.run_path(script, run_name='__main__')"
)


def install(files: dict[str, str]) -> None:
    """`files` has the content for each path, in base64."""
    contents = {os.path.realpath(path): base64.b64decode(content) for path, content in files.items()}
    if not contents:
        return
    if os.path.realpath(sys.argv[0]) in contents:
        # The interpreter reads its main script in C, out of our reach. runpy does not.
        interpreter = [word for word in sys.orig_argv[1 : -len(sys.argv)] if word != "--"]
        os.execv(sys.executable, [sys.executable, *interpreter, "-c", _RUN_SCRIPT, *sys.argv])
    loader = importlib.machinery.SourceFileLoader
    get_code = loader.get_code
    open_code = io.open_code

    def get_edited_code(self: Any, name: str) -> CodeType | None:
        content = contents.get(os.path.realpath(self.path))
        return get_code(self, name) if content is None else compile(content, self.path, "exec", dont_inherit=True)

    def open_edited_code(path: str) -> IO[bytes]:
        content = contents.get(os.path.realpath(path))
        return open_code(path) if content is None else io.BytesIO(content)

    loader.get_code = get_edited_code  # type: ignore[method-assign, assignment]
    io.open_code = open_edited_code
    for path in files:
        lines = io.StringIO(importlib.util.decode_source(contents[os.path.realpath(path)])).readlines()
        linecache.cache[path] = (0, None, lines, path)
