"""How graphcheck does on the labelled programs in fixtures/, beside plain PyTorch and anomaly mode."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from graphcheck.report.json import document
from tests import cases
from tests.support import execute, in_fork, observe, run_plainly, through_the_command

COLUMNS = [
    "bugs",
    "found",
    "exact blame",
    "PyTorch raises",
    "anomaly mode raises",
    "anomaly mode shows the blamed line",
    "correct programs",
    "false alarms",
    "to repair",
    "repaired",
]


def diagnose(case, script):
    """A fork saves importing torch again, but only the command can repair, jump, or follow other processes."""
    if "repair" in case.labels:
        return through_the_command(script, "fix")
    if case.name.startswith("late/"):
        return through_the_command(script, "run")
    if case.name.startswith(("frameworks/", "ranks/")) or "two_ranks" in case.name:
        return through_the_command(script, "run", *["--to-end"] * case.is_clean)
    return document(observe(script, steps=None if case.is_clean else 6).result)


def error_under_anomaly_mode(script):
    """All that it prints: the traceback of the forward comes as a warning."""

    def work():
        torch.autograd.set_detect_anomaly(True)
        with warnings.catch_warnings(record=True) as caught:
            _, error = execute(script)
        return error and "".join(str(warning.message) for warning in caught) + error

    return in_fork(work)


def score(case):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        undo.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        script = Path(folder, "train.py")
        script.write_text(case.source, encoding="utf-8")
        report = diagnose(case, script)
        if case.is_clean:
            return {"correct programs": 1, "false alarms": bool(case.alarms(report))}
        anomaly = error_under_anomaly_mode(script) or ""
        return {
            "bugs": 1,
            "found": bool(case.found(report)),
            "exact blame": bool(case.hits(report)),
            "false alarms": bool(case.alarms(report)),
            "PyTorch raises": run_plainly(script)[1] is not None,
            "anomaly mode raises": bool(anomaly),
            "anomaly mode shows the blamed line": any(f'train.py", line {line},' in anomaly for line in case.blame),
            "to repair": "repair" in case.labels,
            "repaired": report.get("repair", {}).get("verdict") in ("exact", "changed"),
        }


if __name__ == "__main__":
    torch.set_num_threads(1)  # with more, a fork can hang
    runnable = [case for case in cases.load(*sys.argv[1:]) if case.is_runnable]
    totals = {}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        for case, scores in zip(runnable, pool.map(score, runnable), strict=True):
            totals.setdefault(case.name.partition("/")[0], Counter()).update({k: int(v) for k, v in scores.items()})
    totals["all"] = sum(totals.values(), Counter())
    rows = [["folder", *COLUMNS], ["---"] * (len(COLUMNS) + 1)]
    rows += [[folder, *(str(counts[column]) for column in COLUMNS)] for folder, counts in totals.items()]
    print("\n".join(f"| {' | '.join(cells)} |" for cells in rows))
