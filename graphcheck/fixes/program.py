"""A version of the program together with what a dry run saw of it: all that a strategy works from."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

from graphcheck.base.events import Backward, GradientAccess, Leaves, Optimizer, Scope, Site, Span, Step, all_of
from graphcheck.base.interventions import Intervention
from graphcheck.fixes.crossing import Crossed, crossed
from graphcheck.fixes.edits import File, NotApplicable, Sources, Splice
from graphcheck.fixes.gradient_uses import GradientUses, Uses
from graphcheck.fixes.lookup import Lookup
from graphcheck.fixes.parameter_changes import ParameterChanges
from graphcheck.lint.analysis.history import Call
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.lint.analysis.remedies import Remedy
from graphcheck.lint.findings import Result
from graphcheck.source import files, gradient_calls, writes
from graphcheck.source.training_calls import TrainingCalls

_Call = TypeVar("_Call", bound=Call)

# What an edit claims, and so what has to be proved of it:
# same: by construction, every gradient stays as written. redone: a forward now uses the new weights.
# detached-state: no gradient flows into earlier iterations. detached-constant: none into a forward ahead of the loop.
# corrected: it has the gradients of its intervention.
# write-allowed: a write that autograd refused now takes place; the values are as written, and the gradients are true.
# assumed: every gradient stays as written, as long as something never happens that only a longer run could show.
# mended: the model or its loss now computes something else, and the measurement that showed the fault no longer does.
Claim = Literal[
    "same", "redone", "detached-state", "detached-constant", "corrected", "write-allowed", "assumed", "mended"
]
# Those for which the edited script must match its reference in every number.
MATCHING: frozenset[Claim] = frozenset(("corrected", "assumed"))


@dataclass(frozen=True)
class Edit:
    """A proposed change to the source, with the claim that the verifier has to prove of it.

    A strategy proposes one for a cause of overwrites, and a correction for any other finding.
    """

    summary: str
    splices: tuple[Splice, ...]
    claim: Claim = "same"
    consequence: str | None = None  # what the user must know before taking it
    remedies: tuple[Remedy, ...] = ()  # those that a strategy carries out by it; a correction has none
    shortcut: Edit | None = None  # a tempting half of it, which is run once to show that it is wrong
    intervention: Intervention | None = None  # what the reference has to do, to be comparable
    crossed: tuple[Crossed, ...] = ()  # what it moves a statement across, all of which has to have run
    adds_steps: bool = False  # of an optimizer that took none
    shown_at: tuple[Span, ...] = ()  # the lines of its finding, which a mended program still has to reach


class CommonBlock(NamedTuple):
    """The block in which two calls part ways, with the statement of it that leads to each."""

    file: File
    block: list[ast.stmt]
    first: ast.stmt
    second: ast.stmt

    @property
    def in_order(self) -> bool:
        return self.block.index(self.first) < self.block.index(self.second)

    @property
    def stretch(self) -> list[ast.stmt]:
        return self.block[self.block.index(self.first) : self.block.index(self.second) + 1]


def grouped(conflicts: Iterable[Conflict], key: Callable[[Conflict], Hashable]) -> list[list[Conflict]]:
    groups: dict[Hashable, list[Conflict]] = {}
    for conflict in conflicts:
        groups.setdefault(key(conflict), []).append(conflict)
    return list(groups.values())


def _is_same(one: str, other: str) -> bool:
    """A method's `self.state` is its caller's `model.state`."""
    return one.rpartition(".")[2] == other.rpartition(".")[2]


def conflicts_of(result: Result) -> list[Conflict]:
    """Those that call for an edit, which a note never does."""
    faults = [finding for finding in result.findings if finding.fails]
    found = (conflict for finding in faults for conflict in finding.conflicts if conflict.saved_via != "autocast")
    return sorted(dict.fromkeys(found), key=lambda conflict: (conflict.write.clock, conflict.backward.clock))


class Program:
    """One version of the source with the result of its dry run. Strategies and corrections plan edits from it."""

    def __init__(self, sources: Sources, result: Result) -> None:
        self.sources = sources
        self.result = result
        self.conflicts = conflicts_of(result)
        self.advice = {conflict: f.advice for f in result.findings if f.advice for conflict in f.conflicts}

    @cached_property
    def calls(self) -> list[Call]:
        late = [call for conflict in self.conflicts for call in (*conflict.between, conflict.backward)]
        return [*self.result.timeline, *late]

    def calls_in(self, file: File, statements: Iterable[ast.stmt], kind: type[_Call]) -> list[_Call]:
        statements = list(statements)
        of_kind = [call for call in self.calls if isinstance(call, kind)]
        return [call for call in of_kind if any(runs(file, statement, call.site) for statement in statements)]

    def trains_in(self, file: File, statements: Sequence[ast.stmt]) -> bool:
        """Whether they call backward or step."""
        calls = (call for call in self.calls if isinstance(call, (Backward, Step)))
        return any(runs(file, statement, call.site) for call in calls for statement in statements)

    def optimizer_at(self, span: Span) -> str:
        """The expression for the optimizer of a call of `step`, be that its own or a scaler's."""
        file, call = self.call_at(span, ".step")
        assert isinstance(call.func, ast.Attribute)
        is_through_scaler = call.args and any(file.code(call.func.value) in scope.scalers for scope in self.scopes)
        return file.code(call.args[0] if is_through_scaler else call.func.value)

    def call_at(self, span: Span, *names: str) -> tuple[File, ast.Call]:
        """With `names`, only a call whose function ends in one of them."""
        file = self.sources[span.file]
        call = file.node_at(span)
        if not isinstance(call, ast.Call) or not ast.unparse(call.func).endswith(names or ""):
            raise NotApplicable
        return file, call

    def common_block(self, first: Site, second: Site) -> CommonBlock:
        pair = files.divergence_frames(first, second)
        found = pair and self.sources[pair[0].file].common_block(*pair)
        if not pair or not found:
            raise NotApplicable
        return CommonBlock(self.sources[pair[0].file], *found)

    @cached_property
    def training_calls(self) -> TrainingCalls:
        return TrainingCalls(self.result.run_facts.training_names())

    @cached_property
    def lookup(self) -> Lookup:
        backwards = [call for call in self.calls if isinstance(call, Backward)]
        leaves = all_of(row.optimizer.parameters for row in self.result.training) | all_of(b.reaches for b in backwards)
        return Lookup(self.training_calls.project, backwards, leaves)

    @cached_property
    def _gradient_uses(self) -> GradientUses:
        return GradientUses(self.training_calls, self.lookup, self.calls)

    def uses_of(self, backward: Backward) -> Uses:
        """What the source may do with the gradient of a backward, apart from the turn of a loop over optimizers."""
        return self._gradient_uses.of(backward)

    def seen_to_apply(self, backward: Backward) -> list[Optimizer]:
        """One that never stepped may yet do so, with this gradient."""
        return [
            row.optimizer
            for row in self.result.training
            if backward.site in row.fed_by or (not row.steps and row.optimizer.parameters & backward.reaches)
        ]

    def wanted_from(self, backward: Backward) -> Leaves:
        """The leaves whose gradient from this backward may be used, whether or not it reaches them so far."""
        if backward.inputs is not None:
            return backward.inputs
        return self.uses_of(backward).leaves | all_of(each.parameters for each in self.seen_to_apply(backward))

    def applied_from(self, backward: Backward) -> Leaves:
        """Of those, the ones that it reaches."""
        return self.wanted_from(backward) & backward.reaches or backward.reaches

    def needs_old_values(self, conflict: Conflict) -> bool:
        """False if the stale ops only lead to gradients that nothing uses."""
        if self.advice[conflict].offered[0] is not Remedy.RESTRICT_BACKWARD:
            return True
        # The advice goes by the gradients that were applied, and one that is still zero is not among them.
        uses = self.uses_of(conflict.backward)
        behind = all_of(read.leads_to for read in conflict.reads)
        return bool(behind & uses.leaves) or (bool(uses.tensors) and any(not leaf.is_parameter for leaf in behind))

    def read_in(self, file: File, statements: Iterable[ast.stmt]) -> Leaves:
        """The parameters that these statements compute with, with a graph or without, whatever the values."""
        readings: list[tuple[Site | None, Leaves]] = []
        for call in self.calls:
            if isinstance(call, Backward):
                readings += [(layer.site, layer.uses) for layer in call.layers]
                readings += call.off_graph.items()
        statements = list(statements)
        return all_of(leaves for site, leaves in readings if any(runs(file, each, site) for each in statements))

    def cleared_in(self, file: File, statements: Sequence[ast.stmt]) -> Leaves:
        """The leaves whose `.grad` these statements clear or set. The run only shows those that had one."""
        found = [call.leaves for call in self.calls_in(file, statements, GradientAccess)]
        for statement in statements:
            for inner in ast.walk(self.in_project(file, statement)):
                if isinstance(inner, ast.stmt) and (owner := gradient_calls.cleared_by(inner)):
                    referent = self.lookup.find(owner, {})
                    found += [referent.leaves] if referent.is_exact else []
        return all_of(found)

    def in_project(self, file: File, statement: ast.stmt) -> ast.AST:
        """The same statement in the syntax that `training_calls` has."""
        around = self.training_calls.project.enclosing(files.span_of(statement, file.path))
        same = [node for node in around if isinstance(node, ast.stmt)]
        if not same:
            raise NotApplicable
        return same[-1]

    def shares_parameters(self, conflict: Conflict) -> bool:
        """Whether the conflict's backward trains weights that the step has just replaced."""
        return bool(conflict.write.optimizer and self.applied_from(conflict.backward) & conflict.written)

    @cached_property
    def scopes(self) -> list[Scope]:
        return [scope for call in self.calls if isinstance(call, Backward) for scope in call.scopes]

    def is_scaler_update(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(owner, "update"), [], [])):
                return any(_is_same(ast.unparse(owner), scaler) for scope in self.scopes for scaler in scope.scalers)
        return False

    def container_of(self, name: str) -> type | None:
        """`tuple` or `list`, if that is what the variable held at a backward."""
        held = (item for scope in self.scopes for item in scope.containers.items())
        return next((kind for expression, kind in held if _is_same(name, expression)), None)

    @cached_property
    def own_files(self) -> list[File]:
        found = []
        for path in self.result.run_facts.training_names().files:
            with suppress(NotApplicable):
                found.append(self.sources[path])
        return found

    @cached_property
    def _nodes(self) -> list[ast.AST]:
        return [node for file in self.own_files for node in file.parents]

    def mentions(self, *names: str) -> bool:
        """Whether any of the user's files uses one of these names of a library's."""
        used = (
            getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "name", None)
            for node in self._nodes
        )
        return any(name in names for name in used)

    @cached_property
    def parameter_changes(self) -> ParameterChanges:
        return ParameterChanges(self.training_calls, self.lookup)

    def crossed(self, file: File, statements: Iterable[ast.stmt]) -> tuple[Crossed, ...]:
        return tuple(crossed(file, statements, self.own_files))

    def written_operand(self, conflict: Conflict) -> tuple[File, ast.expr | None]:
        span = conflict.write.site.all_frames[0]
        file = self.sources[span.file]
        return file, writes.written_operand(file.node_at(span), conflict.write.op)

    def stepped_at(self, site: Site) -> set[Optimizer]:
        return {call.optimizer for call in self.calls if isinstance(call, Step) and call.site == site}


def runs(file: File, statement: ast.stmt, site: Site | None) -> bool:
    if site is None or isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return False
    return any(file.covers(statement, frame) for frame in site.all_frames)


def running_any(file: File, statements: Iterable[ast.stmt], sites: Collection[Site]) -> list[ast.stmt]:
    return [statement for statement in statements if any(runs(file, statement, site) for site in sites)]


def forward_sites(conflicts: Iterable[Conflict]) -> set[Site]:
    """Where the overwritten weights went into the graph, also in ops that did not have to save them."""
    sites: set[Site] = set()
    for conflict in conflicts:
        layers = (layer for layer in conflict.backward.layers if layer.uses & conflict.written)
        sites |= {layer.site for layer in layers if layer.site and layer.clock < conflict.write.clock}
        sites |= {read.saved_at for read in conflict.reads}
    return sites
