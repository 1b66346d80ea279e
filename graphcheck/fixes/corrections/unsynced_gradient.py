"""Corrects `unsynced-gradient`: call DDP's wrapper, and not the module in it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from graphcheck.base.events import Backward
from graphcheck.base.interventions import NoDdp
from graphcheck.fixes.edits import File, NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.lint import phrases
from graphcheck.lint.findings import Finding
from graphcheck.source import dataflow


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    if finding.fixes[0].kind != "call-wrapper":
        raise NotApplicable
    backwards = [call for call in program.calls if isinstance(call, Backward) and call.site == finding.sites[1]]
    sites = {layer.site for call in backwards for layer in call.layers if layer.site and layer.uses & finding.leaves}
    splices = {}
    for site in sites:
        for frame in reversed(site.frames):
            file = program.sources[frame.file]
            call = file.node_at(frame)
            if isinstance(call, ast.Call) and (wrapper := _wrapper_of(file, call)):
                splices[file.replace(call.func, wrapper)] = f"{wrapper} in place of {file.code(call.func)}"
                break
        else:
            raise NotApplicable  # a method of the module, which the wrapper does not have
    yield Edit(
        f"call {phrases.listed(sorted(splices.values()))}",
        tuple(sorted(splices)),
        "corrected",
        f"the ranks now average the gradient of {phrases.networks(finding.leaves)}",
        intervention=NoDdp(),
    )


def _wrapper_of(file: File, call: ast.Call) -> str | None:
    """`model`, for `model.module(x)`, `model.module.forward(x)`, and `bare(x)` after `bare = model.module`."""
    callee = call.func
    if isinstance(callee, ast.Attribute) and callee.attr == "forward":
        callee = callee.value
    if isinstance(callee, ast.Name):
        scope = file.parents[file.statements_around(call)[-1]]
        setting = [
            node for node in ast.walk(scope) if isinstance(node, ast.Assign) and callee.id in dataflow.writes(node)
        ]
        if len(setting) != 1:
            return None
        callee = setting[0].value
    match callee:
        case ast.Attribute(wrapper, "module") | ast.IfExp(_, ast.Attribute(wrapper, "module")):
            return dataflow.dotted(wrapper)
        case ast.Call(ast.Name("getattr"), [wrapper, ast.Constant("module"), *_]):
            return dataflow.dotted(wrapper)
        case ast.Call(ast.Attribute(attr="unwrap_model"), [wrapper]):
            return dataflow.dotted(wrapper)
    return None
