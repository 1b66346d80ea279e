"""The last resort, for a program that wants its old weights: let PyTorch copy what is about to be overwritten."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Sequence

from graphcheck.fixes import layout
from graphcheck.fixes.edits import File, NotApplicable
from graphcheck.fixes.program import Edit, Program, runs
from graphcheck.lint import phrases
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.lint.analysis.remedies import Remedy
from graphcheck.source.project import may_call

REMEDIES = (Remedy.SNAPSHOT,)


def propose(program: Program, conflicts: Sequence[Conflict]) -> Iterator[Edit]:
    saves = {(read.saved_at, conflict.backward.site) for conflict in conflicts for read in conflict.reads}
    commons = [program.common_block(*pair) for pair in saves]
    sites = {site for pair in saves for site in pair}
    wide = [p for p in commons if all(any(runs(p.file, statement, site) for statement in p.block) for site in sites)]
    if not wide or not all(common.in_order for common in commons):
        raise NotApplicable
    file, block = wide[0][:2]
    first = next(statement for statement in block if any(runs(file, statement, site) for site in sites))
    # A backward outside the block raises on a graph from inside it, also one that has not run yet.
    last = [s for s in block if program.trains_in(file, [s]) or _may_differentiate(file, s)][-1]
    if any(isinstance(node, (ast.Yield, ast.YieldFrom)) for statement in block for node in ast.walk(statement)):
        raise NotApplicable

    stretch = block[block.index(first) : block.index(last) + 1]
    wrapping = layout.wrapped(
        file, stretch, f"with {layout.torch(file)}.autograd.graph.allow_mutation_on_saved_tensors():"
    )
    shapes = {read.leaf or read.saved_at: read.shape for conflict in conflicts for read in conflict.reads}
    users = phrases.listed(phrases.backward(conflict.backward.site) for conflict in conflicts)
    yield Edit(
        "let PyTorch keep the old values, with allow_mutation_on_saved_tensors",
        (*layout.importing_torch(file), wrapping),
        consequence=f"{users} will use old values. That takes memory for a copy of each saved tensor that is "
        f"overwritten (at least {sum(map(math.prod, shapes.values())):,} numbers here), and hides the next such bug",
        remedies=REMEDIES,
    )


def _may_differentiate(file: File, statement: ast.stmt) -> bool:
    is_definition = isinstance(statement, (ast.FunctionDef, ast.ClassDef))
    return not is_definition and any(may_call(file, statement, name) for name in ("backward", "grad"))
