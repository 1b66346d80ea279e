"""The finding for a backward through a graph that an earlier one has freed."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

import torch

from graphcheck.agent.postmortem.bindings import Bindings, contents
from graphcheck.agent.postmortem.crash import CrashContext
from graphcheck.agent.postmortem.earlier_lines import EarlierLine
from graphcheck.agent.postmortem.graph_summary import GraphSummary
from graphcheck.agent.record.state.graph import walk
from graphcheck.base import torch_messages
from graphcheck.base.events import Site, Span
from graphcheck.lint import phrases
from graphcheck.lint.findings import Finding, Fix
from graphcheck.lint.rules import freed_graph
from graphcheck.lint.rules._rule import BACKWARD, finding, labels
from graphcheck.source import dataflow, files


def findings(crash: CrashContext, graph: GraphSummary, earlier_lines: list[EarlierLine]) -> Iterator[Finding]:
    call = phrases.backward(crash.site)
    for line, loss in _freeing_calls(earlier_lines):
        losses = [value.grad_fn for value in line.values(loss) if isinstance(value, torch.Tensor)]
        is_this_call = line.site.span == crash.site.span
        if is_this_call or line.place.is_earlier_iteration:
            continue
        if shared := _shared(graph, losses):
            name = next((each.name for each in crash.variables if _node_of(each.value) is shared), None)
            part = f"the graph of {name}" if name else "a graph"
            message = f"{call} runs into {part}, which {phrases.backward(line.site)} has freed (inferred)"
            yield _finding(
                crash, message, line.site, freed_graph.fixes_for_shared(name or "what they share", line.site)
            )
            return
    message = f"{call} runs into a graph that an earlier backward has freed"
    if kept := phrases.listed(_kept_across_iterations(crash, graph)):
        fixes = freed_graph.fixes_for_carried(kept)
        yield _finding(crash, f"{message}; {kept} brings a graph into the iteration (inferred)", None, fixes)
    else:
        yield _finding(crash, message, None, [freed_graph.COMPUTE_AFRESH])


def _finding(crash: CrashContext, message: str, freed_by: Site | None, fixes: list[Fix]) -> Finding:
    marks = labels(crash.site, "needs what it had saved", number=2 if freed_by else None, primary=True, calls=BACKWARD)
    if freed_by:
        marks += labels(freed_by, "frees the graph (inferred)", number=1, apart_from=crash.site)
    return finding(
        freed_graph.RULE,
        "error",
        message,
        freed_by or crash.site,
        crash.site,
        (),
        silent=False,
        labels=tuple(marks),
        fixes=tuple(fixes),
        raised=torch_messages.FREED_GRAPH,
    )


def _freeing_calls(earlier_lines: list[EarlierLine]) -> Iterator[tuple[EarlierLine, ast.expr]]:
    """Each with the variables that may still hold its graph."""
    rebound: dict[tuple[Span, ...], set[str]] = {}  # in each call of a function, between an earlier line and the error
    for line in earlier_lines:
        lost = rebound.setdefault(line.place.callers, set())
        match line.node:
            case ast.Assign() | ast.AugAssign():
                lost |= dataflow.writes(line.node)
            case ast.Call(ast.Attribute(receiver, "backward" | "grad"), arguments, keywords):
                flags = (word.value for word in keywords if word.arg in ("retain_graph", "create_graph"))
                if not any(value is True for flag in flags for value in line.values(flag)):
                    parts: list[ast.AST] = [receiver, *arguments[:1]]
                    if any(lost & dataflow.reads(part) for part in parts):
                        parts += sorted(files.statements_feeding(line.site.span), key=lambda each: -each.lineno)
                    names = (node for part in parts for node in ast.walk(part) if dataflow.dotted(node) not in lost)
                    yield from ((line, node) for node in names if isinstance(node, (ast.Name, ast.Attribute)))


def _shared(graph: GraphSummary, losses: list[Any]) -> Any:
    """The last op that another loss has in common with this one."""
    return next((node for node in walk(losses) if node in graph.reach and node.next_functions), None)


def _node_of(value: object) -> Any:
    return value.grad_fn if isinstance(value, torch.Tensor) else None


def _kept_across_iterations(crash: CrashContext, graph: GraphSummary) -> Iterator[str]:
    """The variables with a graph that the body of the innermost loop, or of the function, reads before it sets them.

    Failing that, the attributes that hold a part of this graph.
    """
    for frame, span in crash.own_frames:
        around = (node for node in files.enclosing(span) if isinstance(node, (ast.For, ast.While, ast.FunctionDef)))
        bindings = Bindings.of_frame(frame)
        for block in reversed(list(around)):
            set_there = {name for statement in block.body for name in dataflow.writes(statement)}
            found = []
            for name in sorted(dataflow.inherited(dataflow.flattened(block.body))):
                if isinstance(block, ast.FunctionDef) and "." not in name:
                    continue
                values = [item for value in bindings.named(name) for item in contents(value)]
                if any(graph.holds(value) or (name in set_there and _node_of(value)) for value in values):
                    found.append(name)
            if found:
                yield from found
                return
    yield from (each.name for each in crash.variables if each.is_member and graph.holds(each.value))
