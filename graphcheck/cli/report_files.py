"""The files of --json, --sarif, --svg and --html."""

from __future__ import annotations

import os
from pathlib import Path

from graphcheck.errors import GraphcheckError
from graphcheck.runner.target import Target


def check_writable(path: Path, target: Target) -> None:
    if path.suffix == ".py" or (target.script and path.exists() and path.samefile(target.script)):
        raise GraphcheckError(f"will not write a report over the source file {path}")
    if not path.parent.is_dir():
        raise GraphcheckError(f"cannot write {path}: there is no folder {path.parent}")
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        raise GraphcheckError(f"cannot write {path}: {error.strerror}") from None
    if not existed:
        path.unlink()


def write(path: Path, text: str) -> None:
    """An ordinary file is replaced in one move, so that a reader or a kill never meets half a report."""
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()) or not os.access(path.parent, os.W_OK):
            path.write_text(text, encoding="utf-8")
        else:
            draft = path.with_name(f".graphcheck-{os.getpid()}")
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
    except OSError as error:
        raise GraphcheckError(f"cannot write {path}: {error.strerror}") from None
