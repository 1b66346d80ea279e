"""The gradient map as a table, with a column for each term."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import groupby

from graphcheck.base.events import Span
from graphcheck.lint import phrases
from graphcheck.lint.gradient_map import GradientMap, MapRow, State
from graphcheck.report import map_words
from graphcheck.report.text import as_html
from graphcheck.source import files

_DECADES = 4  # from the strongest colour down to the faintest
_LINES_AROUND = 2


def render(found: GradientMap) -> str:
    notes = "".join(f'<p class="note">{as_html(note)}</p>' for note in map_words.footnotes(found))
    if not found.rows:
        return notes
    places = {term: found.place_of(term) for row in found.rows for term in row.sizes}
    for name, (term, call) in found.idle_terms.items():
        places[name] = term.added_at.span if term.part and term.added_at else term.span_in(call.site)
    terms = list(places)
    dead = dict.fromkeys(found.idle_terms, ' <span class="dead">trains nothing</span>')
    heads = "".join(
        f'<th scope="col" data-terms="{number}"><button type="button" data-term="{number}" aria-expanded="false" '
        f'aria-controls="line-{number}">{as_html(term)}</button>{dead.get(term, "")}</th>'
        for number, term in enumerate(terms)
    )
    sources = "".join(_source(number, term, places[term]) for number, term in enumerate(terms))
    return f"""<p class="note">Point at a term, or tab to it, to light what it trains. Click it to see its line.</p>
<div class="scroll"><table>
<thead><tr><th scope="col">optimizer</th><th scope="col" class="names">module</th>{heads}</tr></thead>
{"".join(_bodies(found, terms))}
</table></div>
{_key(found)}
<div aria-live="polite">{sources}</div>
{notes}"""


def _largest(found: GradientMap) -> float:
    sizes = (size for row in found.rows for size in row.sizes.values())
    return max((size for size in sizes if size and math.isfinite(size)), default=1.0)


def _key(found: GradientMap) -> str:
    largest = _largest(found)
    sizes = [size for row in found.rows for size in row.sizes.values()]
    entries = ['<span class="swatch none">·</span> does not train it']
    if any(size and math.isfinite(size) for size in sizes):
        shades = []
        for decade in range(_DECADES + 1):
            size = map_words.size(largest / 10**decade)
            shades.append(f'<span class="swatch heat" style="--heat:{1 - decade / _DECADES:.2f}">{size}</span>')
        entries.insert(0, f"{''.join(shades)} norm of the gradient")
    if None in sizes:
        entries.append('<span class="swatch inferred">trains</span> inferred, not measured')
    if found.zeros:
        entries.append('<span class="swatch zero">0</span> a path, and a gradient of zero')
    if any(size is not None and not math.isfinite(size) for size in sizes):
        entries.append('<span class="swatch spoilt">NaN</span> not finite')
    return f'<p class="note key">{"".join(f"<span>{entry}</span>" for entry in entries)}</p>'


def _bodies(found: GradientMap, terms: list[str]) -> Iterator[str]:
    rows = found.rows
    largest = _largest(found)
    for optimizer, group in groupby(rows, lambda row: row.optimizer):
        own = list(group)
        name = as_html(optimizer or "none")
        head = f'<th scope="rowgroup" rowspan="{len(own)}" data-terms="{_numbers(own, terms)}">{name}</th>'
        lines = (f"<tr>{'' if index else head}{_cells(row, terms, largest)}</tr>" for index, row in enumerate(own))
        yield f"<tbody>{''.join(lines)}</tbody>"


def _cells(row: MapRow, terms: list[str], largest: float) -> str:
    count = phrases.plural(row.parameters, "tensor")
    label = f"{as_html(map_words.modules(row))} <small>{count}</small>"
    if not all(name in map_words.modules(row) for name in row.modules):
        label = f"<details><summary>{label}</summary>{'<br>'.join(map(as_html, row.modules))}</details>"
    head = f'<th scope="row" class="names" data-terms="{_numbers([row], terms)}">{label}</th>'
    if row.state is not State.TRAINED:
        return f'{head}<td colspan="{max(len(terms), 1)}" class="{row.state.name.lower()}">{row.state.value}</td>'
    return head + "".join(_cell(row, term, number, largest) for number, term in enumerate(terms))


def _cell(row: MapRow, term: str, number: int, largest: float) -> str:
    if term in row.zeros:
        return '<td class="zero">0</td>'
    if term not in row.sizes:
        return '<td class="none" aria-label="nothing">·</td>'
    size = row.sizes[term]
    if size is None:
        return f'<td class="inferred" data-terms="{number}">trains</td>'
    if not math.isfinite(size):
        return f'<td class="spoilt" data-terms="{number}">{map_words.size(size)}</td>'
    heat = max(0.0, 1 + math.log10(size / largest) / _DECADES) if size else 0.0
    return f'<td class="heat" data-terms="{number}" style="--heat:{heat:.2f}">{map_words.size(size)}</td>'


def _numbers(rows: list[MapRow], terms: list[str]) -> str:
    return " ".join(str(number) for number, term in enumerate(terms) if any(term in row.sizes for row in rows))


def _source(number: int, term: str, span: Span | None) -> str:
    shown = f"{as_html(term)} has no line of its own"
    if span:
        shown = f"<b>{as_html(term)}</b>, {as_html(files.place(span))}\n{excerpt(span)}"
    return f'<pre id="line-{number}" tabindex="0" hidden>{shown}</pre>'


def excerpt(span: Span) -> str:
    lines = []
    for line in range(max(1, span.line - _LINES_AROUND), span.end_line + _LINES_AROUND + 1):
        position = files.position(span.file, line)
        if position.cell != files.position(span.file, span.line).cell or not position.line:
            continue
        text = f"{position.line:>4} | {as_html(files.typed_line(span.file, line).expandtabs(4))}"
        lines.append(f"<mark>{text}</mark>" if span.line <= line <= span.end_line else text)
    return "\n".join(lines)
