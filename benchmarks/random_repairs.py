"""Runs `graphcheck fix` on random multi-optimizer programs, and judges each repair without the verifier.

    python benchmarks/random_repairs.py [COUNT [FIRST_SEED]]

The oracle keeps every gradient whole and runs in this process. It shares no code with graphcheck.
"""

from __future__ import annotations

import json
import random
import subprocess
import sys
import tempfile
import textwrap
import warnings
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

HEAD = """\
import torch
from torch import nn

torch.manual_seed({seed})


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4, bias=False)
        self.norm = {norm}
        self.outer = nn.Linear(4, 4)

    def forward(self, x):
        h = torch.tanh(self.norm(self.inner(x)))
{write}        return self.outer(h)


def descend(optimizer, loss, retain):
    optimizer.zero_grad()
    loss.backward(retain_graph=retain)
    optimizer.step()


"""
WRITES = ["h += x", "h *= 0.5", "h.mul_(2)", "h[:, 0] = 0", "h = nn.functional.dropout(h, 0.2, inplace=True)"]
OPTIMIZERS = ["SGD({}, lr=0.1)", "SGD({}, lr=0.1, momentum=0.9)", "Adam({}, lr=0.02)", "Adam({}, lr=0.02, fused=True)"]


def program(seed: int) -> str:
    """Networks that feed one another, each with a loss and an optimizer. Most, but not all, have a conflict."""
    draw = random.Random(seed)

    def sometimes(chance: float) -> bool:
        return draw.random() < chance

    nets = "abcd"[: draw.choice([2, 2, 3, 3, 4])]
    style = draw.choice(["inline"] * 6 + ["helper", "loop"])
    scales = style == "inline" and sometimes(0.2)
    setup = [f"net_{net} = Block()" for net in nets]
    for net in nets:
        shares = net != "a" and sometimes(0.15)
        parameters = f"[*net_a.parameters(), *net_{net}.parameters()]" if shares else f"net_{net}.parameters()"
        setup.append(f"opt_{net} = torch.optim.{draw.choice(OPTIMIZERS).format(parameters)}")
    setup += ['scaler = torch.amp.GradScaler("cpu", init_scale=64.0)'] * scales

    body = ["x = torch.randn(6, 4)", "out_a = net_a(x)"]
    body += [f"out_{net} = net_{net}(out_{draw.choice(nets[:index])})" for index, net in enumerate(nets) if index]
    order = draw.sample(nets, len(nets))
    clearing = draw.choice(["before"] * 4 + ["top", "after"])
    updates, pairs = [f"opt_{net}.zero_grad()" for net in nets] if clearing == "top" and style == "inline" else [], []
    for net in order:
        terms = {net, *draw.sample(nets, draw.randint(0, 2))}
        loss = " + ".join(f"(out_{term} - {draw.randint(1, 9) / 10}).square().mean()" for term in sorted(terms))
        if style == "inline" and sometimes(0.15):
            loss += f" + net_{draw.choice(nets)}(out_{net}).abs().mean()"
        is_late = style != "loop" and sometimes(0.4)
        (updates if is_late else body).append(f"loss_{net} = {loss}")
        retains = net != order[-1]
        if style == "loop":
            pairs.append(f"(opt_{net}, loss_{net})")
            continue
        if style == "helper":
            updates.append(f"descend(opt_{net}, loss_{net}, {retains})")
            continue
        root = f"scaler.scale(loss_{net})" if scales else f"loss_{net}"
        lines = [f"opt_{net}.zero_grad()"] * (clearing == "before")
        lines.append(f"{root}.backward({'retain_graph=True' * retains})")
        if sometimes(0.3):
            lines += [f"scaler.unscale_(opt_{net})"] * scales
            lines.append(f"nn.utils.clip_grad_norm_(net_{net}.parameters(), 0.5)")
        lines.append(f"scaler.step(opt_{net})" if scales else f"opt_{net}.step()")
        if sometimes(0.25):
            setup.append(f"schedule_{net} = torch.optim.lr_scheduler.StepLR(opt_{net}, 2, 0.5)")
            lines.append(f"schedule_{net}.step()")
        lines += [f"opt_{net}.zero_grad()"] * (clearing == "after")
        if sometimes(0.15) and not scales:
            lines = ["if step % 2 == 0:", *(f"    {line}" for line in lines)]
        updates += [*lines, ""]
    if pairs:
        updates = [f"for optimizer, loss in ({', '.join(pairs)}):", "    optimizer.zero_grad()"]
        updates += ["    loss.backward(retain_graph=True)", "    optimizer.step()"]
    updates += ["scaler.update()"] * scales

    text = "\n".join([*setup, "for step in range(4):", textwrap.indent("\n".join([*body, "", *updates]), "    ")])
    if sometimes(0.5):
        text = f"def main():\n{textwrap.indent(text.rstrip(), '    ')}\n\n\nmain()"
    norm = draw.choice(["nn.Identity()", "nn.LayerNorm(4)", "nn.BatchNorm1d(4)"])
    write = f"        {draw.choice(WRITES)}\n" * sometimes(0.2)
    return HEAD.format(seed=seed, norm=norm, write=write) + text.rstrip() + "\n"


def gradients(source: str, *, copying: bool, still: bool = False) -> dict[int, list[torch.Tensor]]:
    """What each step received, for each optimizer in order of construction."""
    steps: dict[torch.optim.Optimizer, list[torch.Tensor]] = {}
    construct = torch.optim.Optimizer.__init__

    def note_optimizer(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        construct(optimizer, *args, **kwargs)
        steps[optimizer] = []

    def note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        steps[optimizer].append(
            torch.cat([(p * 0 if p.grad is None else p.grad).detach().flatten() for p in parameters])
        )
        for group in optimizer.param_groups if still else ():
            group["lr"] = 0.0

    with ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.callback(setattr, torch.optim.Optimizer, "__init__", construct)
        torch.optim.Optimizer.__init__ = note_optimizer
        undo.enter_context(register_optimizer_step_pre_hook(note_step))
        if copying:
            undo.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), torch.clone))
        # Dropout is the only draw that a repair can repeat.
        exec(source.replace("dropout(h, 0.2", "dropout(h, 1e-9") if still else source, {"__name__": "__main__"})
    return dict(enumerate(steps.values()))


def agree(expected: dict[int, list[torch.Tensor]], actual: dict[int, list[torch.Tensor]]) -> bool:
    if [len(steps) for steps in expected.values()] != [len(steps) for steps in actual.values()]:
        return False
    pairs = (pair for number in expected for pair in zip(expected[number], actual[number], strict=True))
    return all((one - other).norm() <= 1e-4 * one.norm() for one, other in pairs)


def is_right(original: str, repaired: str, verdict: str) -> bool:
    try:
        plain = gradients(repaired, copying=False)
    except Exception:
        return False
    if verdict == "exact":
        return agree(gradients(original, copying=True), plain)
    before, after = (gradients(without_draws(s), copying=True, still=True) for s in (original, repaired))
    return agree(gradients(repaired, copying=True), plain) and agree(before, after)


def without_draws(source: str) -> str:
    return source.replace("x = torch.randn(6, 4)", "torch.manual_seed(step); x = torch.randn(6, 4)")


def has_conflict(source: str) -> bool:
    try:
        return not agree(gradients(source, copying=True), gradients(source, copying=False))
    except RuntimeError as error:
        return "modified by an inplace operation" in str(error)


def outcome(source: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        script, report = Path(folder, "train.py"), Path(folder, "report.json")
        script.write_text(source)
        command = [sys.executable, "-m", "graphcheck", "fix", "--apply", "--allow-changed", "--json", report, script]
        subprocess.run(command, capture_output=True, check=False)
        verdict, repaired = json.loads(report.read_text())["repair"]["verdict"], script.read_text()
    if verdict == "none":
        return "none" if repaired == source else "wrong"
    if not is_right(source, repaired, verdict):
        return "wrong"
    return "snapshot" if "allow_mutation" in repaired else verdict


def main(count: int = 40, seed: int = 0) -> int:
    outcomes: Counter[str] = Counter()
    while outcomes.total() < count:
        if has_conflict(source := program(seed)):
            outcomes[result := outcome(source)] += 1
            print(f"seed {seed}: {result}", flush=True)
        seed += 1
    print(dict(outcomes))
    return int(bool(outcomes["wrong"]) or outcomes["none"] > 0.2 * count)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
