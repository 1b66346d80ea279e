"""Rewrite what is generated: the report in README.md, its picture docs/vaegan.svg, and docs/rules.md."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from graphcheck.report import explain

ROOT = Path(__file__).resolve().parent.parent
EXAMPLE = ROOT / "examples" / "vaegan.py"
BEGIN, END = "<!-- report -->\n", "<!-- /report -->"


def diagnose_example() -> tuple[str, str]:
    """The terminal report and the picture."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(EXAMPLE, Path(folder, "train.py"))
        command = [sys.executable, "-m", "graphcheck", "run", "--svg", "train.svg", "train.py"]
        run = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
        if run.returncode != 1 or "error[" not in run.stderr or "Traceback" in run.stderr:
            sys.exit(f"graphcheck did not report the example's error:\n{run.stderr}")
        # What comes before the report depends on how fast the machine is.
        return run.stderr[run.stderr.index("error[") :], Path(folder, "train.svg").read_text(encoding="utf-8")


def main() -> None:
    report, picture = diagnose_example()
    (ROOT / "docs" / "vaegan.svg").write_text(picture, encoding="utf-8")
    (ROOT / "docs" / "rules.md").write_text(explain.manual(), encoding="utf-8")

    readme = ROOT / "README.md"
    head, _, rest = readme.read_text(encoding="utf-8").partition(BEGIN)
    _, end, tail = rest.partition(END)
    if not end:
        sys.exit(f"README.md lacks the lines {BEGIN.strip()} and {END}")
    readme.write_text(f"{head}{BEGIN}```text\n$ graphcheck run train.py\n{report}```\n{END}{tail}", encoding="utf-8")


if __name__ == "__main__":
    main()
