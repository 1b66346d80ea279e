"""The script behind `SCRIPT:FUNCTION`: imports the file, and calls the function until it is stopped."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import inspect
import os
import sys

# A function may need some calls before its first backward, to fill a replay buffer, say.
_CALLS_WITHOUT_BACKWARD = 1000


def main() -> None:
    from graphcheck.runner.channel import Channel

    _, name, *sys.argv = sys.argv
    path = os.path.abspath(sys.argv[0])
    sys.path.insert(0, os.path.dirname(path))
    loader = importlib.machinery.SourceFileLoader(os.path.splitext(os.path.basename(path))[0], path)
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(loader.name, module)
    loader.exec_module(module)

    channel = Channel.inherited()
    assert channel is not None
    function = getattr(module, name, None)
    if not callable(function):
        return channel.send("unusable", f"{sys.argv[0]} has no function named {name!r}".encode())
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        return channel.send("unusable", f"{name} must be callable with no arguments ({error})".encode())
    calls = 0
    while calls < _CALLS_WITHOUT_BACKWARD or os.getpid() in channel.senders("training"):
        function()
        calls += 1
    return None


if __name__ == "__main__":
    main()
