"""Takes the `ImportRecord` of this process."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from itertools import takewhile
from types import ModuleType

from graphcheck.agent.imports import when_imported
from graphcheck.agent.torch_api.file_functions import COMPILER, GENERATED_MODULE
from graphcheck.base.events import PACKAGE_FOLDER
from graphcheck.base.import_record import ImportRecord
from graphcheck.base.settings import HELPERS_ALLOWED

_LEFT_OUT = ("__main__", "__mp_main__", GENERATED_MODULE)


def watch(tell: Callable[[ImportRecord], None]) -> None:
    """For start-up. A process that makes no optimizer may never get as far as `tell`."""
    path = list(sys.path)
    environment = set(os.environ.items())
    before_torch: set[str] = set()

    def note_torch(_: ModuleType) -> None:
        earlier = takewhile("torch".__ne__, _packages())  # a module stays in its place until it has been imported
        before_torch.update(name for name in earlier if name not in sys.stdlib_module_names)

    def note_compiler(_: ModuleType) -> None:
        variables = frozenset(name for name, _ in environment ^ set(os.environ.items())) - {HELPERS_ALLOWED}
        tell(ImportRecord(path, frozenset(before_torch), _packages(), variables))

    when_imported("torch", note_torch)
    when_imported(COMPILER, note_compiler)


def _packages() -> dict[str, str | None]:
    """Less the script and graphcheck. A lazy module would import what it stands for if it were asked for its file."""
    found = {}
    for name, module in list(sys.modules.items()):
        if "." not in name and issubclass(type(module), ModuleType) and name not in _LEFT_OUT:
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if not str(file).startswith(PACKAGE_FOLDER):
                found[name] = file
    return found
