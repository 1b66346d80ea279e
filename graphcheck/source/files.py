"""Looks up the text and the syntax at a span of the user's files.

Decoding is left to `linecache`, which also knows the cells of a kernel. A notebook counts as one Python file.
"""

from __future__ import annotations

import ast
import copy
import linecache
import os
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from graphcheck.base.errors import GraphcheckError
from graphcheck.base.events import Site, Span
from graphcheck.source import dataflow, magics, notebook
from graphcheck.source.syntax import Syntax, is_method

_UNREADABLE = Syntax("")
_written_by_cells: set[str] = set()


class Position(NamedTuple):
    """A line as the user finds it. In a notebook, it counts within its cell."""

    file: str
    line: int
    cell: int | None = None

    @property
    def part(self) -> str:
        """The file, or the cell."""
        if self.cell is None:
            return shown_path(self.file)
        if os.path.basename(self.file) == notebook.KERNELS_CELLS:
            return f"Cell In[{self.cell}]"
        return f"{shown_path(self.file)}:cell {self.cell}"

    @property
    def in_its_file(self) -> str:
        return f"line {self.line}" if self.cell is None else f"line {self.line} of cell {self.cell}"

    def __str__(self) -> str:
        return f"{self.part}:{self.line}"


def lines(file: str) -> list[str]:
    if notebook.is_notebook(file) and not _holds_cells(file):
        file = os.path.abspath(file)
        try:
            hold_notebook(file)
        except GraphcheckError:  # it was changed after it ran
            return []
    return linecache.getlines(file)


def hold_notebook(file: str) -> None:
    """Also the files that its cells write, which a dry run keeps from the disk."""
    read = notebook.Notebook.read(file)
    path = os.path.abspath(file)
    _hold(path, read.text)
    for name, text in read.written_modules().items():
        _written_by_cells.add(written := os.path.normpath(os.path.join(os.path.dirname(path), name)))
        _hold(written, text)


def is_written_by_a_cell(file: str) -> bool:
    return file in _written_by_cells


def _hold(file: str, text: str) -> None:
    """From now on this is the text of that file, also for tracebacks and `inspect`."""
    linecache.cache[file] = (0, None, [f"{line}\n" for line in text.removesuffix("\n").split("\n")], file)


def _holds_cells(file: str) -> bool:
    """`linecache` may have read the JSON by itself, and then has the file's time."""
    return linecache.cache.get(file, ())[1:2] == (None,)


def line(file: str, number: int) -> str:
    found = lines(file)
    return found[number - 1].rstrip("\n") if 1 <= number <= len(found) else ""


def typed_line(file: str, number: int) -> str:
    """For showing. A notebook's magic is not shown as the Python that it has become."""
    return magics.as_typed(line(file, number)) if notebook.is_notebook(file) else line(file, number)


def position(file: str, number: int, version: Sequence[str] | None = None) -> Position:
    """`version` has the lines of the file, if it is an edited one."""
    if not notebook.is_notebook(file):
        return Position(file, number)
    cell, inside = notebook.cell_at(version or lines(file), number)
    return Position(file, inside, cell)


def shown_path(file: str) -> str:
    """Relative to the working directory, if it lies below that. A notebook's cell is named as in its tracebacks."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    # Before IPython 8, as on Colab, a traceback shows the file's own name.
    if shell and hasattr(shell.compile, "format_code_name") and (cell := shell.compile.format_code_name(file)):
        return " ".join(cell)
    if not os.path.isabs(file):
        return file
    here = os.path.join(os.getcwd(), "")
    return file.removeprefix(here)


def place(span: Span) -> str:
    return str(position(span.file, span.line))


def syntax(file: str) -> Syntax:
    return _parse("".join(lines(file)))


@lru_cache(maxsize=512)
def _parse(text: str) -> Syntax:
    try:
        return Syntax(text)
    except (SyntaxError, ValueError):  # the file was edited after it ran, or is for a newer Python
        return _UNREADABLE


def is_unreadable(file: str) -> bool:
    return syntax(file) is _UNREADABLE


def tree(file: str) -> ast.Module:
    return syntax(file).tree


def enclosing(span: Span) -> tuple[ast.AST, ...]:
    return syntax(span.file).enclosing(span)


def node_at(span: Span) -> ast.AST | None:
    path = enclosing(span)
    return path[-1] if path else None


def statement_at(span: Span) -> ast.stmt | None:
    return next((node for node in reversed(enclosing(span)) if isinstance(node, ast.stmt)), None)


def arguments_of(call: ast.Call, function: ast.FunctionDef, file: str) -> dict[str, ast.expr]:
    """By the names of the parameters. The file is the function's."""
    parameters = [argument.arg for argument in (*function.args.posonlyargs, *function.args.args)]
    is_bound = is_method(function, syntax(file).parents[function]) and len(parameters) > len(call.args)
    by_keyword = {word.arg: word.value for word in call.keywords if word.arg}
    return dict(zip(parameters[is_bound:], call.args, strict=False)) | by_keyword


def span_of(node: ast.stmt | ast.expr, file: str) -> Span:
    return Span(file, node.lineno, node.end_lineno or node.lineno, node.col_offset, node.end_col_offset)


def text_of(node: ast.AST, file: str) -> str:
    """A node as the user wrote it, on one line."""
    if isinstance(node, (ast.stmt, ast.expr)) and node.lineno == node.end_lineno:
        return line(file, node.lineno).encode()[node.col_offset : node.end_col_offset].decode()
    return ast.unparse(node).partition("\n")[0]


def code_without_numbers(span: Span) -> str:
    """With `_` for each number: weights and rates change often, and the code means the same."""
    node = node_at(span)
    if node is None:
        return line(span.file, span.line).strip()
    return ast.unparse(_WithoutNumbers().visit(copy.deepcopy(node))).partition("\n")[0]


class _WithoutNumbers(ast.NodeTransformer):
    """Replaces each number in some code by `_`."""

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return ast.Name("_") if type(node.value) in (int, float) else node


def statements_feeding(span: Span, part: ast.expr | None = None) -> list[ast.stmt]:
    """The statement at `span`, and those before it in its function whose results it, or a part of it, uses."""
    statement = statement_at(span)
    if statement is None:
        return []
    scope = function_at(span) or tree(span.file)
    simple = (node for node in ast.walk(scope) if isinstance(node, ast.stmt) and not hasattr(node, "body"))
    earlier = sorted((node for node in simple if node.lineno < statement.lineno), key=lambda node: node.lineno)
    # The part may be the target of `loss +=`, which is read too.
    names = dataflow.reads(part) | dataflow.writes(part) if part else dataflow.reads(statement)
    return [statement, *dataflow.feeding(earlier, names)]


def divergence_frames(first: Site, second: Site) -> tuple[Span, Span] | None:
    """The frames in which two calls part ways, if those are in one file."""
    pairs = zip(reversed(first.all_frames), reversed(second.all_frames), strict=False)
    pair = next(((one, other) for one, other in pairs if one != other), None)
    return pair if pair and pair[0].file == pair[1].file else None


def common_block(first: Site, second: Site) -> tuple[str, list[ast.stmt], ast.stmt, ast.stmt] | None:
    """The file and the block in which two calls part ways, with the statement of it that leads to each."""
    pair = divergence_frames(first, second)
    if pair is None:
        return None
    common = syntax(pair[0].file).common_block(*pair)
    return (pair[0].file, *common) if common else None


def stands_below(first: Site, second: Site) -> bool:
    """Whether the first call is written after the second, in a block that holds both."""
    common = common_block(first, second)
    if common is None:
        return False
    _, block, one, other = common
    return block.index(one) > block.index(other)


def same_function(first: Site, second: Site) -> bool:
    return first.span.file == second.span.file and function_at(first.span) is function_at(second.span)


def function_at(span: Span) -> ast.FunctionDef | None:
    return next((node for node in reversed(enclosing(span)) if isinstance(node, ast.FunctionDef)), None)
