"""Detach what carries a graph from one iteration into the next."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress

from graphcheck.base.events import Backward, Site, Step, all_of
from graphcheck.fixes import layout
from graphcheck.fixes.edits import File, NotApplicable, Splice
from graphcheck.fixes.program import Claim, Edit, Program, forward_sites, running_any, runs
from graphcheck.lint import phrases
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.lint.analysis.remedies import Remedy
from graphcheck.source import dataflow, files
from graphcheck.source.project import called

REMEDIES = (Remedy.DETACH,)

_FILLING = ("append", "extend", "insert", "copy_", "add_", "mul_", "lerp_")  # of lists and of tensors


def propose(program: Program, conflicts: Sequence[Conflict]) -> Iterator[Edit]:
    with suppress(NotApplicable):
        backwards = [conflict.backward for conflict in conflicts]
        yield rollout_without_graph(program, conflicts[0].reads[0].saved_at, backwards)
    yield from detach_carried(program, conflicts[0].backward, forward_sites(conflicts))


def detach_carried(program: Program, backward: Backward, sites: set[Site]) -> Iterator[Edit]:
    """`sites` are the forward lines whose graph a later backward runs into."""
    for file, body, is_loop in _repeated_bodies(program, backward, sites):
        statements = list(dataflow.flattened(body))
        derived = set().union(*map(dataflow.writes, _derived(file, statements, sites)))
        names = derived & dataflow.inherited(statements)
        ends = [statement for statement in statements if runs(file, statement, backward.site)]
        if ends:  # leave out what is merely logged
            feeding = dataflow.feeding(statements[: statements.index(ends[-1])], dataflow.reads(ends[-1]))
            names &= dataflow.inherited([*feeding, *running_any(file, statements, sites), ends[-1]])
        names = {name for name in names if is_loop or "." in name or _is_global(body, name)}
        names = _detachable(program, backward, names, statements)
        if names:
            last = _last_use(program, file, body, names)
            for lines in _spellings(program, file, sorted(names), layout.indent_of(file, last)):
                yield _edit(names, [layout.after(file, last, lines)], "detached-state")
        elif is_loop and _trains_all_afresh(program, file, body, backward):
            yield from _detach_ahead(program, file, body, sites, backward)


def rollout_without_graph(program: Program, made: Site, backwards: Sequence[Backward]) -> Edit:
    """Put a rollout under `no_grad`, whatever it returns and wherever it keeps that. `made` is one of its ops."""
    file, block, _, training = common = program.common_block(made, backwards[0].site)
    if not common.in_order or not program.calls_in(file, [training], Step):
        raise NotApplicable
    if any(function and function.name == "__init__" for function in map(files.function_at, made.frames[:-1])):
        raise NotApplicable  # building a model is no rollout
    sites = {made, *(layer.site for backward in backwards for layer in backward.layers if layer.site)}
    origins = running_any(file, block[: block.index(training)], sites)
    stretch = block[block.index(origins[0]) : block.index(origins[-1]) + 1]
    others = [call for call in program.calls if isinstance(call, Backward) and not runs(file, training, call.site)]
    is_needed = any(runs(file, each, layer.site) for call in others for layer in call.layers for each in stretch)
    if is_needed or program.trains_in(file, stretch):
        raise NotApplicable
    if not all(_trains_all_afresh(program, file, [training], backward) for backward in backwards):
        raise NotApplicable
    where = f"the forward of {file.line_name(stretch[0].lineno)}"
    return Edit(
        f"run {where} under torch.no_grad()",
        (
            *layout.importing_torch(file),
            layout.wrapped(file, stretch, f"with {layout.torch(file)}.no_grad():"),
        ),
        "detached-constant",
        f"the results of {where} become constants, and no gradient flows into it",
        remedies=REMEDIES,
    )


def _trains_all_afresh(program: Program, file: File, body: list[ast.stmt], backward: Backward) -> bool:
    """Otherwise some network only runs ahead of the loop, and a detach would cut it off."""
    inside = [layer for layer in backward.layers if any(runs(file, statement, layer.site) for statement in body)]
    return bool(inside) and program.applied_from(backward) <= all_of(layer.uses for layer in inside)


def _detachable(program: Program, backward: Backward, names: set[str], statements: list[ast.stmt]) -> set[str]:
    """An object that is only changed by its own methods, as `self` or a replay buffer is, is no tensor."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    targets = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    assigned = {dataflow.dotted(node.value if isinstance(node, ast.Subscript) else node) for node in targets}
    filled = {
        dataflow.dotted(node.value) for node in nodes if isinstance(node, ast.Attribute) and node.attr in _FILLING
    }
    others = {name for scope in backward.scopes for name in (*scope.numbers, *scope.modules, *scope.optimizers)}
    return {name for name in names - others - {"self"} if name in assigned | filled or program.container_of(name)}


def _detach_ahead(
    program: Program, file: File, body: list[ast.stmt], sites: set[Site], backward: Backward
) -> Iterator[Edit]:
    """For what was computed once, ahead of the loop, as the old log-probabilities of PPO are."""
    loop = file.statements_around(body[0])[1]
    block = file.block_of(loop)
    made = _derived(file, list(dataflow.flattened(block[: block.index(loop)])), sites)
    inside = list(dataflow.flattened(body))
    feeding = dataflow.feeding(inside, set().union(*(dataflow.reads(s) for s in inside if "backward" in called(s))))
    used = dataflow.inherited([s for s in inside if s in feeding or "backward" in called(s)])
    attached = [s for s in made if not called(s) & {"detach", "item", "sample", "argmax"}]
    names = _detachable(program, backward, set().union(*map(dataflow.writes, attached)) & used, attached)
    for lines in _spellings(program, file, sorted(names), layout.indent_of(file, loop)) if names else ():
        yield _edit(names, [layout.before(file, loop, lines)], "detached-constant")


def _edit(names: set[str], splices: list[Splice], claim: Claim) -> Edit:
    listed = phrases.listed(sorted(names))
    where = "before the next iteration" if claim == "detached-state" else "before the loop"
    return Edit(
        f"detach {listed} {where}",
        tuple(splices),
        claim,
        f"gradients now stop at {listed}, and no longer flow into the forward that it came from",
        remedies=REMEDIES,
    )


def _repeated_bodies(
    program: Program, backward: Backward, sites: set[Site]
) -> Iterator[tuple[File, list[ast.stmt], bool]]:
    """The loops and functions around the backward, innermost first, and then the functions of the forward."""
    seen = []
    forward = sorted({frame for site in sites for frame in site.frames}, key=lambda span: span[:3])
    for frame in (*backward.site.frames, *forward):
        file = program.sources[frame.file]
        for statement in file.statements_around(file.node_at(frame)):
            owner = file.parents[statement]
            is_loop = isinstance(owner, (ast.For, ast.While)) and frame in backward.site.frames
            if (is_loop or isinstance(owner, ast.FunctionDef)) and owner not in seen:
                seen.append(owner)
                yield file, file.block_of(statement), is_loop


def _derived(file: File, statements: list[ast.stmt], sites: set[Site]) -> list[ast.stmt]:
    return dataflow.following_from(statements, running_any(file, statements, sites))


def _is_global(body: list[ast.stmt], name: str) -> bool:
    return any(isinstance(statement, (ast.Global, ast.Nonlocal)) and name in statement.names for statement in body)


def _last_use(program: Program, file: File, body: list[ast.stmt], names: set[str]) -> ast.stmt:
    """After the step, under its guard: iterations that share a step keep sharing their graph."""
    statements = [statement for statement in dataflow.flattened(body) if not isinstance(statement, ast.Return)]
    setting = [statement for statement in statements if dataflow.writes(statement) & names]
    stepping = [statement for statement in statements if program.calls_in(file, [statement], Step)]
    return max([*setting, *stepping] if stepping else statements, key=statements.index)


def _spellings(program: Program, file: File, names: list[str], indent: str) -> list[list[str]]:
    """First by what each variable held at a backward. One that was out of sight there may hold either."""
    part = layout.unused_name(file, "part")
    forms: dict[type | None, str] = {
        None: "{name}.detach()",
        tuple: "tuple({part}.detach() for {part} in {name})",
        list: "[{part}.detach() for {part} in {name}]",
    }
    seen = [program.container_of(name) for name in names]
    guesses: list[Sequence[type | None]] = [seen, [None] * len(names) if any(seen) else [list] * len(names)]
    return [
        [
            f"{indent}{name} = {forms[kind].format(name=name, part=part)}"
            for name, kind in zip(names, kinds, strict=True)
        ]
        for kinds in guesses
    ]
