"""From findings to source edits, and the proof that an edit gives the right gradients."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graphcheck.findings import Result


def suggest(result: Result, *, diffs: bool = True) -> Result:
    """Give each overwrite the diff that `graphcheck fix` would try first. Nothing is run, so nothing is proved."""
    if not any(finding.conflicts for finding in result.findings):
        return result
    from graphcheck.fixes.suggestions import with_first_candidates  # every process of a trial imports this package

    return with_first_candidates(result, diffs)
