"""The time from the command to its answer, over that of six plain steps. All are wall times, taken in turns."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.cost import GRAPHCHECK, HERE, row

OVERWRITE = HERE.parent / "fixtures/overwrite"
LATE = HERE.parent / "fixtures/late"
LATE_STEP = "    opt_dec.step()\n"
SECOND_BACKWARD = "    enc_loss.backward("


def seconds(command, answer):
    """A run that fails is quick, so each has to give its answer."""
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    assert answer in done.stderr and "Traceback" not in done.stderr, done.stderr
    return time.perf_counter() - start


def measure(name, plain, commands, rounds):
    """`commands` has `run` and perhaps `fix`, each with the words that it has to print and the goal for its ratio."""
    times = [[seconds(plain, ""), *(seconds(words, answer) for words, answer, _ in commands)] for _ in range(rounds)]
    cells = []
    for index, (_, _, goal) in enumerate(commands, 1):
        ratio = statistics.median(each[index] / each[0] for each in times)
        cells.append(f"{ratio:.2f} (goal {goal})")
    row(name, f"{statistics.median(each[0] for each in times):.1f}", *cells, *[""] * (2 - len(cells)))


def run_and_fix(arguments, goals):
    answers = {"run": "error[step-before-backward]", "fix": "repair[exact]"}
    return [([*GRAPHCHECK, name, *arguments], answers[name], goal) for name, goal in zip(answers, goals, strict=True)]


def tiny(rounds):
    buggy, twin = (OVERWRITE / f"vaegan_decoder_then_encoder{end}" for end in (".py", ".fixed.py"))
    plain = [sys.executable, twin]  # also for the late script, whose own plain run would take all its steps
    measure("a tiny VAE-GAN", plain, run_and_fix([buggy], (1.4, 2.5)), rounds)
    late = [*GRAPHCHECK, "run", LATE / "autoencoder_with_late_critic.fixed.py"]
    measure("a tiny script with a later phase", plain, [(late, "and 1 later phase", 1.8)], rounds)


def full_size(batch):
    correct = HERE / "vaegan_64.py"
    with tempfile.TemporaryDirectory() as folder:
        buggy = Path(folder, "train.py")
        buggy.write_text(
            correct.read_text().replace(LATE_STEP, "").replace(SECOND_BACKWARD, LATE_STEP + SECOND_BACKWARD)
        )
        commands = run_and_fix([buggy, "1000", str(batch)], (2.1, 4.5))
        measure("a VAE-GAN for 64 by 64 images", [sys.executable, correct, "6", str(batch)], commands, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch", type=int, default=64, help="of the large model; 0 leaves it out")
    options = parser.parse_args()
    row("script", "plain, s", "`run`", "`fix`")
    row(*["---"] * 4)
    tiny(options.rounds)
    if options.batch:
        full_size(options.batch)
