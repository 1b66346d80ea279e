"""The vital signs, held against plain PyTorch, and the lines that end a report."""

import json

import pytest
import torch

from graphcheck.agent.record.state.op import Op
from graphcheck.agent.record.state.tensors import TensorTable
from graphcheck.agent.record.trackers.vitals.units import Units
from graphcheck.report import json as json_report
from graphcheck.report import terminal
from tests.support import observe_here

CLASSIFIER = """
    x = {scale} * torch.randn(8, 32, 20)
    net = nn.Sequential(nn.Linear(20, 32), nn.{activation}(), nn.Linear(32, 10))
    {start}
    optimizer = torch.optim.Adam(net.parameters(), lr={rate})
    for batch in x:
        optimizer.zero_grad()
        logits, y = net(batch), batch[:, :10].argmax(1)
        loss = {loss}
        loss.backward()
        optimizer.step()
"""
HEALTHY = {"scale": 1, "activation": "ReLU", "start": "", "rate": 1e-3, "loss": "F.cross_entropy(logits, y)"}


@pytest.fixture
def lines_of(check):
    return lambda **changes: check(CLASSIFIER.format(**HEALTHY | changes)).text.splitlines()


def test_the_numbers_are_those_of_plain_pytorch(check):
    seen = check("""
        import json
        net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        schedule, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), torch.amp.GradScaler("cpu")
        flat = lambda: nn.utils.parameters_to_vector(net[2].parameters()).detach()
        wanted = {"fit": [], "three": [], "kl": [], "rate": [], "ratio": []}
        for group in torch.randn(3, 2, 8, 4):
            values = []
            for x in group:
                out = net(x)
                fit = F.mse_loss(out, x[:, :3]) / 2
                three = -(out.mean() + out.std() + out.max())
                ce, kl = out.square(), out.abs()
                scaler.scale((fit + 0.1 * three + (ce + 0.5 * kl).mean()) / 2).backward()
                values.append([fit.item(), three.item(), kl.mean().item()])
            before = flat()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            ratio = ((flat() - before).norm() / before.norm()).item()
            for series, value in zip(wanted.values(), [*np.mean(values, 0), schedule.get_last_lr()[0], ratio]):
                series.append(value)
            schedule.step()
        print(json.dumps(wanted))
    """)
    wanted = json.loads(seen.printed)

    vitals = json_report.document(seen.result)["vitals"]

    found = vitals["loss"] | {"rate": vitals["lr"]["optimizer"], "ratio": vitals["update_ratio"]["net.2"]}
    for name, series in wanted.items():
        assert found[name] == pytest.approx(series, rel=1e-4), name


def test_a_healthy_run_ends_in_four_lines(lines_of):
    examined, loss, advice, headline = lines_of()

    assert "1 loss term for 4 parameters" in examined and "the forward of net; not the quality of your data" in examined
    assert "(chance is 2.30, for 10 classes)" in loss
    assert "--overfit" in advice
    assert headline.startswith("no findings")


TWO_LAYERS = """
    net = nn.ModuleDict({{"body": nn.Linear(4, 4), "head": nn.Linear(4, 1)}})
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    {start}
    for step, x in enumerate(torch.randn(4, 8, 4)):
        optimizer.zero_grad()
        loss = {loss}
        loss.backward()
        optimizer.step()
"""


def test_a_module_that_no_loss_leads_to_is_named_without_failing_the_run(check):
    seen = check(TWO_LAYERS.format(start="", loss="net.head(net.body(x).detach()).square().mean()"))

    assert "note: optimizer had no gradient for net.body in the steps that ran" in seen.text.splitlines()
    seen.assert_clean()


@pytest.mark.parametrize(
    ("start", "loss"),
    [
        pytest.param("net.body.requires_grad_(False)", "net.head(net.body(x)).square().mean()", id="frozen"),
        pytest.param("", "net.head(net.body(x) if step == 1 else x).square().mean()", id="used in one step"),
        pytest.param("", "net.head(net.body(x).relu()).mean() - net.head(x).mean()", id="a bias that cancels"),
        pytest.param(
            "from torch.utils.checkpoint import checkpoint",
            "net.head(checkpoint(net.body, x.clone().requires_grad_(), use_reentrant=True)).square().mean()",
            id="inside a reentrant checkpoint",
        ),
    ],
)
def test_no_module_is_named_that_is_frozen_or_that_a_loss_leads_to(check, start, loss):
    text = check(TWO_LAYERS.format(start=start, loss=loss)).text

    assert "examined:" in text and "had no gradient" not in text


TWO_HEADS = """
    trunk, actor, critic = nn.Linear(4, 4), nn.Linear(4, 3), nn.Linear(4, 1)
    for_actor, for_critic = ([*trunk.parameters(), *head.parameters()] for head in (actor, critic))
    opt_critic, opt_actor = torch.optim.SGD(for_critic, lr=0.01), torch.optim.SGD({owned}, lr=0.01)
    for x in torch.randn(4, 8, 4):
        opt_critic.zero_grad(); opt_actor.zero_grad()
        critic_loss = F.mse_loss(critic(trunk(x)), x[:, :1])
{rest}
        opt_actor.step()
"""


def losses_in(seen):
    return json_report.document(seen.result)["vitals"]["loss"]


def test_a_gradient_that_is_assigned_after_another_optimizers_step_counts_for_its_own(check):
    rest = """
        actor_loss = F.cross_entropy(actor(trunk(x)), x[:, :3].argmax(1))
        print(actor_loss.item())
        critic_loss.backward()
        gradients = torch.autograd.grad(actor_loss, for_actor)
        opt_critic.step()
        for parameter, gradient in zip(for_actor, gradients):
            parameter.grad = gradient
    """
    seen = check(TWO_HEADS.format(owned="for_actor", rest=rest))

    assert losses_in(seen)["actor_loss"] == pytest.approx([float(each) for each in seen.printed.split()])


def test_the_gradient_for_a_penalty_is_no_loss_of_a_second_optimizer(check):
    rest = """
        probe = actor(trunk(x)).square().mean()
        penalty = sum(each.square().sum() for each in torch.autograd.grad(probe, for_actor, create_graph=True))
        (critic_loss + penalty).backward()
        opt_critic.step()
    """
    seen = check(TWO_HEADS.format(owned="actor.parameters()", rest=rest))

    assert set(losses_in(seen)) == {"critic_loss", "penalty"}


def test_the_modules_of_several_models_make_one_list(check):
    rest = """
        critic_loss.backward()
        opt_critic.step()
        F.cross_entropy(actor(trunk(x).detach()), x[:, :3].argmax(1)).backward()
    """
    text = check(TWO_HEADS.format(owned="actor.parameters()", rest=rest)).text

    assert "the forward of critic, trunk and actor;" in text


def test_each_forward_that_was_not_tested_has_its_own_reason(check):
    text = check("""
        actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
        optimizer = torch.optim.SGD([*actor.parameters(), *critic.parameters()], lr=0.01)
        for x in torch.randn(4, 8, 4):
            optimizer.zero_grad()
            actor_loss, critic_loss = actor(x).square().mean(), F.mse_loss(critic(x), x[:, :1])
            actor_loss.backward()
            critic_loss.backward()
            optimizer.step()
    """).text

    assert "the forward of actor (no loss function pairs its output with targets)" in text
    assert "the forward of critic (no forward was seen since the previous backward)" in text


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        ("F.cross_entropy(logits, y, reduction='sum')", "for each target; chance is 2.30"),
        ("F.binary_cross_entropy_with_logits(logits[:, 0], (y > 4).float())", "chance is 0.693"),
        ("F.mse_loss(logits, batch[:, :10].sign())", "for guessing the mean"),
    ],
)
def test_chance_is_that_of_the_loss_function(lines_of, loss, words):
    assert words in lines_of(loss=loss)[1]


def test_a_loss_of_ones_own_has_no_chance(lines_of):
    assert "chance" not in lines_of(loss="logits.square().mean()")[1]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rate": 3.0}, "its learning rate of 3 is probably too high"),
        ({"rate": 1e-8}, "its learning rate of 1e-08 is probably too low"),
        ({"scale": 100}, "where chance is 2.30"),
        ({"scale": 100, "activation": "Tanh"}, "of the tanh after net.0 are saturated"),
        ({"start": "nn.init.constant_(net[0].bias, -9)"}, "100% of the units of the relu after net.0 are zero"),
        ({"loss": "-F.logsigmoid(logits - logits.detach()).mean()"}, "has stood at 0.6931 in all 8 steps"),
    ],
)
def test_what_is_far_from_usual_is_a_hint_and_fails_nothing(check, changes, words):
    seen = check(CLASSIFIER.format(**HEALTHY | changes))

    assert any(line.startswith("hint: ") and words in line for line in seen.text.splitlines()), seen.text
    assert seen.result.status == 0


@pytest.mark.parametrize(
    "changes",
    [
        {"rate": 0.03},
        {
            "rate": 0.02,
            "start": "[p.data.mul_(0.05) for p in net.parameters()]",
            "loss": "(logits - 1).square().mean()",
        },
        {"rate": 1e-5},
        {"activation": "Sigmoid"},
        {"start": "nn.init.zeros_(net[2].weight)"},
        {"start": "net = nn.Linear(20, 10); [nn.init.zeros_(p) for p in net.parameters()]"},
        {"loss": "F.mse_loss(logits, batch[:, :10] + 5)"},
        {"loss": "F.binary_cross_entropy(logits.sigmoid(), batch[:, :10].sigmoid(), size_average=False) / 32"},
        {"loss": "F.cross_entropy(logits, y, reduce=False).mean()"},
        {"loss": "F.cross_entropy(logits, y, size_average=True, reduction='sum')"},
    ],
)
@pytest.mark.filterwarnings("ignore:size_average and reduce")
def test_an_ordinary_training_gets_no_hint(lines_of, changes):
    assert not [line for line in lines_of(**changes) if line.startswith("hint")]


def test_verbose_has_the_table_and_not_the_optimizers_twice(check):
    text = terminal.plain(terminal.report(check(CLASSIFIER.format(**HEALTHY)).result, verbose=True))

    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert "rate optimizer 0.001 0.001 0.001 0.001" in rows
    assert any(row.startswith("update / weights net.2 ") for row in rows)
    assert any(row.startswith("dead units relu after net.0 ") for row in rows)
    assert "applies gradient from" not in text


def test_a_crash_is_not_followed_by_a_list_of_rules(check):
    text = check(CLASSIFIER.format(**HEALTHY) + "        raise ValueError").text

    assert "crashed" in text and "too few to check" not in text


def test_a_nan_is_null_in_the_json(check):
    seen = check(CLASSIFIER.format(**HEALTHY | {"loss": "logits.log().mean()"}))

    assert (
        json.loads(json.dumps(json_report.document(seen.result), allow_nan=False))["vitals"]["loss"]["loss"][0] is None
    )


def test_a_term_that_two_optimizers_apply_has_one_value_for_each_step(project):
    program = """
        first, second = nn.Linear(4, 4), nn.Linear(4, 1)
        optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in (first, second)]
        for x in torch.randn(4, 8, 4):
            shared = second(first(x)).square().mean()
            for optimizer in optimizers:
                optimizer.zero_grad()
            (shared + first.bias.abs().sum()).backward(inputs=list(first.parameters()), retain_graph=True)
            (2 * shared + second.bias.abs().sum()).backward(inputs=list(second.parameters()))
            for optimizer in optimizers:
                optimizer.step()
            print(shared.item())
    """
    observed = observe_here(project(program))
    values = json_report.document(observed.result)["vitals"]["loss"]["shared"]
    assert values == pytest.approx(list(map(float, observed.printed.split())))


def test_the_saturated_values_of_a_large_result_are_counted_without_a_copy_of_it():
    result, op, units = torch.linspace(-4, 4, 5001 * 1000).view(5001, 1000).tanh(), Op("tanh", 0), Units(TensorTable())
    op.nearest = 1
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        units.saw(op, result)

    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < result.nbytes / 4
    assert units.take()[0].share == int((result.abs() > 0.99).sum()) / result.numel()
