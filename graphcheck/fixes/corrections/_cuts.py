"""Edits that take away the one cut between a loss and the weights that it should train."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from itertools import groupby

from graphcheck.base.events import Backward, GraphCut, Site, all_of
from graphcheck.base.interventions import Lines, SkipNoGrad, lines_of
from graphcheck.fixes import layout
from graphcheck.fixes.corrections import _calls, _switches
from graphcheck.fixes.corrections._switches import Switch
from graphcheck.fixes.edits import File, NotApplicable, Splice, last_line
from graphcheck.fixes.program import Edit, Program, running_any
from graphcheck.lint import phrases
from graphcheck.lint.findings import Finding
from graphcheck.source import dataflow
from graphcheck.source.project import last_name


def mend(program: Program, finding: Finding) -> Edit:
    cut = finding.subject
    backward = next((c for c in program.calls if isinstance(c, Backward) and c.site == finding.sites[1]), None)
    if not isinstance(cut, GraphCut) or cut.site is None or backward is None:
        raise NotApplicable
    if cut.kind == "checkpoint":
        return _non_reentrant(program, cut)
    if cut.kind != "no_grad":
        raise NotApplicable
    terms = backward.loss.terms if backward.loss and finding.rule == "dead-loss-term" else ()
    own = [term for term in terms if any(each.site == cut.site for each in term.cuts)]
    _check_is_only_cut(cut, [each for term in own for each in term.cuts] or [*backward.cuts])
    owned = all_of(row.optimizer.parameters for row in program.result.training)
    if owned and not owned & cut.leaves:
        raise NotApplicable
    return _without_no_grad(program, cut, backward.site)


def _check_is_only_cut(cut: GraphCut, cuts: Iterable[GraphCut]) -> None:
    """Of two ways to the same weights one may be a target, and the run does not tell which."""
    if any(each.site != cut.site and each.kind != "frozen" and each.leaves & cut.leaves for each in cuts):
        raise NotApplicable


def _non_reentrant(program: Program, cut: GraphCut) -> Edit:
    assert cut.site is not None
    splices = _calls.non_reentrant(program).splices
    for frame in cut.site.frames:  # without the argument, a checkpoint is reentrant
        file = program.sources[frame.file]
        call = file.node_at(frame)
        if isinstance(call, ast.Call) and last_name(call.func) in ("checkpoint", "checkpoint_sequential"):
            if all(word.arg not in (None, "use_reentrant") for word in call.keywords):
                splices += (layout.with_keyword(file, call, "use_reentrant", "False"),)
            break
    consequence = f"{phrases.networks(cut.leaves)} now gets a gradient"
    return Edit("pass use_reentrant=False", splices, "corrected", consequence)


def _without_no_grad(program: Program, cut: GraphCut, backward: Site) -> Edit:
    assert cut.site is not None
    switch = _switches.only_one_around(program, cut.site)
    file, node, owner, site = switch
    _check_serves_nothing_else(program, switch, backward)
    summary = f"drop the {switch.name} of {file.line_name(node.lineno)}"
    staying: list[ast.stmt] = []
    if isinstance(owner, ast.FunctionDef):
        splice = Splice(file.path, file.line_start(node.lineno), file.line_start(last_line(node) + 1), "")
    else:
        staying = _staying(switch, backward)
        splice = _split(file, owner, node, staying)
    if staying:
        summary = f"run {file.line_name(site.span.line)} outside {switch.name}"
    header: Lines = ((file.path, min(node.lineno, owner.lineno), max(owner.lineno, last_line(node))),)
    intervention = SkipNoGrad(
        (*(header if isinstance(owner, ast.With) else ()), *lines_of(site)[1:]),
        switch=header,
        except_at=tuple((file.path, each.lineno, last_line(each)) for each in staying),
    )
    consequence = f"{phrases.loss(backward)} now trains {phrases.networks(cut.leaves)} through it"
    return Edit(summary, (splice,), "corrected", consequence, intervention=intervention)


def _check_serves_nothing_else(program: Program, switch: Switch, backward: Site) -> None:
    """Another caller of the function may count on it, long after the steps that are compared."""
    project = program.training_calls.project
    function = project.function_of(project.enclosing(switch.site.span)[-1])
    if not isinstance(function, ast.FunctionDef) or function.name in ("forward", "__call__"):
        return  # by their names, any call of a module may be theirs
    if any(function in project.enclosing(frame) for frame in backward.frames):
        return
    blamed = {node for frame in switch.site.frames[1:2] for node in project.enclosing(frame)}
    for call in program.training_calls.callers(function):
        if call not in blamed and not any(map(_switches.of, project.ancestors(call))):
            raise NotApplicable


def _staying(switch: Switch, backward: Site) -> list[ast.stmt]:
    """The statements of a block that have nothing to do with the cut."""
    file, _, block, site = switch
    freed = dataflow.following_from(block.body, running_any(file, block.body, [site]))
    if running_any(file, block.body, [backward]):
        return []
    later: list[ast.stmt] = []
    for outer in file.statements_around(block):
        around = file.block_of(outer)
        later += dataflow.flattened(around[around.index(outer) + 1 :])
    given = set().union(*map(dataflow.writes, freed))
    if ends := running_any(file, later, [backward]):
        later = [*dataflow.feeding(later[: later.index(ends[0])], dataflow.reads(ends[0])), ends[0]]
    returns = [each for each in freed if any(isinstance(node, ast.Return) for node in ast.walk(each))]
    read = dataflow.inherited(later).union(*map(dataflow.reads, returns))
    read |= set() if ends else {name for name in given if "." in name}
    if len(given & read) > 1:
        raise NotApplicable  # as a prediction, and a target that is made from it
    needed = [*dataflow.feeding(freed, read), *returns]
    return [each for each in block.body if each not in needed]


def _split(file: File, block: ast.With, switch: ast.expr, staying: list[ast.stmt]) -> Splice:
    """All statements keep their order."""
    indent = layout.indent_of(file, block)
    others = [ast.unparse(item) for item in block.items if item.context_expr is not switch]
    if len(staying) == len(block.body) or (others and staying):
        raise NotApplicable
    lines = []
    for stays, part in groupby(block.body, lambda statement: statement in staying):
        header = [f"{indent}with {', '.join(others) or file.code(switch)}:"] if stays or others else []
        deeper = layout.indent_of(file, block.body[0]) if header else indent
        lines += [*header, *layout.lifted(file, block.body, list(part), deeper)]
    return layout.instead_of_lines(file, block, lines)
