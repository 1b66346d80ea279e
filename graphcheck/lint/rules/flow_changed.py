from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from graphcheck.base.events import Backward, Span, Term
from graphcheck.lint import phrases
from graphcheck.lint.baseline import Baseline
from graphcheck.lint.findings import Finding, Fix, Label
from graphcheck.lint.gradient_map import GradientMap, State, name_of
from graphcheck.lint.rules import _lost_gradients
from graphcheck.lint.rules._rule import Rule

_UPDATE = Fix(
    "update-baseline",
    "if that is intended, write the baseline again with --update-baseline, and commit it with this change",
)
_COMMANDS = "add --update-baseline to this command, or under pytest --graphcheck-update"


class _Change(NamedTuple):
    """One difference from the baseline, with the line that is most likely behind it."""

    words: str
    span: Span
    label: str


def compare(baseline: Baseline, found: GradientMap, anywhere: Span, *, saw_all: bool) -> Iterator[Finding]:
    """Unless the run saw all phases, what it lacks may yet come, and only what it adds is a change."""
    causes: dict[Span, list[_Change]] = {}
    for change in _MapComparison(baseline, found, anywhere).changes(saw_all):
        causes.setdefault(change.span, []).append(change)
    for span, changes in causes.items():
        yield Finding(
            rule=RULE.name,
            severity="error",
            message="; ".join(change.words for change in changes),
            blame=span,
            labels=(Label(span, changes[0].label, primary=True),),
            fixes=(_UPDATE,),
        )


def outdated(corrections: list[Finding]) -> Finding:
    """For a baseline that differs only because the map has become more exact."""
    differences = [part for each in corrections for part in each.message.split("; ")]
    return Finding(
        rule=RULE.name,
        severity="note",
        message="the baseline differs only because its map was inferred, and graphcheck has since corrected it",
        blame=corrections[0].blame,
        notes=(f"by today's names and measured gradients, {phrases.listed(differences)}",),
        fixes=(Fix(_UPDATE.kind, f"write it again, which keeps its accepted findings: {_COMMANDS}"),),
    )


class _MapComparison:
    """Lists the differences between a run's gradient map and the baseline, each with its likely line.

    A parameter whose terms have changed is not reported again for its state.
    """

    def __init__(self, baseline: Baseline, found: GradientMap, anywhere: Span) -> None:
        self._baseline = baseline
        self._found = found
        self._anywhere = anywhere
        self._was_frozen = found.patterns.matching(baseline.frozen)
        self._told: set[str] = set()

    def changes(self, saw_all: bool) -> Iterator[_Change]:
        found = self._found
        silenced = set()
        for term in sorted({*self._baseline.trains, *found.trains}):
            patterns = self._baseline.trains.get(term, [])
            before, now = found.patterns.matching(patterns), found.trains.get(term, set())
            gained = now - before
            if term in found.inferred:
                gained -= found.patterns.matching(self._baseline.zero_gradient.get(term, []))
            if gained:
                yield self._gain(term, gained)
            if saw_all and (names := [*found.patterns.folded(before - now), *found.patterns.unknown(patterns)]):
                silenced.add(term)
                self._told |= before - now
                yield _Change(
                    f"{term} no longer trains {phrases.listed(names)}", *self._cause_of_loss(term, before - now)
                )
        if saw_all:
            yield from self._states()
            for name, (idle, call) in found.idle_terms.items():
                if name not in self._baseline.idle_terms and found.label_of(idle) not in silenced:
                    yield _Change(f"{name} now trains nothing", *(_cut(idle, None) or _place(idle, call)))

    def _gain(self, term: str, names: set[str]) -> _Change:
        self._told |= names
        words = f"{term} now trains {self._listed(names)}"
        if names <= self._was_frozen:
            words += ", which was frozen"
            if switch := self._switch(names):
                return _Change(words, switch, "sets requires_grad")
        sightings = self._found.sightings.get(term, [])
        reaching = (pair for pair in sightings if not names.isdisjoint(map(name_of, pair[0].reaches)))
        pair = next(reaching, None)
        return _Change(
            words, _place(*pair)[0] if pair else self._anywhere, f"its gradient reaches {self._listed(names)}"
        )

    def _cause_of_loss(self, term: str, names: set[str]) -> tuple[Span, str]:
        sightings = self._found.sightings.get(term, [])
        if switch := self._switch(names & self._found.having(State.FROZEN)):
            return switch, f"freezes {self._listed(names)}"
        for name in sorted(names):
            if (lost := self._found.zeros.get(term, {}).get(name)) and lost.site:
                return lost.site.span, _lost_gradients.words(lost).effect
        for each, call in sightings:
            if not names.isdisjoint(map(name_of, each.flattened)):
                return _place(each, call)[0], "an op on its way, such as round, has a derivative of zero"
            if not names.isdisjoint(map(name_of, each.reaches)):
                return call.site.span, "that gradient of this backward is zero, or no step applies it"
        if cut := next(filter(None, (_cut(each, names) for each, _ in sightings)), None):
            return cut
        return _place(*sightings[0]) if sightings else (self._anywhere, f"no backward has a term named {term}")

    def _states(self) -> Iterator[_Change]:
        found = self._found
        frozen = found.having(State.FROZEN)
        for names, words in (
            (self._was_frozen - frozen, "is no longer frozen"),
            (frozen - self._was_frozen, "is now frozen"),
            (found.having(State.IDLE) - found.patterns.matching(self._baseline.gets_nothing), "gets no gradient"),
        ):
            if names := names - self._told:
                self._told |= names
                switch = self._switch(names)
                label = "sets requires_grad" if switch else "as seen at this backward"
                yield _Change(f"{self._listed(names)} {words}", switch or self._anywhere, label)

    def _switch(self, names: set[str]) -> Span | None:
        members = (self._found.members.get(name) for name in sorted(names))
        return next((member.switched_at.span for member in members if member and member.switched_at), None)

    def _listed(self, names: Collection[str]) -> str:
        return phrases.listed(self._found.patterns.folded(names))


def _cut(term: Term, names: set[str] | None) -> tuple[Span, str] | None:
    """The last on its way, of those that have these parameters behind them."""
    for cut in reversed(term.cuts):
        if cut.site and (names is None or not names.isdisjoint(map(name_of, cut.leaves))):
            return cut.site.span, "cuts the graph"
    return None


def _place(term: Term, call: Backward) -> tuple[Span, str]:
    return term.span_in(call.site), f"computes {'a part of ' if term.part else ''}{term.id.name}"


# It has no `check`, as a run alone cannot break it. `baseline_check` calls `compare`.
RULE = Rule(
    name="flow-changed",
    summary="A loss trains other modules than the stored baseline says.",
    severity="error",
    severity_when=", with a baseline",
    why="""
        Many bugs break no rule, because only you know what was meant: an advantage that is not detached, a backbone
        that is not frozen after all, a refactoring that cuts the encoder off. A baseline stores which loss term trains
        which module, and this rule reports each difference. In the example, the baseline was written from the good
        program.
    """,
    bad="""
        neck, head, aux_head = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
        optimizer = torch.optim.SGD([*neck.parameters(), *head.parameters(), *aux_head.parameters()], lr=0.1)

        features = neck(torch.randn(8, 4))
        main_loss = head(features).square().mean()
        aux_loss = aux_head(features.detach()).square().mean()
        (main_loss + 0.3 * aux_loss).backward()
        optimizer.step()
    """,
    good="""
        neck, head, aux_head = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
        optimizer = torch.optim.SGD([*neck.parameters(), *head.parameters(), *aux_head.parameters()], lr=0.1)

        features = neck(torch.randn(8, 4))
        main_loss = head(features).square().mean()
        aux_loss = aux_head(features).square().mean()
        (main_loss + 0.3 * aux_loss).backward()
        optimizer.step()
    """,
    limits="""
        It compares names, so renaming a loss or a network is a change too. If the run was cut short, it reports only
        what a loss now trains in addition.
    """,
)
