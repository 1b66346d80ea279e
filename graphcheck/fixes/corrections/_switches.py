"""The `with` block or the decorator that switches gradients off around a call, as syntax."""

from __future__ import annotations

import ast
from typing import NamedTuple

from graphcheck.base.events import Site
from graphcheck.fixes.edits import File, NotApplicable
from graphcheck.fixes.program import Program
from graphcheck.source.grad_switches import contexts_of, name_of

_REMOVABLE = ("no_grad", "inference_mode")  # `set_grad_enabled` takes a condition, which an edit would drop


class Switch(NamedTuple):
    """One use of `no_grad` or `inference_mode`, around some call."""

    file: File
    node: ast.expr
    owner: ast.With | ast.FunctionDef
    site: Site  # of the call, from the frame that is in the owner outwards

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def is_conditional(self) -> bool:
        """As `inference_mode(not training)` is."""
        given = (
            [*self.node.args, *(word.value for word in self.node.keywords)] if isinstance(self.node, ast.Call) else []
        )
        return any(ast.unparse(argument) != "True" for argument in given)


def around(program: Program, site: Site, names: tuple[str, ...] = _REMOVABLE) -> list[Switch]:
    """Innermost first."""
    found = []
    for index, frame in enumerate(site.frames):
        file = program.sources[frame.file]
        for owner in reversed(file.enclosing(frame)):
            if isinstance(owner, ast.With | ast.FunctionDef):
                found += [Switch(file, node, owner, Site(site.frames[index:])) for node in of(owner, names)]
            if isinstance(owner, ast.FunctionDef):
                break
    return found


def only_one_around(program: Program, site: Site) -> Switch:
    """With a second one, or with a condition, an edit of the first would not do what it says."""
    found = around(program, site)
    if len(found) != 1 or found[0].is_conditional:
        raise NotApplicable
    return found[0]


def of(owner: ast.AST, names: tuple[str, ...] = _REMOVABLE) -> list[ast.expr]:
    return [node for node in contexts_of(owner) if name_of(node) in names]
