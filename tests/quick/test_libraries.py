"""What libraries do differently from a hand-written loop: their own optimizers, tensors, clips and engines."""

import ast
import sys

import pytest

from graphcheck.report.json import document
from tests import cases
from tests.cases import assert_diagnosed, each
from tests.support import observe_here

ENGINE = """
import torch

class Weight:
    def __init__(self, value):
        self._value = value

    def assign(self, new):
        self._value.copy_(new)

class Momentum:
    def __init__(self, parameters, rate=0.1):
        self._weights = [Weight(each) for each in parameters]
        self._speeds = [torch.zeros_like(each._value) for each in self._weights]
        self.rate = rate

    def apply(self):
        with torch.no_grad():
            for weight, speed in zip(self._weights, self._speeds):
                if weight._value.grad is not None:
                    self._update(weight, speed.mul_(0.5).add_(weight._value.grad))

    def _update(self, weight, speed):
        weight.assign(weight._value - self.rate * speed)

class Engine:
    def __init__(self, model, loss, optimizer=None):
        self.model, self.loss = model, loss
        self.optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)

    def fit(self, batches):
        for x, y in batches:
            self.model.zero_grad()
            self.loss(self.model(x), y).backward()
            self._step()

    def _step(self):
        (getattr(self.optimizer, "apply", None) or self.optimizer.step)()
"""
DATA = """
from engine import Engine, Momentum
batches = [(x, x[:, :3].argmax(1)) for x in torch.randn(6, 16, 4)]
body, head = nn.Linear(4, 8), nn.Linear(8, 3)
model = nn.Sequential(body, nn.Tanh(), head)
"""


@pytest.fixture
def with_engine(project, check, monkeypatch):
    monkeypatch.syspath_prepend(project(ENGINE, "site-packages/engine.py", prelude="").parent)
    return lambda *lines, **options: check(DATA + "\n".join(lines) + "\n", **options)


def test_a_foreign_optimizer_has_steps_a_map_and_vital_signs(with_engine):
    seen = with_engine(
        "optimizer = Momentum(model.parameters())", "Engine(model, nn.CrossEntropyLoss(), optimizer).fit(batches)"
    )
    seen.assert_clean()
    report = document(seen.result)
    assert report["steps"] == {"optimizer": 6} and seen.result.torch_steps == {}
    assert set(report["gradient_norms"]) == {"body.weight", "body.bias", "head.weight", "head.bias"}
    assert all(ratio > 0 for ratio in report["vitals"]["update_ratio"]["head"])


@pytest.mark.parametrize(
    "lines",
    [
        ["optimizer = Momentum(body.parameters())  # here", "Engine(model, F.cross_entropy, optimizer).fit(batches)"],
        ["engine = Engine(model, F.cross_entropy, Momentum(body.parameters()))  # here", "engine.fit(batches)"],
    ],
)
def test_what_it_leaves_out_is_blamed_on_the_line_that_made_it(with_engine, lines):
    seen = with_engine(*lines)
    assert seen.only("unoptimized-parameter").blame.line == seen.marked("here")


def test_an_optimizer_with_a_decorated_constructor_is_blamed_on_the_line_that_made_it(with_engine):
    seen = with_engine(
        "import functools",
        "def logged(function):",
        "    return functools.wraps(function)(lambda *args: function(*args))",
        "class Plain(torch.optim.SGD):",
        "    @logged",
        "    def __init__(self, weights): super().__init__(weights, 0.1)",
        "optimizer = Plain(body.parameters())  # here",
        "Engine(model, F.cross_entropy, optimizer).fit(batches)",
    )
    assert seen.only("unoptimized-parameter").blame.line == seen.marked("here")


LOOP = "optimizer = Momentum(model.parameters())\nfor x, y in batches:\n    loss = F.cross_entropy(model(x), y)\n    "


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        ("loss.backward(); optimizer.apply()", "gradient-reused"),
        (
            "model.zero_grad(); loss.backward(retain_graph=True); optimizer.apply(); loss.backward()",
            "step-before-backward",
        ),
        ("model.zero_grad(); loss.backward(); optimizer.apply()", None),
    ],
)
def test_the_rules_on_steps_hold_for_it(with_engine, body, rule):
    seen = with_engine(LOOP + body)
    assert seen.result.steps == {"optimizer": 6}
    assert rule in seen.rules if rule else not seen.rules


def test_its_step_ends_also_under_a_profiler_or_by_an_error(with_engine):
    seen = with_engine(
        "import sys",
        "sys.setprofile(own := lambda *_: None)",
        LOOP + "model.zero_grad(); loss.backward(); optimizer.apply()",
        "assert sys.getprofile() is own and sys.gettrace() is None",
        "sys.setprofile(None)",
        "optimizer._speeds[1] = None",
        "model.zero_grad(); F.cross_entropy(model(x), y).backward()",
        "try: optimizer.apply()",
        "except AttributeError: assert sys.getprofile() is None",
    )
    assert seen.error is None and seen.result.steps == {"optimizer": 7}


NUDGE = """
class Nudge:
    def __init__(self, **kept):
        vars(self).update(kept)

    def move(self, parameters, by):
        for each in parameters:
            each.data.add_(each.grad, alpha=by)
"""


def test_one_of_the_users_own_has_the_name_of_its_variable(with_engine):
    seen = with_engine(
        NUDGE,
        "descent = Nudge(weights=list(model.parameters()))",
        "for x, y in batches:",
        "    model.zero_grad(); F.cross_entropy(model(x), y).backward(); descent.move(descent.weights, -0.1)",
    )
    seen.assert_clean()
    assert seen.result.steps == {"descent": 6}


def test_an_object_that_perturbs_what_pytorchs_optimizer_trains_is_none(with_engine):
    seen = with_engine(
        NUDGE,
        "optimizer, nudge = torch.optim.SGD(model.parameters(), 0.1), Nudge(weights=list(body.parameters()))",
        "for x, y in batches:",
        "    optimizer.zero_grad(); F.cross_entropy(model(x), y).backward(); nudge.move(nudge.weights, 0.01)",
        "    F.cross_entropy(model(x), y).backward(); nudge.move(nudge.weights, -0.01); optimizer.step()",
    )
    seen.assert_clean()
    assert seen.result.steps == {"optimizer": 6}


@pytest.mark.parametrize(
    "kept", ["model=model, weights=list(model.parameters())", "a=list(body.parameters()), b=list(head.parameters())"]
)
def test_an_object_whose_call_may_update_only_a_part_is_none(with_engine, kept):
    seen = with_engine(
        NUDGE,
        f"trainer = Nudge({kept})",
        "for x, y in batches:",
        "    for part in (body, head):",
        "        part.zero_grad(); F.cross_entropy(model(x), y).backward(); trainer.move(part.parameters(), -0.1)",
    )
    seen.assert_clean()
    assert seen.result.steps == {}


def test_a_layer_and_a_loss_that_a_library_runs_are_shown_where_they_were_built(with_engine):
    seen = with_engine(
        "model.append(nn.Softmax(1))  # layer",
        "loss = nn.CrossEntropyLoss()  # loss",
        "Engine(model, loss).fit(batches)",
    )
    finding = seen.only("double-activation")
    assert (finding.blame.line, finding.use.line) == (seen.marked("layer"), seen.marked("loss"))
    assert "self.loss(self.model(x), y).backward()" in seen.text
    assert seen.result.steps == {"Engine.optimizer": 6}


def test_a_layer_that_the_user_calls_is_shown_at_that_call(with_engine):
    seen = with_engine(
        "class Net(nn.Module):",
        "    def forward(self, x):",
        "        return self.last(model(x))  # here",
        "net = Net(); net.model, net.last = model, nn.Softmax(1)",
        "Engine(net, nn.CrossEntropyLoss()).fit(batches)",
    )
    assert seen.only("double-activation").blame.line == seen.marked("here")


def test_optimizers_that_no_expression_reaches_take_the_name_of_their_class(with_engine):
    seen = with_engine(
        "optimizers = {body: torch.optim.SGD(body.parameters(), 0.1), head: torch.optim.Adam(head.parameters())}",
        "for x, y in batches:",
        "    model.zero_grad(); F.cross_entropy(model(x), y).backward()",
        "    optimizers[body].step(); optimizers[head].step()",
    )
    assert seen.result.steps == {"SGD": 6, "Adam": 6}


def test_the_public_helper_of_the_clip_is_seen(with_engine):
    if not hasattr(sys.modules["torch"].nn.utils, "clip_grads_with_norm_"):
        pytest.skip("it came with torch 2.6")
    seen = with_engine(
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)",
        "for x, y in batches:",
        "    optimizer.zero_grad()",
        "    nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, torch.tensor(2.0))  # here",
        "    F.cross_entropy(model(x), y).backward(); optimizer.step()",
    )
    assert seen.only("misplaced-clip").blame.line == seen.marked("here")


@pytest.mark.parametrize(
    ("term", "rules"),
    [("-(hard * F.one_hot(y, 3)).mean()", ["dead-loss-term"]), ("F.cross_entropy(logits, 0.9 * hard + 0.03)", [])],
)
def test_a_one_hot_code_made_by_scatter_keeps_the_cut_of_its_argmax(with_engine, term, rules):
    seen = with_engine(
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)",
        "for x, y in batches:",
        "    logits = model(x)",
        "    hard = torch.zeros(16, 3).scatter_(1, logits.argmax(1, keepdim=True), 1)",
        f"    term = {term}",
        "    optimizer.zero_grad(); (F.cross_entropy(logits, y) + term).backward(); optimizer.step()",
    )
    assert seen.rules == rules


def test_the_terms_of_a_loss_are_found_below_an_engines_mean(with_engine):
    seen = with_engine(
        "def criterion(logits, y):",
        "    fit, size = F.cross_entropy(logits, y), logits.square().mean()",
        "    return fit + 0.1 * size",
        "Engine(model, lambda logits, y: criterion(logits, y).mean()).fit(batches)",
    )
    assert document(seen.result)["trained_by"]["head.bias"] == ["fit", "size"]


SUBCLASS = (
    "import torch; Scan = type('Scan', (torch.Tensor,), {}); "
    "scan = lambda tensor: tensor if tensor.requires_grad else tensor.as_subclass(Scan)"
)
# Their own code refuses a subclass, or their random targets then count as data.
UNFIT = ("ok_tensor_subclasses", "ok_user_saved_tensor_hooks", "correlation_quality_score", "_blocks")


def with_subclassed_inputs(source):
    """Each random tensor becomes one of a subclass, unless it is to be a weight. No line moves."""
    calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    weights = [call for call in calls if ast.unparse(call.func).endswith(("Parameter", "register_buffer"))]
    in_weights = {node for call in weights for node in ast.walk(call)}
    insertions = []
    for call in calls:
        if call not in in_weights and ast.unparse(call.func) in ("torch.randn", "torch.rand", "torch.randint"):
            insertions += [(call.lineno, call.col_offset, b"scan("), (call.end_lineno, call.end_col_offset, b")")]
    lines = source.encode().split(b"\n")
    for number, column, text in sorted(insertions, reverse=True):
        lines[number - 1] = lines[number - 1][:column] + text + lines[number - 1][column:]
    lines[1] = SUBCLASS.encode()
    return b"\n".join(lines).decode()


def diagnosed(project, case, source):
    report = document(observe_here(project(source, prelude=""), steps=2 if case.is_clean else 6).result)
    if case.is_clean:
        assert report["backwards"] and not case.alarms(report)
    else:
        assert_diagnosed(case, report)
    return report


@each(
    cases.named(
        *("birds_eye_box_detector", "gaussian_latent_autoencoder", "lipschitz_critic", "top_one_experts"),
        "ok_scaler_two_optimizers",
    )
)
def test_subclassed_inputs_change_neither_the_findings_nor_the_map(case, project):
    def norms(report):
        return [sorted(norm or 0 for norm in by_term.values()) for by_term in report["gradient_norms"].values()]

    plain = diagnosed(project, case, case.source)
    subclassed = diagnosed(project, case, with_subclassed_inputs(case.source))
    assert norms(subclassed) == [pytest.approx(row, rel=1e-4) for row in norms(plain)]


@pytest.mark.slow
@each(
    [
        case
        for case in cases.without_jumps()
        if not cases.needs_own_process(case) and not case.name.removesuffix(".fixed").endswith(UNFIT)
    ]
)
def test_every_fixture_with_subclassed_inputs(case, project):
    diagnosed(project, case, with_subclassed_inputs(case.source))
