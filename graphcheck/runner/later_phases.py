"""The parent's side of a fast-forward run: whether to make one, and one result from the two runs."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from graphcheck.base.debug import hidden_output
from graphcheck.base.events import Backward, Step
from graphcheck.base.settings import DEFAULT_STEPS, JumpPlan
from graphcheck.lint import merging, phrases
from graphcheck.lint.findings import Ending, FastForward, Result
from graphcheck.runner.dry_run import dry_run
from graphcheck.runner.process import Launch
from graphcheck.source import files
from graphcheck.source.later_phases import LaterPhases
from graphcheck.source.training_calls import RunFacts

MOST_BACKWARDS = 600  # in both runs together, unless the first alone needed a third of them
_LEAST_SECONDS = 60


def are_likely_in(script: Path | None) -> bool:
    """A guess before the first run, from the script's own file."""
    return script is not None and LaterPhases(RunFacts([os.path.abspath(script)])).are_likely(DEFAULT_STEPS)


def jump_plan_after(first: Result, *, repeats_first: bool, is_called_in_loop: bool) -> JumpPlan | None:
    """None if the first run was not cut short, or has left nothing that a fast-forward run could reach."""
    if first.ending is not Ending.STEPS_TAKEN or first.internal_error or not first.backwards:
        return None
    sites = {call.site for call in first.timeline if isinstance(call, Step if first.torch_steps else Backward)}
    steps = min(first.torch_steps.values(), default=first.backwards)
    if not LaterPhases(first.run_facts).has_later_phase(sites, steps, is_called_in_loop=is_called_in_loop):
        return None
    most_backwards = max(MOST_BACKWARDS - first.backwards, 2 * first.backwards)
    if repeats_first:
        most_backwards += first.backwards
    return JumpPlan(
        training_names=first.run_facts.training_names(),
        first=(sum(first.torch_steps.values()), first.backwards),
        repeats_first=repeats_first,
        most_backwards=most_backwards,
    )


def launch_after(first: Result, launch: Launch, *, repeats_first: bool) -> Launch | None:
    """The same launch as a fast-forward run, if one is allowed and could reach anything."""
    if not launch.settings.may_jump:
        return None
    plan = jump_plan_after(first, repeats_first=repeats_first, is_called_in_loop=launch.calls_in_loop)
    return replace(launch, settings=replace(launch.settings, jump_plan=plan)) if plan else None


def run_after(first: Result, first_seconds: float, launch: Launch) -> tuple[Result, Launch | None]:
    """Gives one result for both runs. If the second has added to it, also a launch that goes the same way again."""
    plan = launch.settings.jump_plan
    assert plan is not None
    allowance = (3 if plan.repeats_first else 2) * first_seconds
    seconds = min(max(_LEAST_SECONDS, allowance), launch.timeout or float("inf"))
    with hidden_output() as output:
        second = dry_run(replace(launch.without_real_files(), timeout=seconds, output=output))
    result = joined(first, second)
    if result.fast_forward is None:
        return result, None
    if not result.fast_forward.is_complete:  # an experiment should end where this run still went well
        plan = replace(plan, most_iterations=result.fast_forward.iterations)
    return result, replace(launch, settings=replace(launch.settings, jump_plan=plan))


def joined(first: Result, second: Result) -> Result:
    """One result for both runs, which says so if the second did not get all the way."""
    shortfall = _shortfall(second, second.fast_forward or FastForward())
    result = merging.of_both_runs(replace(first, remarks=(*first.remarks, *shortfall)), second)
    has_stopped_early = result.fast_forward is not None and not result.fast_forward.is_complete
    return replace(result, misses_phases=bool(shortfall) or has_stopped_early)


def _shortfall(second: Result, fast_forward: FastForward) -> list[str]:
    is_explained = any(finding.explains(second.crash) for finding in second.findings)
    if (
        fast_forward.is_complete
        or is_explained
        or second.ending in (Ending.FINISHED, Ending.INTERRUPTED, Ending.FAIL_FAST)
    ):
        return []
    if fast_forward.obstacle:
        return [f"could not reach the later phases: {fast_forward.obstacle}"]
    if second.ending is Ending.CRASHED:
        error = second.crash.partition("\n")[0]
        reason = f"the script raised {error}" if error else f"the script {second.detail or 'crashed'}"
    else:
        reason = "it took too long" if second.ending is Ending.TIMEOUT else "it took too many steps"
    if fast_forward.goal is None:
        return [f"could not reach the later phases: in a second run, with no files and no network, {reason}"]
    goal = f"`{phrases.code(fast_forward.goal)}` ({files.place(fast_forward.goal)})"
    return [f"could not reach all later phases: after skipping ahead for {goal}, {reason}"]
