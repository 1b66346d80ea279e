"""Run a forward after the step, or once more, so that its loss uses the new weights."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from graphcheck.base.events import Step, all_of
from graphcheck.fixes import layout
from graphcheck.fixes.edits import File, NotApplicable, Splice
from graphcheck.fixes.program import Edit, Program, forward_sites, running_any, runs
from graphcheck.fixes.strategies import _backward_inputs, _move
from graphcheck.lint import phrases
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.lint.analysis.remedies import Remedy
from graphcheck.source import dataflow
from graphcheck.source.project import with_callees

REMEDIES = (Remedy.REDO_FORWARD,)


def propose(program: Program, conflicts: Sequence[Conflict]) -> Iterator[Edit]:
    affected = [conflict for conflict in conflicts if program.needs_old_values(conflict)]
    affected_sites = {conflict.backward.site for conflict in affected}
    unaffected = [conflict.backward for conflict in conflicts if conflict.backward.site not in affected_sites]
    if not affected:
        affected = list(conflicts)
        unaffected = []
    by_place: dict[tuple[File, ast.stmt], list[Conflict]] = {}
    for conflict in affected:
        by_place.setdefault(_place(program, conflict), []).append(conflict)
    # A backward that needs one forward redone must not run into the rest of the old graph.
    for own in by_place.values():
        sites = {conflict.backward.site for conflict in own}
        own += [conflict for conflict in conflicts if conflict not in affected and conflict.backward.site in sites]

    splices: list[Splice] = []
    gone: dict[File, set[ast.stmt]] = {}
    seen: set[ast.stmt] = set()
    for (file, place), own in sorted(by_place.items(), key=lambda item: item[0][1].lineno):
        earlier = _statements_before(file, place)
        chosen = _stale_statements(program, file, place, earlier, own)
        unused = _unused(file, earlier, chosen, _read_by_loops(file, place, chosen)) - seen
        seen.update(chosen)
        gone.setdefault(file, set()).update(unused)
        indent = layout.indent_of(file, place)
        lines = []
        for block in _blocks_before(file, place):
            lines += layout.lifted(file, block, chosen, indent, comments=unused == set(chosen))
        splices.append(layout.before(file, place, lines))
    for file, unused in gone.items():
        outermost = {file.statements_around(statement)[-1] for statement in unused}
        splices += layout.removed(file, sorted(outermost, key=file.start), unused)

    losses = phrases.listed(phrases.loss(conflict.backward.site) for conflict in affected)
    steps = phrases.listed(phrases.write(each.write) for each in affected)
    stepped = phrases.networks(all_of(each.written for each in affected))
    sees = "see" if len({conflict.backward.site for conflict in affected}) > 1 else "sees"
    repeats = "; the repeated lines draw any random numbers again" if seen.difference(*gone.values()) else ""
    yield Edit(
        ", and ".join([f"compute {losses} after {steps}", *_backward_inputs.words(unaffected)]),
        (*splices, *_backward_inputs.restrict(program, unaffected)),
        claim="redone",
        consequence=f"{losses} now {sees} {stepped} after the update, not before it{repeats}",
        remedies=REMEDIES,
    )


def _place(program: Program, conflict: Conflict) -> tuple[File, ast.stmt]:
    """The statement before which the forward goes: the first after the last step that the backward must wait for."""
    file, block, _, hurt = common = program.common_block(conflict.write.site, conflict.backward.site)
    if not common.in_order or conflict.repeats:  # the forward was made once, ahead of a loop
        loops = [outer for outer in file.statements_around(hurt)[1:] if isinstance(outer, (ast.For, ast.While))]
        if not loops or any(runs(file, loops[0], read.saved_at) for read in conflict.reads):
            raise NotApplicable
        return file, loops[0].body[0]
    stepping = [
        statement
        for statement in common.stretch[:-1]
        if any(
            call.optimizer.parameters & conflict.backward.reaches for call in program.calls_in(file, [statement], Step)
        )
    ]
    rest = block[block.index(stepping[-1] if stepping else common.first) + 1 : block.index(hurt) + 1]
    finishing = _move.tied_to_step(program, file, rest[:-1], conflict.written)
    return file, next(statement for statement in rest if statement not in finishing)


def _blocks_before(file: File, place: ast.stmt) -> list[list[ast.stmt]]:
    around = reversed(file.statements_around(place))
    blocks = []
    for statement in around:
        block = file.block_of(statement)
        blocks.append(block[: block.index(statement)])
    return blocks


def _statements_before(file: File, place: ast.stmt) -> list[ast.stmt]:
    return [statement for block in _blocks_before(file, place) for statement in dataflow.flattened(block)]


def _stale_statements(
    program: Program, file: File, place: ast.stmt, earlier: list[ast.stmt], conflicts: Sequence[Conflict]
) -> list[ast.stmt]:
    sites = forward_sites(conflicts)
    origins = running_any(file, earlier, sites)
    block = file.block_of(place)
    later = list(dataflow.flattened(block[block.index(place) :]))
    ends = [s for s in later if any(runs(file, s, conflict.backward.site) for conflict in conflicts)]
    if not origins or not ends:
        raise NotApplicable
    upto = later[: later.index(ends[-1])]
    feeding = dataflow.feeding([*earlier, *upto], set().union(*map(dataflow.reads, ends)))
    chosen = {s for s in dataflow.following_from(earlier, origins) if s in feeding or s in origins}
    for index in reversed(range(len(earlier))):
        if earlier[index] in chosen:  # what it read may have been replaced since, as in `loss += term`
            replaced = dataflow.reads(earlier[index]) & set().union(*map(dataflow.writes, earlier[index:]))
            for name in replaced:
                chosen.update(dataflow.feeding(earlier[:index], [name])[-1:])
    if program.trains_in(file, list(chosen)) or any(_replaces_inputs(file, statement) for statement in chosen):
        raise NotApplicable
    return [statement for statement in earlier if statement in chosen]


def _replaces_inputs(file: File, statement: ast.stmt) -> bool:
    """A method that draws a batch or noise, and leaves it on its object, would give the other updates a new one."""
    nodes = (node for helper in with_callees(file, statement)[1:] for node in ast.walk(helper))
    settings = (node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Attribute))
    return isinstance(statement, ast.Expr) and any(map(dataflow.draws, settings))


def _read_by_loops(file: File, place: ast.stmt, chosen: list[ast.stmt]) -> set[str]:
    """By the heads of those around the new place. One that goes through a collected rollout cannot collect it anew."""
    loops = (outer for outer in file.statements_around(place)[1:] if isinstance(outer, ast.For | ast.While))
    names = set().union(*(dataflow.reads(loop.iter if isinstance(loop, ast.For) else loop.test) for loop in loops))
    if any(isinstance(each, ast.For | ast.While) and dataflow.writes(each) & names for each in chosen):
        raise NotApplicable
    return names


def _unused(file: File, earlier: list[ast.stmt], chosen: list[ast.stmt], needed: set[str]) -> set[ast.stmt]:
    """Those whose first result nothing needs, so that they can move instead of being copied."""
    unused: set[ast.stmt] = set()
    for statement in reversed(chosen):
        staying = [other for other in earlier[earlier.index(statement) + 1 :] if other not in unused]
        tests = [o.test for other in staying for o in file.statements_around(other) if isinstance(o, ast.If)]
        names = dataflow.writes(statement)
        is_local = bool(names) and not any("." in name for name in names)  # any method may read an attribute
        if is_local and not names & dataflow.inherited(staying).union(needed, *map(dataflow.reads, tests)):
            unused.add(statement)
    return unused
