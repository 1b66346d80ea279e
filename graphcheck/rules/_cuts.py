"""What to say about a cut in the graph, for the two rules that blame one."""

from __future__ import annotations

import ast

from graphcheck import phrases, source
from graphcheck.findings import Fix
from graphcheck.trace import Cut, Site, Span

_ADVICE = {
    "no_grad": ("leave-no-grad", "run this forward outside no_grad"),
    "checkpoint": (
        "non-reentrant",
        "pass use_reentrant=False: a reentrant checkpoint needs an input that requires grad",
    ),
    "frozen": ("unfreeze", "set requires_grad=True on the parameters to train, before the forward"),
    "detach": ("keep-graph", "drop this detach, or detach only the copy that must not train them"),
    "data": ("keep-graph", "use the tensor itself, not its .data"),
}
_ESCAPES = ("item", "tolist", "numpy", "__array__", "__float__", "__int__", "tensor", "as_tensor", "new_tensor")
_CHOICES = ("argmax", "argmin", "max", "min", "argsort", "topk", "sort", "multinomial")


def is_real(cut: Cut) -> bool:
    """Whether it can be the reason for a missing gradient, unlike a copy of the weights that is made on purpose."""
    return cut.site is not None and bool(cut.leaves)


def blamed(cut: Cut) -> Site:
    """For no_grad, the line inside that block, and not the layer that it calls."""
    assert cut.site is not None
    if cut.kind == "no_grad":
        for index, frame in enumerate(cut.site.frames):
            if _in_no_grad(frame):
                return Site(cut.site.frames[index:])
    return cut.site


def _in_no_grad(span: Span) -> bool:
    for node in source.enclosing(span):
        switches: list[ast.AST] = [*getattr(node, "items", ()), *getattr(node, "decorator_list", ())]
        if any(
            word in ast.unparse(switch) for switch in switches for word in ("no_grad", "inference_mode", "set_grad")
        ):
            return True
    return False


def effect(cut: Cut) -> str:
    networks = phrases.networks(cut.leaves)
    return {
        "no_grad": f"runs {networks} with gradients switched off",
        "checkpoint": f"has no input that requires grad, so it records nothing for {networks}",
        "frozen": f"freezes {networks}",
    }.get(cut.kind, f"cuts the graph here, so that nothing leads back to {networks}")


def advice(cut: Cut) -> Fix:
    if cut.kind in _ADVICE:
        return Fix(*_ADVICE[cut.kind])
    if cut.kind in _ESCAPES:
        return Fix("keep-graph", "compute on the tensors themselves, with torch ops; torch.stack joins several")
    if cut.kind in _CHOICES:
        return Fix(
            "soften",
            f"the indices of {cut.kind} have no gradient: use probabilities in the loss, from softmax or gumbel_softmax",
        )
    return Fix(
        "soften",
        f"the result of {cut.kind.strip('_')} has no gradient: use a smooth function in the loss, such as sigmoid for a threshold",
    )


def traced(cuts: tuple[Cut, ...], escapes: tuple[Cut, ...]) -> list[Cut]:
    """The cuts, with each tensor that was rebuilt from plain values traced to where those values left torch."""
    found = [cut for cut in cuts if is_real(cut)]
    for cut in cuts:
        for frame in cut.site.frames[:2] if cut.kind == "rebuilt" and cut.site else ():
            feeding = [source.span_of(statement, frame.file) for statement in source.statements_feeding(frame)]
            if sources := [escape for escape in escapes if escape.site and _within(escape.site, feeding, cut.site)]:
                found += sources
                break
    return found


def _within(site: Site, statements: list[Span], rebuilt: Site | None) -> bool:
    own = [frame for frame in site.frames if frame is site.span or not rebuilt or frame not in rebuilt.frames]
    return any(s.file == frame.file and s.line <= frame.line <= s.end_line for frame in own for s in statements)
