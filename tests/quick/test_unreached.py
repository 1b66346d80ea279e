"""What the report says of the training calls that never ran is true."""

import pytest

from graphcheck.report import summary

LOOP = """
    net = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    class Chosen:
        def fit(self):
            net.zero_grad()
            net(torch.randn(4, 2)).square().mean().backward()
            optimizer.step()
    {}
    for _ in range(1000):
        Chosen().fit()
        {}
"""
REASONS = {
    "as no call of Other.fit got there": (
        "class Other:\n        def fit(self):\n            if self.idle: return\n            self.loss.backward()",
        "",
    ),
    "as nothing that ran called Other.step": (
        "class Other:\n        def step(self, loss): loss.backward()",
        "if net.bias is None: schedule.step()",
    ),
    "as it needs `net.bias` to reach `case None`": (
        "",
        "match net.bias:\n            case None: net.weight.sum().backward()",
    ),
}


def caveats(run):
    return summary.caveats(run.result.with_unreached())


@pytest.mark.parametrize("reason", REASONS)
def test_the_reason(check, reason):
    (caveat,) = caveats(check(LOOP.format(*REASONS[reason]), steps=6))
    assert caveat.startswith(f"1 call never ran, {reason}")


def test_an_environment_that_is_given_an_action_is_no_scaler(check):
    assert caveats(check(LOOP.format("def evaluate(env): env.step(net(torch.ones(2)))", ""), steps=6)) == []


def test_an_optimizer_that_is_only_a_template_is_not_waited_for(check):
    run = check(LOOP.format("", "template = torch.optim.SGD(net.parameters(), lr=1); str(template)"), steps=6)
    assert (run.result.steps, caveats(run)) == ({"optimizer": 6}, [])
