"""The finding that the four rules about stale tensors have in common: 1. saves, 2. overwrites, 3. needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from graphcheck import phrases
from graphcheck.analysis import Analysis
from graphcheck.analysis.overwrites import Conflict
from graphcheck.findings import Finding, Fix, Label, Tensor
from graphcheck.rules._rule import BACKWARD, labels
from graphcheck.source import files
from graphcheck.torch_api.messages import VERSION_ERROR
from graphcheck.trace import Backward, GradientAccess, Leaves, Optimizer, StaleRead, Step, Write


@dataclass(frozen=True)
class Case:
    """The conflicts between one line that writes and one that calls backward."""

    analysis: Analysis
    conflicts: tuple[Conflict, ...]

    @property
    def write(self) -> Write:
        return self.conflicts[0].write

    @property
    def backward(self) -> Backward:
        return self.conflicts[0].backward

    @cached_property
    def reads(self) -> list[StaleRead]:
        """One for each tensor; first the one that PyTorch would raise on."""
        reads = sorted((read for conflict in self.conflicts for read in conflict.reads), key=_prominence)
        distinct: dict[object, StaleRead] = {}
        for read in reads:
            distinct.setdefault(read.name or (read.made_at or read.saved_at).span, read)
        return list(distinct.values())

    @property
    def first(self) -> StaleRead:
        return self.reads[0]

    @property
    def needing(self) -> str:
        return phrases.backward(self.backward.site)

    @property
    def writing(self) -> str:
        optimizer = self.write.optimizer
        return f"{optimizer.name}.step()" if optimizer else phrases.code(self.write.site.span)

    @cached_property
    def trainers(self) -> list[Optimizer]:
        """The optimizers that this backward is for: those that step next, or were cleared just before it."""
        ledger, backward = self.analysis.ledger, self.backward
        appliers = ledger.appliers(backward.site)
        later = (call for call in self.analysis.history.timeline if getattr(call, "clock", 0) > backward.clock)
        following = takewhile(lambda call: not isinstance(call, Backward), later)
        if stepping := [call.optimizer for call in following if isinstance(call, Step) and call.optimizer in appliers]:
            return stepping
        candidates = appliers or [optimizer for optimizer in ledger.accounts if optimizer.parameters & backward.reaches]
        others = [optimizer for optimizer in candidates if optimizer is not self.write.optimizer] or candidates
        clears = [c.leaves for c in self.conflicts[0].between if isinstance(c, GradientAccess) and c.action == "clear"]
        return [optimizer for optimizer in others if any(leaves & optimizer.parameters for leaves in clears)] or others

    @cached_property
    def wanted(self) -> Leaves:
        """The leaves whose gradient this backward is run for."""
        if self.backward.inputs is not None:
            return self.backward.inputs
        if self.trainers:
            return frozenset().union(*(optimizer.parameters for optimizer in self.trainers))
        parameters = frozenset(leaf for leaf in self.backward.reaches if leaf.is_parameter)
        return parameters - (self.write.optimizer.parameters if self.write.optimizer else set()) or parameters

    def finding(
        self, rule: str, message: str, *, saves: str, writes: str, needs: str, notes: list[str], fixes: list[Fix]
    ) -> Finding:
        first, write, backward = self.first, self.write, self.backward
        retained_by = next((read.retained_by for read in self.reads if read.retained_by), None)
        if retained_by:
            flag = "create_graph" if retained_by.creates_graph else "retain_graph"
            where = phrases.line(retained_by.site.span, write.site.span)
            notes = [f"{flag}=True on {where} keeps this graph alive", *notes]
        saved_at = first.saved_at.parting_from(write.site if write.seen else backward.site)
        return Finding(
            rule=rule,
            severity="error",
            message=message,
            blame=write.site.span,
            use=backward.site.span,
            count=max(conflict.count for conflict in self.conflicts),
            silent=not first.raises,
            optimizer=write.optimizer.name if write.optimizer else None,
            retained_at=retained_by.site.span if retained_by else None,
            tensors=tuple(
                Tensor(name_of(read), read.shape, read.node, read.saved_at.span, read.saved_version, read.version)
                for read in self.reads
            ),
            fixes=tuple(fixes),
            labels=(
                Label(saved_at, f"{saves}", number=1),
                *labels(write.site, f"{writes}", number=2, primary=True, calls=(write.op,), apart_from=backward.site),
                *labels(backward.site, f"{needs}", number=3, calls=BACKWARD, apart_from=write.site),
            ),
            notes=tuple(notes),
            raised=VERSION_ERROR if first.raises else None,
            leaves=frozenset(read.leaf for read in self.reads if read.leaf),
            sites=(write.site, backward.site),
            conflicts=self.conflicts,
        )

    def overwrite(self, rule: str, message: str, notes: list[str], fixes: list[Fix]) -> Finding:
        """The finding for a tensor that a graph had saved."""
        first, write = self.first, self.write
        is_own_result = first.made_at and first.made_at.span == first.saved_at.parting_from(write.site)
        subject = f"its result {phrases.shape(first.shape)}" if is_own_result else self.subject
        saves = f"saves {subject}" + (f" at version {first.saved_version}" if first.raises else "")
        if write.seen:
            writes = "overwrites it" + (f" (now version {first.version})" if first.raises else "") + self.others
        elif first.raises or write.op in ("", "foreign"):
            writes = "something that graphcheck cannot see overwrites it after this"
        else:
            writes = "shares its memory with code outside PyTorch, which later overwrites it"
        reached = frozenset().union(*(read.leads_to for read in self.reads)) & self.wanted
        whole = self.wanted & self.backward.reaches
        needs = "needs the old values" + (f" on its way to {phrases.networks(whole)}" if reached else "")
        if not first.raises:
            notes = [f"PyTorch will not raise here, and the gradient is wrong: {_why_silent(first)}", *notes]
        return self.finding(rule, message, saves=saves, writes=writes, needs=needs, notes=notes, fixes=fixes)

    @property
    def subject(self) -> str:
        return f"{self.name} {phrases.shape(self.first.shape)}"

    @property
    def name(self) -> str:
        return f"the result of {name_of(self.first)}" if self.first.made_at else name_of(self.first) or "a tensor"

    @property
    def others(self) -> str:
        count, leaves = len(self.reads) - 1, [read.leaf for read in self.reads if read.leaf]
        if not count:
            return ""
        if len(leaves) <= count:
            return f", and {phrases.plural(count, 'more tensor')}"
        module = phrases.common_module(leaves)
        return f", and {phrases.plural(count, 'more parameter')}" + (f" of {module}" if module else "")


def cases(analysis: Analysis, belongs: Callable[[Conflict], bool]) -> Iterator[Case]:
    by_lines: dict[object, list[Conflict]] = {}
    for conflict in filter(belongs, analysis.overwrites.conflicts.values()):
        write, backward = conflict.write.site, conflict.backward.site
        # A helper that steps for several optimizers stands for the lines that call it.
        callers = (
            (write.parting_from(backward), backward.parting_from(write)) if files.same_function(write, backward) else ()
        )
        by_lines.setdefault((write.span, write.library, backward.span, backward.library, callers), []).append(conflict)
    return (Case(analysis, tuple(conflicts)) for conflicts in by_lines.values())


def _prominence(read: StaleRead) -> tuple[bool, bool]:
    return not read.raises, not read.raises and len(read.shape) < 2


def name_of(read: StaleRead) -> str | None:
    if made := read.made_at:
        span = made.library if made.library and made.span == read.write.site.span else made.span
        return f"{phrases.code(span)} ({phrases.line(span, read.write.site.span)})"
    site = read.write.site
    return read.name or (files.written_name(site.library or site.span) if read.write.seen else None)


def _why_silent(read: StaleRead) -> str:
    if read.holding == "hooks":
        return "saved-tensor hooks and checkpointing switch its check off"
    if read.holding == "attribute":
        return "it checks what save_for_backward keeps, but no attribute of ctx"
    if not read.write.seen:
        return "it does not see writes from outside, and neither does graphcheck see their line"
    if read.write.optimizer:
        return "this optimizer writes without raising the version counter, as fused and sharded steps do"
    return "this write does not raise the version counter of the saved tensor"
