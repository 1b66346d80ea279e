from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphcheck.base.events import AllReduce, Site
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.analysis.divergence import Cause, Divergence, difference_of
from graphcheck.lint.analysis.ranks import Ranks
from graphcheck.lint.analysis.replicas import LocalStep
from graphcheck.lint.findings import Finding, Fix, Severity
from graphcheck.lint.rules import _ranks
from graphcheck.lint.rules._rule import BACKWARD, STEP, Rule, finding, labels, parted
from graphcheck.source import files
from graphcheck.source.project import last_name

_NEVER_AVERAGED = "never averaged"
_AVERAGING = re.compile("reduce|broadcast|gather|average|^i?(send|recv)$")
# What the forward did, and the way out.
_WORDS = {
    "bypassed": (
        "runs the module without its DDP wrapper",
        Fix("call-wrapper", "call the wrapper itself, not its .module or a method of that"),
    ),
    "no_sync": (
        "runs under no_sync()",
        Fix("sync-last", "run the forward and the backward of the last micro-batch outside no_sync()"),
    ),
    "spent": (
        "DDP averages only one backward after this forward, and an earlier one has run",
        Fix("one-backward", "add the losses up and call backward once, or let each backward follow its own forward"),
    ),
}


def check(analysis: Analysis) -> Iterator[Finding]:
    replicas = analysis.replicas
    for counted in () if replicas.has_own_all_reduce else replicas.local_steps.values():
        may_be_local_sgd = (
            counted.first.all_reduce.outcome == "no_sync" and not counted.first.leaves & replicas.ever_averaged
        )
        found = _finding(counted.first, counted.count, "note" if may_be_local_sgd else "error")
        if may_be_local_sgd and not _may_average_later(analysis):
            found = replace(found, subject=_NEVER_AVERAGED)
        yield found


def _may_average_later(analysis: Analysis) -> bool:
    """Whether the source has a call that could bring the weights together, and that has not run yet."""
    loaded = analysis.pending_steps.run_facts().loaded_files
    calls = [(file, node) for file in loaded for node in ast.walk(files.tree(file)) if isinstance(node, ast.Call)]
    if not any(_turns_sync_off(node) for file in loaded for node in ast.walk(files.tree(file))):
        return True  # a library does, as Accelerate's LocalSGD, which also averages
    spans = (files.span_of(call, file) for file, call in calls if _AVERAGING.search(last_name(call.func)))
    return any(span not in analysis.replicas.collective_lines for span in spans)


def _turns_sync_off(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr in ("no_sync", "require_backward_grad_sync")


def compare(ranks: Ranks, found: Sequence[Finding]) -> Iterator[Finding]:
    """The weights show what one rank cannot tell."""
    for note in found:
        if note.subject == _NEVER_AVERAGED and (evidence := _after_first_step(ranks)):
            yield replace(note, severity="error", notes=(evidence, "no line of the script averages the weights later"))
    lost = [
        each for each in ranks.divergences if each.cause is Cause.NOT_AVERAGED and each.replica.averaged_by == "DDP"
    ]
    if lost and not found:
        yield _lost_hooks(lost)


def _after_first_step(ranks: Ranks) -> str | None:
    for copies in ranks.copies():
        (first, one), (second, other), *_ = copies.items()
        steps = [
            [each for each in log.rounds[0].changes if each.kind == "step"] for log in (one, other) if 0 in log.rounds
        ]
        if len(steps) == 2 and (pairs := list(zip(*steps, strict=False))):
            leaf = one.replica.leaf
            if difference := difference_of(leaf.shape, *(each.result for each in pairs[-1])):
                return _ranks.evidence(phrases.leaf(leaf), (first, second), difference)
    return None


def _lost_hooks(lost: list[Divergence]) -> Finding:
    first = lost[0]
    wrapped = first.replica.site
    converted = first.changes[0] and first.changes[0].site
    leaves = {each.replica.leaf for each in lost}
    marks = labels(wrapped, "puts its hooks on the parameters as they are here", number=1, primary=not converted)
    if converted:
        marks += labels(converted, "converts them, which drops those hooks", number=2, primary=True)
    return finding(
        RULE,
        "error",
        f"DDP no longer averages the gradient of {phrases.networks(leaves)}, so the ranks' copies drift apart",
        converted or wrapped,
        None,
        leaves,
        ranks=tuple(sorted({rank for each in lost for rank in each.ranks})),
        fixes=(Fix("wrap-last", "give the model its dtype and its device before DDP wraps it"),),
        labels=tuple(marks),
        notes=(_ranks.evidence(phrases.leaf(first.replica.leaf), first.ranks, first.difference),),
    )


def _call_of_module(forward: Site, all_reduce: AllReduce) -> Site:
    """From the frame that calls into the wrapped module, which may be in a helper."""
    functions = ((frame.file, files.function_at(frame)) for frame in forward.frames)
    inside = [index for index, (file, each) in enumerate(functions) if each and (file, each.name) in all_reduce.methods]
    outside = forward.frames[inside[-1] + 1 :] if inside else forward.frames
    return Site(outside) if outside else parted(forward, all_reduce.backward.site)


def _finding(local: LocalStep, count: int, severity: Severity) -> Finding:
    all_reduce, step, leaves = local
    backward = all_reduce.backward
    effect, fix = _WORDS[all_reduce.outcome]
    forward = next((layer.site for layer in reversed(backward.layers) if layer.site and layer.uses & leaves), None)
    blame = _call_of_module(forward, all_reduce) if forward else backward.site
    networks = phrases.networks(leaves)
    return finding(
        RULE,
        severity,
        f"{step.optimizer.name}.step() applies gradient that DDP has not averaged, so the ranks' "
        f"copies of {networks} drift apart",
        blame,
        backward.site,
        leaves,
        count=count,
        takes_effect_at=parted(forward, backward.site).span if forward else None,
        optimizer=step.optimizer.name,
        fixes=(fix,),
        labels=(
            *labels(blame, effect, number=1, primary=True),
            *labels(backward.site, "computes a gradient that stays on this rank", number=2, calls=BACKWARD),
            *labels(step.site, "applies it", number=3, calls=STEP),
        ),
        notes=("this is correct only if the weights are averaged later, as in local SGD",),
    )


RULE = Rule(
    name="unsynced-gradient",
    check=check,
    compare=compare,
    summary="Under DDP, a step applies gradient that the ranks have not averaged.",
    severity="error",
    severity_when="; note when every backward runs under `no_sync()`, and the weights may yet be averaged",
    is_provisional=True,
    why="""
        DDP averages gradients only if the forward went through the wrapper. It does not after `model.module(x)`, after
        a custom method, or if the last micro-batch runs under `no_sync()`. Each rank then trains its own model, and the
        one that you save has seen only its share of the data. One rank is enough to find this.

        A `.to()` or `.half()` after the wrapping also stops the averaging, as it drops DDP's hooks. Finding that takes
        two ranks.
    """,
    bad="""
        import torch.distributed as dist

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model.module(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    """,
    good="""
        import torch.distributed as dist

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    """,
    limits="""
        It is not reported if your code runs its own collective on gradients, or on a tensor of the size of a weight. It
        needs torch 2.7 or later.
    """,
)
