"""Command lines for our own helper processes."""

from __future__ import annotations

import sys
from pathlib import Path
from types import ModuleType


def helper_command(module: str, *libraries: ModuleType) -> list[str]:
    """Calls the module's `main` with the words that follow, in a Python that runs none of the user's start-up code."""
    folders = [Path(__file__).parents[2], *(Path(library.__path__[0]).parent for library in libraries)]
    code = f"import sys; sys.path += {list(map(str, folders))!a}; from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-I", "-S", "-B", "-c", code]
