"""`graphcheck fix`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

from graphcheck.cli.options import dry_run_command

if TYPE_CHECKING:
    from graphcheck.fixes.verify import Proof


@dry_run_command
@click.option("--apply", "applies", is_flag=True, help="Write the repair into your files.")
@click.option("--allow-changed", is_flag=True, help="With --apply, also write a repair that changes the computation.")
@click.option("--pick", type=click.IntRange(1, 2), default=1, metavar="N", help="Take repair 1 or 2.  [default: 1]")
def fix(applies: bool, allow_changed: bool, pick: int, **options: Any) -> None:
    """Find a repair for what `run` reports, and prove its gradients.

    Nothing is written without --apply. The exit status is 0 if nothing is left to fix, 1 if something is, and 2 if
    the script could not be checked.
    """
    from dataclasses import replace

    from graphcheck.base.errors import GraphcheckError
    from graphcheck.cli import repair_report
    from graphcheck.cli.progress import say
    from graphcheck.cli.request import Request
    from graphcheck.fixes.search import search
    from graphcheck.fixes.suggestions import suggest
    from graphcheck.lint.findings import Ending
    from graphcheck.report import terminal

    if options["update_baseline"]:
        raise click.UsageError("--update-baseline is for `graphcheck run`")
    request = Request(**options)
    result, launch = request.diagnose(for_repair=True)
    if (request.allow_writes or request.fail_fast) and any(finding.conflicts for finding in result.findings):
        say("that run ended at the first conflict; looking for the others, with your files protected")
        again = replace(request, allow_writes=False, fail_fast=False, no_jump=request.no_jump or request.allow_writes)
        result, launch = again.diagnose(for_repair=True)
    result = suggest(result, diffs=False)
    terminal.write(terminal.report(result, verbose=request.verbose), sys.stderr)
    request.write_files(result, repair={"verdict": "none", "diff": ""})
    if result.status != 1 or result.ending is Ending.INTERRUPTED:
        if result.findings and not result.status:
            say("no repair was looked for, as `fix` edits only for errors and warnings")
        sys.exit(result.status)

    repair = search(launch, result, request.wanted, say, pick)
    terminal.write([terminal.line(), *repair_report.report(repair)], sys.stderr)
    if not repair.usable:
        sys.exit(1)
    has_second = any(attempt.proofs[1:] for attempt in repair.attempts)
    if pick > 1 and not has_second:
        raise GraphcheckError("there is no second repair to pick, so nothing was written")
    exact = [proof for proof in repair.usable if repair.is_exact_up_to(proof)]
    proof = (exact if exact and applies and not allow_changed else repair.usable)[-1]
    verdict = "exact" if proof in exact else "changed"
    described = {"verdict": verdict, "diff": proof.candidate.sources.patch(), "errors": proof.errors}
    request.write_files(result, repair=described | {"applied": False})
    if left := list(repair_report.left(proof)):
        terminal.write(left, sys.stderr)
    if refusal := _refusal(proof, exact, applies, allow_changed):
        other = "; add --pick 2 for the second" if has_second and pick == 1 else ""
        terminal.write([terminal.line((f"nothing was written: {refusal}{other}", "bold"))], sys.stderr)
        sys.exit(result.status)
    status = _write(proof, repair.choice_in(proof), has_more=proof is not repair.usable[-1])
    request.write_files(result, repair=described | {"applied": True})
    sys.exit(status)


def _refusal(proof: Proof, exact: list[Proof], applies: bool, allow_changed: bool) -> str | None:
    from graphcheck.fixes.apply import packages_in
    from graphcheck.lint import phrases

    if packages := packages_in(proof.candidate.sources):
        return f"the fault is in {phrases.listed(packages)}, which is installed; send the diff to its maintainers"
    if proof not in exact and not (applies and allow_changed):
        if exact:
            return "--apply writes the exact repairs; those that change what is computed take --allow-changed too"
        return "this repair changes what is computed, so it takes --apply --allow-changed"
    return None if applies else "--apply writes this repair"


def _write(proof: Proof, choice: int | None, *, has_more: bool) -> int:
    from graphcheck.fixes.apply import apply
    from graphcheck.lint import phrases
    from graphcheck.report import terminal
    from graphcheck.source import files

    apply(proof.candidate.sources)
    left = sum(finding.fails for finding in (*proof.remaining, *proof.inherited))
    names = phrases.listed(map(files.shown_path, proof.candidate.sources.edited))
    rest = f"; {phrases.plural(left, 'finding')} left for you to fix" if left else ""
    which = f" with repair {choice}" if choice else ""
    if has_more:
        rest += "; the repairs that change what is computed take --allow-changed"
    terminal.write([terminal.line((f"repaired {names}{which}{rest}", "bold" if left else "bold green"))], sys.stderr)
    return int(bool(left))
