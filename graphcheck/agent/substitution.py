"""Runs edited or instrumented source in place of the user's files, under their names, and without touching them."""

from __future__ import annotations

import ast
import importlib.machinery
import importlib.util
import io
import linecache
import os
import runpy
import sys
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any

from graphcheck.base import system
from graphcheck.source import positions

_RUN_SCRIPT = "__import__('graphcheck.agent.substitution', fromlist=['run_script']).run_script()"

_installed: list[Substitution] = []


def run_script() -> None:
    """Under `python -c`, runs the first argument as `python SCRIPT` would, in the real `__main__`.

    runpy would give it a module that `multiprocessing` does not know, and that is gone before `atexit`.
    """
    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])
    sys.path[0] = sys.path[0] or os.path.dirname(os.path.realpath(path))  # it is empty, except under -P
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    main = vars(sys.modules["__main__"])
    main.update(__file__=path, __cached__=None, __loader__=loader)
    is_substituted = _installed and _installed[0].covers(path)
    exec(loader.get_code("__main__") if is_substituted else loader.source_to_code(loader.get_data(path), path), main)  # type: ignore[arg-type]


def tree_to_run(path: str, text: str) -> ast.Module:
    """For source that Python does not load by itself, as a notebook's."""
    return _installed[0].tree_of(text.encode(), path) if _installed else ast.parse(text, path)


class Substitution:
    """Makes Python compile edited or instrumented source for some files, for the life of the process.

    `edited` has the content for some paths. `instrument` is applied to those and to the `instrumented` paths.
    """

    def __init__(self, edited: Mapping[str, bytes], instrumented: Iterable[str]) -> None:
        self.instrument: Callable[[str, ast.Module], ast.Module] = lambda path, tree: tree
        self._contents = {os.path.realpath(path): content for path, content in edited.items()}
        self._paths = {*self._contents, *map(os.path.realpath, instrumented)}
        for path in edited:
            lines = io.StringIO(importlib.util.decode_source(self._contents[os.path.realpath(path)])).readlines()
            linecache.cache[path] = (0, None, lines, path)

    def covers(self, path: str) -> bool:
        return os.path.realpath(path) in self._paths

    def install(self) -> None:
        """It may start this process anew."""
        if self.covers(sys.argv[0]):
            # The interpreter reads its main script in C, out of our reach.
            interpreter = [word for word in sys.orig_argv[1 : -len(sys.argv)] if word != "--"]
            system.become([sys.executable, *interpreter, "-c", _RUN_SCRIPT, *sys.argv])
        _installed.append(self)
        loader = importlib.machinery.SourceFileLoader
        get_code = loader.get_code

        def get_our_code(loader: Any, name: str) -> CodeType | None:
            if not self.covers(loader.path):
                return get_code(loader, name)
            return self._compile(loader.get_data(loader.path), loader.path, "exec")

        loader.get_code = get_our_code  # type: ignore[method-assign, assignment]
        runpy.compile = self._compile  # type: ignore[attr-defined]

    def tree_of(self, content: bytes, path: str) -> ast.Module:
        tree = ast.parse(self._contents.get(os.path.realpath(path), content), path)
        positions.compiled_from(path, tree := self.instrument(path, tree))
        return tree

    def _compile(self, content: bytes, path: str, mode: str) -> CodeType:
        code: CodeType = compile(self.tree_of(content, path), path, mode, dont_inherit=True)
        return code
