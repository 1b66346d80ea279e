"""A whole dry run, from the parent's side: launch it, and make one result of what its processes saw."""

from __future__ import annotations

import os
import pickle
import signal
from collections.abc import Sequence
from dataclasses import replace

from graphcheck import phrases, source
from graphcheck.errors import GraphcheckError
from graphcheck.findings import Finding, Outcome, Result
from graphcheck.runner.process import Ending, Launch, launched
from graphcheck.runner.protection import commands, hints, landlock
from graphcheck.runner.protection.lifecycle import Protection
from graphcheck.session import ended_by

RAN_ON_CPU = "there is no CUDA device, so what the script put on one ran on the CPU"


def dry_run(launch: Launch) -> Result:
    """All findings, whether selected or not."""
    with launched(launch) as ending:
        channel = ending.channel
        if unusable := channel.received("unusable"):
            raise GraphcheckError(unusable[0].decode())
        result = _merge([pickle.loads(content) for content in channel.received("result")])
        crash = b"\n".join(channel.received("crash")).decode()
        outcome, words = _outcome(ending, launch, result)
        remarks = [*result.remarks, *_remarks(ending, launch)]
        if ending.protection:
            is_explained = any(finding.raised and finding.raised in crash for finding in result.findings)
            directory = os.fsdecode(next(iter(channel.received("directory")), b"."))
            if outcome == "crashed" and not is_explained and (ending.status or 0) > 0:
                hint = hints.for_crash(ending.protection, crash, directory)
            else:
                hint = hints.for_commands(ending.protection)
            remarks += [hint] if hint else []
    lagging = result.lagging if outcome == "stopped" and words is None else ()
    if outcome == "finished":
        lagging = tuple(row.optimizer.name for row in result.training if not row.steps)
    result = replace(result, outcome=outcome, ending=words, lagging=lagging, remarks=tuple(remarks))
    result = replace(result, interrupted=ending.how == "interrupted")
    return ended_by(result, crash if outcome == "crashed" else None)


def _outcome(ending: Ending, launch: Launch, result: Result) -> tuple[Outcome, str | None]:
    if ending.how == "timeout":
        return "timeout", f"the script ran out of time ({launch.timeout:g} s; see --timeout)"
    if ending.how == "interrupted":
        return "stopped", "interrupted"
    if ending.how == "parked":
        failed = launch.settings.fail_fast and any(finding.fails for finding in result.findings)
        return "stopped", "stopped by --fail-fast" if failed else None
    if ending.status and ending.status < 0:
        return "crashed", f"the script was killed by {signal.Signals(-ending.status).name}"
    if ending.status and ending.status != 1:
        return "crashed", f"the script exited with status {ending.status}"
    return "crashed" if ending.status else "finished", None


def _merge(results: list[tuple[int | None, Result]]) -> Result:
    """Ranks run the same program, so their counts are not added up, and their equal findings become one."""
    if not results:
        return Result()
    results.sort(key=lambda pair: (-pair[1].backwards, pair[0] or 0))
    findings: dict[object, Finding] = {}
    steps: dict[str, int] = {}
    for rank, result in results:
        for finding in result.findings:
            key = finding.rule, finding.severity, finding.blame, finding.use, finding.optimizer, finding.sites
            first = findings.setdefault(key, finding)
            ranks = tuple(sorted({*first.ranks, *([] if rank is None else [rank])}))
            findings[key] = replace(first, ranks=ranks, count=max(first.count, finding.count))
        steps |= {name: max(count, steps.get(name, 0)) for name, count in result.steps.items()}
    return replace(
        results[0][1],
        findings=tuple(findings.values()),
        steps=steps,
        remarks=tuple(dict.fromkeys(remark for _, result in results for remark in result.remarks)),
        fault=next((result.fault for _, result in results if result.fault), None),
    )


def _remarks(ending: Ending, launch: Launch) -> list[str]:
    remarks = []
    if ending.channel.senders("remapped"):
        remarks.append(RAN_ON_CPU)
    if ending.channel.senders("uncompiled"):
        remarks.append(
            "torch.compile was switched off, so errors that only compiled code has were "
            "not seen (--compile keeps it on)"
        )
    if ending.protection:
        remarks += _protection_remarks(ending.protection, launch.command)
    return remarks


def _protection_remarks(protection: Protection, command: Sequence[str]) -> list[str]:
    written = set(protection.held_back)
    outermost = [source.shown_path(path) for path in protection.held_back if os.path.dirname(path) not in written]
    paths, level = phrases.listed(sorted(outermost, key=os.path.isabs)), _level(protection)
    remarks = [f"held back writes to {paths} ({level})" if paths else f"no writes to hold back ({level})"]
    programs = [] if commands.is_python(command[0]) else [os.path.basename(command[0])]
    programs += [ran.line.split()[0] for ran in protection.commands]
    if programs and not protection.landlock:
        where = " outside the project" if protection.covered else ""
        remarks.append(f"the script ran {phrases.listed(programs)}, which may have changed real files{where}")
    return remarks


def _level(protection: Protection) -> str:
    redirected = ["the project's writes"] * bool(protection.covered) + ["Python writes"] * protection.patched
    others = "all others blocked" if protection.landlock else "others not covered"
    if 0 < protection.landlock < landlock.REFUSES_TRUNCATION:
        others += ", except that this kernel lets a native program truncate a file"
    return f"{' and '.join(redirected) or 'no writes'} redirected, {others}"
