"""Writes a report or a baseline."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from graphcheck.base.errors import GraphcheckError


def write(path: Path, text: str) -> None:
    """An ordinary file is replaced in one move, so that a reader or a kill never meets half of it."""
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()) or not os.access(path.parent, os.W_OK):
            path.write_text(text, encoding="utf-8")
        else:
            _replace(path, text)
    except OSError as error:
        raise GraphcheckError(f"cannot write {path}: {error.strerror}") from None


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".graphcheck-{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
