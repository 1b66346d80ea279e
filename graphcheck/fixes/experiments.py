"""The experiments that a proof needs: versions of the program, each run as far as its diagnosis went."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from graphcheck.base.interventions import Intervention
from graphcheck.base.settings import Experiment, Measures
from graphcheck.fixes.edits import Sources
from graphcheck.lint.findings import Ending, Result
from graphcheck.lint.measurements import Measurements
from graphcheck.runner.experiments import BackgroundRun, Experiments
from graphcheck.runner.process import Launch


class ProofExperiments:
    """Starts the experiments that the verifier asks for, each limited to as many steps as the dry run took."""

    def __init__(self, launch: Launch, diagnosis: Result, say: Callable[[str], None]) -> None:
        self._settings = launch.settings
        self._diagnosis = diagnosis
        self._experiments = Experiments(launch, say, has_ranks=any(finding.ranks for finding in diagnosis.findings))
        self.run_in_pairs = self._experiments.run_in_pairs

    def close(self) -> None:
        self._experiments.close()

    def measure(
        self,
        sources: Sources,
        *interventions: Intervention,
        longer: bool = False,
        has_more_steps: bool = False,
        lines_in: Iterable[str] = (),
        give_up: Callable[[Measurements], bool] = lambda so_far: False,
    ) -> BackgroundRun[Measurements]:
        """A run that is compared with another goes `longer`, as an edit may have moved its steps."""
        measures = Measures(
            most_updates=self._most_updates(longer, has_more_steps),
            counts_backwards=not self._diagnosis.torch_steps,
            needs_cpu_fallback=self._diagnosis.ran_on_cpu,
            lines_in=tuple(lines_in),
        )
        experiment = Experiment(edited=_contents(sources), interventions=interventions, measures=measures)
        return self._experiments.measure(experiment, give_up)

    def lint(self, sources: Sources) -> BackgroundRun[Result]:
        return self._experiments.lint(Experiment(edited=_contents(sources)))

    def _most_updates(self, longer: bool, has_more_steps: bool) -> int | None:
        diagnosis = self._diagnosis
        if diagnosis.ending is Ending.FINISHED or self._settings.jump_plan:
            return None
        updates = sum(diagnosis.torch_steps.values()) or diagnosis.backwards
        if not longer:
            return updates
        if has_more_steps and diagnosis.torch_steps:
            updates += diagnosis.backwards
        in_one_iteration = updates // (self._settings.steps or updates)
        return updates + in_one_iteration + len(diagnosis.torch_steps)


def _contents(sources: Sources) -> dict[str, bytes]:
    return {path: file.content for path, file in sources.edited.items()}
