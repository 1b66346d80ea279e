"""Turns the live operands of a loss into the places in the source from which their names are read."""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby

from graphcheck.agent.record.readers import stacks
from graphcheck.agent.record.readers.functions import ADDING
from graphcheck.agent.record.readers.stacks import Stack
from graphcheck.agent.record.state import sums
from graphcheck.agent.record.state.graph import KEY, operands_of
from graphcheck.agent.record.state.op import Constant
from graphcheck.agent.record.state.sums import Operand
from graphcheck.base.events import Site
from graphcheck.source import term_names
from graphcheck.source.term_names import Level, TermName


class TermLevels:
    """Names the terms of the running backward's loss."""

    def __init__(self, call: Site) -> None:
        self._call = call
        self._users = _Levels(call, stacks.resolve)
        whole_call = stacks.resolve_with_libraries(stacks.capture()) or call
        self._libraries = _Levels(whole_call, stacks.resolve_with_libraries)

    def names(self, terms: list[Operand]) -> list[TermName]:
        users = [self._users.of(term) for term in terms]
        names = term_names.names(users)
        in_library = [index for index, levels in enumerate(users) if term_names.is_librarys(levels)]
        own_names = term_names.names([self._libraries.of(terms[index]) for index in in_library])
        for index, name in zip(in_library, own_names, strict=True):
            names[index] = name._replace(in_format_1=names[index].in_format_1)
        return names

    def name_of_constant(self, added_in: Operand, constant: Constant) -> TermName:
        assert added_in.op is not None
        added_at = stacks.resolve(added_in.op.stack) or self._call
        position = constant.position
        if constant.is_number and (other := operands_of(added_in.node)[0][0]) is not None:
            op = other.metadata.get(KEY)
            made_at = stacks.resolve(op.stack) if op else None
            position = 0 if made_at and term_names.is_on_the_right(added_at, [made_at]) else position
        level = Level(added_at, position, (), constant.is_scalar)
        return term_names.names([(level, *self._users.of(added_in))])[0]


class _Levels:
    """Gives the way from a term up to the whole loss. The terms of a long sum share most of it."""

    def __init__(self, call: Site, resolve: Callable[[Stack | None], Site | None]) -> None:
        self._call = call
        self._resolve = resolve
        self._known: dict[Operand, tuple[Level, ...]] = {}

    def of(self, term: Operand) -> tuple[Level, ...]:
        """Factors keep the sum and the position of what they multiply."""
        chains = []
        above: tuple[Level, ...] = ()
        for _, group in groupby(term.upwards(), lambda operand: (operand.added_by, operand.position)):
            chain = list(group)
            if chain[0] in self._known:
                above = self._known[chain[0]]
                break
            chains.append(chain)
        for chain in reversed(chains):
            level = self._level(chain)
            # A loop adds at one line again and again.
            above = self._known[chain[0]] = (level, *(other for other in above if other != level))
        return above

    def _level(self, chain: list[Operand]) -> Level:
        added_by, position = chain[0].added_by, chain[0].position
        ops = [op for op in dict.fromkeys((sums.without_factors(chain[0]), *(each.op for each in chain))) if op]
        made_at = tuple(filter(None, (self._resolve(op.stack) for op in ops)))
        is_scalar = any(each.op and each.op.is_scalar for each in chain)
        is_scalar |= bool(added_by and added_by.is_scalar and added_by.name in ADDING)
        used_at = self._resolve(added_by.stack) if added_by else self._call
        if used_at and added_by and any(constant.is_number and constant.cuts for constant in added_by.constants):
            position = int(term_names.is_on_the_right(used_at, made_at))
        return Level(used_at or self._call, position if added_by else None, made_at, is_scalar)
