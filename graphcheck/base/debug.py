"""With GRAPHCHECK_DEBUG set, every exception that graphcheck handles in silence is printed."""

from __future__ import annotations

import os
import sys
import traceback
from typing import IO

VARIABLE = "GRAPHCHECK_DEBUG"


def is_on() -> bool:
    return os.environ.get(VARIABLE, "") not in ("", "0")


def swallowed(error: BaseException, context: str) -> None:
    if is_on():
        print(f"graphcheck debug: {context}:\n{''.join(traceback.format_exception(error))}", file=sys.stderr)


def hidden_output() -> IO[bytes]:
    """For a run that the user did not ask to see. Only when debugging does it show."""
    return open(os.dup(2) if is_on() else os.devnull, "wb")
