"""Corrects `stale-autocast`: switch off the cache of the autocast block that spans the step."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from graphcheck.base.interventions import NoAutocastCache
from graphcheck.fixes import layout
from graphcheck.fixes.program import Edit, Program
from graphcheck.lint.findings import Finding


def propose(program: Program, finding: Finding) -> Iterator[Edit]:
    for frame in reversed(finding.sites[0].frames if finding.sites[0] else ()):
        file = program.sources[frame.file]
        blocks = [node for node in file.enclosing(frame) if isinstance(node, ast.With)]
        for call in (item.context_expr for block in blocks for item in block.items):
            if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("autocast"):
                yield Edit(
                    f"switch off the cache of the autocast on {file.line_name(call.lineno)}",
                    (layout.with_keyword(file, call, "cache_enabled", "False"),),
                    "corrected",
                    "each forward now uses the current weights, and no longer those of the first step",
                    intervention=NoAutocastCache(),
                )
