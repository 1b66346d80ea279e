"""A repair for the terminal: the diff, what was proved of it, and what was rejected."""

from __future__ import annotations

from collections.abc import Iterator

from rich.text import Text

from graphcheck import phrases
from graphcheck.findings import Finding
from graphcheck.fixes.search import Repair
from graphcheck.fixes.verify import Proof
from graphcheck.report.terminal import diff, line
from graphcheck.source import files

_STYLES = {"exact": "bold green", "changed": "bold yellow"}


def report(repair: Repair) -> Iterator[Text]:
    if repair.proofs[1:]:
        yield line("A loss trains weights that a step has just replaced. It may be meant for the old ones or the new:")
        yield line()
    for number, proof in enumerate(repair.proofs, 1):
        yield from _proof(proof, f"repair {number}" if repair.proofs[1:] else "repair")
        yield line()
    for rejection in repair.rejections:
        yield line(("rejected", "bold red"), f": {rejection.candidate.summary}")
        yield line(f"          {rejection.reason}")
    if repair.rejections:
        yield line()
    if not repair.proofs:
        yield line(("repair[none]", "bold red"), (f": {repair.obstacle}; your files are untouched", "bold"))


def _proof(proof: Proof, title: str) -> Iterator[Text]:
    edits = proof.candidate.sources.diff(context=1)
    width = max(2, *(len(str(edit.line or 0)) for edit in edits))

    def remark(word: str, text: str) -> Text:
        return line((f"{'':{width}} = ", "bold blue"), (word, "bold"), f": {text}")

    yield line((f"{title}[{proof.verdict}]", _STYLES[proof.verdict]), (f": {proof.candidate.summary}", "bold"))
    yield from diff(edits, width)
    yield line((f"{'':{width}} |", "bold blue"))
    extent = f"in the {phrases.plural(proof.steps, 'step')} compared"
    if proof.verdict == "exact":
        yield remark("proved", f"on plain PyTorch, the same losses, gradients and buffers as written, {extent}")
    else:
        yield remark(
            "proved", f"on plain PyTorch, true gradients of the new code, with no step or parameter lost, {extent}"
        )
    errors = ", ".join(f"{name} {error:.1e}" if error else f"{name} 0" for name, error in proof.errors.items())
    yield remark("largest gradient error", errors)
    for edit in proof.candidate.edits:
        if edit.consequence:
            yield remark("note" if edit.claim == "same" else "changes", edit.consequence)
    if proof.changes_buffers:
        yield remark("changes", "buffers, such as the running statistics of batch norm, are updated differently")
    for finding in proof.remaining:
        yield remark("remains", _finding(finding, "after the repair"))
    for finding in proof.inherited:
        yield remark("remains", _finding(finding, "before the repair"))


def _finding(finding: Finding, version: str) -> str:
    place = f"{files.shown_path(finding.blame.file)}:{finding.blame.line} {version}"
    return f"{finding.severity}[{finding.rule}] {finding.message} ({place})"
