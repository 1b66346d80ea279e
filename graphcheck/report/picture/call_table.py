"""The order of calls as a table: a row for each call, and a column for what it does to each network."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from graphcheck.report.picture.call_order import CallOrder, Row
from graphcheck.report.picture.marks import FindingGroup
from graphcheck.report.picture.markup import INK, MUTED, PAPER, RULE, Colours, cell, clip, excerpt, table, text
from graphcheck.report.picture.networks import Network, holding
from graphcheck.report.picture.page import Page

MAX_ROWS = 30

_LINED = {"border": 1, "sides": "b", "color": RULE}


def add(page: Page, networks: list[Network]) -> None:
    calls = CallOrder(page.result, page.groups)
    rows = calls.rows
    if not rows:
        return
    effects = {(network.name, row): _effect(row, network) for network in networks for row in rows}
    highlighted: dict[tuple[str, Row], Colours] = {}
    for column, row, word, colours in _highlights(calls, page.groups, networks):
        if word and (column, row) not in highlighted:
            effects[column, row] = word
            highlighted[column, row] = colours
    columns = list(dict.fromkeys(column for column, _ in effects))

    shown = _most_important(rows)
    if len(shown) < len(rows):
        page.left_out.append(f"the order of calls is cut to {len(shown)} of {len(rows)} rows")
    head = [cell(text("Order of calls", bold=True), colspan=3, **_LINED)]
    head += [cell(text(clip(column, 24), size=11, bold=True), align="center", width=88, **_LINED) for column in columns]
    body = [head]
    for row, follows_gap in _with_gaps(rows, shown):
        if follows_gap:
            body.append([cell(text("… other calls", size=11, colour=MUTED), colspan=3 + len(columns), **_LINED)])
        in_columns = [
            _column_cell(effects.get((column, row), ""), highlighted.get((column, row))) for column in columns
        ]
        body.append([*_call_cells(page, row), *in_columns])
    page.sections.append(table(body, cellpadding=3))


def _highlights(
    calls: CallOrder, groups: list[FindingGroup], networks: list[Network]
) -> Iterator[tuple[str, Row, str, Colours]]:
    """The cells that tell of a finding. A stale tensor that is no parameter gets a column of its own."""
    for overwrite, *marked in calls.overwrites:
        conflict = overwrite.finding.conflicts[0]
        column = next((network.name for network in networks if overwrite.read.leaf in network.leaves), overwrite.name)
        saves, writes = ("saves", "overwrites") if conflict.saved_via == "saved" else ("uses", "changes")
        for row, word in zip(marked, (saves, writes if conflict.write.seen else "", "needs"), strict=True):
            yield column, row, word, overwrite.saves.colours
    for group in groups:
        if not group.overwrites:
            marked = [row for row in calls.rows if set(group.marks) & set(row.marks.values())]
            for network, row in product(holding(networks, group.leaves), marked):
                yield network.name, row, _effect(row, network), group.colours


def _effect(row: Row, network: Network) -> str:
    return next((word for word, leaves in row.effects.items() if leaves & network.leaves), "")


def _most_important(rows: list[Row]) -> set[Row]:
    """Marked rows come first, then backward calls and steps."""
    ranked = sorted(rows, key=lambda row: (not row.marks, row.is_repeat or bool(row.moment.phase)))
    return set(ranked[: max(MAX_ROWS, sum(bool(row.marks) for row in rows))])


def _with_gaps(rows: list[Row], shown: set[Row]) -> Iterator[tuple[Row, bool]]:
    clock = rows[0].moment.clock
    skipped = False
    for row in rows:
        skipped |= row.moment.clock > clock + (not row.moment.phase)
        clock = row.moment.clock
        if row in shown:
            yield row, skipped
        skipped = row not in shown


def _call_cells(page: Page, row: Row) -> list[str]:
    marks = list(row.marks.values())
    tint = marks[0].colours.tint if marks else None
    badges = table([[cell(mark.badge) for mark in marks]], cellpadding=0) if marks else ""
    place = text(page.place(row.span), size=11, colour=MUTED)
    code = text(excerpt(row.code, 52), size=11, code=True, bold=bool(marks))
    return [cell(content, bgcolor=tint, **_LINED) for content in (badges, place, code)]


def _column_cell(word: str, highlight: Colours | None) -> str:
    if highlight:
        return cell(
            text(word.upper(), size=11, colour=PAPER, bold=True), align="center", bgcolor=highlight.strong, **_LINED
        )
    return cell(text(word, size=11, colour=INK if word == "step" else MUTED), align="center", **_LINED)
