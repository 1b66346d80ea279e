"""The `with` blocks and decorators that switch gradients off."""

from __future__ import annotations

import ast
from typing import NamedTuple

from graphcheck.base.events import Site, Span
from graphcheck.source import files
from graphcheck.source.project import last_name

NAMES = ("no_grad", "inference_mode", "set_grad_enabled")


class SwitchedCall(NamedTuple):
    """A call that runs under such a switch."""

    switch: Span
    site: Site  # from the frame that is inside the switch, outwards
    decorated: str | None  # the function's name, if the switch is its decorator


def contexts_of(owner: ast.AST) -> list[ast.expr]:
    """The decorators of a function, or the context managers of a `with`."""
    if isinstance(owner, ast.With | ast.AsyncWith):
        return [item.context_expr for item in owner.items]
    return getattr(owner, "decorator_list", [])


def name_of(context: ast.expr) -> str:
    """`no_grad`, for `torch.no_grad()`."""
    return last_name(context.func if isinstance(context, ast.Call) else context)


def innermost(site: Site, names: tuple[str, ...] = NAMES) -> SwitchedCall | None:
    """For a call that ran without gradients. So a wrapper such as `maybe_no_grad()` counts too."""
    for index, frame in enumerate(site.frames):
        for owner in reversed(files.enclosing(frame)):
            for context in reversed(contexts_of(owner)):
                if name_of(context).endswith(names):
                    decorated = owner.name if isinstance(owner, ast.FunctionDef) else None
                    return SwitchedCall(files.span_of(context, frame.file), Site(site.frames[index:]), decorated)
    return None
