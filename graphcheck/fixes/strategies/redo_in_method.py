"""Where methods leave results on their object for one another, compute a stale one again where it is needed."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterator, Sequence
from itertools import groupby

from graphcheck.base.events import Site, all_of
from graphcheck.fixes import layout
from graphcheck.fixes.edits import File, NotApplicable, Splice
from graphcheck.fixes.program import Edit, Program, forward_sites, grouped, running_any, runs
from graphcheck.fixes.strategies._methods import Method, methods_of, statements_before
from graphcheck.lint import phrases
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.lint.analysis.remedies import Remedy
from graphcheck.source import dataflow
from graphcheck.source.project import with_callees

REMEDIES = (Remedy.REDO_FORWARD,)


def propose(program: Program, conflicts: Sequence[Conflict]) -> Iterator[Edit]:
    if any(program.advice[conflict].is_carried for conflict in conflicts):
        raise NotApplicable
    splices = []
    words = []
    for own in grouped(conflicts, lambda conflict: conflict.backward.site):
        user, splice = _redone(program, own)
        splices.append(splice)
        words.append(f"{phrases.loss(own[0].backward.site)} again in {user.node.name}")
    losses = phrases.listed(phrases.loss(conflict.backward.site) for conflict in conflicts)
    steps = phrases.listed(phrases.write(conflict.write) for conflict in conflicts)
    stepped = phrases.networks(all_of(conflict.written for conflict in conflicts))
    yield Edit(
        f"run the forward for {phrases.listed(words)}, after {steps}",
        tuple(splices),
        "redone",
        f"{losses} now {'see' if words[1:] else 'sees'} {stepped} after the update, not before it;"
        " the repeated lines draw any random numbers again",
        remedies=REMEDIES,
    )


def _redone(program: Program, conflicts: Sequence[Conflict]) -> tuple[Method, Splice]:
    """In the innermost method around one backward that reads a stale attribute."""
    backward = conflicts[0].backward.site
    sites = forward_sites(conflicts)
    for user in methods_of(program, backward):
        place = _place(user, conflicts)
        earlier = statements_before(program, user, place, backward, sites)
        statements = [statement for _, statement in earlier]
        origins = [each for method, each in earlier if running_any(method.file, [each], sites)]
        stale = dataflow.following_from(statements, origins)
        chosen = [each for each in dataflow.feeding(statements, _wanted(user, place, backward)) if each in stale]
        if all(method == user for method, each in earlier if each in chosen):
            continue
        lines = []
        for method, part in groupby((pair for pair in earlier if pair[1] in chosen), lambda pair: pair[0]):
            lines += _copy(program, method, [each for _, each in part], user, place)
        return user, layout.before(user.file, place, lines)
    raise NotApplicable


def _place(user: Method, conflicts: Sequence[Conflict]) -> ast.stmt:
    """The method's first statement, or the first after those of its own that write."""
    body = user.body
    writing = running_any(user.file, body, {conflict.write.site for conflict in conflicts})
    rest = body[body.index(writing[-1]) + 1 :] if writing else body
    if not running_any(user.file, rest, {conflicts[0].backward.site}):
        raise NotApplicable
    return rest[0]


def _wanted(user: Method, place: ast.stmt, backward: Site) -> set[str]:
    """What the backward needs from before that place."""
    rest = list(dataflow.flattened(user.body[user.body.index(place) :]))
    end = next(statement for statement in rest if runs(user.file, statement, backward))
    needing = [*dataflow.feeding(rest[: rest.index(end)], dataflow.reads(end)), end]
    helpers = (
        node for each in needing for node in with_callees(user.file, each)[1:] if isinstance(node, ast.FunctionDef)
    )
    through_helpers = (name for helper in helpers for name in dataflow.inherited(dataflow.flattened(helper.body)))
    return dataflow.inherited(needing) | {name for name in through_helpers if name.startswith("self.")}


def _copy(program: Program, maker: Method, chosen: list[ast.stmt], user: Method, place: ast.stmt) -> list[str]:
    """The lines of these statements, if they need nothing that only their method has, and spoil no variable."""
    if maker != user:
        statements = list(dataflow.flattened(maker.body))
        chosen = [*chosen, *_locals_for(statements[: statements.index(chosen[-1])], chosen)]
        chosen = [statement for statement in statements if statement in chosen]
        guards = (outer for each in chosen for outer in maker.file.statements_around(each) if isinstance(outer, ast.If))
        needed = dataflow.inherited(chosen).union(*(dataflow.reads(guard.test) for guard in guards))
        unknown = {name for name in needed if "." not in name} - {"self", *vars(builtins)}
        own = dataflow.variables(maker.node) | dataflow.variables(user.node)
        if unknown & own or not unknown <= _globals(user.file):
            raise NotApplicable
        given = {name for statement in chosen for name in dataflow.writes(statement) if "." not in name}
        if given & dataflow.inherited(dataflow.flattened(user.body[user.body.index(place) :])):
            raise NotApplicable
    if program.trains_in(maker.file, chosen):
        raise NotApplicable
    return layout.lifted(maker.file, maker.body, chosen, layout.indent_of(user.file, place), comments=False)


def _locals_for(statements: list[ast.stmt], chosen: list[ast.stmt]) -> list[ast.stmt]:
    local = [each for each in statements if not any("." in name for name in dataflow.writes(each))]
    return dataflow.feeding(local, dataflow.inherited(chosen))


def _globals(file: File) -> set[str]:
    names = {(node.asname or node.name).partition(".")[0] for node in file.parents if isinstance(node, ast.alias)}
    defined = (node.name for node in file.tree.body if isinstance(node, (ast.FunctionDef, ast.ClassDef)))
    return names.union(defined, *map(dataflow.writes, file.tree.body))
