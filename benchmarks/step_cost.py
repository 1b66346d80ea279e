"""What a watched step costs, over a plain one. The variants take turns in one process, so that drift cancels out."""

import argparse
import gc
import random
import statistics
import time
from contextlib import contextmanager, nullcontext

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from benchmarks.cost import row
from benchmarks.workloads import WORKLOADS
from graphcheck.check import Check
from graphcheck.runner import cpu_fallback

FIRST_STEPS = 9  # these look for names, walk the graph and take checksums, which later ones do not
LOOPS = {  # the workload, its size, and the steps that are timed in a turn
    "mlp": ("mlp", 0, 40),
    "gru": ("gru", 50, 10),
    "convgan": ("convgan", 0, 6),
    "transformer": ("transformer", 0, 4),
}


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
def watched(locates_non_finite=False):
    """As in `graphcheck run --to-end`."""
    check = Check()
    rewrite = cpu_fallback.MOVES, cpu_fallback.remap
    with check.recording(strict=False, locates_non_finite=locates_non_finite, rewrite=rewrite):
        yield
    result = check.result()
    assert result.backwards and not result.status, result


VARIANTS = {
    "plain": nullcontext,
    "floor": floor,
    "graphcheck": watched,
    "NaN locating": lambda: watched(locates_non_finite=True),
    "anomaly mode": lambda: torch.autograd.set_detect_anomaly(True),
}


def device_clock():
    torch.cuda.synchronize()
    return time.perf_counter()


def turn(variant, step, steps, clock):
    """The mean time of a step."""
    gc.collect()  # no variant pays for the garbage of another
    with VARIANTS[variant]():
        for _ in range(FIRST_STEPS):
            step()
        start = clock()
        for _ in range(steps):
            step()
        return (clock() - start) / steps


def with_quartiles(ratios):
    low, median, high = statistics.quantiles(ratios)
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--loop", action="append", choices=LOOPS)
    parser.add_argument("--variant", action="append", choices=list(VARIANTS)[1:])
    options = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    clock = time.process_time
    if options.device != "cpu":
        torch.set_default_device(options.device)
        clock = device_clock
    others = options.variant or list(VARIANTS)[1:]
    row("loop", "plain, ms a step", *others)
    row(*["---"] * (2 + len(others)))
    for name in options.loop or LOOPS:
        workload, size, steps = LOOPS[name]
        step = WORKLOADS[workload](size)
        orders = (random.sample(["plain", *others], len(others) + 1) for _ in range(options.rounds))
        rounds = [{variant: turn(variant, step, steps, clock) for variant in order} for order in orders]
        plain = statistics.median(times["plain"] for times in rounds)
        ratios = ([times[variant] / times["plain"] for times in rounds] for variant in others)
        row(name, f"{plain * 1000:.2f}", *map(with_quartiles, ratios))
