"""Run a callback once the script has imported a module, so that we never import it ahead of the script."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from graphcheck.base import garbage

Callback = Callable[[ModuleType], None]
_LARGE_IMPORT = 200  # modules


def when_imported(name: str, callback: Callback, undo: ExitStack | None = None) -> None:
    """Call `callback(module)` right after `name` has been executed, or now if it already has. `undo` ends the wait."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, finder := _Finder(name, callback))
        if undo:
            undo.callback(lambda: sys.meta_path.remove(finder) if finder in sys.meta_path else None)


def speed_up(*names: str) -> None:
    """Have these modules imported without garbage collection, as all are that `when_imported` waits for."""
    for name in names:
        when_imported(name, lambda _: None)


class _Finder:
    """An import hook that gives one module a `_Loader`, and finds nothing by itself."""

    def __init__(self, name: str, callback: Callback) -> None:
        self.name = name
        self.callback = callback
        self.searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        # The finder stays until the module runs: a script may look a module up long before it imports it.
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    """Runs the module with its own loader, and then the callback."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader = loader
        self._finder = finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        known = len(sys.modules)
        # A large import would spend a fifth of its time in looking for garbage.
        with garbage.paused():
            self._loader.exec_module(module)
            if len(sys.modules) > known + _LARGE_IMPORT:
                garbage.age_all()
        if self._finder in sys.meta_path:
            sys.meta_path.remove(self._finder)
            self._finder.callback(module)
