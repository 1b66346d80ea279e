"""How graphcheck does on the labelled programs in fixtures/, beside plain PyTorch and anomaly mode."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import cases
from tests.support import command

ANOMALY = (
    "import runpy, torch; torch.autograd.set_detect_anomaly(True); runpy.run_path('train.py', run_name='__main__')"
)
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


def score(case):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(case.source, encoding="utf-8")

        def run(*words):
            return subprocess.run(words, cwd=folder, capture_output=True, text=True)

        def graphcheck(*words):
            run(*command(*words, "--json", "report.json", "train.py"))
            return json.loads(Path(folder, "report.json").read_text())

        if case.is_clean:
            return {"correct programs": 1, "false alarms": bool(case.alarms(graphcheck("run", "--to-end")))}
        # `fix` reports the findings of `run` too.
        report = graphcheck("fix" if "repair" in case.labels else "run")
        anomaly = run(sys.executable, "-c", ANOMALY)
        shown = anomaly.returncode and any(f'train.py", line {line},' in anomaly.stderr for line in case.blame)
        return {
            "bugs": 1,
            "found": bool(case.found(report)),
            "exact blame": bool(case.hits(report)),
            "false alarms": bool(case.alarms(report)),
            "PyTorch raises": run(sys.executable, "train.py").returncode != 0,
            "anomaly mode raises": anomaly.returncode != 0,
            "anomaly mode shows the blamed line": bool(shown),
            "to repair": "repair" in case.labels,
            "repaired": report.get("repair", {}).get("verdict") in ("exact", "changed"),
        }


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    runnable = [case for case in cases.load(*sys.argv[1:]) if case.is_runnable]
    totals = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for case, scores in zip(runnable, pool.map(score, runnable), strict=True):
            totals.setdefault(case.name.partition("/")[0], Counter()).update({k: int(v) for k, v in scores.items()})
    totals["all"] = sum(totals.values(), Counter())
    rows = [["folder", *COLUMNS], ["---"] * (len(COLUMNS) + 1)]
    rows += [[folder, *(str(counts[column]) for column in COLUMNS)] for folder, counts in totals.items()]
    print("\n".join(f"| {' | '.join(cells)} |" for cells in rows))
