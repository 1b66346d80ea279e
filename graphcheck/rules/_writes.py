"""How an in-place write is spelt out of place."""

from __future__ import annotations

import ast

from graphcheck.source import files
from graphcheck.trace import Site, Span

_NO_TWIN = ("copy_", "zero_", "fill_", "set_", "normal_", "uniform_", "bernoulli_", "resize_", "fill_diagonal_")


def out_of_place(site: Site, op: str) -> str | None:
    """Advice for this write, or None if it has no plain counterpart."""
    advice = _out_of_place(site.library or site.span, op)
    if advice and site.library:
        return f"in {files.shown_path(site.library.file).rpartition('site-packages/')[2]}, {advice}"
    return advice


def _out_of_place(span: Span, op: str) -> str | None:
    match files.node_at(span):
        case ast.AugAssign(ast.Name() | ast.Attribute() as target, operator, value):
            return f"write it out of place: {ast.unparse(target)} = {ast.unparse(ast.BinOp(target, operator, value))}"
        case ast.Call(ast.Attribute(_, method)) if method == op and op.endswith("_") and op not in _NO_TWIN:
            return f"call {op[:-1]}() in place of {op}(), and use its result"
        case ast.Call(keywords=keywords) if any(keyword.arg == "out" for keyword in keywords):
            return "drop out=, and use the result"
        case ast.Call() if not op.endswith("_") and not op.startswith(("all_", "broadcast", "reduce", "recv")):
            return f"set inplace=False for this {op}"
    return None
