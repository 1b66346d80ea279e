"""Which findings the user wants to hear of: `select`, `ignore`, `[tool.graphcheck]` and suppression comments."""

from __future__ import annotations

import difflib
import io
import re
import tokenize
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias

from graphcheck.base import toml_file
from graphcheck.base.errors import GraphcheckError
from graphcheck.base.events import Span
from graphcheck.base.settings import Settings
from graphcheck.lint import rules
from graphcheck.lint.findings import Finding, Result
from graphcheck.source import files

RuleNames: TypeAlias = str | Iterable[str] | None

_RULE_KEYS = ("select", "ignore")
_KEYS = (*_RULE_KEYS, "baseline")
_COMMENT = re.compile(r"#\s*graphcheck:\s*ignore\[([^\]]*)\]")


@dataclass(frozen=True)
class Selection:
    """The rules that the user wants reported. It moves the findings of all others to `Result.suppressed`.

    The command line, `watch()`, the pytest plugin and the notebook magic each load one.
    """

    select: frozenset[str] | None = None  # None: every rule
    ignore: frozenset[str] = frozenset()
    baseline: Path | None = None  # for the command alone, as a baseline is of one program

    @classmethod
    def of_settings(cls, settings: Settings) -> Selection:
        return cls(frozenset(settings.select) if settings.select else None, frozenset(settings.ignore))

    @classmethod
    def load(cls, start: Path, select: RuleNames = None, ignore: RuleNames = None) -> Selection:
        """The nearest pyproject.toml at or above `start`, overridden by what is given."""
        table, baseline = _read_table(start)
        selected = _names(select)
        ignored = _names(ignore)
        if ignored is None:  # a rule that is asked for by name is not hidden by the file
            ignored = table.get("ignore", frozenset()) - (selected or frozenset())
        chosen = table.get("select") if selected is None else selected
        if chosen is not None and not chosen - ignored:
            raise GraphcheckError("no rule is left selected, so there is nothing to check")
        return cls(chosen, ignored, baseline)

    def allows(self, rule: str) -> bool:
        return (self.select is None or rule in self.select) and rule not in self.ignore

    def apply(self, result: Result) -> Result:
        kept: list[Finding] = []
        suppressed: list[Finding] = []
        remarks = list(result.remarks)
        for finding in result.findings:
            comments = _suppressions(finding)
            (kept if self.allows(finding.rule) and finding.rule not in comments else suppressed).append(finding)
            for name in comments:
                try:
                    rules.rule_named(name)
                except GraphcheckError as error:
                    remarks.append(f"in the comment on {files.place(finding.blame)}, {error}")
        return replace(
            result,
            findings=tuple(kept),
            suppressed=tuple(suppressed),
            unjudged=tuple(filter(self.allows, result.unjudged)),
            remarks=tuple(dict.fromkeys(remarks)),
        )


def _names(given: RuleNames) -> frozenset[str] | None:
    if given is None:
        return None
    words = ",".join([given] if isinstance(given, str) else given).split(",")
    return frozenset(rules.rule_named(word.strip()).name for word in words if word.strip())


def _read_table(start: Path) -> tuple[dict[str, frozenset[str]], Path | None]:
    """As in Ruff, a pyproject.toml without our table is passed over."""
    start = start.absolute()
    for path in (folder / "pyproject.toml" for folder in (start, *start.parents)):
        if not path.is_file():
            continue
        try:
            tools = toml_file.read(path).get("tool")
            if isinstance(tools, dict) and "graphcheck" in tools:
                table = tools["graphcheck"]
                return _validate(table), path.parent / table["baseline"] if "baseline" in table else None
        except (OSError, ValueError, GraphcheckError) as error:
            raise GraphcheckError(f"{files.shown_path(str(path))}: {error}") from None
    return {}, None


def _validate(table: object) -> dict[str, frozenset[str]]:
    if not isinstance(table, dict):
        raise GraphcheckError("tool.graphcheck must be a table")
    for key, value in table.items():
        if key not in _KEYS:
            (nearest,) = difflib.get_close_matches(key, _KEYS, n=1, cutoff=0)
            raise GraphcheckError(f"[tool.graphcheck] has no key {key!r}; did you mean {nearest!r}?")
        if key == "baseline":
            if not isinstance(value, str) or not value:
                raise GraphcheckError("baseline in [tool.graphcheck] must be the path of a file")
        elif not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            raise GraphcheckError(f"{key} in [tool.graphcheck] must be a list of rule names")
    return {key: _names(value) or frozenset() for key, value in table.items() if key in _RULE_KEYS}


def _suppressions(finding: Finding) -> list[str]:
    spans = dict.fromkeys(filter(None, (finding.blame, finding.takes_effect_at)))
    return [name for span in spans for name in _named_at(span)]


def _named_at(span: Span) -> list[str]:
    """A decorator stands above the lines of its statement."""
    comments = _comments("".join(files.lines(span.file)))
    return [name for line in dict.fromkeys([span.line, *_statement_lines(span)]) for name in comments.get(line, ())]


def _statement_lines(span: Span) -> range:
    statement = files.statement_at(span)
    if statement is None:
        return range(span.line, span.end_line + 1)
    body = getattr(statement, "body", None)  # of a loop or an `if`, only the head is this statement
    end = max(statement.lineno, body[0].lineno - 1) if body else statement.end_lineno or statement.lineno
    return range(statement.lineno, end + 1)


@lru_cache(maxsize=64)
def _comments(text: str) -> dict[int, list[str]]:
    if "graphcheck:" not in text:
        return {}
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(text).readline))
    except (SyntaxError, tokenize.TokenError):  # the file was edited after it ran
        return {}
    return {
        token.start[0]: [name.strip() for names in _COMMENT.findall(token.string) for name in names.split(",")]
        for token in tokens
        if token.type == tokenize.COMMENT
    }
