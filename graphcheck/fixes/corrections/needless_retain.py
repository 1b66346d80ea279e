"""Drop the flag."""

from __future__ import annotations

from collections.abc import Iterator

from graphcheck.findings import Finding
from graphcheck.fixes import layout
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import Edit, Program


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    if program.result.unreached or finding.fixes[0].kind != "drop-retain":  # a backward that never ran may need it
        raise NotApplicable
    file, call = program.call_at(finding.blame, "backward", "grad")
    yield Edit(
        (),
        f"drop retain_graph=True on line {finding.blame.line}",
        tuple(layout.without_keyword(file, call, "retain_graph")),
    )
