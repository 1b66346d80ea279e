"""How a process came by PyTorch, which tells whether another that has imported it already can take its place."""

from __future__ import annotations

from typing import NamedTuple


class ImportRecord(NamedTuple):
    """Modules are named by their top-level package."""

    path: list[str]  # `sys.path` at start-up, before the script's folder is added
    before_torch: frozenset[str]  # the modules that came first, less the standard library
    files: dict[str, str | None]  # of all modules, once PyTorch's compiler has been imported
    variables: frozenset[str]  # that were set or unset in the environment until then

    def allows(self, server: ImportRecord) -> bool:
        """Whether the script would find the same PyTorch in a fork of that server."""
        return (
            self.before_torch <= server.files.keys()
            and self.variables <= server.variables
            and all(self.files.get(name, file) == file for name, file in server.files.items())
        )
