"""What graphcheck costs, as ratios to plain PyTorch. The variants take turns, so that noise hits them alike."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import patterns
from graphcheck import rules

HERE = Path(__file__).parent
FORUM = HERE.parent / "fixtures/forum"
LATE = HERE.parent / "fixtures/late"
GRAPHCHECK = [sys.executable, "-m", "graphcheck"]
WATCHED = [*GRAPHCHECK, "run", "--to-end", HERE / "workloads.py"]
VARIANTS = {
    "plain": [sys.executable, HERE / "workloads.py"],
    "graphcheck": WATCHED,
    "NaN locating": [*WATCHED[:-1], "--select", ",".join(rules.all_rules()), WATCHED[-1]],
    "anomaly mode": [sys.executable, HERE / "workloads.py", "--anomaly"],
}
LOOPS = {
    "mlp": ["mlp", "--steps", "1000"],
    "gru": ["gru", "--steps", "60"],
    "gru, 10 times the graph": ["gru", "--size", "500", "--steps", "10"],
    "convgan": ["convgan", "--steps", "40"],
    "transformer": ["transformer", "--steps", "20"],
}


def measure(variant, arguments):
    """CPU seconds for a step, and the script's peak memory in MB."""
    done = subprocess.run([*VARIANTS[variant], *arguments], capture_output=True, text=True, check=True)
    return tuple(map(float, done.stdout.split()))


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def per_step(rounds, device):
    others = list(VARIANTS)[1:]
    row("loop", "plain, ms a step", *others, "peak memory")
    row(*["---"] * 6)
    for name, arguments in LOOPS.items():
        turns = [
            {variant: measure(variant, [*arguments, "--device", device]) for variant in VARIANTS} for _ in range(rounds)
        ]
        # Other load only ever slows a run down, so each variant's best turn is the truest.
        plain, *best = (min(turn[variant][0] for turn in turns) for variant in VARIANTS)
        ratios = [seconds / plain for seconds in best]
        memory = statistics.median(turn["graphcheck"][1] / turn["plain"][1] for turn in turns)
        row(name, f"{plain * 1000:.2f}", *(f"{ratio:.2f}" for ratio in (*ratios, memory)))


def growth(rounds):
    """The script's own CPU seconds under `graphcheck run`, in the best of its turns."""
    print()
    row("pattern", "size", "seconds", "at 10 times the size", "ratio")
    row(*["---"] * 5)
    for pattern, size in patterns.SIZES.items():
        command = [*GRAPHCHECK, "run", "--no-jump", patterns.__file__, pattern.__name__]
        runs = (
            [subprocess.run([*command, str(n)], capture_output=True) for n in (size, 10 * size)] for _ in range(rounds)
        )
        small, large = (min(float(run.stdout) for run in alike) for alike in zip(*runs, strict=True))
        row(pattern.__name__, str(size), f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}")


def large_model():
    (_, plain), (_, watched) = (measure(variant, ["large", "--steps", "3"]) for variant in ("plain", "graphcheck"))
    print(f"\nlarge: peak memory {watched / plain:.2f} times plain's {plain:.0f} MB")


def long_run(steps):
    """Peak MB of the script, of the parent, and of what lies on disk."""
    parent = disk = 0
    with tempfile.TemporaryDirectory() as scratch:
        command, environment = [*WATCHED, "mlp", "--steps", str(steps)], {**os.environ, "TMPDIR": scratch}
        with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as run:
            while run.poll() is None:
                with suppress(OSError, psutil.Error):
                    parent = max(parent, run.memory_info().rss)
                    disk = max(disk, sum(path.stat().st_size for path in Path(scratch).rglob("*") if path.is_file()))
                time.sleep(0.2)
            return float(run.stdout.read().split()[1]), parent / 2**20, disk / 2**20


def wall_seconds(command):
    start = time.perf_counter()
    subprocess.run(command, capture_output=True)
    return time.perf_counter() - start


def start_up(rounds):
    watched = [*GRAPHCHECK, "run", FORUM / "vaegan_decoder_then_encoder.py"]
    plain = [sys.executable, FORUM / "vaegan_decoder_then_encoder.fixed.py"]
    ratio = statistics.median(wall_seconds(watched) / wall_seconds(plain) for _ in range(2 * rounds + 1))
    print(f"run on the VAE-GAN, start to report: {ratio:.2f} times python on its repaired twin")
    for arguments in (["--help"], ["explain", "freed-graph"]):
        seconds = statistics.median(wall_seconds([*GRAPHCHECK, *arguments]) for _ in range(5))
        print(f"graphcheck {arguments[0]}: {seconds:.2f} s")


def later_phases(rounds):
    """The default over --no-jump, from start to report."""
    for script in (FORUM / "vaegan_decoder_then_encoder.fixed.py", *sorted(LATE.glob("*.fixed.py"))):
        commands = [*GRAPHCHECK, "run", script], [*GRAPHCHECK, "run", "--no-jump", script]
        ratio = statistics.median(wall_seconds(commands[0]) / wall_seconds(commands[1]) for _ in range(rounds))
        print(f"{script.name}: {ratio:.2f} times --no-jump")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu", help="on any other, only the cost of a step is measured")
    options = parser.parse_args()
    per_step(rounds := options.rounds, options.device)
    if options.device != "cpu":
        sys.exit()
    growth(rounds)
    large_model()
    for steps in (2_000, 20_000):
        print("{:,} steps: script {:.1f} MB, parent {:.1f} MB, on disk {:.3f} MB".format(steps, *long_run(steps)))
    start_up(rounds)
    later_phases(rounds)
