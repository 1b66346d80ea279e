"""Which term trains what, by which names, and with which sizes."""

import random

import pytest

from graphcheck.lint.gradient_map import GradientMap
from graphcheck.lint.name_patterns import Patterns
from graphcheck.report import terminal
from tests.support import execute, observe_here

PROGRAM = """
    backbone, neck, head, aux = (nn.Linear(4, 4) for _ in range(4))
    backbone.requires_grad_(False)
    optimizer = torch.optim.SGD([*neck.parameters(), *head.parameters(), *aux.parameters()], lr=0.1)
    x, weight = torch.randn(8, 4), 0.3
    def both(h): return head(h).square().mean(), aux(h).abs().mean()
    def error(out):
        loss = F.mse_loss(out, x)
        return loss
    def descend(total): total.backward()
    for step in range(2):
        optimizer.zero_grad()
        h = neck(backbone(x))
        {}
        optimizer.step()
"""
NAMED = ["main = head(h).square().mean()", "extra = aux(h).abs().mean()"]
PER_SAMPLE = ["ce = head(h).square()", "kl = aux(h).abs()"]


@pytest.fixture
def map_of(project):
    def map_of(*lines, **options):
        seen = observe_here(project(PROGRAM.format("\n        ".join(lines))), **options)
        assert seen.error is None, seen.error
        return GradientMap(seen.result.flow)

    return map_of


@pytest.mark.parametrize(
    ("lines", "names"),
    [
        ([*NAMED, "(main + 0.3 * extra).backward()"], "main extra"),
        ([*NAMED, "loss = main + weight * extra", "(loss / 4).backward()"], "main extra"),
        ([*NAMED, "weighted = extra * weight", "descend(main + weighted)"], "main extra"),
        ([*NAMED, "loss = main", "loss = loss - extra", "loss.backward()"], "main extra"),
        ([*NAMED, "torch.stack([main, extra]).sum().backward()"], "main extra"),
        ([*NAMED, "sum(w * each for w, each in zip([1, 2], [main, extra])).backward()"], "main extra"),
        ([*NAMED, "main.backward(retain_graph=True)", "descend(extra)"], "main extra"),
        ([*NAMED, "torch.autograd.backward([main, extra])"], "main extra"),
        (["main, extra = both(h)", "(main + extra * weight).backward()"], "main extra"),
        (["main = error(head(h))", "extra = error(aux(h))", "(main + weight * extra).backward()"], "main extra"),
        (["loss = error(head(h))", "extra = aux(h).mean()", "loss += extra", "loss.backward()"], "loss extra"),
        (
            ["parts = {'a': head(h).mean(), 'b': aux(h).mean()}", "sum(parts.values()).backward()"],
            "parts['a'] parts['b']",
        ),
        (["loss = head(h).mean() + 0.5 * aux(h).std()", "loss.backward()"], "head(h).mean() aux(h).std()"),
        (
            ["main = head(h).mean()", "z = aux(h)", "kl = -0.5 * torch.sum(1 + z - z.exp())", "(main + kl).backward()"],
            "main kl",
        ),
        (
            [
                "main = head(h).mean()",
                "pair = aux(h).mean() + aux(-h).std()",
                "total = main + pair",
                "total.backward()",
            ],
            "main pair",
        ),
        (
            [NAMED[0], "z = aux(h)", "three = -(z.mean() + z.std() + z.max())", "(main + three).backward()"],
            "main three",
        ),
        ([NAMED[0], "three = sum(z.mean() for z in aux(h)[:3])", "(main + three).backward()"], "main three"),
        ([NAMED[0], "reg = aux(h).mean()", "reg = reg + aux(h).std()", "(main + reg).backward()"], "main reg"),
        ([*NAMED, "(torch.tensor([1, 0.5]) * torch.stack([main, extra])).sum().backward()"], "main extra"),
        (
            [*NAMED, "first, second = torch.stack([main, extra]).unbind()", "(first + second).backward()"],
            "first second",
        ),
        ([*PER_SAMPLE, "loss = (ce + 0.1 * kl).mean()", "loss.backward()"], "ce kl"),
        ([*NAMED, "loss = (main + extra).bfloat16()", "loss.backward()"], "main extra"),
        ([*PER_SAMPLE, "(ce + kl).flatten().mean().backward()"], "ce kl"),
        ([*PER_SAMPLE, "(ce - weight * kl).sum().backward()"], "ce kl"),
        ([*PER_SAMPLE, "each = ce + weight * kl", "((each * (x > 0)).sum(1) / 4).mean().backward()"], "ce kl"),
        ([*PER_SAMPLE, "def mean(t): return t.sum() / t.numel()", "mean(ce + kl).backward()"], "ce kl"),
        ([*PER_SAMPLE, "(head(h).exp() + weight * kl).mean().backward()"], "head(h).exp() kl"),
    ],
)
def test_terms_have_the_users_names(map_of, lines, names):
    main, extra = names.split()

    found = map_of(*lines).trained_by

    assert (found["head.weight"], found["aux.bias"]) == ([main], [extra])
    assert (found["neck.weight"], found["backbone.weight"]) == (sorted([main, extra]), [])


def test_a_gradient_that_is_cleared_or_flat_trains_nothing(map_of):
    found = map_of(
        "main = head(h.round()).square().mean()",
        "extra = aux(h).mean()",
        "other = h.mean()",
        "extra.backward(retain_graph=True)",
        "optimizer.zero_grad()",
        "(main + other).backward()",
    )

    assert (found.trained_by["neck.weight"], found.trained_by["aux.weight"]) == (["other"], [])
    assert list(found.idle_terms) == ["extra"]
    assert [(row.modules, row.state.name) for row in found.rows][-2:] == [(["aux"], "IDLE"), (["backbone"], "FROZEN")]


@pytest.mark.parametrize(
    ("lines", "terms"),
    [
        ([NAMED[0], "head.bias.grad, = torch.autograd.grad(main, head.bias)"], ["main"]),
        ([*NAMED, "head.bias.grad = 2 * torch.autograd.grad(main + extra, [head.bias])[0]"], ["main"]),
        ([NAMED[0], "main.backward()", "head.bias.grad = head.bias.grad.sign()"], ["main"]),
        (
            [NAMED[0], "main.backward()", "kept = head.bias.grad.clone()", "head.zero_grad()", "head.bias.grad = kept"],
            ["main"],
        ),
        ([NAMED[0], "main.backward()", "head.zero_grad()", "head.bias.grad = torch.ones(4)"], ["(.grad set by hand)"]),
        ([NAMED[0], "torch.autograd.grad(main, head.bias)", "head.bias.grad = torch.ones(4)"], ["(.grad set by hand)"]),
    ],
)
def test_a_gradient_that_is_set_by_hand_belongs_to_the_loss_that_it_was_made_from(map_of, lines, terms):
    assert map_of(*lines).trained_by["head.bias"] == terms


@pytest.mark.parametrize("backward", ["loss.backward()", "scaler.scale(loss).backward(); scaler.unscale_(optimizer)"])
def test_sizes_are_those_of_autograd_and_nothing_changes(project, backward):
    path = project(f"""
        net = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.Dropout(), nn.LSTM(5, 3))
        shift = nn.Parameter(torch.ones(1, dtype=torch.float64))
        optimizer, scaler = torch.optim.SGD([*net.parameters(), shift], lr=0.1), torch.amp.GradScaler("cpu")
        out = net(torch.randn(6, 2, 5))[0] + shift
        first, second = out.chunk(2)
        fit = first.square().mean()
        spread = torch.mean(second.exp() - second)
        for term in (fit, 3 * spread):
            grads = torch.autograd.grad(term, [*net.parameters(), shift], retain_graph=True)
            print(torch.cat([each.flatten() for each in grads]).norm().item())
        for tensor in (out, shift): tensor.register_hook(lambda _: print("hook"))
        out.retain_grad()
        loss = fit + 3 * spread
        {backward}
        optimizer.step()
        print(out.grad.sum().item(), net[0].weight.tolist(), torch.rand(1).item())
    """)

    seen = observe_here(path, measure=True)

    assert seen.printed == execute(path)[0]
    (row,) = (row for row in GradientMap(seen.result.flow).rows if row.optimizer)
    assert list(row.sizes.values()) == pytest.approx(list(map(float, seen.printed.split()[:2])), rel=1e-4)


def test_each_optimizer_has_the_sizes_of_its_own_backward(check):
    source = """
        weight = nn.Parameter(torch.ones(1))
        coarse, fine = torch.optim.SGD([weight], lr=0.1), torch.optim.SGD([weight], lr=0.1)
        loss = (3 * weight).sum()
        loss.backward()
        coarse.step(), coarse.zero_grad()
        loss = (5 * weight).sum()
        loss.backward()
        fine.step()
    """
    rows = GradientMap(check(source, measure=True).result.flow).rows
    assert {row.optimizer: row.sizes for row in rows} == {"coarse": {"loss (coarse)": 3}, "fine": {"loss (fine)": 5}}


def test_a_term_that_only_seems_to_reach_a_module_trains_it_only_on_an_inferred_map(project):
    lines = [
        "both = torch.cat([head(h), aux(h)], 1)",
        "main, extra = both[:, :4].square().mean(), both[:, 4:].abs().mean()",
        "(main + extra).backward()",
    ]
    path = project(PROGRAM.format("\n        ".join(lines)))

    measured, inferred = (observe_here(path, measure=measure).result for measure in (True, False))

    assert (GradientMap(measured.flow).trained_by["aux.weight"], GradientMap(measured.flow).inferred) == (["extra"], [])
    assert GradientMap(inferred.flow).trained_by["aux.weight"] == ["extra", "main"]
    assert "inferred" not in terminal.plain(terminal.report(measured, verbose=True))
    assert "this map is inferred" in terminal.plain(terminal.report(inferred, verbose=True))


def test_losses_of_one_name_are_told_apart_and_placed_where_they_are_computed(check):
    seen = check("""
        class Agent:
            def __init__(self):
                self.policy, self.critic = nn.Linear(4, 2), nn.Linear(2, 1)
                self.optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in (self.policy, self.critic)]
            def reduce(self, values):
                return values.mean()
            def critic_loss(self, x):
                loss = self.reduce(self.critic(x[:, :2]).square())  # critic
                return loss
            def policy_loss(self, x):
                loss = self.reduce(-self.critic(self.policy(x)))  # policy
                return loss
            def descend(self, optimizer, loss):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        agent = Agent()
        for x in torch.randn(2, 8, 4):
            agent.descend(agent.optimizers[1], agent.critic_loss(x))
            agent.descend(agent.optimizers[0], agent.policy_loss(x))
    """)
    found = GradientMap(seen.result.flow)

    for network in ("policy", "critic"):
        assert found.trained_by[f"self.{network}.weight"] == [f"loss ({network}_loss)"]
        assert found.place_of(f"loss ({network}_loss)").line == seen.marked(network)


def test_one_step_that_is_called_from_two_loops_has_one_term(check):
    seen = check("""
        net = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        def train():
            optimizer.zero_grad()
            loss = net(torch.randn(8, 4)).square().mean()
            loss.backward()
            optimizer.step()
        train()
        net.requires_grad_(True)
        train()
    """)
    assert list(GradientMap(seen.result.flow).trains) == ["loss"]


@pytest.mark.parametrize(
    "formula",
    [
        "loss = (head(h) - aux(h)).mean()",
        "real, fake = head(h), aux(h)\n        loss = (real - fake).mean()",
        "logp, value = head(h), aux(h)\n        loss = (weight * logp - value).mean()",
        "mu, logvar = head(h), aux(h)\n        loss = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())",
    ],
)
def test_the_pieces_of_one_formula_are_one_term(map_of, formula):
    assert list(map_of(formula, "loss.backward()").trains) == ["loss"]


def test_a_librarys_loss_has_the_librarys_names(project):
    project(
        """
        def fit(neck, head, aux, optimizer):
            for x in torch.randn(2, 8, 4):
                optimizer.zero_grad()
                policy_loss = head(neck(x)).square().mean()
                value_loss = aux(neck(x)).abs().mean()
                loss = policy_loss + 0.5 * value_loss
                loss.backward()
                optimizer.step()
        """,
        "site-packages/fitting.py",
    )
    path = project("""
        import runpy
        fit = runpy.run_path("site-packages/fitting.py")["fit"]
        neck, head, aux = nets = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        fit(neck, head, aux, torch.optim.SGD(nets.parameters(), lr=0.1))
    """)

    found = GradientMap(observe_here(path).result.flow).trained_by

    assert (found["head.bias"], found["aux.bias"]) == (["policy_loss"], ["value_loss"])


def test_layers_that_are_alike_fold_into_one_pattern():
    names = [f"net.layers.{n}.{part}.weight" for n in range(12) for part in ("base", "lora")] + ["net.norm.weight"]
    patterns = Patterns(names)

    assert list(patterns.folded([name for name in names if "lora" in name])) == ["net.layers.*.lora"]
    assert list(patterns.folded(names)) == ["net"]
    assert list(patterns.folded(names[4:6] + names[20:22])) == ["net.layers.2", "net.layers.10"]


def test_patterns_stand_for_just_what_was_folded():
    chance = random.Random(0)
    names = [
        f"{top}.{n}.h.{m}.{end}" for top in ("a", "ab", "c[0]", "c[1]") for n in (1, 10) for m in (0, 1) for end in "wb"
    ]
    patterns = Patterns(names)
    for _ in range(200):
        chosen = set(chance.sample(names, chance.randrange(len(names))))
        assert patterns.matching(patterns.folded(chosen)) == chosen
