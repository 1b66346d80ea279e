"""Some of PyTorch's Python wrappers pass a function mode only a part of their arguments. Ours have to get them all."""

import contextlib
import inspect
import sys
import warnings
from types import FunctionType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import l1_loss
from torch.overrides import TorchFunctionMode

import graphcheck
from graphcheck.agent.check import Check
from graphcheck.agent.experiment import interventions  # noqa: F401  (it defines modes)
from graphcheck.agent.torch_api import internals
from graphcheck.agent.torch_api.wrappers import WholeCallMode

HAS_WEIGHT = "weight" in inspect.signature(l1_loss).parameters
# These check or convert their arguments before they call a mode, so that any value will not do.
CONVERTING = {"backward", "grad"}


class BareMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class Arrived(BaseException):
    """Ends a call once the mode has passed it on, as its arguments are nonsense."""


def recorder():
    return Check().recording(strict=True, locates_non_finite=False)


def wrappers_of_this_torch():
    """Those with an optional parameter. Any other would fail on every call if it lost an argument."""
    owners = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    found = {}
    for owner in (*owners, torch.Tensor):
        for member in list(vars(owner).values()):
            wrapper = inspect.unwrap(member) if type(member) is FunctionType else None
            if type(wrapper) is FunctionType and "handle_torch_function" in wrapper.__code__.co_names:
                found[wrapper.__code__] = wrapper
    return [wrapper for wrapper in found.values() if wrapper.__defaults__ or wrapper.__kwdefaults__]


def lost_arguments(wrapper):
    """Gives each parameter a tensor of its own, and looks at what arrives when the mode passes the call on."""
    parameters = [each for each in inspect.signature(wrapper).parameters.values() if each.kind is not each.VAR_KEYWORD]
    # Some wrappers call a mode only for a subclass.
    given = {each.name: nn.Parameter(torch.zeros(()), requires_grad=False) for each in parameters}
    by_keyword = {each.name: given[each.name] for each in parameters if each.kind is each.KEYWORD_ONLY}
    by_position = [value for name, value in given.items() if name not in by_keyword]
    dispatches, arrived = [], {}

    def note_call(frame, event, _):
        if event == "call" and frame.f_code is internals.MODE_DISPATCHER:
            dispatches.append(frame)
        # It may arrive at a sibling with the same parameters, as for `unique`.
        is_beside_wrapper = event == "call" and frame.f_globals is wrapper.__globals__
        if dispatches and is_beside_wrapper and given.keys() <= set(frame.f_locals):
            arrived.update(frame.f_locals)
            raise Arrived

    with warnings.catch_warnings(), contextlib.suppress(Arrived, Exception):
        warnings.simplefilter("ignore")
        sys.setprofile(note_call)
        try:
            wrapper(*by_position, **by_keyword)
        finally:
            sys.setprofile(None)
    if not dispatches:
        return []
    unpacked = {name: value[0] if type(value) in (tuple, list) else value for name, value in arrived.items()}
    return [name for name, value in given.items() if unpacked.get(name) is not value]


def losses_under(mode):
    wrappers = [wrapper for wrapper in wrappers_of_this_torch() if wrapper.__qualname__ not in CONVERTING]
    with mode:
        losses = {wrapper.__qualname__: lost_arguments(wrapper) for wrapper in wrappers}
    return {name: lost for name, lost in losses.items() if lost}


def test_the_search_finds_what_a_bare_mode_loses():
    assert len(wrappers_of_this_torch()) > 100
    assert losses_under(BareMode())["chain_matmul"] == ["out"]


@pytest.mark.parametrize("make_mode", [recorder, WholeCallMode])
def test_no_wrapper_of_this_torch_loses_an_argument(make_mode):
    assert losses_under(make_mode()) == {}


def test_every_other_mode_of_ours_gets_whole_calls():
    direct = {mode.__name__ for mode in TorchFunctionMode.__subclasses__() if mode.__module__.startswith("graphcheck")}
    assert direct == {"FunctionMode", "WholeCallMode"}


class MaskedError(nn.Module):
    def forward(self, prediction, target, mask):
        return l1_loss(prediction, target, weight=mask)


def train(loss_function):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(3, 8, 4):
        mask = (x[:, :1] > 0).float()
        optimizer.zero_grad()
        loss = loss_function(model(x), torch.where(mask.bool(), x[:, 1:2], -9999.0), mask)
        loss.backward()
        optimizer.step()
    return loss.item(), model.weight.tolist()


@pytest.mark.skipif(not HAS_WEIGHT, reason="l1_loss takes no weight in this torch")
@pytest.mark.parametrize(
    "loss_function",
    [
        MaskedError(),
        lambda prediction, target, mask: F.l1_loss(prediction, target, None, None, "sum", mask),
        lambda prediction, target, mask: F.l1_loss(prediction, target, weight=mask) + F.l1_loss(prediction, mask),
    ],
    ids=["an early import in a module", "by position", "with and without"],
)
def test_a_watched_training_has_the_same_bits(loss_function):
    with graphcheck.watch():
        watched = train(loss_function)
    assert watched == train(loss_function)


@pytest.mark.skipif(not HAS_WEIGHT, reason="l1_loss takes no weight in this torch")
def test_what_the_programs_own_mode_loses_stays_lost():
    with BareMode():
        plain = train(MaskedError())
    with graphcheck.watch(), BareMode():
        inside = train(MaskedError())
    with BareMode(), graphcheck.watch():
        outside = train(MaskedError())
    assert inside == outside == plain


@pytest.mark.filterwarnings("ignore:.*(grad_variables|chain_matmul)")
@pytest.mark.parametrize("make_mode", [recorder, WholeCallMode])
def test_converted_arguments_arrive_once(make_mode):
    x, out = torch.ones(2, requires_grad=True), torch.zeros(2, 2)
    with make_mode():
        torch.autograd.backward(x * 2, grad_variables=torch.tensor([1.0, 3.0]))
        (unused,) = torch.autograd.grad(torch.ones(1, requires_grad=True).sum(), x, materialize_grads=True)
        torch.chain_matmul(torch.eye(2), torch.ones(2, 2), out=out)
    assert (x.grad.tolist(), unused.tolist(), out.sum()) == ([2, 6], [0, 0], 4)
