"""Each hidden writer, twice: what plain PyTorch does with it, and what graphcheck says.

The first half fails when a new release of torch starts to raise, or to give the right gradient.
"""

import textwrap

import pytest

from tests.support import execute

SETUP = """
    from torch.utils.checkpoint import checkpoint
    import torch.distributed as dist
    def gradient(write):
        torch.manual_seed(0)
        x, w = torch.randn(4, 4, requires_grad=True), nn.Parameter(torch.randn(4, 4))
        w.grad = torch.ones(4, 4)
{forward}
        if write:
{write}  # blame
        loss.backward()
        return x.grad
    print(torch.allclose(gradient(False), gradient(True), atol=1e-5))
"""
MULTIPLY = "loss = (x * w).sum()"
CUSTOM = """
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w): ctx.w = w; return x * w
    @staticmethod
    def backward(ctx, grad): return grad * {factor}, None
loss = Scale.apply(x, w).sum()
"""
NORM = "norm = nn.BatchNorm1d(4).train({training}); loss = (norm(x) * w).sum(); norm.train()"
BUMP = "with torch.no_grad(): w.add_(1)"


def program(forward, write):
    return SETUP.format(forward=textwrap.indent(forward.strip(), " " * 8), write=textwrap.indent(write, " " * 12))


WRONG = {
    **{
        f"fused {name}": (MULTIPLY, f"torch.optim.{name}([w], lr=0.5, fused=True).step()", "step-before-backward")
        for name in ("SGD", "Adam", "AdamW", "Adagrad")
    },
    ".data": (MULTIPLY, "w.data.add_(1)", "inplace-overwrite"),
    ".data[...] =": (MULTIPLY, "w.data[1] = 7", "inplace-overwrite"),
    ".data =": (MULTIPLY, "w.data = w.data + 1", "inplace-overwrite"),
    ".data = on an activation": ("h = x * 2; loss = h.sin().sum()", "h.data = h.data + 1", "inplace-overwrite"),
    "vector_to_parameters": (MULTIPLY, "nn.utils.vector_to_parameters(torch.ones(16), [w])", "inplace-overwrite"),
    "foreach on .data": (MULTIPLY, "torch._foreach_mul_([w.data], 2)", "inplace-overwrite"),
    "set_ alias": (MULTIPLY + "; alias = torch.empty(0).set_(w.data)", "alias.add_(1)", "inplace-overwrite"),
    "unsafe_chunk alias": (MULTIPLY, "w.detach().unsafe_chunk(2)[1].add_(1)", "inplace-overwrite"),
    "NumPy": (MULTIPLY, "w.detach().numpy()[0] = 7", "inplace-overwrite"),
    "DLPack": (MULTIPLY, "torch.from_dlpack(w.detach()).add_(1)", "inplace-overwrite"),
    "storage": (MULTIPLY, "w.untyped_storage().fill_(0)", "inplace-overwrite"),
    "batch-norm statistics": (NORM.format(training=False), "norm(5 * torch.randn(8, 4))", "inplace-overwrite"),
    "save_on_cpu": (f"with torch.autograd.graph.save_on_cpu(): {MULTIPLY}", BUMP, "inplace-overwrite"),
    "own hooks": (
        f"with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t): {MULTIPLY}",
        BUMP,
        "inplace-overwrite",
    ),
    "ctx attribute": (CUSTOM.format(factor="ctx.w"), BUMP, "inplace-overwrite"),
    **{
        f"checkpoint, reentrant={flag}": (
            f"loss = checkpoint(lambda h: (h * w).sin(), x, use_reentrant={flag}).sum()",
            BUMP,
            "stale-recompute",
        )
        for flag in (True, False)
    },
}

RIGHT = {
    "equal values": (MULTIPLY, "w.data.copy_(w.data.clone())"),
    "negative zero": ("w.data[0] = -0.0; " + MULTIPLY, "w.data.add_(0.0)"),
    "restored": (MULTIPLY, "kept = w.data.clone(); w.data.zero_(); w.data.copy_(kept)"),
    "restored up to rounding": (MULTIPLY, "offset = torch.randn(4, 4) / 20; w.data.add_(offset); w.data.sub_(offset)"),
    "normalised again": ("w.data /= w.data.norm(); " + MULTIPLY, "w.data /= w.data.norm()"),
    "beside the slice": ("loss = (x[0] * w[0]).sum()", "w.data[1:].add_(1)"),
    "between the columns": ("loss = (x[0] * w[:, 0]).sum()", "w.data[:, 1].add_(1)"),
    "a fused step of size zero": (MULTIPLY, "torch.optim.Adam([w], lr=0.0, fused=True).step()"),
    ".data = behind a saved view": ("loss = F.linear(x, w).sum()", "w.data = w.data + 1"),
    "statistics in training mode": (NORM.format(training=True), "norm(5 * torch.randn(8, 4))"),
    "hooks that copy": (f"with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t): {MULTIPLY}", BUMP),
    "an unread ctx attribute": (CUSTOM.format(factor="torch.ones(ctx.w.shape)"), BUMP),
    "a weight that no gradient needs": (
        "conv = nn.Conv1d(4, 4, 1); loss = (conv(w.detach()) * x).sum()",
        "conv.weight.data.add_(1)",
    ),
    "the sign that relu saved": ("h = x.relu(); loss = h.sum()", "h.data.mul_(3)"),
    "a checkpoint's output": (
        "h = checkpoint(lambda h: h.sin() * w, x, use_reentrant=False); loss = h.sum()",
        "h += 1",
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_write_that_pytorch_misses_is_found(check, name):
    forward, write, rule = WRONG[name]
    observed = check(program(forward, write))
    assert execute(observed.path) == ("False\n", None)

    finding = observed.only(rule)
    assert finding.silent
    assert finding.blame.line == observed.marked("blame")
    assert "PyTorch will not raise here, and the gradient is wrong" in observed.text
    assert observed.printed == "False\n"


@pytest.mark.parametrize("name", RIGHT)
def test_a_write_that_leaves_the_gradient_right_is_no_finding(check, name):
    observed = check(program(*RIGHT[name]))
    assert execute(observed.path) == ("True\n", None)
    observed.assert_clean()


@pytest.mark.parametrize("write", ["w.data[700, 3] += 0.01", "w.data[5, :2] = w.data[5, :2].flip(0)"])
def test_a_small_change_in_a_large_tensor_is_not_taken_for_rounding(check, write):
    check(f"w = nn.Parameter(torch.randn(1000, 1000)); loss = w.sin().sum(); {write}; loss.backward()").only(
        "inplace-overwrite"
    )


@pytest.mark.parametrize("share", ["torch.from_numpy(array)", "torch.as_tensor(array)", "torch.Tensor(array)"])
def test_an_unseen_write_blames_the_line_that_shared_the_memory(check, share):
    observed = check(f"""
        array = np.ones((2, 3), dtype=np.float32)
        loss = nn.Linear(3, 1)({share}).sum()  # shared
        array += 1
        loss.backward()
    """)
    assert observed.only("inplace-overwrite").blame.line == observed.marked("shared")
    assert "cannot see" in observed.text


@pytest.mark.parametrize("reentrant", [True, False])
class TestCheckpoints:
    def run(self, check, reentrant, body, between="pass"):
        return check(f"""
            from torch.utils.checkpoint import checkpoint
            class Block(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.fc, self.norm, self.scale = nn.Linear(4, 4), nn.BatchNorm1d(4), 2.0
                    self.register_buffer("count", torch.ones(())); self.register_buffer("scratch", torch.ones(4))
                def forward(self, h):
                    {body}  # body
            block, x = Block(), torch.randn(5, 4, requires_grad=True)
            loss = sum(checkpoint(block, x + i, use_reentrant={reentrant}).square().sum() for i in range(2))
            {between}
            loss.backward()
        """)

    def test_a_write_inside_the_segment(self, check, reentrant):
        observed = self.run(check, reentrant, "return self.fc(self.fc(h).exp().add_(1))")
        finding = observed.only("inplace-overwrite")
        assert (finding.blame.line, finding.silent) == (observed.marked("body"), not reentrant)

    def test_state_that_the_forward_advances(self, check, reentrant):
        observed = self.run(check, reentrant, "self.count += 1; return (h * self.count.clone()).sin()")
        assert observed.only("stale-recompute").tensors[0].name == "block.count"

    def test_a_mode_switched_before_the_backward(self, check, reentrant):
        observed = self.run(check, reentrant, "return (self.fc(h) * self.scale).sin()", "block.scale = 3.0")
        observed.only("stale-recompute")
        assert "3.0 in place of 2.0" in observed.text

    def test_batch_norm_and_dropout_are_fine(self, check, reentrant):
        self.run(check, reentrant, "return F.dropout(self.norm(self.fc(h)).relu_(), 0.5)").assert_clean()

    def test_a_statistic_that_never_reaches_the_graph_is_fine(self, check, reentrant):
        body = "self.count.copy_(0.9 * self.count + h.detach().mean()); self.norm.momentum = None; return self.norm(h)"
        self.run(check, reentrant, body).assert_clean()

    def test_a_buffer_that_the_segment_refills_is_fine(self, check, reentrant):
        self.run(check, reentrant, "self.scratch.copy_(h.detach()[0]); return (h + self.scratch).sin()").assert_clean()


class TestAutocast:
    LOOP = """
        model = {model}
        optimizer = torch.optim.SGD(model.parameters(), lr={lr})
        x, losses = torch.randn(8, 4), []
        with torch.autocast("cpu", dtype=torch.bfloat16, cache_enabled={cache}):
            for _ in range(3):
                loss = model(x).float().square().mean()
                optimizer.zero_grad(); loss.backward(); losses.append(loss.item())
                {update}  # update
        print(len(set(losses)))
    """

    def run(self, check, model="nn.Linear(4, 4)", lr=0.5, cache=True, update="optimizer.step()"):
        return check(self.LOOP.format(model=model, lr=lr, cache=cache, update=update))

    @pytest.mark.parametrize("update", ["optimizer.step()", "[p.data.sub_(p.grad) for p in model.parameters()]"])
    def test_the_loss_stands_still(self, check, update):
        observed = self.run(check, update=update)
        assert execute(observed.path) == ("1\n", None)
        assert observed.only("stale-autocast").blame.line == observed.marked("update")

    @pytest.mark.parametrize("harmless", [{"cache": False}, {"lr": 0.0}, {"model": "nn.LayerNorm(4)"}])
    def test_no_old_cast_is_used(self, check, harmless):
        self.run(check, **harmless).assert_clean()


@pytest.mark.parametrize(("mode", "rules"), [("train", []), ("eval", ["inplace-overwrite"])])
def test_a_second_derivative_needs_the_running_statistics_only_in_eval_mode(check, mode, rules):
    run = check(f"""
        net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).{mode}()
        inner = torch.autograd.grad(net(torch.randn(16, 4)).square().mean(), net[0].weight, create_graph=True)
        (net.train()(torch.randn(16, 4)).square().mean() + inner[0].square().sum()).backward()
    """)
    assert run.error is None and sorted(set(run.rules)) == rules
