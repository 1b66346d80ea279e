"""What a watched step costs, over a plain one. The variants take turns in one process, so that drift cancels out."""

import argparse
import math
import random
import statistics
import time
from contextlib import contextmanager, nullcontext

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from benchmarks.cost import row
from benchmarks.workloads import WORKLOADS
from graphcheck.agent.check import Check
from graphcheck.agent.cpu_fallback import remapping

LOOPS = {"mlp": (0, 100), "gru": (50, 20), "convgan": (0, 12), "transformer": (0, 8)}  # the size, and steps in a turn
GOALS = {"mlp": 2.0, "gru": 2.0, "convgan": 1.15, "transformer": 1.15}  # for graphcheck over plain, on a CPU
FIRST_STEPS = 6  # in these a watch reads every op, so it gets as many more to have the same number of chances


class EmptyMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@contextmanager
def floor():
    """Hooks that only detach, as they must, and a mode that does nothing. Like graphcheck's, it pauses in a step."""
    mode = EmptyMode()
    with (
        mode,
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor),
        register_optimizer_step_pre_hook(lambda *_: mode.__exit__(None, None, None)),
        register_optimizer_step_post_hook(lambda *_: mode.__enter__()),
    ):
        yield


@contextmanager
def watched(is_short=False):
    """As in `graphcheck run --to-end`; or in a short run, which looks for NaN in the result of every op."""
    check = Check()
    with check.recording(strict=False, locates_non_finite=True, is_short=is_short, rewrite=remapping.remap):
        yield
    result = check.result()
    assert result.backwards and not result.status, [finding.message for finding in result.findings]


VARIANTS = {
    "plain": nullcontext,
    "floor": floor,
    "graphcheck": watched,
    "reading every op": lambda: watched(is_short=True),
    "anomaly mode": lambda: torch.autograd.set_detect_anomaly(True),
}


def device_clock():
    torch.cuda.synchronize()
    return time.perf_counter()


def fastest_step(variant, step, steps, clock):
    """Whatever else the machine does can only add to a time, and on a shared core it often doubles it."""
    times = []
    with VARIANTS[variant]():
        for _ in range(steps + FIRST_STEPS * (variant == "graphcheck")):
            start = clock()
            step()
            times.append(clock() - start)
    return min(times)


def series(variants, rounds, *turn):
    """The fastest step of each variant, over several rounds in random order."""
    best = dict.fromkeys(variants, math.inf)
    for _ in range(rounds):
        for variant in random.sample(variants, len(variants)):
            best[variant] = min(best[variant], fastest_step(variant, *turn))
    return best


def with_range(ratios):
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--loop", action="append", choices=LOOPS)
    options = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    clock = time.perf_counter
    if options.device != "cpu":
        torch.set_default_device(options.device)
        clock = device_clock
    others = list(VARIANTS)[1:]
    row("loop", "plain, ms a step", *others, "goal", "graphcheck over the floor")
    row(*["---"] * (4 + len(others)))
    for name in options.loop or LOOPS:
        size, steps = LOOPS[name]
        step = WORKLOADS[name](size)
        results = [series(list(VARIANTS), options.rounds, step, steps, clock) for _ in range(options.series)]
        plain = statistics.median(best["plain"] for best in results)
        ratios = ([best[variant] / best["plain"] for best in results] for variant in others)
        is_met = statistics.median(best["graphcheck"] / best["plain"] for best in results) <= GOALS[name]
        goal = f"{GOALS[name]:.2f}, {'met' if is_met else 'missed'}"
        distance = with_range([best["graphcheck"] / best["floor"] for best in results])
        row(name, f"{plain * 1000:.2f}", *map(with_range, ratios), goal, distance)
