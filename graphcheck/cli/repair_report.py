"""A repair for the terminal: the diff, what was proved of it, and what was rejected."""

from __future__ import annotations

from collections.abc import Iterator

from rich.text import Text

from graphcheck.fixes.program import MATCHING
from graphcheck.fixes.search import Repair
from graphcheck.fixes.verify import Proof, places
from graphcheck.lint import phrases
from graphcheck.lint.findings import Finding
from graphcheck.lint.measurements import NOISE_FACTOR
from graphcheck.report.terminal import diff, line
from graphcheck.source import files

_STYLES = {"exact": "bold green", "changed": "bold yellow"}


def report(repair: Repair) -> Iterator[Text]:
    for attempt in repair.attempts:
        if attempt.proofs[1:]:
            yield line("Two repairs pass. A loss may be meant for the weights as they were before a step, or after it:")
            yield line()
        for number, proof in enumerate(attempt.proofs, 1):
            yield from _proof(proof, f"repair {number}" if attempt.proofs[1:] else "repair")
            yield line()
        for rejection in attempt.rejections:
            yield line(("rejected", "bold red"), f": {rejection.candidate.summary}")
            yield line(f"          {rejection.reason}")
        if attempt.rejections:
            yield line()
    if not repair.usable:
        yield line(("repair[none]", "bold red"), (f": {repair.obstacle}; your files are untouched", "bold"))


def left(proof: Proof) -> Iterator[Text]:
    for finding in proof.remaining:
        yield line(("remains", "bold"), f": {_finding(finding, 'after the repair')}")
    for finding in proof.inherited:
        yield line(("remains", "bold"), f": {_finding(finding, 'before the repair')}")


def _proof(proof: Proof, title: str) -> Iterator[Text]:
    edits = proof.candidate.sources.diff(context=1, since=proof.base)
    width = max(2, *(len(edit.number) for edit in edits))

    def remark(word: str, text: str) -> Text:
        return line((f"{'':{width}} = ", "bold blue"), (word, "bold"), f": {text}")

    yield line((f"{title}[{proof.verdict}]", _STYLES[proof.verdict]), (f": {proof.candidate.summary}", "bold"))
    yield from diff(edits, width)
    yield line((f"{'':{width}} |", "bold blue"))
    later = f", with {phrases.plural(proof.phases, 'later phase')}" if proof.phases else ""
    unit = "backward call" if proof.counts_backwards else "optimizer step"
    extent = f"in the {phrases.plural(proof.steps, unit)} compared{later}"
    references = dict.fromkeys(e.intervention.wording for e in proof.candidate.edits if e.intervention)
    as_written = " ".join(["as written", *references])
    if proof.candidate.claims <= MATCHING:
        yield remark("proved", f"on plain PyTorch, every loss, gradient, weight and buffer {as_written}, {extent}")
    elif proof.candidate.claims == {"mended"}:
        yield remark("proved", "measured again at the same lines, the fault is gone and no other has come")
        yield remark("proved", f"on plain PyTorch, no step is lost and no parameter loses its gradient, {extent}")
    else:
        yield remark(
            "proved", f"on plain PyTorch, true gradients of the new code, with no step or parameter lost, {extent}"
        )
    errors = ", ".join(f"{name} {error:.1e}" if error else f"{name} 0" for name, error in proof.errors.items())
    if proof.candidate.claims != {"mended"}:
        yield remark("largest gradient error", errors)
    if proof.noise:
        allowed = f"so {NOISE_FACTOR} times the difference between two runs was allowed"
        yield remark("note", f"the script's own gradients vary by {proof.noise:.1e} from run to run, {allowed}")
    for edit in proof.candidate.edits:
        if edit.consequence:
            yield remark("note" if edit.claim == "same" else "changes", edit.consequence)
    if proof.changed_state:
        yield remark("changes", proof.changed_state)
    if proof.unrun:
        yield remark("not covered", f"{places(proof.unrun)}, which did not run")


def _finding(finding: Finding, version: str) -> str:
    place = f"{files.place(finding.blame)} {version}"
    return f"{finding.severity}[{finding.rule}] {finding.message} ({place})"
