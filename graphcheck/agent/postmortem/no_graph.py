"""The finding for a loss that has no graph, or that does not depend on an input of `autograd.grad`."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from graphcheck.agent.postmortem.bindings import Bindings, is_a
from graphcheck.agent.postmortem.crash import CrashContext
from graphcheck.agent.postmortem.graph_summary import GraphSummary
from graphcheck.agent.record.state.optimizers import parameters_of
from graphcheck.agent.torch_api import internals
from graphcheck.base import torch_messages
from graphcheck.base.events import Site, Span
from graphcheck.lint import phrases
from graphcheck.lint.findings import Finding, Fix, Label
from graphcheck.lint.rules import detached_loss
from graphcheck.lint.rules._rule import BACKWARD, finding, labels
from graphcheck.source import dataflow, files


class _PossibleCut(NamedTuple):
    """A line at which the loss may have lost its graph."""

    span: Span
    words: str
    fix: Fix
    idles_optimizer: bool = False  # it runs frozen parameters of an optimizer, and none has a trainable one

    def told(self, crash: CrashContext) -> str:
        return f"{phrases.line(self.span, crash.site.span)} {self.words}"


def findings(crash: CrashContext, graph: GraphSummary) -> Iterator[Finding]:
    loss = phrases.loss(crash.site)
    if torch_messages.UNUSED_INPUT in crash.message:
        unused = phrases.listed(_unused_inputs(crash, graph)) or "one of the inputs"
        fix = detached_loss.fix_for_unused_input(loss)
        yield _finding(crash, f"{loss} does not depend on {unused}", None, fix, [])
    elif cuts := sorted(_possible_cuts(crash), key=lambda each: not each.idles_optimizer):
        first = cuts[0]
        label = Label(first.span, f"{first.words} (inferred)", primary=True, number=1)
        others = [each for each in cuts if each.fix.kind == "unfreeze" and first.fix.kind != "unfreeze"]
        notes = [*(f"the cause may instead be that {each.told(crash)}" for each in others), detached_loss.WRONG_FIX]
        yield _finding(crash, f"{loss} has no graph: {first.told(crash)} (inferred)", label, first.fix, notes)
    else:
        yield _finding(crash, f"{loss} has no graph", None, detached_loss.LOOK_FOR_CUT, [detached_loss.WRONG_FIX])


def _finding(crash: CrashContext, message: str, cause: Label | None, fix: Fix, notes: list[str]) -> Finding:
    marks = labels(crash.site, "finds no path to the parameters", number=cause and 2, primary=not cause, calls=BACKWARD)
    return finding(
        detached_loss.RULE,
        "error",
        message,
        Site((cause.span,)) if cause else crash.site,
        crash.site,
        (),
        silent=False,
        labels=(*filter(None, [cause]), *marks),
        notes=tuple(notes),
        fixes=(fix,),
        raised=crash.message,
    )


def _unused_inputs(crash: CrashContext, graph: GraphSummary) -> Iterator[str]:
    used = set(map(id, graph.leaves))
    for index, value in enumerate(crash.call.inputs if crash.call else ()):
        if isinstance(value, torch.Tensor) and id(value) not in used and not graph.holds(value):
            yield crash.names.of_tensors([value]).get(id(value), f"input {index}")


def _possible_cuts(crash: CrashContext) -> Iterator[_PossibleCut]:
    """Among the statements that the loss comes from, those that were given a graph and passed none on."""
    optimized = [each for tracked in crash.optimizers if (live := tracked.live()) for each in parameters_of(live)]
    idle = set() if any(map(_has_graph, optimized)) else set(map(id, optimized))
    for frame, span in crash.own_frames:
        bindings = Bindings.of_frame(frame)
        statements = sorted(files.statements_feeding(span), key=lambda node: -node.lineno)
        frozen = []
        for statement in statements:
            where = files.span_of(statement, span.file)
            read = {name: _values(bindings, name) for name in sorted(dataflow.reads(statement))}
            written = [value for name in dataflow.writes(statement) for value in _values(bindings, name)]
            if any(map(_has_graph, written)) or (statement is statements[0] and span is not crash.site.span):
                continue
            if source := next((name for name, values in read.items() if any(map(_has_graph, values))), None):
                if block := block_of(bindings, where, [torch.no_grad, torch.inference_mode]):
                    yield _PossibleCut(block, "switches gradients off", detached_loss.LEAVE_NO_GRAD)
                words = f"computes a value without a graph from {source}, which has one"
                yield _PossibleCut(where, words, detached_loss.KEEP_GRAPH)
            elif source := next((name for name, values in read.items() if any(map(_is_frozen, values))), None):
                fix = detached_loss.fix_for_frozen(source)
                held = (
                    id(each) for module in filter(_is_frozen, read[source]) for each in internals.parameters_in(module)
                )
                words = f"runs {source}, whose parameters are all frozen"
                frozen.append(_PossibleCut(where, words, fix, idles_optimizer=not idle.isdisjoint(held)))
        yield from frozen


def _values(bindings: Bindings, name: str) -> list[Any]:
    return bindings.named(name) if name != "self" else []


def _has_graph(value: Any) -> bool:
    tensors = internals.parameters_in(value) if is_a(value, torch.nn.Module) else [value]
    return any(is_a(tensor, torch.Tensor) and tensor.requires_grad for tensor in tensors)


def _is_frozen(value: Any) -> bool:
    return is_a(value, torch.nn.Module) and bool(internals.parameters_in(value)) and not _has_graph(value)


def block_of(bindings: Bindings, span: Span, managers: list[object]) -> Span | None:
    """The `with` or the decorator by which one of these context managers is in force at a span."""
    for node in files.enclosing(span):
        headers = [item.context_expr for item in node.items] if isinstance(node, ast.With) else []
        for header in (*headers, *getattr(node, "decorator_list", ())):
            called = bindings.values(header.func if isinstance(header, ast.Call) else header)
            if any(value is manager for value in called for manager in managers):
                return files.span_of(header, span.file)
    return None
