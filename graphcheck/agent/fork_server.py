"""Imports PyTorch once, and forks for each further run of a command. It never runs the user's code itself."""

from __future__ import annotations

import gc
import importlib
import os
import pickle
import site
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from types import ModuleType

from graphcheck.agent import dry_run, import_watch, substitution
from graphcheck.agent.torch_api.file_functions import COMPILER
from graphcheck.base import garbage
from graphcheck.base.import_record import ImportRecord
from graphcheck.sandbox import launcher


def serve(descriptor: int) -> None:
    """It returns only in a fork, once that has run the script."""
    records: list[ImportRecord] = []
    import_watch.watch(records.append)
    with garbage.paused(), _only_installed_modules():
        importlib.import_module("torch")
        of_torch = set(sys.modules)
        importlib.import_module(COMPILER)
        gc.freeze()  # so that a fork need not copy the memory to collect it
    of_compiler = sys.modules.keys() - of_torch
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
    _become_dry_run(environment, path, of_compiler)
    substitution.run_script()


@contextmanager
def _only_installed_modules() -> Iterator[None]:
    """PyTorch looks for optional modules such as `cuda`. A project that is installed for editing may have one."""
    sites = [*site.getsitepackages(), site.getusersitepackages()]
    standard = takewhile(lambda entry: entry not in sites, sys.path)
    sys.path[:] = [*standard, *(entry for entry in sys.path if entry in sites)]
    others = [each for each in sys.meta_path if _is_from_pth_file(each)]
    sys.meta_path[:] = [each for each in sys.meta_path if each not in others]
    yield
    sys.meta_path += others


def _is_from_pth_file(finder: object) -> bool:
    package = finder.__module__.partition(".")[0]
    return package not in sys.stdlib_module_names and package != "graphcheck"


def _become_dry_run(environment: Mapping[str, str], path: list[str], of_compiler: Container[str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    try:
        launcher.confine([sys.executable])
    except SystemExit:  # the launcher has ended, and the parent has the script's status
        os._exit(0)
    tempfile.tempdir = None
    sys.path[:] = path
    with _sharing_patches_with(of_compiler):
        dry_run.start()
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, "")


@contextmanager
def _sharing_patches_with(late_modules: Container[str]) -> Iterator[None]:
    """In a new process these are imported after our patches, so their `from x import f` gets the patched `f`."""
    spaces = {name: vars(module) for name, module in list(sys.modules.items()) if type(module) is ModuleType}
    before = [(space, space.copy()) for space in spaces.values()]
    yield
    patched = {
        id(old): space[name]
        for space, earlier in before
        for name, old in earlier.items()
        if space.get(name, old) is not old and callable(old)
    }
    for module, space in spaces.items():
        if module in late_modules:
            space.update({name: patched[id(value)] for name, value in space.items() if id(value) in patched})
