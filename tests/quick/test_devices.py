"""What GPUs and macOS need, as far as this machine can show it. `tests/process/test_cuda.py` has the rest."""

import functools
import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import graphcheck
from graphcheck.agent import compilation
from graphcheck.agent.fast_forward import trainer
from graphcheck.agent.record.readers import values
from graphcheck.agent.record.readers.nodes import needed_for
from graphcheck.agent.torch_api import internals
from graphcheck.base.system import macos
from tests import cases
from tests.support import observe_here

SET_UP = """
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
"""


def reads_of_values(work):
    """How often the host asked for a number, which on a GPU is a wait."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return sum(event.name == "aten::_local_scalar_dense" for event in profile.events())


@pytest.fixture
def net():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 1))


def test_a_backward_reads_no_value_unless_nan_is_looked_for(net):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

    def accumulate():
        optimizer.zero_grad()
        for _ in range(3):
            net(torch.randn(5, 4)).square().mean().backward()

    with graphcheck.watch(ignore=["non-finite-loss", "non-finite-gradient"]):
        accumulate()
        assert reads_of_values(optimizer.step) > 0
        assert reads_of_values(accumulate) == 0


def test_a_long_watch_reads_only_the_loss(net):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

    def backward():
        (net(torch.randn(5, 4)) ** 2 / 4).mean().backward()

    with graphcheck.watch():
        for _ in range(7):
            backward()
            optimizer.step()
            optimizer.zero_grad()
        assert reads_of_values(backward) == 1


@pytest.mark.parametrize(
    ("lines", "rule", "words"),
    [
        (["h = net(x) - 1e3 * bad", "loss = (h + 9).log().mean()  # blame"], "non-finite-loss", "log makes NaN"),
        (
            ["x[0, 0] = np.nan if bad else 0", "h = net(x)  # blame", "loss = h.abs().mean()"],
            "non-finite-loss",
            "brings",
        ),
        (
            ["x[0, 0] = np.nan if bad else 0", "h = net(x)  # blame", "loss = F.mse_loss(h, h.detach() + 1)"],
            "non-finite-loss",
            "brings",
        ),
        (
            ["h = (net(x).square() * (1 - bad)).sqrt()  # blame", "loss = h.mean()"],
            "non-finite-gradient",
            "SqrtBackward",
        ),
    ],
)
def test_a_nan_late_in_a_long_watch_is_blamed_on_its_op(project, lines, rule, words):
    body = "\n        ".join(lines)
    observed = observe_here(
        project(f"""{SET_UP}
    for step in range(20):
        x, bad = torch.randn(5, 4), float(step == 15)
        {body}
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    """)
    )
    finding = observed.only(rule)
    assert finding.blame.line == observed.marked("blame")
    assert any(words in label.text for label in finding.labels)


def test_nothing_is_read_while_a_graph_is_captured(net, monkeypatch):
    optimizer = torch.optim.SGD(net.bfloat16().parameters(), lr=0.1)

    def step():
        with monkeypatch.context() as patched:
            patched.setattr(torch.cuda, "is_initialized", lambda: True)
            patched.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            net(torch.randn(5, 4).bfloat16()).square().mean().backward(retain_graph=True)
            optimizer.step()

    with graphcheck.watch(select=["non-finite-loss", "no-update"]) as report:
        assert reads_of_values(step) == 0
    assert report.findings == [] and "its replays are not seen" in str(report)


@pytest.mark.parametrize(
    ("loss", "rule"),
    [("net(x * float('nan' if part == 1 else 1))", "non-finite-loss"), ("(net(x) * 0).sqrt()", "non-finite-gradient")],
)
def test_of_several_backward_calls_the_bad_one_decides_the_rule(loss, rule, project):
    source = f"""{SET_UP}
    x = torch.ones(4)
    for part in range(3):
        {loss}.sum().backward()  # use
    optimizer.step()
    """
    observed = observe_here(project(source))
    assert observed.only(rule).use.line == observed.marked("use")


def test_the_report_says_that_the_scaler_skipped_every_step(project):
    (case,) = cases.named("ok_scaler_smoke_test")

    observed = observe_here(project(case.source, prelude=""))

    assert observed.result.with_unreached().unreached == ()
    assert "the GradScaler skipped every step of optimizer" in observed.text


@pytest.mark.parametrize(
    ("error", "reaches_program"),
    [(RuntimeError("CUDA error: device-side assert triggered"), True), (torch.cuda.OutOfMemoryError("CUDA"), False)],
)
def test_an_error_that_the_device_gives_at_our_wait_is_not_called_a_fault_of_ours(
    net, monkeypatch, error, reaches_program
):
    def wait(_):
        raise error

    monkeypatch.setattr(internals, "gradient_norms", wait)
    outcome = pytest.raises(RuntimeError, match="device-side") if reaches_program else nullcontext()
    with outcome, graphcheck.watch() as report:
        net(torch.ones(4))

    assert "fault of graphcheck" not in str(report)
    assert ("no memory left" in str(report)) != reaches_program


@pytest.mark.parametrize("reader", ["norm", "is_non_finite"])
def test_a_look_that_fails_inside_the_backward_does_not_end_it_or_become_a_finding(reader, project, monkeypatch):
    real = getattr(values, reader)

    def read(tensor):
        if internals.current_node() is not None:
            raise torch.cuda.OutOfMemoryError("CUDA")
        return real(tensor)

    monkeypatch.setattr(values, reader, read)
    path = project(f"""{SET_UP}
    for _ in range(4):
        optimizer.zero_grad()
        net(torch.randn(3, 4)).exp().mean().backward()
        optimizer.step()
    """)
    observed = observe_here(path)

    assert (observed.error, observed.findings, observed.result.backwards) == (None, (), 4), observed.text
    assert "no memory left" in observed.text and not observed.result.internal_error


def test_a_replica_on_a_thread_of_its_own_has_the_line_of_its_caller(check):
    observed = check(f"""{SET_UP}
    import threading
    outputs = []
    net.register_forward_hook(lambda module, given, output: outputs.append(output))
    replica = threading.Thread(target=net, args=[torch.ones(4)])
    replica.start()  # forward
    replica.join()
    outputs[0].backward(retain_graph=True)
    optimizer.step()
    outputs[0].backward()
    """)
    assert observed.only("step-before-backward").tensors[0].saved_at.line == observed.marked("forward")
    assert "<unknown>" not in observed.text


@pytest.mark.parametrize(
    "node", ["MiopenBatchNormBackward0", "FusedRmsNormBackward0", "LinearBackward0", "MpsConvolutionBackward0"]
)
def test_the_nodes_of_other_devices_are_known_by_slots_that_they_have(node):
    kind = getattr(torch._C._functions, node, None) or pytest.skip("this torch has no such node")
    assert hasattr(kind, "_raw_saved_weight") and needed_for()[node]["weight"] == [0]


def test_on_macos_a_loaders_socket_fits_into_the_scratch_folder():
    usual = "/private/var/folders/zz/zyxvpxvq6csfxvn_n0000000000000/T"
    assert (macos.scratch_parent(usual), macos.scratch_parent("/Volumes/fast")) == ("/tmp", "/Volumes/fast")


@pytest.mark.parametrize("passes", [1, 2, 12])
def test_a_step_is_seen_after_native_code_has_moved_the_weights(project, passes):
    source = cases.named("flattened_lstm_critic")[0].source
    more = f"    for _ in range({passes}):\n        critic(fake)\n    opt_d.zero_grad()"
    observed = observe_here(project(source.replace("    opt_d.zero_grad()", more), prelude=""), steps=2)
    assert observed.only("step-before-backward").optimizer == "opt_d"


def test_momentum_that_sgd_adds_to_a_gradient_is_not_the_scripts_doing(project):
    source = """
        net = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9, nesterov=True, foreach=True)
        def closure():
            optimizer.zero_grad()
            net(torch.randn(3, 4)).square().mean().backward()
        for _ in range(4):
            optimizer.step(closure)
    """
    (training,) = observe_here(project(source)).result.training
    assert len(training.fed_by) == 1 and None not in training.fed_by


def test_the_norms_of_gradients_need_no_kernel_for_lists_on_other_devices(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_norm")
    assert [norm.shape for norm in internals.gradient_norms([torch.ones(3, device="meta")])] == [()]


def test_counting_the_devices_leaves_no_count_behind(monkeypatch):
    visible = [0, 1]
    monkeypatch.setattr(torch.cuda, "device_count", functools.lru_cache(lambda: len(visible)))  # as in torch 2.3
    assert internals.count_cuda_devices() == 2
    visible.pop()
    assert torch.cuda.device_count() == 1


def test_a_function_that_is_compiled_and_never_called_gets_no_remark(monkeypatch):
    uses = []
    monkeypatch.setattr(torch, "compile", torch.compile)
    compilation.switch_off(torch, lambda: uses.append(1), wholly=False)
    functions = torch.compile(lambda x: x + 1), torch.compile(dynamic=True)(lambda x: x + 2)
    assert not uses
    assert [function(0) for function in functions] == [1, 2] and len(uses) == 2


@pytest.mark.parametrize("rounded", [math.floor, math.ceil])
def test_the_trainer_may_round_the_updates_of_an_epoch_either_way(rounded):
    length = rounded(10 / 4)
    state = SimpleNamespace(max_steps=6 * length, num_train_epochs=6)
    for max_steps in (-1, state.max_steps):
        args = SimpleNamespace(gradient_accumulation_steps=4, num_train_epochs=6, max_steps=max_steps)
        assert trainer._updates_in_epoch(10, args, state) == length
