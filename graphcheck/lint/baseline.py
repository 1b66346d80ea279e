"""The file of `--baseline`: a gradient map and the findings that are accepted, keyed by names."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from graphcheck.base import toml_file
from graphcheck.base.errors import GraphcheckError
from graphcheck.lint.findings import Finding, Result
from graphcheck.lint.gradient_map import GradientMap, State
from graphcheck.source import files

FORMAT = 2

_HEADING = "# A graphcheck baseline: which loss term trains what, and the findings that are accepted for now.\n"
_TABLES = ("trains", "zero_gradient")
_LISTS = ("frozen", "gets_nothing", "idle_terms")


class Accepted(NamedTuple):
    """A finding that a baseline accepts. It has no line numbers and no numbers from the code, so it survives edits."""

    rule: str
    code: str
    function: str = ""
    use: str = ""
    optimizer: str = ""

    @classmethod
    def of(cls, finding: Finding) -> Accepted:
        place = finding.takes_effect_at or finding.blame
        function = files.function_at(place)
        use = files.code_without_numbers(finding.use) if finding.use and finding.use != place else ""
        code = files.code_without_numbers(place)
        return cls(finding.rule, code, function.name if function else "", use, finding.optimizer or "")


@dataclass(frozen=True)
class Baseline:
    """The contents of a baseline file: which term trains what, and the findings that are accepted.

    Parameters are given by the patterns of `name_patterns`.
    """

    trains: dict[str, list[str]]
    frozen: list[str]
    gets_nothing: list[str]
    idle_terms: list[str]
    accepted: list[Accepted]
    zero_gradient: dict[str, list[str]]  # the graph leads there, so a run that does not measure takes them for trained
    measured: bool
    format: int = FORMAT

    @classmethod
    def of(cls, result: Result) -> Baseline:
        found = GradientMap(result.flow)
        fold = found.patterns.folded
        return cls(
            {term: list(fold(names)) for term, names in found.trains.items()},
            list(fold(found.having(State.FROZEN))),
            list(fold(found.having(State.IDLE))),
            list(found.idle_terms),
            sorted({Accepted.of(finding) for finding in result.findings if finding.fails}),
            {term: list(fold(names)) for term, names in found.zeros.items()},
            found.is_measured,
        )

    @classmethod
    def read(cls, path: Path) -> Baseline:
        try:
            return cls._from_table(toml_file.read(path))
        except FileNotFoundError:
            raise GraphcheckError(f"there is no baseline {files.shown_path(str(path))}; {_HOW_TO_WRITE}") from None
        except (OSError, ValueError) as error:
            raise GraphcheckError(f"cannot read the baseline {files.shown_path(str(path))}: {error}") from None

    @classmethod
    def _from_table(cls, table: dict[str, Any]) -> Baseline:
        if type(table.get("format")) is not int:
            raise ValueError(f"it has no `format = {FORMAT}`")
        if not 1 <= table["format"] <= FORMAT:
            raise ValueError(f"it has format {table['format']}, and this graphcheck reads formats 1 to {FORMAT}")
        if unknown := table.keys() - {"format", "measured", "accepted", *_TABLES, *_LISTS}:
            raise ValueError(f"there is no key {min(unknown)!r}")
        if not isinstance(table.get("measured", False), bool):
            raise ValueError("measured must be true or false")
        trains, zero_gradient = (_by_term(table.get(key, {}), key) for key in _TABLES)
        frozen, gets_nothing, idle_terms = (_names(table.get(key, []), key) for key in _LISTS)
        accepted = _accepted(table.get("accepted", []))
        measured = table.get("measured", False)
        return cls(trains, frozen, gets_nothing, idle_terms, accepted, zero_gradient, measured, table["format"])

    def text(self) -> str:
        import tomli_w  # the script's process may not have it

        accepted = [{key: value for key, value in each._asdict().items() if value} for each in self.accepted]
        lists = {key: getattr(self, key) for key in _LISTS if getattr(self, key)}
        tables = (f"\n[[accepted]]\n{tomli_w.dumps(each)}" for each in accepted)
        zeros = {"zero_gradient": self.zero_gradient} if self.zero_gradient else {}
        top = {"format": FORMAT, "measured": self.measured, **lists, "trains": self.trains, **zeros}
        return "".join([_HEADING, tomli_w.dumps(top), *tables])


_HOW_TO_WRITE = "--update-baseline writes it, or under pytest --graphcheck-update"


def check_replaceable(path: Path) -> None:
    """A slip in the name must not cost the user another file. A baseline that a merge has broken may be replaced."""
    if path.is_file() and path.stat().st_size and _HEADING.strip().encode() not in path.read_bytes():
        try:
            Baseline.read(path)
        except GraphcheckError:
            raise GraphcheckError(
                f"will not write over {files.shown_path(str(path))}, which is not a baseline"
            ) from None


def _names(value: object, key: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise ValueError(f"{key} must be a list of names")
    return value


def _by_term(table: object, key: str) -> dict[str, list[str]]:
    if not isinstance(table, dict):
        raise ValueError(f"{key} must be a table")
    return {term: _names(names, f"{key}.{term}") for term, names in table.items()}


def _accepted(tables: object) -> list[Accepted]:
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ValueError("accepted must be a list of tables")
    for table in tables:
        if not {"rule", "code"} <= table.keys() <= set(Accepted._fields):
            raise ValueError("an accepted finding has rule and code, and may have function, use and optimizer")
        if not all(isinstance(value, str) for value in table.values()):
            raise ValueError("the values of an accepted finding must be strings")
    return [Accepted(**table) for table in tables]
