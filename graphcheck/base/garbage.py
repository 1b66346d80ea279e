"""Pauses the garbage collector, for code that makes many objects and no garbage."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def age_all() -> None:
    """Moves all objects to the oldest generation, unread. Each younger one would otherwise go through them in turn."""
    if not gc.get_freeze_count():  # the program's own frozen objects stay so
        gc.freeze()
        gc.unfreeze()
