"""A notebook as one Python file, so that all else can treat it as a script.

That file has the notebook's path. Each code cell follows a line with its number, so that an edited version too knows
where its cells begin.
"""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from graphcheck.base.errors import GraphcheckError
from graphcheck.source import magics

KERNELS_CELLS = "graphcheck-kernel.ipynb"  # the name of a notebook that holds the cells that a kernel has run
_HEADING = re.compile(r"(?:pass|if True:)  #cell:(\d+)\s*")
_WRITES_MODULE = re.compile(r"%%(write)?file\s+(?P<appends>(-a|--append)\s+)?(?P<name>[\w./-]+\.py)\s*")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_BLANKS = re.compile(r"[ \t\r\n]*")
_BYTE_ORDER_MARK = "\ufeff"


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def cell_at(lines: Sequence[str], number: int) -> tuple[int, int]:
    """For a line of the Python file: its cell, and its number in that cell. A cell's heading has the number 0."""
    for above in range(min(number, len(lines)), 0, -1):
        if heading := _HEADING.fullmatch(lines[above - 1]):
            return int(heading[1]), number - above
    return 0, number


class _Value(NamedTuple):
    """A value in the JSON text, and the stretch that it takes."""

    key: str | None
    value: Any
    start: int
    end: int


class Notebook:
    """The cells of an .ipynb file. It writes edited cells back into the JSON text, and leaves all other bytes alone."""

    def __init__(self, path: str, stored: bytes) -> None:
        self.path = path
        self.stored = stored
        try:
            self._json = stored.decode()
            document = json.loads(self._json.removeprefix(_BYTE_ORDER_MARK))
        except (ValueError, RecursionError) as error:
            raise GraphcheckError(f"{path} is not a notebook: {_why_unreadable(stored, error)}") from None
        try:
            self._cells = _code_cells(document)
        except ValueError as error:
            raise GraphcheckError(f"{path} {error}") from None
        self._python = {number: magics.to_python(_bare(lines)) for number, lines in self._cells.items()}
        self.text = "".join(_with_heading(number, lines) for number, lines in self._python.items())

    @classmethod
    def read(cls, path: str) -> Notebook:
        try:
            return cls(path, Path(path).read_bytes())
        except OSError as error:
            raise GraphcheckError(f"cannot read {path}: {error.strerror}") from None

    def written_modules(self) -> dict[str, str]:
        """The text of each Python file that `%%writefile` makes, by its name as the cell has it."""
        written: dict[str, str] = {}
        for lines in self._cells.values():
            head, _, body = "\n".join(_bare(lines)).lstrip().partition("\n")
            if match := _WRITES_MODULE.fullmatch(head):
                written[match["name"]] = (written.get(match["name"], "") if match["appends"] else "") + body + "\n"
        return written

    def stored_with(self, text: str) -> bytes:
        """The notebook with the cells of another Python text. Raises ValueError if that has mixed the cells up."""
        if text == self.text:
            return self.stored
        cells: dict[int, list[str]] = {}
        lines: list[str] = []
        for line in _bare(_LINE.findall(text)):
            if heading := _HEADING.fullmatch(line):
                lines = cells[int(heading[1])] = []
            else:
                lines.append(line)
        if list(cells) != list(self._cells):
            raise ValueError("the cells are not those of the notebook")
        result = self._json
        for number in reversed(cells):
            if cells[number] != self._python[number]:
                source = self._source_of(number)
                written = self._as_json(self._retyped(number, cells[number]), source)
                result = result[: source.start] + written + result[source.end :]
        if _code_lines(Notebook(self.path, result.encode()).text) != _code_lines(text):
            raise ValueError("the cells would not run as this text does")
        return result.encode()

    def stored_line(self, cell: int, line: int) -> int:
        """The line of the JSON text that holds a line of a cell."""
        source = self._source_of(cell)
        start = source.start
        if isinstance(source.value, list):
            offset = sum(map(len, self._cells[cell][: line - 1]))
            for piece in self._members(source.start):
                start = piece.start
                offset -= len(piece.value)
                if offset < 0:
                    break
        return len(_LINE.findall(self._json[: start + 1]))

    def _retyped(self, number: int, python: list[str]) -> list[str]:
        old = self._cells[number]
        newline = "\r\n" if old[0].endswith("\r\n") else "\n"
        typed = dict(zip(self._python[number], _bare(old), strict=True))
        lines = []
        for tag, start, end, new_start, new_end in difflib.SequenceMatcher(
            None, self._python[number], python, autojunk=False
        ).get_opcodes():
            if tag == "equal":
                lines += [line if line.endswith(("\r", "\n")) else line + newline for line in old[start:end]]
            else:
                lines += [typed.get(line, magics.restored(line)) + newline for line in python[new_start:new_end]]
        if lines and not old[-1].endswith(("\r", "\n")):
            lines[-1] = lines[-1].rstrip("\r\n")
        return list(filter(None, lines))

    def _as_json(self, lines: list[str], source: _Value) -> str:
        """In the form, the layout and the escapes that the old source has."""
        escapes = self._json.isascii()
        if isinstance(source.value, str):
            return json.dumps("".join(lines), ensure_ascii=escapes)
        if not lines:
            return "[]"
        pieces = list(self._members(source.start))
        spelt = {piece.value: self._json[piece.start : piece.end] for piece in pieces}
        opening, closing = self._json[source.start : pieces[0].start], self._json[pieces[-1].end : source.end]
        between = self._json[pieces[0].end : pieces[1].start] if pieces[1:] else "," + opening[1:]
        items = (spelt.get(line) or json.dumps(line, ensure_ascii=escapes) for line in lines)
        return opening + between.join(items) + closing

    def _source_of(self, number: int) -> _Value:
        cells = {member.key: member for member in self._members(self._json.index("{"))}["cells"]
        cell = list(self._members(cells.start))[number - 1]
        return {member.key: member for member in self._members(cell.start)}["source"]

    def _members(self, start: int) -> Iterator[_Value]:
        """Of the object or the list that begins there."""
        text = self._json
        decode = json.JSONDecoder().raw_decode

        def after_blanks(position: int) -> int:
            blanks = _BLANKS.match(text, position)
            return blanks.end() if blanks else position

        position = after_blanks(start + 1)
        while text[position] not in "]}":
            key = None
            if text[start] == "{":
                key, position = decode(text, position)
                position = after_blanks(after_blanks(position) + 1)
            value, end = decode(text, position)
            yield _Value(key, value, position, end)
            position = after_blanks(end)
            if text[position] == ",":
                position = after_blanks(position + 1)


def _code_cells(document: Any) -> dict[int, list[str]]:
    """The lines of each, with their ends, by its number among all cells."""
    if isinstance(document, dict) and "worksheets" in document:
        raise ValueError("has an old format; open and save it in Jupyter")
    if not isinstance(document, dict) or not isinstance(document.get("cells"), list):
        raise ValueError("is not a notebook: it has no list of cells")
    language = _inside(document, "metadata", "kernelspec", "language")
    language = language or _inside(document, "metadata", "language_info", "name")
    if isinstance(language, str) and "python" not in language.lower():
        raise ValueError(f"is written in {language}, and graphcheck runs Python")
    cells = {}
    for number, cell in enumerate(document["cells"], 1):
        kind, source, tags = _inside(cell, "cell_type"), _inside(cell, "source"), _inside(cell, "metadata", "tags")
        if not isinstance(kind, str):
            raise ValueError(f"is damaged: cell {number} has no cell_type")
        if kind != "code" or (isinstance(tags, list) and "skip-execution" in tags):
            continue
        if not isinstance(source, str | list) or not all(isinstance(piece, str) for piece in source):
            raise ValueError(f"is damaged: the source of cell {number} is not text")
        text = "".join(source)
        if re.search("[\0\ud800-\udfff]", text):
            raise ValueError(f"is damaged: cell {number} has a character that Python cannot read")
        if text.strip():
            cells[number] = _LINE.findall(text)
    if not cells:
        raise ValueError("has no cell with code")
    return cells


def _inside(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _why_unreadable(stored: bytes, error: Exception) -> str:
    if not stored.strip():
        return "it is empty"
    if stored.startswith(b"version https://git-lfs"):
        return "it is a pointer of Git LFS; run `git lfs pull`"
    if re.search(rb"^<{7} ", stored, re.MULTILINE):
        return "it has the marks of a merge conflict"
    if isinstance(error, json.JSONDecodeError) and b"\0" not in stored:
        return f"its JSON is broken on line {error.lineno} ({error.msg.removesuffix(' at')})"
    return "it is nested too deeply" if isinstance(error, RecursionError) else "it is not UTF-8, as Jupyter requires"


def _with_heading(number: int, lines: list[str]) -> str:
    """The heading is a statement, as an edit would take a comment along with the line below it."""
    heading = f"{'if True:' if magics.is_indented(lines) else 'pass'}  #cell:{number}"
    return "".join(f"{line}\n" for line in (heading, *lines))


def _bare(lines: list[str]) -> list[str]:
    return [line.rstrip("\r\n") for line in lines]


def _code_lines(text: str) -> list[str]:
    """What runs, without the headings of cells that have become empty."""
    return [line for line in _LINE.findall(text) if line.strip() and not _HEADING.fullmatch(line)]
