"""Corrects `forbidden-inplace`: go out of place, write into a clone, or update a parameter under no_grad."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from graphcheck.base.events import RefusedWrite
from graphcheck.base.interventions import AllowForbiddenWrites
from graphcheck.fixes import layout
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.fixes.strategies import out_of_place
from graphcheck.lint.findings import Finding
from graphcheck.source import aliases, dataflow, writes


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    event = finding.subject
    assert isinstance(event, RefusedWrite)
    span = event.site.all_frames[0]
    file = program.sources[span.file]
    node = file.node_at(span)
    statement = file.statement_at(span)
    edit = Edit(
        "",
        (),
        "write-allowed",
        "the write now takes place, with the values as written",
        intervention=AllowForbiddenWrites(),
    )
    if event.leaf and (event.leaf.is_parameter or writes.reads_gradient(span)):
        if "grad" in {name.rpartition(".")[2] for name in dataflow.reads(statement)}:  # it is an update
            wrapping = layout.wrapped(file, [statement], f"with {layout.torch(file)}.no_grad():")
            yield replace(edit, summary="update under no_grad", splices=(*layout.importing_torch(file), wrapping))
        return
    if aliases.may_be_seen_elsewhere(event.site, event.op):
        raise NotApplicable
    with suppress(NotApplicable):
        splices = out_of_place.rewritten(file, node, event.op)
        yield replace(
            edit, summary=f"make the write of {file.line_name(span.line)} out of place", splices=tuple(splices)
        )
    if isinstance(target := writes.written_operand(node, event.op), ast.Name):
        line = f"{layout.indent_of(file, statement)}{target.id} = {target.id}.clone()"
        yield replace(
            edit, summary=f"write into a clone of {target.id}", splices=(layout.before(file, statement, [line]),)
        )
