"""Edits keep everything that they do not touch, and files are written whole or not at all."""

import ast
import os
import subprocess
from array import array

import pytest
import torch

from graphcheck.agent.experiment.sketches import BUCKETS, sketch
from graphcheck.base.errors import GraphcheckError
from graphcheck.fixes import layout
from graphcheck.fixes.apply import apply
from graphcheck.fixes.edits import NotApplicable, Sources
from graphcheck.lint.measurements import distance_of_all


def first_after_last(path):
    """Moves the first statement of the file's last block to its end."""
    sources = Sources()
    file = sources[str(path)]
    block = file.tree.body[-1].body
    lines = layout.lifted(file, block, block[:1], layout.indent_of(file, block[0]))
    return sources.spliced([*layout.removed(file, block, block[:1]), layout.after(file, block[-1], lines)])


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "train.py"
    path.write_text("if x:\n    a()\n    b()\n")
    return path


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
def test_comments_line_ends_encoding_and_mode_are_kept(script, newline, encoding):
    head = ["# coding: latin-1" if encoding == "latin-1" else "", "\f", "if é:"]
    step, backward = ["\t# why", "\tstep('é', '''", "  text''')  # é"], ["\tbackward( 1 )"]
    script.write_bytes(newline.join([*head, *step, *backward]).encode(encoding))
    script.chmod(0o751)
    apply(first_after_last(script))
    assert script.read_bytes() == newline.join([*head, *backward, *step]).encode(encoding)
    assert script.stat().st_mode & 0o777 == 0o751
    assert os.listdir(script.parent) == ["train.py"]


def test_the_patch_applies(script, monkeypatch):
    monkeypatch.chdir(script.parent)
    script.write_text("if x:\n    a()\n    b()")
    subprocess.run(["git", "apply", "-p0"], input=first_after_last(script).patch(), text=True, check=True)
    assert script.read_text() == "if x:\n    b()\n    a()"


def test_a_link_stays_a_link(script):
    link = script.with_name("link.py")
    link.symlink_to(script)
    apply(first_after_last(link))
    assert link.is_symlink()
    assert script.read_text() == "if x:\n    b()\n    a()\n"


def test_one_changed_file_keeps_all_from_being_written(script):
    other = script.with_name("other.py")
    other.write_text("y = 1\n")
    sources = first_after_last(script)
    sources = sources.spliced([sources[str(other)].replace(sources[str(other)].tree.body[0], "y = 2")])
    other.write_text("y = 3\n")
    with pytest.raises(GraphcheckError, match="changed meanwhile"):
        apply(sources)
    assert (script.read_text(), other.read_text()) == ("if x:\n    a()\n    b()\n", "y = 3\n")
    assert len(os.listdir(script.parent)) == 2


def test_a_read_only_file_is_refused(script):
    script.chmod(0o444)
    with pytest.raises(GraphcheckError, match="read-only"):
        apply(first_after_last(script))


def test_overlapping_edits_are_refused(script):
    file = Sources()[str(script)]
    with pytest.raises(NotApplicable):
        file.spliced([file.replace(file.tree.body[0], "pass"), file.replace(file.tree.body[0].body[0], "c()")])


@pytest.mark.parametrize(
    "call", ["f()", "f(a)", "f(a,)", "f((a))", "f(a, b=1)", "f(**c)", "f(\n  a,  # one\n)", "f(a  # x, y\n)"]
)
def test_an_argument_can_be_added_to_any_call(script, call):
    script.write_text(call + "\n")
    file = Sources()[str(script)]
    edited = file.spliced([layout.with_argument(file, file.tree.body[0].value, "inputs=p")])
    node = edited.tree.body[0].value
    assert "inputs" in [keyword.arg for keyword in node.keywords]
    node.keywords = [keyword for keyword in node.keywords if keyword.arg != "inputs"]
    assert ast.dump(node) == ast.dump(file.tree.body[0].value)


def test_a_sketch_leaves_its_tensor_alone_and_sees_its_last_element():
    values = torch.arange(BUCKETS + 3, dtype=torch.float64)
    values[0] = torch.inf
    before = values.clone()
    first = sketch(values)
    assert torch.equal(values, before)
    values[-1] += 1
    assert sorted(abs(one - other) for one, other in zip(first, sketch(values), strict=True))[-2:] == [0, 1]


@pytest.mark.parametrize("error", [0.0, 1e-4, 0.28])
def test_a_sketch_is_small_and_measures_the_error(error):
    generator = torch.Generator().manual_seed(0)
    gradients = [torch.randn(size, generator=generator) for size in (3, 5000, 3_000_000)]
    wrong = [gradient + error * torch.randn(len(gradient), generator=generator) for gradient in gradients]
    expected, actual = list(map(sketch, gradients)), list(map(sketch, wrong))
    assert isinstance(expected[0], array) and list(map(len, expected)) == [3, BUCKETS, BUCKETS]
    assert distance_of_all(expected, actual) == pytest.approx(error, rel=0.2)
