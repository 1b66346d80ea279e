import sys

import pytest

from graphcheck.source import files, positions

CALLS = {
    "first(1); here(2); last(3)": "here(2)",
    "last(first(), 'é', box.here(first()), first())": "box.here(first())",
    "x = (first(box)\n  .first(box)\n  .here(1))": "here(1)",
    "[box.here(n) for n in [first(1)]]": "box.here(n)",
    "def f():\n  try: first()\n  finally: first(); here(); first()\nf()": "here()",
    "x = first(1) + (box + first(2)) + last(3)": "box + first(2)",
    "first(); box[first()] = last()": "box[first()]",
}


@pytest.mark.parametrize("source", CALLS)
def test_an_instruction_has_its_own_stretch_of_a_line_in_every_python(source, project):
    path = project(source, prelude="")
    spans = []

    def here(*_):
        frame = sys._getframe(1)
        spans.append(positions.span_at(frame.f_code, frame.f_lasti, str(path)))
        return 0

    def first(value=0, *_):
        return value

    members = {"here": here, "first": staticmethod(first), "__add__": here, "__setitem__": here}
    exec(
        compile(source, str(path), "exec"),
        {"here": here, "first": first, "last": first, "box": type("B", (), members)()},
    )

    (span,) = spans
    assert files.line(span.file, span.line).encode()[span.column : span.end_column].decode() == CALLS[source]
