"""Custom Functions whose backward is wrong, and those that only look so."""

import textwrap

import pytest

import graphcheck
from tests.support import execute

TEMPLATE = """
{before}
class Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx, {parameters}):
{forward}

    @staticmethod
    def backward(ctx, g, *others):
{backward}

net, extra = nn.Linear(4, 5), nn.Parameter(torch.rand(5) + 0.5)
optimizer = torch.optim.SGD([*net.parameters(), *([extra] if "extra" in {call!r} else [])], lr=0.01)
for step in range(2):
    x = torch.randn(6, 4, requires_grad=True)
    h = net(x)
    out = {call}
    {loss}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item(), net.weight.tolist(), torch.rand(1).item(), {shown})
"""
FIT = "loss = (out - torch.rand(out.shape)).square().mean()"
PENALTY = "loss = torch.autograd.grad(out.square().sum(), x, create_graph=True)[0].square().mean() + out.mean()"
KEEP = "ctx.save_for_backward(x); "
GET = "x, = ctx.saved_tensors; "


def program(forward, backward, parameters="x", call="Op.apply(h)", loss=FIT, before="", shown="0"):
    bodies = {
        "forward": textwrap.indent(forward, " " * 8),
        "backward": textwrap.indent(f"{backward}  # blame", " " * 8),
    }
    return TEMPLATE.format(**bodies, parameters=parameters, call=call, loss=loss, before=before, shown=shown)


def each(programs):
    return pytest.mark.parametrize("source", programs.values(), ids=programs)


FILL = "ctx.at = at; rows.data[at] = row; return rows"
FILLING = {"parameters": "rows, row, at", "call": "Op.apply(Op.apply(torch.zeros(2, 6, 5), h, 0), h.sin(), 1)"}

WRONG = {
    "a buffer that is filled, with a wrong gradient for the row": program(
        FILL, "return g, g[ctx.at].flip(0), None", **FILLING
    ),
    "softmax without its second term": program(
        "y = x.softmax(1); ctx.save_for_backward(y); return y", "y, = ctx.saved_tensors; return g * y * (1 - y)"
    ),
    "a norm that ignores its own slope, cast to float32": program(
        "r = x.float().square().mean(1, True).rsqrt(); ctx.r = r; return (x.float() * r).to(x.dtype)",
        "return g * ctx.r",
    ),
    "masked rows that get gradient": program(
        "ctx.save_for_backward(x); return (x * mask).square()",
        GET + "return 2 * g * x, None",
        "x, mask",
        "Op.apply(h, torch.arange(6)[:, None] > 1)",
    ),
    "repeated indices that are not summed": program(
        "ctx.index = index; return x[index]",
        "out = torch.zeros(6, 5); out[ctx.index] = g; return out, None",
        "x, index",
        "Op.apply(h, torch.tensor([0, 0, 0, 1, 2, 2, 3]))",
    ),
    "through NumPy": program(KEEP + "return torch.from_numpy(np.sin(x.detach().numpy()))", GET + "return g * x.sin()"),
    "float32 only": program(
        "assert x.dtype == torch.float32; " + KEEP + "return x.tanh()", GET + "return g * x.cos() * x"
    ),
    "an input that it overwrote": program(
        "x.exp_(); ctx.mark_dirty(x); " + KEEP + "return x", GET + "return g * x.exp()"
    ),
    "interpolation, which rounds to find its cell": program(
        "i = x.floor(); ctx.i = i; return i.cos() + (x - i) * ((i + 1).cos() - i.cos())",
        "return g * ((ctx.i + 1).cos() + ctx.i.cos())",
    ),
    "a mean in the place of a sum": program(
        "ctx.save_for_backward(x, w); return x * w",
        "x, w = ctx.saved_tensors; return g * w, (g * x).mean(0)",
        "x, w",
        "Op.apply(h, extra)",
    ),
    "zeros for a parameter": program(
        "ctx.save_for_backward(w); return x * w",
        "w, = ctx.saved_tensors; return g * w, torch.zeros_like(w)",
        "x, w",
        "Op.apply(h, extra)",
    ),
    "a saved intermediate under a penalty": program(
        "ctx.slope = 1 - x.tanh() ** 2; return x.tanh()", "return g * ctx.slope", loss=PENALTY
    ),
}
RIGHT = {
    "a buffer that is filled row by row": program(FILL, "return g, g[ctx.at], None", **FILLING),
    "a kink": program(KEEP + "return x.abs()", GET + "return g * x.sign()", call="Op.apply(h * (h > 0))"),
    "a saturated softmax": program(
        "y = (x * 1e4).softmax(1); ctx.y = y; return y.clone()",
        "return 1e4 * ctx.y * (g - (g * ctx.y).sum(1, True))",
        call="Op.apply(h) + h",
    ),
    "a spike": program(KEEP + "return (x > 0.3).float()", GET + "return g / (1 + 5 * (x - 0.3).abs()) ** 2"),
    "signs with a scale from the data": program(
        KEEP + "return x.sign() * x.abs().mean()", GET + "return g * (1 - x.tanh() ** 2)"
    ),
    "a learnt step size": program(
        "ctx.save_for_backward(x / s); return (x / s).round() * s",
        "q, = ctx.saved_tensors; return g, (g * (q.round() - q)).sum(0)",
        "x, s",
        "Op.apply(h * 4, extra)",
    ),
    "a quantised product": program(
        "ctx.save_for_backward(x, w); s = x.abs().max() / 7; return (x / s).round() * s * w",
        "x, w = ctx.saved_tensors; return g * w, (g * x).sum(0)",
        "x, w",
        "Op.apply(h, extra)",
    ),
    "a smooth slope for ReLU": program(KEEP + "return x.relu()", GET + "return g * x.sigmoid()"),
    "reversal": program("return x.view_as(x)", "return -0.3 * g"),
    "a factor that is an argument": program(
        KEEP + "ctx.k = k; return x.sin()", GET + "return -ctx.k * g * x.cos(), None", "x, k", "Op.apply(h, 0.3)"
    ),
    "a bound that is reached": program(KEEP + "return x.exp()", GET + "return g * x.clamp(max=0).exp()"),
    "a gradient that is normalised": program(KEEP + "return x.sin()", GET + "return g * x.cos() / g.norm()"),
    "guided backpropagation": program(KEEP + "return x.relu()", GET + "return g * (x > 0) * (g > 0)"),
    "dropout": program("ctx.m = (torch.rand_like(x) > 0.5) * 2; return x * ctx.m", "return g * ctx.m"),
    "a sparsified gradient": program(KEEP + "return x.sin()", GET + "return F.dropout(g * x.cos())"),
    "feedback alignment": program(
        "ctx.b = b; return x @ w", "return g @ ctx.b, None, None", "x, w, b", "Op.apply(h, *torch.randn(2, 5, 5))"
    ),
    "an approximation": program(
        KEEP + "return F.gelu(x)", GET + "return torch.ops.aten.gelu_backward(g, x, approximate='tanh')"
    ),
    "a second output that is only logged": program(
        KEEP + "return x.sin(), x.sum()", GET + "return g * x.cos()", call="Op.apply(h)[0]"
    ),
    "None for data": program(
        "ctx.save_for_backward(y); return x * y",
        "return g * ctx.saved_tensors[0], None",
        "x, y",
        "Op.apply(h, x[:, :1].exp())",
    ),
    "a backward that overwrites what it saved, and counts": program(
        "calls.append(1); total.add_(1); ctx.save_for_backward(x.cos()); return x.sin()",
        "print('ran'); return ctx.saved_tensors[0].mul_(g)",
        before="calls, total = [], torch.zeros(())",
        shown="calls, total",
    ),
    "a second derivative": program(KEEP + "return x.sin()", GET + "return g * x.cos()", loss=PENALTY),
    "a graph of the gradient that nothing uses": program(
        "ctx.slope = x.cos(); return x.sin()",
        "return g * ctx.slope",
        loss="torch.autograd.grad(out.sum(), x, create_graph=True); " + FIT,
    ),
    "bfloat16": program(KEEP + "return x.sin()", GET + "return g * x.cos()", call="Op.apply(h.bfloat16()).float()"),
    "a symmetric matrix": program(
        "ctx.save_for_backward(x); return torch.linalg.cholesky(x).diagonal().log().sum() * 2",
        GET + "return g * x.inverse()",
        call="Op.apply(h.T @ h + torch.eye(5))",
    ),
}
DOUBTFUL = {
    "a factor of two": program(KEEP + "return x.square()", GET + "return g * x"),
    "a loss that ignores its upstream gradient": program(
        KEEP + "return x.square().sum()", GET + "return 2 * x", loss="loss = out"
    ),
    "a bound by where": program(KEEP + "return x.exp()", GET + "return g * torch.where(x > 0, 1, x.exp())"),
}
UNJUDGED = {
    "noise from a generator of its own": program(
        "ctx.n = torch.tensor(rng.random(5)); return x * ctx.n.to(x)",
        "return g * ctx.n.to(g)",
        before="rng = np.random.default_rng(0)",
    ),
    "half precision only": program(
        "assert x.dtype == torch.bfloat16; return x * 2", "return g * 3", call="Op.apply(h.bfloat16()).float()"
    ),
    "a collective": program(
        "x = x * 2; torch.distributed.all_reduce(x); return x",
        "return g * 3",
        before="d = torch.distributed; d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1)",
    ),
}


@each(WRONG)
def test_a_wrong_backward_is_blamed(check, source):
    observed = check(source)
    finding = observed.only("wrong-backward")
    assert (finding.severity, finding.blame.line) == ("warning", observed.marked("blame")), observed.text


@each(RIGHT)
def test_a_right_or_deliberate_backward_is_passed_and_its_results_stay(check, source):
    observed = check(source)
    assert (observed.findings, observed.error, observed.result.remarks) == ((), None, ()), observed.text
    assert observed.printed == execute(observed.path)[0]


@each(DOUBTFUL)
def test_where_intent_decides_there_is_a_note(check, source):
    assert [(finding.rule, finding.severity) for finding in check(source).findings] == [("wrong-backward", "note")]


@each(UNJUDGED)
def test_a_function_that_cannot_be_judged_is_named(check, source):
    observed = check(source)
    assert (observed.findings, observed.error) == ((), None)
    assert "the backward of Op was not compared with its forward" in observed.text


def test_the_numbers_of_the_report_are_those_of_the_real_gradient(check):
    source = program(KEEP + "return x**3", GET + "return g * x", call="Op.apply(extra[0] * 0 + 2)", loss="loss = out")
    (finding,) = (finding for finding in check(source).findings if finding.rule == "wrong-backward")
    assert finding.notes == ("for x, finite differences give 12, and the backward gives 2",)


def test_in_a_real_run_no_function_runs_again(project):
    path = project(program("print('forward'); return x * 2", "return g * torch.rand(5)"))
    with graphcheck.watch() as report:
        printed, _ = execute(path)
    assert printed.count("forward") == 2
    assert "the backward of Op was not compared" in str(report)
