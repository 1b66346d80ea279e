"""Imports PyTorch once, and forks for each further run of a command. It never runs the user's code itself."""

from __future__ import annotations

import gc
import importlib
import os
import pickle
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Mapping

from graphcheck.agent import dry_run, import_watch
from graphcheck.agent.torch_api.file_functions import COMPILER
from graphcheck.base import garbage
from graphcheck.base.import_record import ImportRecord
from graphcheck.sandbox import launcher


def serve(descriptor: int) -> None:
    """Returns only in a process that is set up as one of a dry run, and is to run the script."""
    records: list[ImportRecord] = []
    import_watch.watch(records.append)
    with garbage.paused():
        importlib.import_module(COMPILER)
        gc.freeze()  # so that a fork need not copy the memory to collect it
    if threading.active_count() > 1:  # a fork would lack the others
        sys.exit()
    with socket.socket(fileno=descriptor) as parent, parent.makefile("rb") as requests:
        parent.sendall(pickle.dumps(records[0]))
        while True:
            environment, path = pickle.load(requests)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # about OpenBLAS's threads, which expect forks
                if not os.fork():
                    break
        os.setsid()
        parent.sendall(pickle.dumps(os.getpid()))
    _become_dry_run(environment, path)


def _become_dry_run(environment: Mapping[str, str], path: list[str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    try:
        launcher.confine([sys.executable])
    except SystemExit:  # the launcher has ended, and the parent has the script's status
        os._exit(0)
    tempfile.tempdir = None
    sys.path[:] = path
    dry_run.start()
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, "")
