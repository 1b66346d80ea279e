"""Write into a clone. This is for writes with no out-of-place twin, such as slice assignment."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from graphcheck.fixes import layout
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import Edit, Program
from graphcheck.fixes.strategies import _copying
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.lint.analysis.remedies import Remedy

REMEDIES = (Remedy.CLONE_WRITTEN,)


def propose(program: Program, conflicts: Sequence[Conflict]) -> Iterator[Edit]:
    file, target = program.written_operand(conflicts[0])
    if not isinstance(target, ast.Name):
        raise NotApplicable
    _copying.check_nothing_else_sees(program, conflicts)
    _copying.check_no_caller_sees(program, conflicts[0])
    statement = file.statements_around(target)[0]
    if isinstance(statement, (ast.Assign, ast.Return)) and target in ast.walk(statement.value or statement):
        splices = layout.with_method(file, target, "clone")
    else:
        line = f"{layout.indent_of(file, statement)}{target.id} = {target.id}.clone()"
        splices = [layout.before(file, statement, [line])]
    yield Edit(f"write into a clone of {target.id}", tuple(splices), remedies=REMEDIES)
