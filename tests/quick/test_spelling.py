"""Findings and repairs do not depend on what the user calls things, or on comments."""

import ast
import builtins
import io
import keyword
import re
import tokenize
from itertools import count

import pytest

from graphcheck.fixes import plan
from graphcheck.fixes.edits import Sources
from graphcheck.fixes.program import Program
from tests import cases
from tests.support import observe_here

COMMENT = "  # LSTM scaler ema update checkpoint step"
MISLEADING = ("scal", "lstm", "ema_", "LSTM", "update", "loss", "opt")


def new_names(source):
    """For the variables, functions and classes that are not also attributes or keywords. Each keeps its length."""
    nodes = list(ast.walk(ast.parse(source)))
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names |= {node.name for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    fixed = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    fixed |= {node.arg for node in nodes if isinstance(node, (ast.keyword, ast.arg))}
    fixed |= {
        node.name for each in nodes if isinstance(each, ast.ClassDef) for node in each.body if hasattr(node, "name")
    }
    fixed |= {
        node.id for each in nodes if isinstance(each, ast.JoinedStr) for node in ast.walk(each) if hasattr(node, "id")
    }
    taken, mapping = {*re.findall(r"\w+", source), *dir(builtins), *keyword.kwlist}, {}
    for index, name in enumerate(sorted(name for name in names - fixed if len(name) > 1)):
        stem = MISLEADING[index % len(MISLEADING)].ljust(len(name), "x")
        options = (stem[: len(name) - len(str(number))] + str(number) for number in count())
        mapping[name] = next(option for option in options if option not in taken and option.isidentifier())
        taken.add(mapping[name])
    return mapping


def renamed(source, mapping):
    lines = source.splitlines(keepends=True)
    for token in reversed(list(tokenize.generate_tokens(io.StringIO(source).readline))):
        row, start = token.start
        if token.type == tokenize.NAME and token.string in mapping:
            lines[row - 1] = lines[row - 1][:start] + mapping[token.string] + lines[row - 1][token.end[1] :]
        elif token.type == tokenize.NEWLINE:
            lines[row - 1] = lines[row - 1][:start] + COMMENT + lines[row - 1][start:]
    return "".join(lines)


def outcome(path, old_names):
    """Without the words, and with each edited program under the old names. New variables are numbered."""
    result = observe_here(path, steps=6, locate=False).result
    findings = [
        (
            f.rule,
            f.severity,
            f.blame.line,
            f.use and f.use.line,
            f.count,
            [(fix.kind, bool(fix.diff)) for fix in f.fixes],
        )
        for f in result.findings
    ]
    known = set(re.findall(r"\w+", path.read_text()))

    def normalized(edit):
        tree, added = ast.parse(Sources().spliced(edit.splices)[str(path)].text), {}
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                is_new = node.id not in known and not hasattr(builtins, node.id)
                node.id = added.setdefault(node.id, f"new{len(added)}") if is_new else old_names.get(node.id, node.id)
            elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                node.name = old_names.get(node.name, node.name)
            elif isinstance(node, (ast.Global, ast.Nonlocal)):
                node.names = [old_names.get(name, name) for name in node.names]
        return ast.unparse(tree)

    return findings, [
        [normalized(edit) for edit in choice.edits] for choice in plan.choices(Program(Sources(), result))
    ]


@cases.each([case for case in cases.without_jumps() if not case.is_clean and not cases.needs_own_process(case)])
@pytest.mark.slow
def test_renaming_and_comments_change_nothing(project, case):
    mapping = new_names(case.source)
    assert mapping
    expected = outcome(project(case.source, prelude=""), {})
    disguised = project(renamed(case.source, mapping), "disguised.py", prelude="")
    assert outcome(disguised, {new: old for old, new in mapping.items()}) == expected


@pytest.mark.parametrize("key", ["fc1", "fc.1"])
def test_a_dot_in_a_key_does_not_make_a_member(check, key):
    run = check(f"""
        kept = {{"{key}": nn.Linear(4, 4)(torch.randn(2, 4)).tanh()}}
        kept["{key}"].add_(1)
        kept["{key}"].sum().backward()
    """)
    assert run.only("inplace-overwrite").fixes[0].kind == "out-of-place"


@pytest.mark.parametrize("first", ["self", "this"])
def test_a_write_to_a_methods_argument_is_known_to_reach_its_caller(check, first):
    run = check(f"""
        class Shift:
            def apply({first}, x):
                x += 1
        def train():
            hidden = nn.Linear(4, 4)(torch.randn(2, 4)).tanh()
            Shift().apply(hidden)
            hidden.sum().backward()
        train()
    """)
    assert run.only("inplace-overwrite").fixes[0].kind != "out-of-place"
