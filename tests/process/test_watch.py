"""`watch()` and `assert_clean()` change nothing, and leave nothing behind."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import graphcheck
from graphcheck.agent.record.state import saved_index
from graphcheck.agent.torch_api import internals


def overwrite():
    hidden = torch.ones(3, requires_grad=True).exp()
    hidden += 1
    hidden.sum().backward()


def train(model=None, **options):
    model = model or nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, **options)
    model(torch.ones(3, 2)).square().sum().backward()
    optimizer.step()
    return "done"


def silent_overwrite():
    weight = nn.Parameter(torch.ones(3))
    loss = weight.square().sum()
    weight.data.add_(1)
    loss.backward()


def test_a_conflict_raises_pytorchs_error_with_the_diagnosis_attached():
    with pytest.raises(RuntimeError) as plain:
        overwrite()
    with pytest.raises(RuntimeError) as watched, graphcheck.watch() as report:
        overwrite()
    assert str(watched.value).partition("of ")[0] == str(plain.value).partition("of ")[0]
    assert str(watched.value).partition(", is at")[2] == str(plain.value).partition(", is at")[2]
    (note,) = watched.value.__notes__
    assert "error[inplace-overwrite]: hidden += 1 overwrites" in note
    (finding,) = report.findings
    assert (finding.rule, finding.blame.file, finding.silent) == ("inplace-overwrite", __file__, False)


def test_the_other_errors_are_explained_too():
    with pytest.raises(RuntimeError, match="does not require grad") as raised, graphcheck.watch() as report:
        nn.Linear(2, 1)(torch.ones(2)).detach().sum().backward()
    assert "error[detached-loss]" in raised.value.__notes__[0]
    assert [finding.rule for finding in report.findings] == ["detached-loss"]


def test_a_graph_that_outlives_the_watch_is_still_checked():
    with graphcheck.watch():
        hidden = torch.ones(3, requires_grad=True).exp()
    hidden += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        hidden.sum().backward()


def patched_state():
    patches = [vars(owner).get(attribute) for owner, attribute in internals.PATCHES.values()]
    return patches, internals.modes(), vars(threading.Thread)["_bootstrap_inner"]


def test_every_patch_is_undone_also_after_an_exception():
    before = patched_state()
    with pytest.raises(ZeroDivisionError), graphcheck.watch():
        assert not any(ours is theirs for ours, theirs in zip(patched_state()[0], before[0], strict=True))
        1 / 0  # noqa: B018
    assert patched_state() == before
    torch.func.grad(torch.sin)(torch.ones(()))  # it refuses to run under saved-tensor hooks


def test_watches_nest():
    with graphcheck.watch() as outer:
        train()
        with graphcheck.watch() as inner:
            silent_overwrite()
        train()
    assert (outer.backwards, inner.backwards) == (3, 1)
    assert len(outer.findings) == len(inner.findings) == 1


def test_watching_goes_on_after_a_step_that_raised():
    class Broken(torch.optim.SGD):
        def step(self):
            raise ValueError

    with graphcheck.watch() as report:
        with pytest.raises(ValueError):
            Broken([nn.Parameter(torch.ones(1))]).step()
        silent_overwrite()
    assert [finding.rule for finding in report.findings] == ["inplace-overwrite"]


def test_an_optimizer_from_before_the_watch_that_has_yet_to_step_owns_its_parameters():
    body, head = nn.Linear(2, 2), nn.Linear(2, 1)
    fast, _slow = (torch.optim.SGD(net.parameters(), lr=0.1) for net in (body, head))
    with graphcheck.watch() as report:
        for _ in range(4):
            fast.zero_grad()
            head(body(torch.ones(2))).sum().backward()
            fast.step()
    assert (report.findings, report.steps) == ([], {"fast": 4})


def test_nothing_is_kept_alive():
    gc.disable()
    try:
        with graphcheck.watch():
            model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))
            result = model[:2](torch.ones(2))
            storage, weight = weakref.ref(result.untyped_storage()), weakref.ref(model[0].weight)
            del result
            assert storage() is None
            train(model)
            del model
            gc.collect()
            assert weight() is None
    finally:
        gc.enable()


def test_tensors_can_still_be_pickled_copied_and_swapped():
    model = nn.Linear(2, 1)
    with graphcheck.watch() as report:
        train(model)
        assert b"graphcheck" not in pickle.dumps((model, copy.deepcopy(model), torch.from_numpy))
        torch.utils.swap_tensors(model.weight, nn.Parameter(torch.zeros(1, 2)))
        train(model)
    assert report.backwards == 2


@pytest.mark.skipif(not hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"), reason="this torch hides them")
def test_hooks_from_outside_the_block_still_run():
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy), graphcheck.watch() as report:
        overwrite()
    assert (report.findings, report.backwards) == ([], 1)


def test_a_torch_that_hides_outer_hooks_refuses_the_watch_and_keeps_them(monkeypatch):
    monkeypatch.setattr(internals, "SHOWS_ACTIVE_HOOKS", False)
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: packed.append(tensor), lambda _: None):
        with pytest.raises(graphcheck.GraphcheckError, match="outside your own saved-tensor hooks"), graphcheck.watch():
            pass
        torch.ones(1, requires_grad=True).exp()
    assert len(packed) == 1


def test_a_thread_that_outlives_the_watch_is_let_go_and_an_older_one_is_owned_up_to():
    with ThreadPoolExecutor(1) as pool:
        with graphcheck.watch():
            pool.submit(train).result()
        assert pool.submit(lambda: torch.func.grad(torch.sin)(torch.zeros(()))).result() == 1
        with graphcheck.watch() as report:
            pool.submit(silent_overwrite).result()
    assert "a thread from before the watch" in str(report)


@pytest.mark.parametrize("derive", [lambda weight: weight, lambda weight: weight * 1], ids=["leaf", "activation"])
def test_a_custom_function_gets_its_input_back_with_its_attributes(derive):
    class Tagged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            ctx.save_for_backward(weight)
            return weight * 1

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].factor

    weight = nn.Parameter(torch.ones(()))
    with graphcheck.watch():
        given = derive(weight)
        given.factor = 3
        Tagged.apply(given).backward()
    assert weight.grad == 3


def test_a_transformer_keeps_its_fast_path_and_can_be_scripted():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 4), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        plain = encoder(x, src_key_padding_mask=padding)
        with graphcheck.watch():
            assert torch.equal(encoder(x, src_key_padding_mask=padding), plain)
            torch.jit.script(encoder)


def test_past_its_limit_it_gives_up_with_a_message_and_the_program_goes_on(monkeypatch):
    monkeypatch.setattr(saved_index, "MAX_ALIVE", 100)
    x = y = torch.ones((), requires_grad=True)
    with pytest.raises(graphcheck.GraphcheckError, match=r"more than 100 saved.*test_watch\.py"), graphcheck.watch():
        for _ in range(200):
            y = y.sin()
        y.backward()
    assert x.grad > 0


def test_assert_clean():
    assert graphcheck.assert_clean(train, momentum=0.9) == "done"
    for function in (overwrite, silent_overwrite):
        with pytest.raises(AssertionError, match=r"error\[inplace-overwrite\]"):
            graphcheck.assert_clean(function)
    with pytest.raises(AssertionError, match="no backward was seen"):
        graphcheck.assert_clean(lambda: None)
    with pytest.raises(ZeroDivisionError):
        graphcheck.assert_clean(lambda: 1 / 0)


def test_select_and_ignore():
    with graphcheck.watch(ignore=["inplace-overwrite"]) as report:
        silent_overwrite()
    assert report.findings == [] and "1 finding suppressed" in str(report)
    with pytest.raises(graphcheck.GraphcheckError, match="did you mean 'late-freeze'"):
        graphcheck.watch(select="late-freze")


def test_a_single_step_is_said_to_be_too_short(caplog):
    net = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def step():
        net(torch.ones(2)).sum().backward()
        optimizer.step()

    graphcheck.assert_clean(step)
    assert "took only 1 step, too few to check for dead-loss-term" in caplog.text


def test_a_compiled_forward_may_set_attributes():
    class Remembering(torch.nn.Linear):
        def forward(self, x):
            self.has_run = True
            return super().forward(x)

    net = Remembering(2, 1)
    with graphcheck.watch() as report:
        torch.compile(net, backend="eager", fullgraph=True)(torch.ones(2)).sum().backward()
    assert (net.has_run, report.findings) == (True, [])
