"""Repair all steps that come too early in one exact edit.

For each it takes the smallest change that will do: `inputs=` on the backward, moving the step, or taking the gradient
before the step.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from graphcheck.base.events import all_of
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import Edit, Program, grouped
from graphcheck.fixes.strategies import _backward_inputs, _move
from graphcheck.fixes.strategies._early_gradient import EarlyGradients
from graphcheck.lint import phrases
from graphcheck.lint.analysis.overwrites import Conflict
from graphcheck.lint.analysis.remedies import Remedy

REMEDIES = (Remedy.RESTRICT_BACKWARD, Remedy.MOVE_STEP, Remedy.EARLY_GRADIENT)


def propose(program: Program, conflicts: Sequence[Conflict]) -> Iterator[Edit]:
    """As advised, and failing that by taking every gradient early, which fits more shapes of code than a move."""
    with suppress(NotApplicable):
        yield _reorder(program, conflicts, moving=True)
    try:
        yield _reorder(program, conflicts, moving=False)
    except NotApplicable:
        yield _reorder(program, conflicts, moving=True, copies=True)


def _reorder(program: Program, conflicts: Sequence[Conflict], *, moving: bool, copies: bool = False) -> Edit:
    affected = [conflict for conflict in conflicts if program.needs_old_values(conflict)]
    early = set()
    for own in grouped(affected, lambda conflict: conflict.write.site):
        is_advised = all(program.advice[conflict].offered[0] is not Remedy.EARLY_GRADIENT for conflict in own)
        if not (moving and is_advised and _can_move(program, own, copies)):
            early |= {conflict.backward.site for conflict in own}
    moved = [conflict for conflict in affected if conflict.backward.site not in early]
    moves = [_move.move(program, own, copies=copies) for own in grouped(moved, lambda conflict: conflict.write.site)]
    gradients = EarlyGradients(program)
    taken = sorted((c for c in affected if c.backward.site in early), key=lambda conflict: conflict.backward.clock)
    for own in grouped(taken, lambda conflict: conflict.backward.site):
        gradients.take(own)
    passed = [backward for each in moves for backward in each.passed]
    unaffected = [conflict.backward for conflict in conflicts if conflict not in affected]
    restricted = [backward for backward in (*passed, *unaffected) if backward.site not in early]

    words = [each.words for each in moves]
    if taken:
        steps = phrases.listed(phrases.write(each.write) for each in taken)
        words.append(f"take the gradient of {phrases.listed(gradients.words)} before {steps}, and apply it afterwards")
    moving_only = tuple(splice for each in moves for splice in each.splices)
    is_restricted = any(backward.site not in early for backward in unaffected)
    is_half = moves and not taken and _backward_inputs.words(passed)
    shared = all_of(program.applied_from(conflict.backward) & conflict.written for conflict in taken)
    return Edit(
        ", and ".join([*words, *_backward_inputs.words(restricted)]),
        (*moving_only, *gradients.splices, *_backward_inputs.restrict(program, restricted)),
        consequence=f"{phrases.networks(shared)} gets a gradient that was taken at its old weights" if shared else None,
        crossed=(*(statement for each in moves for statement in each.crossed), *gradients.crossed),
        shortcut=Edit(f"only {', and '.join(words)}", moving_only, remedies=(Remedy.MOVE_STEP,)) if is_half else None,
        remedies=tuple(remedy for remedy, used in zip(REMEDIES, (is_restricted, moves, taken), strict=True) if used),
    )


def _can_move(program: Program, conflicts: Sequence[Conflict], copies: bool) -> bool:
    try:
        _backward_inputs.restrict(program, _move.move(program, conflicts, copies=copies).passed)
    except NotApplicable:
        return False
    return True
