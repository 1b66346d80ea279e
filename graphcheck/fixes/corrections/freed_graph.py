"""Corrects `freed-graph`: keep the graph that two losses share, detach a carried state, or compute a value again."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from graphcheck.base.events import Backward, FreedGraph, Site
from graphcheck.base.interventions import KeepGraphs
from graphcheck.fixes import layout
from graphcheck.fixes.corrections import _calls, _property
from graphcheck.fixes.corrections.duplicate_backward import without_second
from graphcheck.fixes.edits import File, NotApplicable
from graphcheck.fixes.program import Edit, Program, runs
from graphcheck.fixes.strategies import detach
from graphcheck.lint import phrases
from graphcheck.lint.findings import Finding
from graphcheck.source import dataflow, files

_RETAINING = KeepGraphs()


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    event = finding.subject
    assert isinstance(event, FreedGraph)
    backward, freed_by, entered = event.backward, event.freed_by, event.entered_at
    if freed_by is None or entered is None:
        raise NotApplicable
    kind = finding.fixes[0].kind
    if kind == "delete-backward":
        yield without_second(program, freed_by.site, backward.site)
        return
    if kind == "non-reentrant":
        edits = iter([_calls.non_reentrant(program)])
    elif freed_by.site != backward.site:
        edits = iter([_keeping_graph(program, freed_by, backward)])
    elif _is_constructed(entered, backward):
        sites = [layer.site for layer in backward.layers if layer.site and layer.uses & event.leads_to]
        uses = [site for site in sites if not _is_constructed(site, backward)]
        edits = iter([_property.computed_at_each_use(program, entered, uses)])
    elif kind == "detach":
        edits = _detached(program, entered, event)
    else:
        edits = _computed_again(program, entered, backward)
    yield from (replace(edit, intervention=edit.intervention or _RETAINING) for edit in edits)


def _is_constructed(site: Site, backward: Backward) -> bool:
    """Whether it is in a constructor that only builds, and does not go on to train."""
    functions = set(map(files.function_at, site.frames)) - set(map(files.function_at, backward.site.frames))
    return any(function and function.name == "__init__" for function in functions)


def _keeping_graph(program: Program, first: Backward, second: Backward) -> Edit:
    """A detach would be faster, but would also cut a gradient that is zero now and is meant to grow."""
    file, call = program.call_at(first.site.span, "backward", "grad")
    summary = f"keep the graph of {phrases.loss(first.site)} for {phrases.loss(second.site)}"
    return Edit(summary, (layout.with_keyword(file, call, "retain_graph", "True"),))


def _detached(program: Program, entered: Site, event: FreedGraph) -> Iterator[Edit]:
    backward = event.backward
    with suppress(NotApplicable):
        file, block, _, training = program.common_block(entered, backward.site)
        ahead = block[: block.index(training)]
        clocks = {layer.clock for layer in backward.layers if any(runs(file, each, layer.site) for each in ahead)}
        if clocks == {event.made}:  # a line that has run again since carries a state, and should keep its gradient
            yield detach.rollout_without_graph(program, entered, [backward])
    yield from detach.detach_carried(program, backward, {entered})


def _computed_again(program: Program, entered: Site, backward: Backward) -> Iterator[Edit]:
    value = phrases.value(entered)
    edit = Edit(f"compute {value} in every iteration", (), "redone", f"{value} now follows the weights as they change")
    for frame in entered.frames:
        file = program.sources[frame.file]
        guard = file.parents[file.statement_at(frame)]
        if isinstance(guard, ast.If) and not guard.orelse and dataflow.reads(guard.test) & dataflow.writes(guard):
            summary = f"{edit.summary}, and drop the `if` of {file.line_name(guard.lineno)}"
            yield replace(edit, summary=summary, splices=(layout.dedented(file, guard),))
    file, block, made, loop = common = program.common_block(entered, backward.site)
    while isinstance(loop, (ast.For, ast.While)) and common.in_order:
        inner = next(statement for statement in loop.body if runs(file, statement, backward.site))
        if not isinstance(inner, (ast.For, ast.While)):
            ahead = common.stretch[:-1]
            chosen = [
                each
                for each in dataflow.feeding(ahead, dataflow.reads(loop))
                if each in dataflow.following_from(ahead, [made])
            ]
            behind = dataflow.feeding(block[: block.index(made)], dataflow.reads(made))
            chosen = [each for each in block if each in chosen or (each in behind and _is_forward(program, file, each))]
            lines = layout.lifted(file, block, chosen, layout.indent_of(file, inner))
            staying = [each for each in ahead if each not in chosen]
            given = set().union(*map(dataflow.writes, chosen))
            is_read = given & dataflow.inherited(staying) or any("." in name for name in given)  # by any method
            removal = [] if is_read else layout.removed(file, block, chosen)
            yield replace(edit, splices=(*removal, layout.before(file, loop.body[0], lines)))
        loop = inner


def _is_forward(program: Program, file: File, statement: ast.stmt) -> bool:
    layers = (layer for call in program.calls if isinstance(call, Backward) for layer in call.layers)
    return any(runs(file, statement, layer.site) for layer in layers)
