"""A notebook as Python, and edits written back into it."""

import json
import os
import sys

import pytest

from graphcheck.agent.notebook.shell import Shell
from graphcheck.base.errors import GraphcheckError
from graphcheck.fixes.edits import NotApplicable, Sources, Splice
from graphcheck.source import files, magics
from graphcheck.source.notebook import Notebook
from tests.notebooks import document, stored


def run_cells(*cells):
    namespace, skipped = {}, []
    shell = Shell(namespace, skipped.append, None)
    namespace["get_ipython"] = lambda: shell
    exec(compile(Notebook("a.ipynb", stored(*cells)).text, "a.ipynb", "exec"), namespace)
    return namespace.get("x"), skipped


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("x = (7\n% 4)\n%matplotlib inline", 3),
        ("x = (1\n!= 2)\nx?", True),
        ('%load_ext autoreload\nx = """\n!ls\n%time a\n"""', "\n!ls\n%time a\n"),
        ("%pwd\nx = 7 \\\n% 4", 3),
        ("%pwd\nx = 'a = %d' % 2  # what?", "a = 2"),
        ("n = 2\nx = !echo {n + 1} $n '$n' {{n}}", ["3 2 $n {n}"]),
        ("def f(n):\n    x = !echo {n} \\\n  b\n    return x.s\nx = f(1)", "1 b"),
        ("x = !echo '#typed: a'", ["#typed: a"]),
        ("x = %time 1 + 2", 3),
        ("x = []\n%timeit -n 10 -r 3 x.append(1)", [1]),
        ("%time for x in range(3): pass", 2),
        ("\n%%time\n%%capture out\n!true\nx = out.stdout", ""),
        ("%%graphcheck --dry\n  x = 1\n  x += 1", 2),
        ("  x = 1\n  if x:\n    x = 5", 5),
        ("%env GREETING=a b\nx = %env GREETING", "a b"),
        ("!mkdir sub\n%cd sub\nimport os\nx = os.path.basename(os.getcwd())", "sub"),
        ("!echo 'import sys; x = sys.argv[1:]' > a.py\n%run a.py --lr '1 2'", ["--lr", "1 2"]),
        ("if True:\n    !false\nx = _exit_code", 1),
    ],
)
def test_magics_and_shell_lines_work_and_python_that_looks_like_them_stays(project, monkeypatch, cell, value):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("GREETING", "")
    assert run_cells(cell) == (value, [])
    python = magics.to_python(cell.split("\n"))
    assert len(python) == cell.count("\n") + 1
    for line, typed in zip(python, cell.split("\n"), strict=True):
        assert magics.as_typed(line) == typed or line.endswith("# %time")


def test_cell_magics_write_and_run(project):
    cells = "%%writefile a.txt\none", "%%writefile -a a.txt\ntwo\n", "%%bash\ncat a.txt > b.txt", "%%html\n<b>"
    assert run_cells(*cells, "x = open('b.txt').read()") == ("one\ntwo\n", [])


def test_installs_and_unknown_magics_are_skipped_and_named(project, monkeypatch):
    monkeypatch.setenv("PATH", "")  # should one run after all, it finds no installer
    cells = "pip install a", "%pip -q install b\n!apt-get install c && echo > made\n%sql select", "%%R\ny <- 1"
    assert run_cells(*cells)[1] == ["`pip install a`", "`pip -q install b`", "`apt-get install c`", "%sql", "%%R"]
    assert os.listdir() == ["made"]


def test_a_cell_that_is_no_python_fails_only_in_its_turn(project):
    with pytest.raises(SyntaxError) as caught:
        run_cells("open('ran', 'w').close()", "md:text", "%pwd\nx = (1,\n2 3)\n", "x = ')'")
    text = Notebook("a.ipynb", stored("open('ran', 'w').close()", "md:text", "%pwd\nx = (1,\n2 3)\n")).text
    assert files.position("a.ipynb", caught.value.lineno, text.splitlines())[1:] == (3, 3)
    assert os.path.exists("ran")


CELLS = ("md:# Größe\nh += 1", "%%time\nh = 'é\u2028'\n!ls\nh += 1\n%time use(h)", "", "print(h)\n")
EDITED = (CELLS[0], "%%time\nh = 'é\u2028'\n!ls\n%time use(h, 2)\nh = h + 1", *CELLS[2:])


def as_strings(cells):
    whole = document(*cells)
    for cell in whole["cells"]:
        cell["source"] = "".join(cell["source"])
    return whole


FORMS = {
    "jupyter": lambda cells: stored(*cells),
    "colab": lambda cells: json.dumps(document(*cells), indent=2).encode(),
    "kaggle": lambda cells: json.dumps(as_strings(cells), separators=(",", ":")).encode(),
    "windows": lambda cells: b"\xef\xbb\xbf" + stored(*cells).replace(b"\n", b"\r\n"),
    "crlf in cells": lambda cells: stored(*(cell.replace("\n", "\r\n") for cell in cells)),
    "other escapes": lambda cells: stored(*cells).replace(b"!ls", b"\\u0021ls").replace(b": 4,", b": 4.00,"),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_edit_changes_only_its_lines_in_the_form_that_the_file_has(form):
    cells, edited = ([cell.replace("\u2028", "") for cell in each] for each in (CELLS, EDITED))
    notebook = Notebook("a.ipynb", FORMS[form](cells))
    text = notebook.text.replace("h += 1\nuse(h)  # %time\n", "use(h, 2)  # %time\nh = h + 1\n")
    assert notebook.stored_with(text) == FORMS[form](edited)


def test_lines_are_counted_as_python_does(tmp_path):
    path = tmp_path / "a.ipynb"
    path.write_bytes(stored(*CELLS))
    number = files.lines(str(path)).index("h += 1\n") + 1
    assert files.position(str(path), number)[1:] == (4, 2)
    assert path.read_bytes().split(b"\n")[Notebook.read(str(path)).stored_line(2, 4) - 1] == b'    "h += 1\\n",'


def test_a_statement_may_move_to_another_cell_but_no_block_may_span_cells(tmp_path):
    path = tmp_path / "a.ipynb"
    path.write_bytes(stored("a()", "md:text", "b()\nc()"))
    sources = Sources()
    text = sources[str(path)].text

    def replaced(*pairs):
        return sources.spliced(Splice(str(path), text.index(a), text.index(a) + len(a), b) for a, b in pairs)

    moved = replaced(("a()\n", ""), ("c()\n", "c()\na()\n"))
    assert moved.edited[str(path)].stored == stored("", "md:text", "b()\nc()\na()")
    assert [(line.position.cell, line.number) for line in moved.diff() if line.text == "a()"] == [(1, "1"), (3, "")]
    with pytest.raises(NotApplicable):
        replaced(("a()\npass  #cell:3\nb()", "with x:\n  a()\n  pass  #cell:3\n  b()"))


def test_a_module_that_a_cell_writes_is_read_from_the_cell_and_never_edited(tmp_path):
    (tmp_path / "a.ipynb").write_bytes(stored("%%writefile net.py\nnew = 1"))
    (tmp_path / "net.py").write_text("old = 1\n")
    files.hold_notebook(str(tmp_path / "a.ipynb"))
    assert files.line(str(tmp_path / "net.py"), 1) == "new = 1"
    with pytest.raises(NotApplicable):
        Sources().spliced([Splice(str(tmp_path / "net.py"), 0, 3, "newer")])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "it is empty"),
        (stored("x = 1")[:40], "its JSON is broken on line 4"),
        (stored("x = 1").decode().encode("utf-16"), "not UTF-8"),
        (b"{\n<<<<<<< HEAD\n", "merge conflict"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[]", "no list of cells"),
        (b'{"worksheets": []}', "old format"),
        (b'{"cells": [3]}', "cell 1 has no cell_type"),
        (b'{"cells": [{"cell_type": "code", "source": [1]}]}', "source of cell 1 is not text"),
        (stored("md:text", " "), "no cell with code"),
        (stored("x <- 1").replace(b"python", b"R"), "written in R"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_notebook_is_refused_with_its_cause(content, words):
    with pytest.raises(GraphcheckError, match=f"^a.ipynb .*{words}"):
        Notebook("a.ipynb", content)
