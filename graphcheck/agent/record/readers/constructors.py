"""Which line is building an object, as seen from the constructor of its base class."""

from __future__ import annotations

from graphcheck.agent.record.readers import stacks
from graphcheck.agent.record.readers.stacks import Stack

_MOST_DECORATORS = 8


def calling_stack(instance: object) -> Stack:
    """The running stack, without the constructors of the instance's classes and without their decorators."""
    codes = set()
    for kind in type(instance).__mro__:
        function = vars(kind).get("__init__")
        for _ in range(_MOST_DECORATORS):
            codes.add(getattr(function, "__code__", None))
            function = getattr(function, "__wrapped__", None)
            if function is None:
                break
    return stacks.outside(codes, stacks.capture())
