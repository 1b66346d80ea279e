"""The finding for a tensor from inference mode that autograd has refused."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

import torch

from graphcheck.agent.postmortem.bindings import Bindings, contents, is_a
from graphcheck.agent.postmortem.crash import CrashContext
from graphcheck.agent.postmortem.earlier_lines import EarlierLine, lines_before
from graphcheck.agent.postmortem.inferred import by_rule
from graphcheck.agent.postmortem.no_graph import block_of
from graphcheck.agent.record.state.tensors import shape_of
from graphcheck.base.events import RefusedInference, Site
from graphcheck.lint.findings import Finding
from graphcheck.lint.rules import inference_tensor
from graphcheck.source import dataflow, files


def findings(crash: CrashContext) -> Iterator[Finding]:
    tensor = next(_suspects(crash), None)
    name = None if tensor is None else crash.names.of_tensors([tensor]).get(id(tensor))
    made_at = _maker(tensor, lines_before(crash))
    event = RefusedInference(crash.message, crash.site, name, () if tensor is None else shape_of(tensor), made_at)
    for finding in by_rule(inference_tensor.RULE, [event], inferred=[made_at]):
        yield replace(finding, message=f"{finding.message} (inferred)") if made_at else finding


def _suspects(crash: CrashContext) -> Iterator[torch.Tensor]:
    """The inference tensors that the failing line mentions, and then those of the library's frames below it."""
    values = []
    for frame, span in crash.own_frames[:1]:
        statement = files.statement_at(span)
        for name in sorted(dataflow.reads(statement)) if statement else ():
            values += Bindings.of_frame(frame).named(name)
    for value in (*values, *crash.innermost_values()):
        for item in contents(value):
            if is_a(item, torch.Tensor) and item.is_inference():
                yield item


def _maker(tensor: torch.Tensor | None, earlier_lines: list[EarlierLine]) -> Site | None:
    """The assignment under inference mode whose target holds the tensor, or else the latest call under that mode."""
    inside = [line for line in earlier_lines if block_of(line.place.bindings, line.site.span, [torch.inference_mode])]
    for line in inside:
        if not isinstance(line.node, ast.Assign):
            continue
        if tensor is not None and any(value is tensor for target in line.node.targets for value in line.values(target)):
            return Site((files.span_of(line.node.value, line.place.file), *line.place.callers))
    return next((line.site for line in inside if isinstance(line.node, ast.Call)), None)
