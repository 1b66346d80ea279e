"""The environment by which a process knows that one of our commands has started it."""

import os

# Each names a `Channel`.
DRY_RUN = "GRAPHCHECK_RUN"
MONITOR = "GRAPHCHECK_MONITOR"

STARTUP_FOLDER = os.path.join(os.path.dirname(__file__), "startup")  # goes first on PYTHONPATH
