"""Python imports this at start-up, in every process of a dry run, because its folder is first on PYTHONPATH."""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]

    # Load our package alone: putting its parent on the path could shadow the user's own packages.
    package = os.path.dirname(os.path.dirname(here))
    spec = importlib.util.spec_from_file_location("graphcheck", os.path.join(package, "__init__.py"))
    if spec and spec.loader and sys.version_info >= (3, 11):  # a launcher may start any Python
        sys.modules["graphcheck"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["graphcheck"])
        importlib.import_module("graphcheck.runner.child").start()

    ours = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    else:
        sys.modules["sitecustomize"] = ours


_start()
