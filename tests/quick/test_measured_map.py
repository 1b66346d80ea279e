"""The measured map, held against `autograd.grad`; and the findings about gradients that are measured to be nothing."""

import json
import random

import pytest

from graphcheck.lint.gradient_map import GradientMap
from graphcheck.report import terminal
from tests.support import execute, observe_here

NETWORKS = """
    import json
    from torch.distributions import Normal
    from torch.utils.checkpoint import checkpoint

    class Reverse(torch.autograd.Function):
        calls = 0
        @staticmethod
        def forward(ctx, scale, x):
            ctx.scale = scale
            return x.clone()
        @staticmethod
        def backward(ctx, grad):
            Reverse.calls += 1
            scale = ctx.scale
            del ctx.scale
            return None, -scale * grad

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.cos())
            return x.sin()
        @staticmethod
        def backward(ctx, grad):
            (slope,) = ctx.saved_tensors
            slope.data.mul_(grad)
            return slope

    def halved(tensor):
        tensor.register_hook(lambda grad: log.append(1) or grad / 2)
        return tensor

    nets = nn.ModuleDict({name: nn.Linear(4, 4) for name in "abcd"})
    a, b, c, d = nets.values()
    block = nets["block"] = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh())
    optimizer = torch.optim.SGD(nets.parameters(), lr=0)
    x, log = torch.randn(6, 4), []
"""
LAYERS = [
    "{net}({0}).tanh()",
    "{0} * {net}({1})",
    "{0} + {net}({1}).detach()",
    "{0} + {net}({1}).round()",
    "torch.cat([{0}, {net}({1})])[:6]",
    "Normal({net}({0}), {1}.exp()).entropy()",
    "{0} * (lambda w: w / w.sum(1, keepdim=True))({net}({1}).exp()[:, :1])",
    "{0} * {net}({1})[:, :1].softmax(1)",
    "Reverse.apply(0.5, {net}({0}))",
    "Fused.apply({net}({0}))",
    "halved({net}({0}))",
    "checkpoint(block, {net}({0}), use_reentrant=False)",
    "checkpoint(block, {net}({0}), use_reentrant=True)",
]
TERMS = ["{0}.square().mean()", "F.mse_loss({0}, {1})", "{0}.sin().sum() + {1}.mean() - {0}.max()"]


def random_losses(seed):
    """A program that trains on random terms, and one that prints what autograd gives for each of them alone."""
    chance = random.Random(seed)
    values = ["h0"]
    lines = ["h0 = a(x)"]
    for number in range(1, 6):
        layer = chance.choice(LAYERS).format(*chance.choices(values, k=2), net=chance.choice("abcd"))
        lines.append(f"h{number} = {layer}")
        values.append(f"h{number}")
    factors = {f"term{number}": chance.choice([1, 0.1, -2]) for number in range(chance.randint(1, 3))}
    for name in factors:
        lines.append(
            f"{name} = {chance.choice(TERMS if len(factors) > 1 else TERMS[:2]).format(*chance.sample(values[1:], 2))}"
        )
    forward = "".join(f"\n        {line}" for line in lines)
    total = " + ".join(f"{factor} * {name}" for name, factor in factors.items())
    training = f"""{NETWORKS}
    for step in range(3):{forward}
        optimizer.zero_grad()
        ({total}).backward()
        optimizer.step()
    print([p.grad is not None and p.grad.tolist() for p in nets.parameters()], nets.state_dict(), Reverse.calls, log)
    """
    by_hand = f"""{NETWORKS}
    norms = {{}}
    for name, factor in {factors}.items():{forward}
        optimizer.zero_grad()
        (factor * globals()[name]).backward()
        for key, parameter in nets.named_parameters("nets"):
            if parameter.grad is not None and parameter.grad.norm() > 1e-5:
                norms[f"{{key}} {{name}}"] = parameter.grad.norm().item()
    print(json.dumps(norms))
    """
    return training, by_hand


@pytest.mark.parametrize("seed", range(40))
def test_the_map_of_random_losses_is_that_of_autograd_and_the_program_notices_nothing(project, seed):
    training, by_hand = random_losses(seed)
    path = project(training)
    expected = json.loads(execute(project(by_hand, "by_hand.py"))[0])

    seen = observe_here(path)

    assert (seen.printed, seen.error) == execute(path)
    found = GradientMap(seen.result.flow)
    norms = {}
    for name, terms in found.trained_by.items():
        key = name if name.startswith("nets.") else f"nets.{name}"
        norms |= {f"{key} {term.split()[-1]}": found.gradient_norms[name][term] for term in terms}
    # A bias before a batch norm has only noise, which is not told from a gradient.
    norms = {key: norm for key, norm in norms.items() if norm > 1e-5 or ".bias" not in key}
    assert norms == pytest.approx(expected, rel=1e-3)


TWO_TERMS = """
    from functools import partial
    from torch.utils import checkpoint
    trunk, head, aux = nets = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    optimizer = torch.optim.SGD(nets.parameters(), lr=0.1)
    for step, x in enumerate(torch.randn(5, 8, 4)):
        optimizer.zero_grad()
        {}
        main = head(h).square().mean()
        extra = {}
        (main + {} * extra).backward()
        optimizer.step()
    print(trunk.weight.tolist())
"""


def two_terms(project, trunk="h = trunk(x)", extra="aux(h).abs().mean()", factor="0.5", **options):
    path = project(TWO_TERMS.format(trunk, extra, factor))
    seen = observe_here(path, **options)
    assert (seen.printed, seen.error) == execute(path)
    return seen


def test_a_term_whose_weight_is_zero_at_first_is_measured_when_it_has_one(project):
    found = GradientMap(two_terms(project, factor="max(0, step - 3)").result.flow)

    assert list(found.gradient_norms["trunk.weight"]) == ["extra", "main"]


def test_layers_behind_two_that_start_at_zero_have_a_size(project):
    start = "step or [nn.init.zeros_(net.weight) for net in (head, aux)]\n        h = trunk(x)"

    found = GradientMap(two_terms(project, start).result.flow)

    assert min(found.gradient_norms["trunk.weight"].values()) > 0
    assert found.inferred == []


@pytest.mark.parametrize(
    ("trunk", "options", "reason"),
    [
        ("h = checkpoint.checkpoint(trunk, x, use_reentrant=False)", {"strict": True}, "its writes are real"),
        (
            "with torch.autograd.graph.saved_tensors_hooks(lambda t: [t], list.pop): h = trunk(x)",
            {},
            "only once",
        ),
    ],
)
def test_what_cannot_run_twice_is_inferred_and_the_map_says_why(project, trunk, options, reason):
    seen = two_terms(project, trunk, **options)

    assert GradientMap(seen.result.flow).inferred == ["extra", "main"]
    assert reason in terminal.plain(terminal.report(seen.result, verbose=True))


@pytest.mark.parametrize(
    ("extra", "effect"),
    [
        ("(lambda p: (p - p).exp())(aux(h)).mean()", "both sides give the same gradient"),
        ("(aux(x) - aux(x)).exp().mean()", "both sides give the same gradient"),
        ("aux(h).softmax(1).mean()", "only its sum is used"),
        ("(aux(h).topk(1).values.softmax(1) * head(h)).mean()", "over one value"),
        ("(lambda w: w / (w + 1e-6))(aux(h).sigmoid()).mul(head(h)).mean()", "divides a value by itself"),
        ("aux(h).round().abs().mean()", "derivative of zero"),
    ],
)
def test_a_term_whose_gradient_is_nothing_is_blamed_on_the_op(project, extra, effect):
    finding = two_terms(project, extra=extra).only("dead-loss-term")

    assert (finding.severity, finding.message.split(",")[0]) in {
        ("warning", "extra does not train aux"),
        ("warning", "extra does not train aux and trunk"),
    }
    assert effect in finding.labels[0].text


@pytest.mark.parametrize(
    ("extra", "factor"),
    [
        ("F.relu(aux(h) - 100).mean()", "1"),  # a hinge that is satisfied
        ("aux(h).abs().mean()", "0.0"),
        ("(aux(h) * torch.zeros(8, 4)).mean()", "1"),  # no sample of these batches has such a label
        ("-F.logsigmoid(aux(h) - aux(-h)).mean()", "1"),  # a preference, in which the bias drops out
        ("(lambda d: d.exp() - d - 1)((lambda p: p.detach() - p)(aux(h))).mean()", "1"),  # a KL at its minimum
        ("(lambda z: z + (z.round() - z).detach())(aux(h)).square().mean()", "1"),
        ("(lambda z: z.square().mean() + (z.ceil() * head(h)).mean())(aux(h))", "1"),  # rounded for one use only
        ("(lambda w: w / w.sum(1, keepdim=True))(aux(h).exp()[:, :2]).square().mean()", "1"),  # top-2 routing
        ("((aux(x + 1e-3).tanh() - aux(x - 1e-3).tanh()) / 2e-3).square().mean()", "1"),  # a finite difference
        ("(lambda z: F.cosine_similarity(z, z.detach()))(aux(h)).mean()", "-1"),
    ],
)
def test_a_term_that_only_looks_dead_raises_no_alarm(project, extra, factor):
    two_terms(project, extra=extra, factor=factor).assert_clean()


ONE_TERM = """
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    {}
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for step, x in enumerate(torch.randn(30, 8, 4)):
        optimizer.zero_grad()
        loss = {}
        loss.backward()
        optimizer.step()
"""
FIT = "F.mse_loss(net(x), x[:, :2])"


@pytest.mark.parametrize(
    ("start", "loss", "words"),
    [
        ("for p in net.parameters(): nn.init.zeros_(p)", FIT, "only zeros in"),
        ("nn.init.constant_(net[4].bias, -50)", "F.mse_loss(net(x).relu(), x[:, :2].abs())", "is zero in every step"),
        ("", "(net(x) * torch.zeros(8, 2)).mean()", "is zero in every step"),
        ("", "(net(x) - net(x)).exp().mean()", "cancels out"),
    ],
)
def test_what_cannot_heal_is_an_error(check, start, loss, words):
    finding = check(ONE_TERM.format(start, loss), steps=6).only("no-update")

    assert finding.severity == "error"
    assert words in finding.message


@pytest.mark.parametrize(
    ("start", "loss"),
    [
        ("nn.init.zeros_(net[4].weight)", FIT),
        ("for n in (2, 4): nn.init.zeros_(net[n].weight)", FIT),  # each has a bias, which starts the next
        ("", f"{FIT} * (step > 20)"),
        ("", "(net(x) * torch.full((8, 2), float(step == 25))).mean()"),  # a reward that is rare
        ("", "F.relu(net(x) - 100).mean()"),
        ("", f"1e-9 * {FIT}"),
    ],
)
@pytest.mark.parametrize("steps", [2, 6])
def test_what_heals_or_has_nothing_to_learn_raises_no_alarm(check, start, loss, steps):
    check(ONE_TERM.format(start, loss), steps=steps).assert_clean()


@pytest.mark.parametrize("margin", [17.0, 200.0])
def test_a_classifier_that_is_sure_and_right_has_no_gradient_that_cancels(project, margin):
    source = f"""
        net = nn.Linear(3, 3)
        with torch.no_grad():
            net.weight.copy_({margin} * torch.eye(3))
            net.bias.zero_()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(8):
            optimizer.zero_grad()
            F.cross_entropy(net(torch.eye(3)), torch.arange(3)).backward()
            optimizer.step()
    """
    observe_here(project(source)).assert_clean()
