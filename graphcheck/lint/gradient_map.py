"""Which loss term trains which parameter, by the user's names. Reports draw it, and a baseline is compared with it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import cached_property, partial
from typing import NamedTuple

from graphcheck.base.events import Backward, Leaf, LostGradient, ParameterInfo, Site, Span, Term, TermId
from graphcheck.lint import term_labels
from graphcheck.lint.analysis.flows import Application, GradientFlow
from graphcheck.lint.name_patterns import Patterns, natural

SET_BY_HAND = "(.grad set by hand)"
_WHOLE_LOSS = "(the loss)"
_NO_NAME = "(a parameter of shape {})"
# These depend on the data or on the weights, so the gradient may have come in a step that was not measured.
_PASSING = ("weights", "factors", "weight of term", "values")


class State(Enum):
    """Whether a parameter is trained, and if not, why."""

    TRAINED = "trained"
    IDLE = "trainable, and gets nothing"
    UNOWNED = "trainable, and in no optimizer"
    FROZEN = "frozen"


class MapRow(NamedTuple):
    """One row of the gradient map: parameters that the same terms train through one optimizer."""

    optimizer: str | None
    state: State
    modules: list[str]
    parameters: int
    sizes: dict[str, float | None]  # by term; None where it was not measured
    zeros: frozenset[str] = frozenset()  # other terms, whose graph leads to some of them and gives them nothing


class Link(NamedTuple):
    """The graph of a term leads to a parameter, and an optimizer has applied the gradient of that backward to it."""

    optimizer: str
    label: str
    parameter: str
    term: Term | None = None  # None where the loss was not taken apart
    is_measured: bool = False
    norm: float | None = None
    lost: LostGradient | None = None  # where the gradient was measured to be zero or noise, the op at which it ends
    is_zero: bool = False


class GradientMap:
    """Tells which loss terms train each parameter, and through which optimizer.

    It goes by the gradients that the steps of the run applied, so it says nothing of steps that were not seen.
    """

    def __init__(self, flow: GradientFlow, *, as_in_format_1: bool = False) -> None:
        """A baseline of format 1 has coarser names, and no term for a `.grad` that was set."""
        if as_in_format_1:
            coarse = (each._replace(backward=None) if each.is_by_hand else each for each in flow.applications)
            flow = flow._replace(applications=tuple(coarse))
        self._flow = flow
        self._as_in_format_1 = as_in_format_1
        self._name_of = partial(name_of, numbered=not as_in_format_1)
        self.members: dict[str, ParameterInfo] = {}
        for member in flow.members:
            if member.is_trainable or member.name not in self.members:
                self.members[member.name] = member
        self._calls = dict.fromkeys((*filter(None, (each.backward for each in flow.applications)), *flow.backwards))
        self.labels = term_labels.labels(flow, self._calls)
        self.sightings: dict[str, list[tuple[Term, Backward]]] = {}
        for call in self._calls:
            for term in call.loss.terms if call.loss else ():
                self.sightings.setdefault(self.label_of(term), []).append((term, call))
        self._measured = _measurements(flow)
        self.links = _with_unexplained([link for each in flow.applications for link in self._links_of(each)])
        self.owners: dict[str, dict[str, set[str]]] = {name: {} for name in self.members}  # optimizers, with terms
        for optimizer in flow.optimizers:
            for leaf in optimizer.parameters:
                self.owners.setdefault(self._name_of(leaf), {})[optimizer.name] = set()
        self._norms: dict[tuple[str | None, str, str], float] = {}
        for link in self.links:
            terms = self.owners.setdefault(link.parameter, {}).setdefault(link.optimizer, set())
            if not link.is_zero:
                terms.add(link.label)
            if link.norm is not None:
                self._norms.setdefault((link.optimizer, link.label, link.parameter), link.norm)
        self.patterns = Patterns(self.owners)

    def label_of(self, term: Term) -> str:
        return term.in_format_1 if self._as_in_format_1 else self.labels[term.id]

    def _links_of(self, application: Application) -> Iterator[Link]:
        optimizer, backward, leaves, _ = application
        if backward is None or backward.loss is None:
            label = _WHOLE_LOSS if backward else SET_BY_HAND
            yield from (Link(optimizer.name, label, self._name_of(leaf)) for leaf in leaves)
            return
        terms = [term for term in backward.loss.terms if term.site or term.reaches]
        for term in terms:
            measured = self._measured.get((backward.site, term.id), {})
            for leaf in term.reaches & leaves:
                link = Link(
                    optimizer.name, self.label_of(term), self._name_of(leaf), term, is_zero=leaf in term.flattened
                )
                match measured.get(link.parameter, False):
                    case LostGradient() as lost:
                        yield link._replace(is_measured=True, lost=lost, is_zero=True)
                    case float() | None as norm:
                        yield link._replace(is_measured=True, norm=norm, is_zero=False)
                    case _:
                        yield link
        # What a reentrant checkpoint holds is in no graph until its backward runs.
        labels = set(map(self.label_of, terms))
        label = labels.pop() if len(labels) == 1 else _WHOLE_LOSS
        for leaf in leaves.difference(*(term.reaches for term in terms)):
            yield Link(optimizer.name, label, self._name_of(leaf))

    @cached_property
    def trained_by(self) -> dict[str, list[str]]:
        return {
            name: sorted(set[str]().union(*self.owners[name].values())) for name in sorted(self.owners, key=natural)
        }

    @cached_property
    def gradient_norms(self) -> dict[str, dict[str, float | None]]:
        """For each parameter, those of its terms that were measured. None stands for NaN and inf."""
        found: dict[str, dict[str, float | None]] = {}
        for (_, label, name), norm in sorted(self._norms.items(), key=lambda item: (natural(item[0][2]), item[0][1])):
            found.setdefault(name, {}).setdefault(label, norm if math.isfinite(norm) else None)
        return found

    @cached_property
    def inferred(self) -> list[str]:
        """The terms of which some link to a parameter was read from the graph, and not measured."""
        measured = {(link.label, link.parameter) for link in self.links if link.is_measured}
        guesses = (link for link in self.links if not link.is_zero and (link.label, link.parameter) not in measured)
        return sorted({link.label for link in guesses} - {SET_BY_HAND})

    @property
    def is_measured(self) -> bool:
        """Whether this kind of run measures at all."""
        return bool(self._flow.measured or self._flow.obstacles)

    @cached_property
    def trains(self) -> dict[str, set[str]]:
        """The parameters of each term that trains any."""
        found: dict[str, set[str]] = {}
        for name, terms in self.trained_by.items():
            for term in terms:
                found.setdefault(term, set()).add(name)
        return dict(sorted(found.items()))

    @cached_property
    def zeros(self) -> dict[str, dict[str, LostGradient]]:
        """For each term, the parameters that its graph leads to and to which it was measured to give nothing."""
        found: dict[str, dict[str, LostGradient]] = {}
        for link in self.links:
            if link.lost and link.parameter not in self.trains.get(link.label, ()):
                found.setdefault(link.label, {})[link.parameter] = link.lost
        return dict(sorted(found.items()))

    def state_of(self, name: str) -> State:
        if self.trained_by[name]:
            return State.TRAINED
        if name in self.members and not self.members[name].is_trainable:
            return State.FROZEN
        return State.IDLE if self.owners[name] else State.UNOWNED

    def having(self, state: State) -> set[str]:
        return {name for name in self.owners if self.state_of(name) is state}

    @property
    def unreached(self) -> dict[str, set[str]]:
        """For each optimizer that trains something, its trainable parameters to which no graph leads."""
        reached = {self._name_of(leaf) for call in self._calls for leaf in call.reaches}
        names = self.having(State.IDLE) - reached - {link.parameter for link in self.links}
        optimizers = dict.fromkeys(link.optimizer for link in self.links)
        found = {optimizer: {name for name in names if optimizer in self.owners[name]} for optimizer in optimizers}
        return {optimizer: held for optimizer, held in found.items() if held}

    @cached_property
    def idle_terms(self) -> dict[str, tuple[Term, Backward]]:
        """The terms, and the parts of terms, that were computed from parameters and train none."""
        useful = {(link.label, link.term.part) for link in self.links if link.term and not link.is_zero}
        found = {}
        for label, sightings in self.sightings.items():
            for term, backward in sightings:
                is_librarys_constant = not term.site and term.added_at and term.added_at.library
                if (term.reaches or term.cuts) and not is_librarys_constant and (label, term.part) not in useful:
                    is_part = term.part and label in self.trains
                    found[f"{term.part} in {label}" if is_part else label] = term, backward
        return {name: pair for name, pair in sorted(found.items()) if name not in self.trains}

    def place_of(self, name: str) -> Span | None:
        for term, backward in self.sightings.get(name, ()):
            return term.id.origin.span if term.id.origin else term.span_in(backward.site)
        return None

    @cached_property
    def rows(self) -> list[MapRow]:
        alike: dict[tuple[str | None, State, frozenset[str], bool], list[str]] = {}
        for name in self.trained_by:
            state = self.state_of(name)
            owners: Iterable[tuple[str | None, set[str]]] = self.owners[name].items()
            if state in (State.FROZEN, State.UNOWNED):
                owners = [(None, set())]
            for optimizer, terms in owners:
                own_state = State.IDLE if state is State.TRAINED and not terms else state
                # One NaN would hide the sizes of all the healthy modules in its row.
                is_finite = all(math.isfinite(self._norms.get((optimizer, term, name), 0)) for term in terms)
                alike.setdefault((optimizer, own_state, frozenset(terms), is_finite), []).append(name)
        order = list(dict.fromkeys(optimizer.name for optimizer in self._flow.optimizers))
        rows = []
        for (optimizer, state, training, _), names in alike.items():
            zeros = frozenset(term for term, lost in self.zeros.items() if not lost.keys().isdisjoint(names))
            modules = list(self.patterns.folded(names))
            sizes = self._sizes(optimizer, training, names)
            rows.append(MapRow(optimizer, state, modules, len(names), sizes, zeros - training))
        return sorted(
            rows, key=lambda row: ([*order, row.optimizer].index(row.optimizer), list(State).index(row.state))
        )

    def _sizes(self, optimizer: str | None, terms: frozenset[str], names: list[str]) -> dict[str, float | None]:
        sizes: dict[str, float | None] = {}
        for term in sorted(terms):
            norms = [self._norms[key] for name in names if (key := (optimizer, term, name)) in self._norms]
            sizes[term] = math.hypot(*norms) if norms else None
        return sizes

    @property
    def obstacles(self) -> dict[Span, str]:
        """Why the terms of a backward were not measured."""
        return {site.span: obstacle for site, obstacle in self._flow.obstacles}


def name_of(leaf: Leaf, *, numbered: bool = True) -> str:
    shape = "x".join(map(str, leaf.shape))
    if numbered:
        shape = (shape or "[]") + (f" #{leaf.number}" if leaf.number > 1 else "")
    return leaf.name or _NO_NAME.format(shape)


def _measurements(flow: GradientFlow) -> dict[tuple[Site, TermId], dict[str, float | LostGradient | None]]:
    """By names, as each run has leaves of its own. The first run's norms count, as they are the real training's."""
    found: dict[tuple[Site, TermId], dict[str, float | LostGradient | None]] = {}
    for measured in flow.measured:
        known = found.setdefault((measured.backward.site, measured.term), {})
        for lost in measured.lost:
            for name in map(name_of, lost.leaves):
                other = known.get(name, lost)
                if name not in known or (isinstance(other, LostGradient) and other.reason in _PASSING):
                    known[name] = lost
        for leaf, norm in measured.norms.items():
            if not isinstance(known.get(name_of(leaf)), float):
                known[name_of(leaf)] = norm
    return found


def _with_unexplained(links: list[Link]) -> list[Link]:
    """A parameter has had gradient, or it would have no link. If no term gave any when measured, it came later."""
    explained = {
        link.parameter for link in links if not link.is_zero or (link.lost and link.lost.reason not in _PASSING)
    }
    return [
        link._replace(is_measured=False, lost=None, is_zero=False)
        if link.lost and link.parameter not in explained
        else link
        for link in links
    ]
