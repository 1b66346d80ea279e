"""One exact edit for all the steps that came too early, with the least means that does for each."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

from graphcheck import phrases
from graphcheck.analysis.overwrites import Conflict
from graphcheck.fixes.edits import NotApplicable
from graphcheck.fixes.program import Edit, Program, union, writer, written
from graphcheck.fixes.strategies import confine, move
from graphcheck.fixes.strategies.early_gradient import EarlyGradients


def grouped(conflicts: Iterable[Conflict], key: Callable[[Conflict], Hashable]) -> list[list[Conflict]]:
    groups: dict[Hashable, list[Conflict]] = {}
    for conflict in conflicts:
        groups.setdefault(key(conflict), []).append(conflict)
    return list(groups.values())


def shares_parameters(program: Program, conflict: Conflict) -> bool:
    """Whether the hurt backward trains weights that the step has just replaced."""
    return bool(conflict.write.optimizer and program.applied(conflict.backward) & written(conflict))


def reorder(program: Program, conflicts: Sequence[Conflict], *, moving: bool = True) -> Edit:
    needy = [conflict for conflict in conflicts if program.needs_old_values(conflict)]
    early = set()
    for own in grouped(needy, lambda conflict: conflict.write.site):
        if not (moving and _can_move(program, own)):
            early |= {conflict.backward.site for conflict in own}
    moved = [conflict for conflict in needy if conflict.backward.site not in early]
    moves = [move.move(program, own) for own in grouped(moved, lambda conflict: conflict.write.site)]
    gradients = EarlyGradients(program)
    taken = sorted((c for c in needy if c.backward.site in early), key=lambda conflict: conflict.backward.clock)
    for own in grouped(taken, lambda conflict: conflict.backward.site):
        gradients.take(own)
    passed = [backward for each in moves for backward in each.passed]
    spared = [conflict.backward for conflict in conflicts if conflict not in needy]
    confined = [backward for backward in (*passed, *spared) if backward.site not in early]

    words = [each.words for each in moves]
    if taken:
        steps = phrases.listed(map(writer, taken))
        words.append(f"take the gradient of {phrases.listed(gradients.words)} before {steps}, and apply it afterwards")
    moving_only = tuple(splice for each in moves for splice in each.splices)
    is_half = moves and not taken and confine.words(passed)
    shared = union(program.applied(conflict.backward) & written(conflict) for conflict in taken)
    return Edit(
        "early-gradient" if taken else "reorder" if moves else "inputs",
        ", and ".join([*words, *confine.words(confined)]),
        (*moving_only, *gradients.splices, *confine.confine(program, confined)),
        consequence=f"{phrases.networks(shared)} gets a gradient that was taken at its old weights" if shared else None,
        shortcut=Edit("reorder", f"only {', and '.join(words)}", moving_only) if is_half else None,
    )


def reorder_without_moving(program: Program, conflicts: Sequence[Conflict]) -> Edit:
    return reorder(program, conflicts, moving=False)


def _can_move(program: Program, conflicts: Sequence[Conflict]) -> bool:
    try:
        confine.confine(program, move.move(program, conflicts).passed)
    except NotApplicable:
        return False
    return True
