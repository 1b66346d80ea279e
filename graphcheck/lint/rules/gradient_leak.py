from __future__ import annotations

from collections.abc import Iterator

from graphcheck.base.events import Backward, Leaves, Optimizer
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.analysis.grad_history import GradHistory, Leak, MixedGradient
from graphcheck.lint.findings import Finding, Fix, Severity
from graphcheck.lint.rules._rule import BACKWARD, STEP, Rule, finding, labels


def check(analysis: Analysis) -> Iterator[Finding]:
    reported = set()
    for counted in analysis.grad_history.mixes.values():
        mix = counted.first
        key = mix.step.optimizer.name, mix.foreign.site
        if key not in reported and (found := _judge(analysis.grad_history, mix, counted.count)):
            reported.add(key)
            yield found


def _judge(grad_history: GradHistory, mix: MixedGradient, count: int) -> Finding | None:
    optimizer = mix.step.optimizer
    for owner in grad_history.appliers(mix.foreign.site):
        theirs = owner.parameters - optimizer.parameters
        ours = mix.leaves - owner.parameters
        if not (_lies_behind(theirs, ours, mix.foreign) or _lies_behind(ours, theirs, mix.intended)):
            continue
        if _is_cycle(mix, ours, theirs):
            return _finding(mix, count, "note", ours, owner)
        steps = [step for step in mix.foreign_applied if step.optimizer is owner and step.clock < mix.intended.clock]
        if steps and not any(step.optimizer is owner for step in mix.intended_applied):
            return _finding(mix, count, "error", ours, owner)
        if owner not in grad_history.appliers(mix.intended.site):
            return _finding(mix, count, "warning", ours, owner)
    if mix.read_inputs:
        return _finding(mix, count, "warning", mix.leaves, None)
    return None


def _is_cycle(mix: MixedGradient, ours: Leaves, theirs: Leaves) -> bool:
    """The two losses pass the two networks in opposite orders, as for an encoder and a decoder. A GAN's never do."""
    one_way = _lies_behind(theirs, ours, mix.foreign) and not _lies_behind(ours, theirs, mix.foreign)
    return one_way and _lies_behind(ours, theirs, mix.intended)


def _lies_behind(earlier: Leaves, later: Leaves, backward: Backward) -> bool:
    return any(layer.uses & later and layer.follows(earlier) for layer in backward.layers)


def _finding(mix: MixedGradient, count: int, severity: Severity, leaves: Leaves, owner: Optimizer | None) -> Finding:
    foreign = mix.foreign
    intended = mix.intended
    optimizer = mix.step.optimizer
    loss = phrases.loss(foreign.site)
    networks = phrases.networks(leaves)
    if owner:
        purpose = f"is for {owner.name}"
        fixes = [
            Fix(
                "inputs",
                f"keep {loss} to its own parameters: pass {phrases.inputs_argument(owner.parameters, foreign)}",
            )
        ]
    else:
        purpose = "is for the gradient of an input"
        fixes = [Fix("inputs", f"take that gradient with torch.autograd.grad({loss}, ...), which fills no .grad")]
    if foreign.clock < intended.clock:
        fixes.append(Fix("clear", f"call {optimizer.name}.zero_grad() just before {phrases.backward(intended.site)}"))
    if severity == "note":
        fixes = [Fix(fix.kind, f"if it is not, {fix.summary}") for fix in fixes[:1]]
    verb = "also goes into" if severity == "note" else "leaks into"
    caveat = f"this is correct only if {loss} is meant to train {networks} too"
    return finding(
        RULE,
        severity,
        f"the gradient of {loss} {verb} {networks}, and {optimizer.name}.step() applies it",
        foreign.site,
        mix.step.site,
        leaves,
        count=count,
        optimizer=optimizer.name,
        fixes=tuple(fixes),
        labels=(
            *labels(
                foreign.site,
                f"{purpose}, but also adds to the gradient of {networks}",
                number=1,
                primary=True,
                calls=BACKWARD,
                apart_from=intended.site,
            ),
            *labels(
                intended.site,
                f"gives the gradient that {optimizer.name} is meant to apply",
                number=2,
                calls=BACKWARD,
                apart_from=foreign.site,
            ),
            *labels(mix.step.site, "applies the sum of both", number=3, calls=STEP),
        ),
        notes=(caveat,),
        subject=Leak(mix, owner),
    )


RULE = Rule(
    name="gradient-leak",
    check=check,
    summary="A step applies gradient from a loss that is meant for another network.",
    severity="error",
    severity_when=" when the other optimizer has already stepped on that loss; otherwise warning; note for a cycle",
    about_flow=True,
    why="""
        `backward()` adds to the `.grad` of every parameter behind the loss, whichever optimizer it belongs to. So a
        generator's loss also fills the discriminator's gradient. Unless you clear that in time, the discriminator's
        step applies it, and the discriminator learns to be fooled. Nothing raises.
    """,
    bad="""
        gen, critic = nn.Linear(2, 4), nn.Linear(4, 1)
        gen_opt = torch.optim.SGD(gen.parameters(), lr=0.1)
        critic_opt = torch.optim.SGD(critic.parameters(), lr=0.1)

        fake = gen(torch.randn(8, 2))
        (-critic(fake).mean()).backward()
        gen_opt.step()
        (critic(fake.detach()) - critic(torch.randn(8, 4))).mean().backward()
        critic_opt.step()
    """,
    good="""
        gen, critic = nn.Linear(2, 4), nn.Linear(4, 1)
        gen_opt = torch.optim.SGD(gen.parameters(), lr=0.1)
        critic_opt = torch.optim.SGD(critic.parameters(), lr=0.1)

        fake = gen(torch.randn(8, 2))
        (-critic(fake).mean()).backward(inputs=list(gen.parameters()))
        gen_opt.step()
        (critic(fake.detach()) - critic(torch.randn(8, 4))).mean().backward()
        critic_opt.step()
    """,
    limits="""
        It looks at the graph and not at the values, so a loss whose weight is still zero counts too. If you mean two
        losses to add up in one of two optimizers, that looks just like a leak, and gets the warning. If the two losses
        pass through the networks in opposite orders, as in BicycleGAN, the first is most likely meant to train both.
    """,
)
