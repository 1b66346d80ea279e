"""Builds the finding that the four rules about overwritten tensors have in common.

It has three labels: the line that saves the tensor, the line that overwrites it, and the backward that needs it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from graphcheck.base.events import StaleRead, all_of
from graphcheck.base.torch_messages import VERSION_ERROR
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.analysis.conflict_groups import ConflictGroup, conflict_groups
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.lint.analysis.remedies import advise
from graphcheck.lint.findings import Finding, Label, Tensor
from graphcheck.lint.rules._advice import fix_for, notes_for
from graphcheck.lint.rules._rule import BACKWARD, carried, labels
from graphcheck.source.writes import written_name


class OverwriteDescription(ConflictGroup):
    """Puts a group of conflicts into words, and makes its finding."""

    @property
    def needing(self) -> str:
        return phrases.backward(self.backward.site)

    @property
    def writing(self) -> str:
        return phrases.write(self.write)

    def finding(self, rule: str, message: str, *, saves: str, writes: str, needs: str, note: str | None) -> Finding:
        main = self.main_read
        write = self.write
        backward = self.backward
        advice = advise(self)
        notes = [*filter(None, [note]), *notes_for(advice.offered[0], self)]
        retained_by = next((read.retained_by for read in self.reads if read.retained_by), None)
        if retained_by:
            flag = "create_graph" if retained_by.creates_graph else "retain_graph"
            where = phrases.line(retained_by.site.span, write.site.span)
            notes = [f"{flag}=True on {where} keeps this graph alive", *notes]
        saved_at = main.saved_at.divergence_from(write.site if write.seen else backward.site)
        return Finding(
            rule=rule,
            severity="error",
            message=message,
            blame=write.site.span,
            use=backward.site.span,
            count=max(conflict.count for conflict in self.conflicts),
            silent=not main.raises,
            optimizer=write.optimizer.name if write.optimizer else None,
            retained_at=retained_by.site.span if retained_by else None,
            tensors=tuple(
                Tensor(name_of(read), read.shape, read.node, read.saved_at.span, read.saved_version, read.version)
                for read in self.reads
            ),
            fixes=tuple(fix_for(remedy, self, advice) for remedy in advice.offered),
            labels=(
                Label(saved_at, saves, number=1),
                *labels(write.site, writes, number=2, primary=True, calls=(write.op,), apart_from=backward.site),
                *(
                    [Label(write.layer.built_at.span, "builds that layer")]
                    if write.layer and write.layer.built_at
                    else []
                ),
                *carried(self.carrier if write.optimizer else None),
                *labels(backward.site, needs, number=3, calls=BACKWARD, apart_from=write.site),
            ),
            notes=tuple(notes),
            raised=VERSION_ERROR if main.raises else None,
            leaves=frozenset(read.leaf for read in self.reads if read.leaf),
            sites=(write.site, backward.site),
            conflicts=self.conflicts,
            advice=advice,
        )

    def overwrite(self, rule: str, message: str) -> Finding:
        """The finding for a tensor that a graph had saved."""
        main = self.main_read
        write = self.write
        is_own_result = main.made_at and main.made_at.span == main.saved_at.divergence_from(write.site)
        subject = f"its result {phrases.shape(main.shape)}" if is_own_result else self.subject
        saves = f"saves {subject}" + (f" at version {main.saved_version}" if main.raises else "")
        if write.seen:
            writes = "overwrites it" + (f" (now version {main.version})" if main.raises else "") + self.others
        elif main.raises or write.op in ("", "foreign"):
            writes = "something that graphcheck cannot see overwrites it after this"
        else:
            writes = "shares its memory with code outside PyTorch, which later overwrites it"
        reached = all_of(read.leads_to for read in self.reads) & self.wanted
        whole = self.wanted & self.backward.reaches
        needs = "needs the old values" + (f" on its way to {phrases.networks(whole)}" if reached else "")
        note = None if main.raises else f"PyTorch will not raise here, and the gradient is wrong: {_why_silent(main)}"
        return self.finding(rule, message, saves=saves, writes=writes, needs=needs, note=note)

    @property
    def subject(self) -> str:
        return f"{self.name} {phrases.shape(self.main_read.shape)}"

    @property
    def name(self) -> str:
        name = name_of(self.main_read)
        return f"the result of {name}" if self.main_read.made_at else name or "a tensor"

    @property
    def others(self) -> str:
        count = len(self.reads) - 1
        leaves = [read.leaf for read in self.reads if read.leaf]
        if not count:
            return ""
        if len(leaves) <= count:
            return f", and {phrases.plural(count, 'more tensor')}"
        module = phrases.common_module(leaves)
        return f", and {phrases.plural(count, 'more parameter')}" + (f" of {module}" if module else "")


def described_groups(analysis: Analysis, belongs: Callable[[Conflict], bool]) -> Iterator[OverwriteDescription]:
    return (OverwriteDescription(analysis, group.conflicts) for group in conflict_groups(analysis, belongs))


def name_of(read: StaleRead) -> str | None:
    if made := read.made_at:
        span = made.library if made.library and made.span == read.write.site.span else made.span
        return f"{phrases.code(span)} ({phrases.line(span, read.write.site.span)})"
    site = read.write.site
    return read.name or (written_name(site.library or site.span) if read.write.seen else None)


def _why_silent(read: StaleRead) -> str:
    if read.saved_via == "hooks":
        return "saved-tensor hooks and checkpointing switch its check off"
    if read.saved_via == "attribute":
        return "it checks what save_for_backward keeps, but no attribute of ctx"
    if not read.write.seen:
        return "it does not see writes from outside, and neither does graphcheck see their line"
    if read.write.optimizer:
        return "this optimizer writes without raising the version counter, as fused and sharded steps do"
    return "this write does not raise the version counter of the saved tensor"
