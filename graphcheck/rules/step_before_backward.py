from __future__ import annotations

from collections.abc import Iterator

from graphcheck import phrases
from graphcheck.analysis import Analysis
from graphcheck.findings import Finding, Fix
from graphcheck.rules._conflicts import Case, cases
from graphcheck.rules._rule import Rule
from graphcheck.torch_api.messages import VERSION_ERROR
from graphcheck.trace import Backward, Leaves, Step


def check(analysis: Analysis) -> Iterator[Finding]:
    for case in cases(analysis, lambda conflict: conflict.holding == "saved" and bool(conflict.write.optimizer)):
        notes, fixes = advise(case)
        yield case.overwrite(
            RULE.name, f"{case.writing} overwrites weights that {case.needing} still needs", notes, fixes
        )


def advise(case: Case) -> tuple[list[str], list[Fix]]:
    conflict, backward, optimizer = case.conflicts[0], case.backward, case.write.optimizer
    assert optimizer is not None
    loss, stepped = phrases.loss(backward.site), phrases.networks(optimizer.parameters)
    forward = phrases.line(case.first.saved_at.parting_from(case.write.site), case.write.site.span)
    redo = Fix(
        "redo-forward", f"run the forward of {forward} again after {case.writing}, so that {loss} uses the new weights"
    )
    shared = case.wanted & optimizer.parameters & backward.reaches
    stale_paths: Leaves = frozenset().union(*(read.leads_to for c in case.conflicts for read in c.reads))
    inputs = phrases.inputs_argument(case.wanted, backward)

    if conflict.repeats and shared:
        if not backward.forwarded:
            return [f"the forward of {forward} runs once, but is used after every step"], [redo]
        return ["a clone does not help: it keeps the link to the old graph"], [
            Fix(
                "detach",
                f"detach what {forward} hands on to later iterations (each member, if it is a "
                "tuple), and drop retain_graph=True",
            )
        ]
    if (earlier := case.first.retained_by) and earlier.site.span in case.write.site.frames[1:]:
        return ["this step runs from a hook, inside the earlier backward"], [
            Fix(
                "reorder",
                "add the losses up and call backward once, or step after the last backward instead of in a hook",
            )
        ]
    if backward.accumulates and not stale_paths & case.wanted:
        return [f"the overwritten weights only matter for gradients that {loss} is not run for"], [
            Fix("inputs", f"keep {loss} to its own parameters: pass {inputs} to its backward")
        ]

    later = (*conflict.between, backward)
    uses_new_weights = any(c.forwarded & optimizer.parameters for c in later if isinstance(c, (Backward, Step)))
    if uses_new_weights:
        return [f"moving the step would also change the forward of {stepped} that now follows it"], [redo]
    if not backward.accumulates:
        return [], [Fix("reorder", f"move {case.writing} after {case.needing}"), redo]
    steps_again = any(isinstance(call, Step) and call.optimizer is optimizer for call in conflict.between)
    if shared or steps_again:
        early = (
            f"take the gradient of {loss} with torch.autograd.grad before {case.writing}, and assign "
            "it to .grad where its backward is now"
        )
        reason = f"both losses train {phrases.networks(shared)}" if shared else f"{optimizer.name} steps again first"
        trap = f"{reason}, so moving the step would mix two gradients, or lose one to zero_grad()"
        return [trap], [Fix("early-gradient", early), redo]
    confined = backward.inputs is not None
    notes = [] if confined else [f"moving the step alone would add the gradient of {loss} to {stepped}"]
    own = "" if confined else f", and keep {loss} to its own parameters with {inputs}"
    return notes, [Fix("reorder", f"move {case.writing} after the last backward that needs its weights{own}"), redo]


RULE = Rule(
    name="step-before-backward",
    check=check,
    summary="An optimizer's step changes weights that a later backward still needs.",
    severity="error",
    messages=(VERSION_ERROR,),
    why="""
        A forward saves its weights for the backward, without copying them, and `step()` then changes them in place.
        A backward that comes after the step would combine the old activations with the new weights, which is the
        gradient of nothing. PyTorch raises, unless the optimizer is fused or sharded: then the gradient is wrong in
        silence.

        Going back to PyTorch 1.4 makes the error go away only because its optimizers wrote through `.data`, past
        the check. The gradients were just as wrong. `.data`, `fused=True` and `save_on_cpu` hide it in the same way.

        Moving every step to the end is half a fix: each backward also adds to the gradients of the other networks,
        so confine it with `inputs=`. To take gradients now and apply them later, as TensorFlow code does, call
        `grads = torch.autograd.grad(loss, params, retain_graph=True)` for each loss before any step. Then, for each
        optimizer, set `p.grad = g` for its parameters and step.
    """,
    bad="""
        actor, critic = nn.Linear(4, 2), nn.Linear(2, 1)
        actor_opt = torch.optim.SGD(actor.parameters(), lr=0.1)
        critic_opt = torch.optim.SGD(critic.parameters(), lr=0.1)

        value = critic(actor(torch.randn(8, 4)))
        (value - 1).square().mean().backward(inputs=list(critic.parameters()), retain_graph=True)
        critic_opt.step()
        (-value.mean()).backward()
        actor_opt.step()
    """,
    good="""
        actor, critic = nn.Linear(4, 2), nn.Linear(2, 1)
        actor_opt = torch.optim.SGD(actor.parameters(), lr=0.1)
        critic_opt = torch.optim.SGD(critic.parameters(), lr=0.1)

        value = critic(actor(torch.randn(8, 4)))
        (value - 1).square().mean().backward(inputs=list(critic.parameters()), retain_graph=True)
        (-value.mean()).backward(inputs=list(actor.parameters()))
        critic_opt.step()
        actor_opt.step()
    """,
    limits="""
        Where PyTorch would raise, this is reported even if the step left the values as they were. An update
        written by hand, with no `torch.optim.Optimizer`, is reported as `inplace-overwrite`.
    """,
)
