"""Errors from a backward that no other rule is about, in a run and after a crash."""

import pickle

import pytest
import torch

import graphcheck
from graphcheck.lint import rules
from tests.quick.test_post_mortem import namespace_and_crash
from tests.support import execute

SET_UP = """
    net, x = nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
"""
TWICE = """
    (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)  # asks
    slope.square().sum().backward()
"""


def function(returned, decorator="", *, blames_call=False):
    on_return, on_call = ("", "  # blame") if blames_call else ("  # blame", "")
    return f"""
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, factor, values):
            return values * factor

        @staticmethod
        {decorator}
        def backward(ctx, g):
            return {returned}{on_return}

    hidden = net(x)
    out = Scale.apply(2.0, hidden){on_call}
    """


ONCE = "\n    out.sum().backward()"
ERRORS = {
    "returns 1 gradient for 2 arguments": function("g") + ONCE,
    "returns a gradient for factor, which is not a tensor": function("g, g") + ONCE,
    "returns a gradient [4, 3] for values, which is [3, 4]": function("None, g.T", blames_call=True) + ONCE,
    "neither a tensor nor None": function("None, g.numpy()") + ONCE,
    "another type or device": function("None, g.to('meta')") + ONCE,
    "raises AttributeError in the backward of Scale": function("None, g * ctx.factor") + ONCE,
    "of Scale, whose backward is marked @once_differentiable": function(
        "None, g * 2", "@torch.autograd.function.once_differentiable", blames_call=True
    )
    + TWICE,
    "second derivative of fused attention": """
    h = net(x)[None, None]
    out = F.scaled_dot_product_attention(h, h, h)  # blame"""
    + TWICE,
    "second derivative of cdist": "\n    out = torch.cdist(net(x), x, p=1)  # blame" + TWICE,
    "needs the derivative of floor_divide": "\n    out = torch.floor_divide(net(x), 2)  # blame\n    out = out + x"
    + ONCE,
    "the inputs of huber_loss have different dtypes": """
    out = F.huber_loss(net(x), x.detach().double())  # blame
    out = out + F.huber_loss(net(x), x.detach())"""
    + ONCE,
    "raises AssertionError in code that it calls back": """
    def look(gradient):
        assert gradient is None  # blame
    net.weight.register_hook(look)
    out = net(x * 2)"""
    + ONCE,
    "is not one real number": "\n    net(x).backward()  # blame",
    "does not require grad": "\n    torch.autograd.grad(net(x).sum(), x.detach())  # blame",
}


def crash_of(path):
    try:
        exec(compile(path.read_text(), str(path), "exec"), {"__name__": "__main__"})
    except Exception as error:
        return error
    pytest.fail("it did not raise")


@pytest.mark.parametrize("words", ERRORS)
def test_an_error_gets_its_cause_in_a_run_and_its_rule_after_a_crash(check, words):
    observed = check(SET_UP + ERRORS[words])
    finding = observed.only("backward-error")
    assert words in finding.message and finding.blame.line == observed.marked("blame"), observed.text
    if "# asks" in ERRORS[words]:
        assert observed.marked("asks") in [label.span.line for label in finding.labels]

    (later,) = graphcheck.post_mortem(crash_of(observed.path)).findings
    assert (later.rule, later.use.line) == ("backward-error", finding.use.line)
    if "huber" not in words:  # nothing that is left shows its node
        assert later.blame.line == finding.blame.line


def test_the_inputs_have_their_names_and_shapes(check):
    finding = check(SET_UP + function("g") + ONCE).only("backward-error")
    assert finding.notes[1] == "Scale was given values = hidden [3, 4] (from net and x)"


def test_a_refused_write_in_a_backward_keeps_its_own_rule(check):
    assert check(SET_UP + function("None, g * x.mul_(2)") + TWICE).rules == ["forbidden-inplace"]


def test_under_watch_the_error_gets_the_diagnosis_as_a_note(project):
    path = project(SET_UP + function("g") + ONCE)
    with graphcheck.watch():
        error = crash_of(path)
    assert "Scale.backward returns 1 gradient for 2 arguments" in error.__notes__[0]


CAUGHT = """
    def fail(gradient):
        raise {error}
    for step in range(8):
        out = net(x)
        if {when}:
            out.register_hook(fail)
        optimizer.zero_grad()
        try:
            out.sum().backward()
        except RuntimeError:
            continue
        optimizer.step()
"""
OUT_OF_MEMORY = "torch.cuda.OutOfMemoryError('CUDA out of memory.')"


@pytest.mark.parametrize(
    ("error", "when", "severities"),
    [
        ("RuntimeError('no')", "step == 0", []),
        ("RuntimeError('no')", "step % 2", ["note"]),
        ("RuntimeError('no')", "True", ["error"]),
        (OUT_OF_MEMORY, "step < 5", []),
    ],
)
def test_an_error_that_is_caught_counts_only_if_it_recurs(check, error, when, severities):
    findings = check(SET_UP + CAUGHT.format(error=error, when=when)).findings
    assert [finding.severity for finding in findings if finding.rule == "backward-error"] == severities


def test_running_out_of_memory_is_not_blamed_on_an_op(check):
    source = SET_UP + CAUGHT.format(error=OUT_OF_MEMORY, when="True").replace("RuntimeError", "KeyError")
    finding = check(source).only("backward-error")
    assert finding.message == "out.sum().backward() runs out of memory" and finding.blame == finding.use


def test_a_crash_for_another_reason_is_not_put_down_to_a_caught_error(check):
    assert check(SET_UP + CAUGHT.format(error="RuntimeError()", when="step == 7") + "    1 / 0").findings == ()


SCALED = """
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(net(x).sum()).backward()
"""
CRASHES = {
    "inference-tensor": """
    with torch.inference_mode():
        features = x * 2  # blame
        other = x + 1
    net(features)""",
    "scaler-misuse": SCALED + "    scaler.unscale_(optimizer)\n    scaler.unscale_(optimizer)  # blame",
    "non-finite-gradient": """
    with torch.autograd.set_detect_anomaly(True):
        out = (net(x) * 0).sqrt()  # blame
        out.sum().backward()""",
    "non-finite-loss": """
    with torch.autograd.set_detect_anomaly(True):
        (net(x) * torch.nan).square().sum().backward()  # blame""",
    "stale-recompute": """
    from torch.utils.checkpoint import checkpoint
    rows = 3
    out = checkpoint(lambda x: net(x[:rows]), x, use_reentrant=False)  # blame
    rows = 2
    out.sum().backward()""",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rule", CRASHES)
def test_the_post_mortem_finds_the_line_for_other_rules(project, rule):
    path = project(SET_UP + CRASHES[rule])
    (finding,) = graphcheck.post_mortem(crash_of(path)).findings
    assert finding.rule == rule and path.read_text().splitlines()[finding.blame.line - 1].endswith("# blame")


def test_the_post_mortem_names_the_parameters_that_ddp_numbers(project):
    try:
        error = crash_of(project(rules.rule_named("ddp-reduction").example("bad")))
        (finding,) = graphcheck.post_mortem(error).findings
    finally:
        torch.distributed.destroy_process_group()
    assert finding.rule == "ddp-reduction" and "spare.bias" in finding.message and "spare.weight" in finding.message


@pytest.mark.parametrize("rule", [rule for rule in rules.all_rules().values() if rule.messages], ids=lambda r: r.name)
def test_no_message_of_a_rule_leaves_nothing_to_explain(rule):
    for message in rule.messages:
        in_a_worker = RuntimeError(f"Process 0 terminated:\n  File x, in _engine_run_backward\nRuntimeError: {message}")
        assert "`graphcheck run` on the script shows its cause" in str(graphcheck.post_mortem(in_a_worker))


def test_an_error_that_has_lost_its_traceback_names_the_command(project):
    error = pickle.loads(pickle.dumps(namespace_and_crash(project(SET_UP + CRASHES["scaler-misuse"]))[1]))
    assert str(graphcheck.post_mortem(error)).endswith("`graphcheck run` on the script shows its cause")


LOOP = """
    for step in range(4):
        target = torch.rand(3, 4) / torch.tensor([[1.0], [1.0], [{divisor}]]) * torch.tensor(1.0)  # blame
        loss = (net(x) - target).abs().mean()
        optimizer.zero_grad()
        {update}
"""


@pytest.mark.parametrize(
    ("divisor", "update", "found"),
    [
        ("step - 2", "loss.backward(); optimizer.step()", ["non-finite-loss"]),
        ("step - 2", "loss.backward(); loss.isfinite() and optimizer.step()", []),
        ("step - 2", "loss.isfinite() and loss.backward(); optimizer.step()", []),
        ("1", "net(x).masked_fill(x > 0, -torch.inf).backward(target); optimizer.step()", []),
    ],
)
def test_a_loss_that_is_not_finite_counts_unless_it_is_skipped(check, divisor, update, found):
    observed = check(SET_UP + LOOP.format(divisor=divisor, update=update))
    assert observed.rules == found and observed.error is None, observed.text
    assert not found or observed.only("non-finite-loss").blame.line == observed.marked("blame")


@pytest.mark.parametrize(
    ("loss", "advice"),
    [
        ("(out - 9).log2().square().sum()", "keep its input above zero"),
        ("(1 / (out * 0)).sum()", "keep the divisor away from zero"),
        ("nn.functional.binary_cross_entropy_with_logits(out[:0], out[:0].detach())", "has enough elements"),
        ("nn.functional.kl_div(out, -torch.ones_like(out), reduction='sum')", "log_target=True"),
    ],
)
def test_the_advice_for_a_nan_fits_the_op(check, loss, advice):
    observed = check(SET_UP + f"    out = net(x)\n    (({loss}) + out.sum()).square().backward()\n    optimizer.step()")
    (finding,) = (each for each in observed.findings if each.rule == "non-finite-loss")
    assert advice in finding.fixes[0].summary


def test_without_an_optimizer_a_loss_that_stays_so_counts(check):
    source = "w = torch.ones(3, requires_grad=True)\nfor _ in range(3): (w - torch.zeros(3).log()).sum().backward()"
    assert "non-finite-loss" in check(source).rules


def test_under_watch_the_first_report_names_the_op(project):
    path = project(SET_UP + "    out = (net(x) - 9).log()\n    out.square().sum().backward()\n    optimizer.step()")
    with graphcheck.watch() as report:
        execute(path)
    assert "log makes NaN or inf from finite values" in str(report)
