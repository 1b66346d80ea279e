"""A whole dry run, from the parent's side: launch it, and make one result of what its processes saw."""

from __future__ import annotations

import os
import pickle
import platform
import signal
from collections.abc import Iterator
from dataclasses import replace

from graphcheck.base.channel import Channel
from graphcheck.base.errors import GraphcheckError, tells_of_no_memory
from graphcheck.base.settings import MOST_STEPS
from graphcheck.lint import merging, phrases
from graphcheck.lint.findings import Ending, Finding, Result
from graphcheck.runner.process import EndedRun, Launch, launched, rank_states
from graphcheck.runner.protection import hints
from graphcheck.runner.protection.remarks import about_files
from graphcheck.source import files

_KILLED = (-9, 128 + 9)  # by SIGKILL, as Python and as a shell report it


def dry_run(launch: Launch) -> Result:
    """All findings, whether selected or not."""
    with launched(launch) as ended:
        channel = ended.channel
        if unusable := channel.received("unusable"):
            raise GraphcheckError(unusable[0].decode())
        has_crashed = ended.how == "exited" and bool(ended.status)
        result = merging.of_ranks(channel.received("result"), rank_states(channel), has_crashed=has_crashed)
        result = replace(result, subject=launch.subject)
        crash = b"\n".join(channel.received("crash")).decode()
        result = result.ended(*_ending(ended, launch, result), crash)
        placeholders = frozenset().union(*map(pickle.loads, channel.received("placeholders")))
        result = replace(result, ran_on_cpu=bool(channel.senders("remapped")), placeholders=placeholders)
        if result.ran_on_cpu or launch.settings.no_weights or launch.settings.jump_plan:
            result = replace(result, findings=tuple(map(_in_imitation, result.findings)))
        result = replace(result, crashed_at=next(map(pickle.loads, channel.received("crashed-at")), None))
        if ended.protection:
            result = replace(result, not_sent=ended.protection.not_sent)
        hint = _hint(ended, launch, result, crash)
        remarks = (*result.remarks, *_remarks(ended, launch, result), *filter(None, [hint]))
        if channel.senders("extra-steps") and _is_our_doing(result, hint, crash):
            if result.ending is Ending.CRASHED:
                error = crash.partition("\n")[0] or result.detail
                remarks += (f"the run ended where the script met the limits of a dry run: {error}",)
            result = replace(result, ending=Ending.STEPS_TAKEN, detail=None, crash="")
    lagging = result.lagging if result.ending is Ending.STEPS_TAKEN else ()
    if result.ending is Ending.FINISHED:
        lagging = tuple(name for name in result.lagging if name not in result.steps)
    return replace(result, lagging=lagging, remarks=remarks)


def _in_imitation(finding: Finding) -> Finding:
    """An error that the dry run itself may have caused is no fault of the script, and explains no crash."""
    if not finding.may_be_of_imitation:
        return finding
    reason = "this run had no GPU or no weights, or skipped iterations, and a real one may not raise this"
    return replace(finding.as_note(reason), raised=None)


def _is_our_doing(result: Result, hint: str | None, crash: str) -> bool:
    """Nobody asked for the steps past the first, so what only a dry run fails at must not undo the check."""
    is_explained = any(finding.explains(crash) for finding in result.findings)
    is_refused = result.ending is Ending.CRASHED and not is_explained and bool(hint or result.not_sent)
    return is_refused or result.ending is Ending.TIMEOUT


def _ending(ended: EndedRun, launch: Launch, result: Result) -> tuple[Ending, str | None]:
    if ended.how == "timeout":
        return Ending.TIMEOUT, f"ran out of time ({launch.timeout:g} s; see --timeout)"
    if ended.how == "hung":
        return Ending.CRASHED, "hung, and was stopped"
    if ended.how == "interrupted":
        return Ending.INTERRUPTED, None
    if ended.how == "done":
        failed = launch.settings.fail_fast and any(finding.fails for finding in result.findings)
        return Ending.FAIL_FAST if failed else Ending.STEPS_TAKEN, None
    if ended.status and ended.status != 1:
        return Ending.CRASHED, failure_in_words(ended.status)
    return Ending.CRASHED if ended.status else Ending.FINISHED, None


def failure_in_words(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    return "was killed by " + next((each.name for each in signal.Signals if each == -status), f"signal {-status}")


def _hint(ended: EndedRun, launch: Launch, result: Result, crash: str) -> str | None:
    if "No module named 'torch'" in crash:
        return f"{launch.python} has no torch; activate the environment that has, or name it with --python"
    if result.ending is Ending.CRASHED and not launch.settings.no_weights:
        advice = "`graphcheck run --no-weights` checks a model that does not fit"
        if tells_of_no_memory(crash):
            return f"the script ran out of memory; {advice}"
        if ended.status in _KILLED:
            return f"that is how the system ends a program for lack of memory; {advice}"
    # Each hint ends in `--writable`, which does nothing where values are missing.
    if ended.protection is None or not launch.protect or launch.settings.no_weights:
        return None
    is_explained = any(finding.explains(crash) for finding in result.findings)
    if result.ending is not Ending.CRASHED or is_explained or (ended.status or 0) < 0:
        return hints.for_commands(ended.protection)
    directory = next(iter(ended.channel.received("directory")), b".")
    return hints.for_crash(ended.protection, crash, os.fsdecode(directory))


def _remarks(ended: EndedRun, launch: Launch, result: Result) -> list[str]:
    remarks = []
    if result.ran_on_cpu and not launch.settings.no_weights:
        remarks.append("there is no CUDA device, so what the script put on one ran on the CPU")
    if ended.channel.senders("uncompiled"):
        remarks.append(
            "torch.compile was switched off, so errors that only compiled code has were "
            "not seen (--compile keeps it on)"
        )
    if unread := phrases.listed(map(files.shown_path, filter(files.is_unreadable, result.run_facts.loaded_files))):
        remarks.append(
            f"graphcheck runs in Python {platform.python_version()}, which cannot parse {unread}, so later phases and "
            "calls that never ran were not looked for there; install it with the script's version of Python"
        )
    remarks += _about_cells(ended.channel, result)
    if ended.protection:
        remarks += about_files(ended.protection, names_options=not launch.settings.no_weights)
    return remarks


def _about_cells(channel: Channel, result: Result) -> Iterator[str]:
    def told(kind: str) -> str:
        return phrases.listed(line for message in channel.received(kind) for line in message.decode().splitlines())

    if skipped := told("skipped"):
        yield f"skipped {skipped}: a dry run installs no packages, and has only the common magics"
    if cut_short := told("cut-short"):
        yield f"the training at {cut_short} was cut to {MOST_STEPS} backward calls, so weights are not the kernel's"
    if result.ending is Ending.CRASHED and (failed := told("failed-earlier")):
        yield f"of the earlier cells, {failed} failed"
