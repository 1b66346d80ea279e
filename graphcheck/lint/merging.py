"""Makes one result of several: those of the ranks, of the two runs of a dry run, or of a monitor's windows.

They are counted differently. Ranks do the same work side by side, while runs and windows follow each other.
"""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeAlias

from graphcheck.base.events import InternalError, RankState
from graphcheck.lint import rules
from graphcheck.lint.analysis.flows import GradientFlow
from graphcheck.lint.analysis.model_tests import ModelCoverage
from graphcheck.lint.analysis.rank_log import RankLog, WeightSample
from graphcheck.lint.analysis.ranks import Ranks
from graphcheck.lint.findings import Ending, FastForward, Finding, Result
from graphcheck.source.training_calls import RunFacts

# Hands a process's rank, if it has one, and all that it knows so far to whoever merges and reports.
Publish: TypeAlias = Callable[[int | None, Result], None]


def of_ranks(messages: list[bytes], states: Iterable[RankState] = (), *, has_crashed: bool = False) -> Result:
    """Ranks run the same program, so their counts are not added up, and their equal findings become one."""
    results: list[tuple[int | None, Result]] = list(map(pickle.loads, messages))
    results = results or [(None, Result())]
    results.sort(key=lambda pair: (-pair[1].backwards, pair[0] or 0))
    findings: dict[object, Finding] = {}
    steps: dict[str, int] = {}
    for rank, result in results:
        for finding in result.findings:
            key = finding.identity
            first = findings.setdefault(key, finding)
            ranks = tuple(sorted({*first.ranks, *([] if rank is None else [rank])}))
            findings[key] = replace(first, ranks=ranks, count=max(first.count, finding.count))
        steps |= {name: max(count, steps.get(name, 0)) for name, count in result.steps.items()}
    logs = {rank: result.rank_log for rank, result in results if rank is not None and result.rank_log}
    others = Ranks(logs, {state.rank: state for state in states}, has_crashed)
    found = list(findings.values())
    errors = [result.internal_error for _, result in results if result.internal_error]
    if logs or others.states:
        found = rules.compare(others, found, lambda error: errors.append(InternalError.of(error).text))
    return replace(
        results[0][1],
        findings=tuple(found),
        rank_log=next(iter(logs.values())) if len(logs) == 1 else None,
        steps=steps,
        run_facts=RunFacts.joined(result.run_facts for _, result in results),
        remarks=tuple(dict.fromkeys(remark for _, result in results for remark in result.remarks)),
        internal_error=errors[0] if errors else None,
    )


def of_both_runs(first: Result, second: Result) -> Result:
    """`second` is the fast-forward run. Its steps come on top of those of the first, and it may withdraw a finding."""
    placeholders, not_sent = first.placeholders | second.placeholders, (*first.not_sent, *second.not_sent)
    first, second = (replace(run, placeholders=placeholders, not_sent=not_sent) for run in (first, second))
    fast_forward = replace(
        second.fast_forward or FastForward(), first_steps=first.steps, first_backwards=first.backwards
    )
    run_facts = RunFacts.joined((first.run_facts, second.run_facts))
    ending = second.ending if second.ending in (Ending.INTERRUPTED, Ending.FAIL_FAST) else first.ending
    known = {finding.identity: finding for finding in first.findings}
    if second.internal_error or (
        not fast_forward.phases and all(finding.identity in known for finding in second.findings)
    ):
        return replace(first, run_facts=run_facts, ending=ending, internal_error=second.internal_error)
    # The pictures and the repairs need findings and calls from one run, and the second has repeated the first steps.
    findings = {finding.identity: _counted_twice(finding, known.get(finding.identity)) for finding in second.findings}
    for identity, finding in known.items():
        if finding.if_finished and finding.if_finished.identity in findings:
            continue
        if not (identity in fast_forward.withdrawn and rules.rule_named(finding.rule).is_provisional):
            findings.setdefault(identity, finding)
    steps = Counter(first.steps) + Counter(second.steps)
    return replace(
        second,
        findings=tuple(rules.in_order(findings.values())),
        backwards=first.backwards + second.backwards,
        steps=dict(steps),
        training=tuple(row._replace(steps=steps[row.optimizer.name]) for row in second.training),
        models=ModelCoverage.joined(first.models, second.models),
        flow=first.flow.joined(second.flow),
        vitals=first.vitals,
        ending=ending,
        detail=None,
        lagging=tuple(name for name in dict.fromkeys((*first.lagging, *second.lagging)) if _lags(name, first, second)),
        unjudged=tuple(name for name in first.unjudged if name in second.unjudged),
        run_facts=run_facts,
        remarks=first.remarks,
        fast_forward=fast_forward,
    )


def _counted_twice(finding: Finding, earlier: Finding | None) -> Finding:
    if earlier is None:
        return finding
    return replace(finding, count=finding.count + earlier.count, phase=None, notes=earlier.notes)


def _lags(name: str, first: Result, second: Result) -> bool:
    """Two steps are enough for all rules but one, and what runs only now and then is not visited more often."""
    return second.steps.get(name, 0) < 2 and (name in first.lagging or name not in first.steps)


class WindowResults:
    """Sums up a monitor's windows. It grows with the number of distinct findings, and not with the run's length."""

    def __init__(self) -> None:
        self._shown = Result()  # the window whose calls the picture draws
        self._findings: dict[object, Finding] = {}
        self._backwards = 0
        self._steps = Counter[str]()
        self._run_facts = RunFacts()
        self._flow = GradientFlow()
        self._remarks: dict[str, None] = {}
        self._rank_log: RankLog | None = None
        self.internal_error: str | None = None

    def note_findings(self, result: Result) -> bool:
        """Whether one of them is new."""
        failing = {key for key, finding in self._findings.items() if finding.fails}
        found = {finding.place_key: finding for finding in result.findings}
        if result.timeline and failing <= found.keys():
            self._shown = result
        is_new = not found.keys() <= self._findings.keys()
        self._findings |= found
        return is_new

    def note_window(self, result: Result) -> None:
        self.note_findings(result)
        if not self._backwards:  # only the first window covers the same steps on all ranks
            self._rank_log = result.rank_log
        self._backwards += result.backwards
        self._steps.update(result.steps)
        run_facts = RunFacts.joined((self._run_facts, result.run_facts))
        self._run_facts = run_facts._replace(optimizers=list(dict.fromkeys(run_facts.optimizers)))
        if not _feeds(result.flow) <= _feeds(self._flow):
            self._flow = self._flow.joined(result.flow)
        self._remarks |= dict.fromkeys(result.remarks)
        self.internal_error = self.internal_error or result.internal_error

    def result(self, all_backwards: int, remarks: Iterable[str], samples: list[WeightSample]) -> Result:
        return replace(
            self._shown,
            findings=tuple(self._findings.values()),
            backwards=self._backwards,
            all_backwards=max(all_backwards, self._backwards),
            steps=dict(self._steps),
            ending=Ending.STILL_RUNNING,
            lagging=(),
            run_facts=self._run_facts,
            flow=self._flow,
            remarks=(*self._remarks, *remarks),
            internal_error=self.internal_error,
            rank_log=replace(self._rank_log or RankLog(), samples=samples) or None,
        )


def _feeds(flow: GradientFlow) -> set[object]:
    calls = ((backward, leaf.name) for _, backward, leaves, _ in flow.applications for leaf in leaves)
    return {(backward and backward.site, name) for backward, name in calls}
