"""The environment variables by which a process knows that one of our commands has started it."""

import os

# Each names a `Channel`.
DRY_RUN = "GRAPHCHECK_RUN"
MONITOR = "GRAPHCHECK_MONITOR"

AGENT_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "agent")
STARTUP_FOLDER = os.path.join(AGENT_FOLDER, "startup")  # goes first on PYTHONPATH
EARLIER_CELLS = "GRAPHCHECK_EARLIER_CELLS"  # set while the cells before a dry cell run again, which are not checked

# For runs that are compared. Sets keep their order, and the idle threads of one run do not spin on the other's cores.
REPEATABLE = {"PYTHONHASHSEED": "0", "OMP_WAIT_POLICY": "PASSIVE"}
