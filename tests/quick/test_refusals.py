"""Autograd's other errors, beyond the labelled cases."""

import pytest

MODEL = """
        model, x, y = nn.Linear(4, 3), torch.randn(6, 4), torch.randn(6, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        out = model(x)
        logged = out.detach().mean().item()
"""


def lines(text):
    return "".join(f"        {line}\n" for line in text.split("; "))


@pytest.mark.parametrize(
    "rest",
    [
        "loss = (out.data - y).square().mean()  # blame",
        "loss = ((out > 0).float() - y).square().mean()  # blame",
        "(slope,) = torch.autograd.grad(out.sum(), model.weight)  # blame; loss = slope.norm()",
        "loss = out.long().float().mean()  # blame",
        "index = out.max(1)[1]  # blame; loss = index.float().mean()",
        "loss = torch.tensor([out[0].sum(), out[1].sum()]).sum()  # blame",
        "loss = torch.Tensor([out[0].sum(), out[1].sum()]).sum()  # blame",
        "array = out.detach().numpy()  # blame; error = np.square(array).mean(0); loss = torch.from_numpy(error).sum()",
        "total = 0; total += out.sum().item()  # blame; loss = torch.tensor(total / 6)",
        "values = out.flatten().tolist()  # blame; loss = torch.FloatTensor(values).mean()",
        "loss = torch.zeros(3); loss[0] = out.sum().item()  # blame; loss = loss.sum()",
        "action = torch.distributions.Normal(out, 1).sample()  # blame; loss = action.square().mean()",
        "model.requires_grad_(False)  # blame; loss = model(x).sum()",
        "torch.set_grad_enabled(False)  # blame; loss = model(x).sum()",
        "with torch.inference_mode(): out = model(x)  # blame; loss = out.clone().sum()",
        "with torch.no_grad(): loss = out.square().mean()  # blame",
        "target = model(x).detach(); picked = out.argmax(1, keepdim=True).float()  # blame; loss = (picked - target).sum()",
    ],
)
def test_the_line_that_cut_the_graph_is_blamed(check, rest):
    observed = check(MODEL + lines(f"{rest}; loss.backward()"))
    assert observed.only("detached-loss").blame.line == observed.marked("blame")
    assert "requires_grad_() on the loss would" in observed.text


def test_an_unused_input_of_grad_is_named(check):
    observed = check(
        MODEL + lines("x.requires_grad_(); copy = x.detach()  # blame; torch.autograd.grad(model(copy).sum(), x)")
    )
    finding = observed.only("detached-loss")
    assert finding.blame.line == observed.marked("blame")
    assert "does not depend on x" in finding.message


def test_a_lost_trail_gives_candidates_and_no_guess(check):
    observed = check(
        MODEL
        + lines(
            "box = {}; dict.setdefault(box, 1, out.sum().item() + 1); loss = torch.ones(()) * len(box); loss.backward()  # use"
        )
    )
    finding = observed.only("detached-loss")
    assert finding.blame.line == observed.marked("use")
    assert "cannot tell" in finding.message
    assert observed.text.count("candidate:") >= 2


@pytest.mark.parametrize(
    "rest",
    [
        "leaf = torch.zeros(3, requires_grad=True)  # origin; leaf += out[0]  # blame",
        "leaf = torch.zeros(3).requires_grad_()  # origin; leaf[0] = out.sum()  # blame",
        "first, second = out.split(3)  # origin; first.relu_()  # blame",
        "rows = list(out)  # origin; rows[0] *= 2  # blame",
        "with torch.no_grad(): view = out[:2]  # origin; view.mul_(model.bias)  # blame",
        "model.register_full_backward_hook(lambda *_: None); out = model(x.requires_grad_())  # origin; out.relu_()  # blame",
    ],
)
def test_a_refused_write_shows_where_its_target_was_made(check, rest):
    observed = check(MODEL + lines(rest))
    finding = observed.only("forbidden-inplace")
    assert [label.span.line for label in finding.labels] == [observed.marked("origin"), observed.marked("blame")]
    assert "clone" in [fix.kind for fix in finding.fixes]


def test_an_update_by_hand_is_told_to_use_no_grad(check):
    finding = check(MODEL + lines("model.weight -= 0.1")).only("forbidden-inplace")
    assert (finding.fixes[0].kind, finding.tensors[0].name) == ("no-grad", "model.weight")


def test_descent_on_a_plain_leaf_is_not_told_to_go_out_of_place(check):
    observed = check("w = torch.ones(3, requires_grad=True)\n(w * w).sum().backward()\nw -= 0.1 * w.grad")
    assert [fix.kind for fix in observed.only("forbidden-inplace").fixes] == ["no-grad"]


def test_an_error_that_is_raised_again_as_another_is_still_explained(check):
    observed = check(f"""{MODEL}
        try:
            out.detach().sum().backward()
        except RuntimeError as error:
            raise ValueError("training failed") from error
    """)
    observed.only("detached-loss")


@pytest.mark.parametrize(("ending", "status"), [("out.sum().backward()", 0), ("1 / 0", 2)])
def test_an_error_that_the_program_catches_is_its_own_affair(check, ending, status):
    observed = check(f"""{MODEL}
        try:
            out.detach().sum().backward()
        except RuntimeError:
            pass
        {ending}
    """)
    assert (observed.findings, observed.result.status) == ((), status)


DDP = """
        from torch.utils.checkpoint import checkpoint
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.second = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
            def forward(self, x):
                return {forward}
        net = Net()
        model = nn.parallel.DistributedDataParallel(net, find_unused_parameters={flag})
        for x in torch.randn(3, 4, 2):
            {loss}.sum().backward()
"""
TWICE = "checkpoint(self.second, checkpoint(self.second, self.first(x), use_reentrant=True), use_reentrant=True)"


@pytest.mark.parametrize(
    ("forward", "flag", "loss", "advice"),
    [
        ("self.first(x)", False, "model(x)", "find-unused"),
        ("self.first(x), self.second(x)", True, "model(x)[0]", None),
        (TWICE, False, "model(x)", "non-reentrant"),
        ("self.first(x)", True, "net.second(model(x))", "use-in-forward"),
    ],
)
def test_ddp_gets_the_parameter_by_name_and_the_right_flag(check, forward, flag, loss, advice):
    observed = check(DDP.format(forward=forward, flag=flag, loss=loss))
    if advice is None:  # PyTorch copes with an ignored output
        return observed.assert_clean()
    finding = observed.only("ddp-reduction")
    assert [tensor.name for tensor in finding.tensors] == ["net.second.weight"]
    assert finding.fixes[0].kind == advice
    return None


def test_inference_mode_is_marked_and_not_a_no_grad_inside_it(check):
    run = check("""
        with torch.inference_mode():  # switch
            with torch.no_grad():
                hidden = nn.Linear(4, 4)(torch.randn(2, 4))
        nn.Linear(4, 1)(hidden).sum().backward()
    """)
    assert run.only("inference-tensor").labels[0].span.line == run.marked("switch")


def test_a_copy_by_asarray_is_told_to_keep_the_graph(check):
    run = check("torch.asarray(nn.Linear(4, 1)(torch.ones(4)).sum(), requires_grad=False, copy=True).backward()")
    assert run.only("detached-loss").fixes[0].kind == "keep-graph"
