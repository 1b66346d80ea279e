"""The report as a compiler would print it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from graphcheck.base.events import Site, Span
from graphcheck.lint import phrases, rules
from graphcheck.lint.findings import DiffLine, Ending, Finding, Label, Result, by_cause
from graphcheck.lint.gradient_map import GradientMap
from graphcheck.lint.vital_signs import VitalSigns
from graphcheck.report import map_words, summary, unseen, vital_words
from graphcheck.report.text import printable
from graphcheck.source import files

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_GUTTER = "bold blue"
_LONGEST_LINE = 200


def write(lines: Iterable[Text], stream: TextIO) -> None:
    """In colour if the stream is a terminal and NO_COLOR is not set."""
    console = Console(file=stream, soft_wrap=True, force_jupyter=False)
    if console.no_color or not stream.isatty():
        console = Console(file=stream, soft_wrap=True, force_jupyter=False, color_system=None)
    console.print(Text("\n").join(lines))


def plain(lines: Iterable[Text]) -> str:
    return "\n".join(text.plain for text in lines)


def line(*parts: str | tuple[str, str]) -> Text:
    """Parts, each with its style or none. Nothing in them is read as markup or as a control code."""
    return Text.assemble(*(printable(p) if isinstance(p, str) else (printable(p[0]), p[1]) for p in parts))


def report(result: Result, *, verbose: bool = False) -> Iterator[Text]:
    yield from findings(result.findings)
    is_about_flow = any(rules.rule_named(finding.rule).about_flow for finding in result.findings)
    gradient_map = GradientMap(result.flow)
    signs = VitalSigns(result.vitals, gradient_map)
    shows_map = verbose and result.backwards
    if result.training and is_about_flow and not shows_map and result.ending is not Ending.POST_MORTEM:
        yield from _training_table(result)
        yield line()
    if shows_map:
        yield from _gradient_map(gradient_map)
        yield line()
    if verbose and (rows := vital_words.table(signs)):
        yield line(("vital signs", "bold"))
        yield from _table(rows)
        yield line()
    yield from closing(result)


def closing(result: Result) -> Iterator[Text]:
    """What follows the findings and the tables: how much was seen, the hints, and last the headline."""
    gradient_map = GradientMap(result.flow)
    signs = VitalSigns(result.vitals, gradient_map)
    if result.internal_error:
        yield from map(line, f"graphcheck: {result.internal_error}".splitlines())
    for sentence, *details in unseen.unreached(result):
        yield line(("not checked", "bold yellow"), f": {sentence}")
        yield from (line(f"  {detail}") for detail in details)
    for caveat in summary.caveats(result, with_unreached=False):
        yield line(("note", "bold"), f": {caveat}")
    for heading, text in vital_words.closing_lines(result, signs, gradient_map):
        yield line((heading, "bold yellow" if heading == "hint" else "bold"), f": {text}")
    passed = "bold yellow" if summary.has_reservations(result, signs) else "bold green"
    yield line((summary.headline(result), (passed, "bold", _STYLES["error"])[result.status]))


def findings(found: Sequence[Finding]) -> Iterator[Text]:
    for together in by_cause(found):
        yield from _block(together)
        yield line()


def diagnosis(found: Sequence[Finding]) -> Iterator[Text]:
    """The findings alone, for a note on PyTorch's error."""
    yield from findings(found)
    if any(finding.has_diff for finding in found):
        yield line(("note", "bold"), f": {summary.UNTESTED}")


def _block(together: list[Finding]) -> Iterator[Text]:
    first = together[0]
    style = _STYLES[together[0].severity]
    labels = list(
        {(label.span, label.number or label.text): label for f in reversed(together) for label in f.labels}.values()
    )
    fixes = list(dict.fromkeys([*(f.fixes[0] for f in together if f.fixes), *first.fixes[1:]]))
    numbers = [_position(label.span).line for label in labels]
    numbers += [int(edit.number or 0) for fix in fixes for edit in fix.lines]
    width = max(2, len(str(max(numbers, default=0))))

    also = f" (and {len(together) - 1} more like it)" if together[1:] and first.use else ""
    yield line((f"{first.severity}[{first.rule}]", style), (f": {first.message}{also}", "bold"))
    blamed = _position(first.blame).part
    for part in dict.fromkeys([blamed, *(_position(label.span).part for label in labels)]):
        own = [label for label in labels if _position(label.span).part == part]
        own.sort(key=lambda label: (label.span.line, label.caption))
        arrow, place = ("-->", first.blame) if part == blamed else (":::", own[0].span)
        yield line((f"{'':{width}}{arrow} ", _GUTTER), _location(place))
        yield from _excerpt(own, width, style)
    ranks = [f"seen on {phrases.ranks(first.ranks, 9)}"] if first.ranks and not _names_ranks(first) else []
    for note in dict.fromkeys([*first.notes, *ranks]):
        yield line((f"{'':{width}} = ", _GUTTER), ("note", "bold"), f": {note}")
    for fix in fixes:
        is_alternative = fix in first.fixes[1:]
        yield line(("  or" if is_alternative else "help", "bold green"), f": {fix.summary}")
        yield from diff(fix.lines, width, blamed)


def _position(span: Span) -> files.Position:
    return files.position(span.file, span.line)


def _names_ranks(finding: Finding) -> bool:
    return re.search(r"\branks? \d", finding.message) is not None


def _location(span: Span) -> str:
    return f"{files.place(span)}:{len(_before(span, span.column)) + 1}"


def _before(span: Span, column: int | None) -> str:
    text = files.line(span.file, span.line)
    return text[: len(text) - len(text.lstrip())] if column is None else text.encode()[:column].decode(errors="ignore")


def _shown(text: str) -> str:
    return printable(text.expandtabs(4))


def _excerpt(labels: list[Label], width: int, style: str) -> Iterator[Text]:
    empty = f"{'':{width}} |"
    previous = None
    yield line((empty, _GUTTER))
    for number, on_line in groupby(labels, lambda label: label.span.line):
        marks = list(on_line)
        file = marks[0].span.file
        shown = _position(marks[0].span).line
        if previous is not None and number == previous + 2:
            yield line(
                (f"{shown - 1:>{width}} | ", _GUTTER), _shown(files.typed_line(file, number - 1))[:_LONGEST_LINE]
            )
        elif previous is not None and number > previous + 2:
            yield line(("...", _GUTTER))
        text = _shown(files.typed_line(file, number)).rstrip()
        ellipsis = "..." if len(text) > _LONGEST_LINE else ""
        yield line((f"{shown:>{width}} | ", _GUTTER), text[:_LONGEST_LINE], ellipsis)
        for mark in marks:
            span = mark.span
            start = min(cell_len(_shown(_before(span, span.column))), _LONGEST_LINE)
            whole = span.end_line > span.line or span.end_column is None
            end = min(
                cell_len(text if whole else _shown(_before(span, span.end_column))), cell_len(text), _LONGEST_LINE
            )
            underline = ("^" if mark.primary else "-") * max(1, end - start)
            yield line(
                (f"{empty} ", _GUTTER), " " * start, (f"{underline} {mark.caption}", style if mark.primary else _GUTTER)
            )
        previous = number
    yield line((empty, _GUTTER))


def diff(edits: Sequence[DiffLine], width: int, current_part: str | None = None) -> Iterator[Text]:
    for part, in_part in groupby(edits, lambda edit: edit.position.part):
        if part != current_part:
            yield line((f"{'':{width}}::: ", _GUTTER), part)
        current_part = part
        yield line((f"{'':{width}} |", _GUTTER))
        for edit in in_part:
            colour = {"+": "green", "-": "red", " ": ""}[edit.sign]
            code = f"{edit.sign.strip() or '|'} {_shown(edit.text)}"
            yield line((f"{edit.number:>{width}} ", _GUTTER), (code, colour))


def _with_line(site: Site) -> str:
    call, place = phrases.backward(site), phrases.line(site.span)
    return call if call.endswith(place) else f"{call}, {place}"


def _training_table(result: Result) -> Iterator[Text]:
    rows = [("optimizer", "steps", "applies gradient from", "to")]
    for optimizer, steps, fed_by, _ in result.training:
        feeds = [
            (
                _with_line(site) if site else ".grad set by hand or by a library",
                phrases.networks(leaves),
            )
            for site, leaves in fed_by.items()
        ]
        for index, feed in enumerate(dict.fromkeys(feeds or [("nothing", "")])):
            rows.append(("", "", *feed) if index else (optimizer.name, str(steps), *feed))
    return _table(rows)


def _gradient_map(found: GradientMap) -> Iterator[Text]:
    rows = [("optimizer", "module", "trained by")]
    for row in found.rows:
        terms = (term if size is None else f"{term} {map_words.size(size)}" for term, size in row.sizes.items())
        rows.append((row.optimizer or "-", map_words.modules(row), ", ".join(terms) or f"({row.state.value})"))
    yield line(("gradient map", "bold"))
    if found.rows:
        yield from _table(rows)
    yield from (line(text) for text in map_words.footnotes(found))


def _table(rows: Sequence[tuple[str, ...]]) -> Iterator[Text]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        text = "  ".join(cell + " " * (size - cell_len(cell)) for cell, size in zip(row, widths, strict=True)).rstrip()
        yield line((text, "bold" if row is rows[0] else ""))
