from __future__ import annotations

from collections.abc import Iterator

from graphcheck import phrases
from graphcheck.analysis import Analysis
from graphcheck.analysis.ledger import Ledger, Mix
from graphcheck.findings import Finding, Fix, Severity
from graphcheck.rules._rule import BACKWARD, STEP, Rule, labels, tensors
from graphcheck.trace import Backward, Leaves, Optimizer


def check(analysis: Analysis) -> Iterator[Finding]:
    reported = set()
    for counted in analysis.ledger.mixes.values():
        mix = counted.first
        key = mix.step.optimizer.name, mix.guest.site
        if key not in reported and (finding := _judge(analysis.ledger, mix, counted.count)):
            reported.add(key)
            yield finding


def _judge(ledger: Ledger, mix: Mix, count: int) -> Finding | None:
    victim = mix.step.optimizer
    for owner in ledger.appliers(mix.guest.site):
        theirs, ours = owner.parameters - victim.parameters, mix.leaves - owner.parameters
        if not (_lies_behind(theirs, ours, mix.guest) or _lies_behind(ours, theirs, mix.host)):
            continue
        steps = [step for step in mix.guest_applied if step.optimizer is owner and step.clock < mix.host.clock]
        if steps and not any(step.optimizer is owner for step in mix.host_applied):
            return _finding(mix, count, "error", ours, owner)
        if owner not in ledger.appliers(mix.host.site):
            return _finding(mix, count, "warning", ours, owner)
    if mix.read_inputs:
        return _finding(mix, count, "warning", mix.leaves, None)
    return None


def _lies_behind(earlier: Leaves, later: Leaves, backward: Backward) -> bool:
    return any(layer.uses & later and layer.follows(earlier) for layer in backward.layers)


def _finding(mix: Mix, count: int, severity: Severity, leaves: Leaves, owner: Optimizer | None) -> Finding:
    guest, host, victim = mix.guest, mix.host, mix.step.optimizer
    loss, networks = phrases.loss(guest.site), phrases.networks(leaves)
    if owner:
        purpose = f"is for {owner.name}"
        fixes = [
            Fix("inputs", f"keep {loss} to its own parameters: pass {phrases.inputs_argument(owner.parameters, guest)}")
        ]
    else:
        purpose = "is for the gradient of an input"
        fixes = [Fix("inputs", f"take that gradient with torch.autograd.grad({loss}, ...), which fills no .grad")]
    if guest.clock < host.clock:
        fixes.append(Fix("clear", f"call {victim.name}.zero_grad() just before {phrases.backward(host.site)}"))
    intended = f"this is right as it is only if {loss} is meant to train {networks} too"
    return Finding(
        rule=RULE.name,
        severity=severity,
        message=f"the gradient of {loss} leaks into {networks}, and {victim.name}.step() applies it",
        blame=guest.site.span,
        use=mix.step.site.span,
        count=count,
        optimizer=victim.name,
        tensors=tensors(leaves),
        fixes=tuple(fixes),
        labels=(
            *labels(
                guest.site,
                f"1. {purpose}, but also adds to the gradient of {networks}",
                primary=True,
                calls=BACKWARD,
                apart_from=host.site,
            ),
            *labels(
                host.site,
                f"2. gives the gradient that {victim.name} is meant to apply",
                calls=BACKWARD,
                apart_from=guest.site,
            ),
            *labels(mix.step.site, "3. applies the sum of both", calls=STEP),
        ),
        notes=(intended,) if severity == "warning" else (),
        leaves=leaves,
        sites=(guest.site, mix.step.site),
    )


RULE = Rule(
    name="gradient-leak",
    check=check,
    summary="A step applies gradient from a loss that is meant for another network.",
    severity="error when the other optimizer has already stepped on that loss; otherwise warning",
    about_flow=True,
    why="""
        `backward()` adds to the `.grad` of every parameter behind the loss, whichever optimizer it belongs to. A
        generator's loss therefore fills the discriminator's gradient too. Unless that is cleared in time, the
        discriminator's step applies it, and is trained to be fooled. Nothing raises.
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
        It judges by the structure of the graph, so a loss whose weight is still zero counts. Two losses that are
        meant to add up in one of two optimizers give the same events as a leak, and get the warning.
    """,
)
