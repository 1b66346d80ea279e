"""The rules that call a model again: what they find, what they leave alone, and that the program cannot tell."""

import pytest

from graphcheck.agent.check import MODEL_RULES
from graphcheck.agent.torch_api import internals
from tests import model_programs as programs
from tests.support import execute, require

FAULTY = {
    "samples-mixed": programs.MIXED,
    "future-leak": programs.LEAKING,
    "misaligned-labels": programs.MISALIGNED,
    "constant-output": programs.CONSTANT,
}
pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")


def alarms(observed):
    assert observed.error is None, observed.error
    return [(each.rule, each.blame.line) for each in observed.findings if each.fails and each.rule in MODEL_RULES]


@pytest.mark.parametrize(("rule", "name"), [(rule, name) for rule, table in FAULTY.items() for name in table])
def test_a_fault_is_blamed_on_its_line(check, rule, name):
    observed = check(FAULTY[rule][name], locate=False)
    assert alarms(observed) == [(rule, observed.marked("blame"))], observed.text


@pytest.mark.parametrize("name", programs.CORRECT)
def test_a_look_alike_raises_no_alarm(check, name):
    observed = check(programs.CORRECT[name], locate=False)
    assert alarms(observed) == [], observed.text


def test_the_evidence_names_a_sample_and_how_far_it_moved(check):
    finding = check(programs.MIXED["gru without batch_first"]).only("samples-mixed")
    assert finding.message == "GRU takes the 12 samples of a batch for the steps of a sequence"
    assert finding.notes[0].startswith("replacing sample 0 moved the prediction for sample 1 by up to 0.0")


STATEFUL = """
import random
class Cache:
    def __init__(self):
        self.keys = []
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift, self.norm = nn.LazyLinear(6, bias=False), nn.BatchNorm1d(5)
        self.rnn = nn.GRU(6, 3, batch_first=FIRST)
        self.register_buffer("average", torch.zeros(()))
        self.calls, self.state = 0, None
    def forward(self, x, cache):
        self.calls += 1
        print("call", self.calls, random.random(), np.random.rand())
        x.mul_(0.5)
        h, state = self.rnn(F.dropout(self.norm(self.lift(x))).float(), self.state)
        self.state = state.detach().float()
        self.average.lerp_(h.detach().mean().float(), 0.1)
        cache.keys.append(h.sum().item())
        return h[:, -1] + 0.01 * len(cache.keys)
random.seed(0), np.random.seed(0)
model, cache, seen = Net(), Cache(), []
model.rnn.register_forward_hook(lambda *_: seen.append(1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    with torch.autocast("cpu"):
        loss = F.cross_entropy(model(torch.randn(8, 5, 4), cache), torch.arange(8) % 3)
        loss.backward()
        if step == 1:  # it would get the casts that an experiment had left in autocast's cache
            model(torch.randn(8, 5, 4), cache).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
print(cache.keys, len(seen), torch.rand(1), [value.tolist() for value in model.state_dict().values()])
"""


@pytest.mark.parametrize("batch_first", [True, False])
def test_the_program_goes_on_as_if_nothing_had_happened(check, batch_first):
    observed = check(STATEFUL.replace("FIRST", str(batch_first)))
    assert len(alarms(observed)) == (not batch_first)
    assert [model.untested for model in observed.result.models] == [{}]
    assert (observed.printed, None) == execute(observed.path)


SWAPS_WEIGHTS = """
class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Sequential(nn.Sequential(nn.Linear(4, 3))))
    def forward(self, x):
        return torch.func.functional_call(self.net, {name: 2 * p for name, p in self.net.named_parameters()}, x)
model = Scaled()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    optimizer.zero_grad()
    F.cross_entropy(model(torch.randn(8, 4)), torch.arange(8) % 3).backward()
    optimizer.step()
print([value.tolist() for value in model.state_dict().values()])
"""


def test_weights_that_the_forward_swaps_for_a_while_are_the_models_own_afterwards(check):
    observed = check(SWAPS_WEIGHTS)
    assert [model.untested for model in observed.result.models] == [{}]
    assert (observed.printed, observed.error) == execute(observed.path)


@pytest.mark.parametrize(
    "name", ["masked model", "encoder and decoder that copy", "causal model that also learns its padding"]
)
def test_a_correct_model_is_called_at_most_ten_more_times(check, name, tmp_path):
    log = tmp_path / "calls"  # a counter in the program would be put back
    counting = f"model.register_forward_pre_hook(lambda *_: open({str(log)!r}, 'ab', 0).write(b'.') and None)\n"
    source = programs.CORRECT[name].replace("range(2)", "range(6)").replace("optimizer =", counting + "optimizer =")
    with pytest.warns(ResourceWarning):
        observed = check(source)
    assert observed.result.models[0].untested == {}
    assert 4 <= log.stat().st_size - 6 <= 10


def test_the_call_of_a_module_is_patched_for_one_step_only(check):
    owner, name = internals.MODULE_CALLER
    source = programs.classifier(programs.LIFT, "return s.out(s.lift(x).mean(1))", steps=4)
    observed = check(source + f"    print(hasattr(nn.Module.{name}, '__wrapped__'))\n")
    assert observed.printed.split() == ["True", "False", "False", "False"]
    check(source.replace("range(4)", "range(1)"))
    assert getattr(owner, name).__code__ is internals.MODULE_CALL


@pytest.mark.parametrize(
    ("old", "new", "options", "reason"),
    [
        ("", "", {"strict": True}, "only a dry run"),
        ("range(2)", "range(1)", {}, "second step"),
        ("F.cross_entropy(model(x), y)", "model(x).exp().mean()", {}, "no loss function"),
        ("return s.out", "next(s.ticks)\n        return s.out", {}, "advance an iterator"),
        ("return s.out", "assert torch.is_grad_enabled()\n        return s.out", {}, "raises AssertionError"),
    ],
)
def test_a_model_that_was_not_tested_is_recorded_with_the_reason(check, old, new, options, reason):
    source = programs.classifier("s.rnn, s.ticks = nn.GRU(4, 8), iter(range(2))", "return s.out(s.rnn(x)[0][:, -1])")
    observed = check(source.replace(old, new), **options)
    (model,) = observed.result.models
    assert (alarms(observed), model.modules, model.tested) == ([], ("model",), ())
    assert set(model.untested) == set(MODEL_RULES) and reason in model.untested["samples-mixed"]


def test_each_of_several_models_is_tested(check):
    observed = check("""
        good, head = nn.GRU(4, 3, batch_first=True), nn.Linear(3, 3)
        bad = nn.GRU(4, 3)  # blame
        for rnn in (good, bad):
            optimizer = torch.optim.SGD([*rnn.parameters(), *head.parameters()], lr=0.1)
            for x in torch.randn(2, 8, 5, 4):
                optimizer.zero_grad()
                F.cross_entropy(head(rnn(x)[0][:, -1]), torch.arange(8) % 3).backward()
                optimizer.step()
    """)
    assert alarms(observed) == [("samples-mixed", observed.marked("blame"))]
    assert [len(model.tested) for model in observed.result.models] == [4, 4]


def test_a_step_that_runs_in_the_optimizers_closure_is_tested(check):
    """As Lightning's does."""
    observed = check("""
        rnn = nn.GRU(4, 3)  # blame
        optimizer = torch.optim.SGD(rnn.parameters(), lr=0.1)
        for x in torch.randn(2, 8, 5, 4):
            optimizer.zero_grad()
            optimizer.step(lambda: F.cross_entropy(rnn(x)[0][:, -1], torch.arange(8) % 3).backward())
    """)
    assert alarms(observed) == [("samples-mixed", observed.marked("blame"))]


TRANSFORMERS = """
import transformers
sizes = dict(vocab_size=30, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("{name}", **sizes))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for t in torch.randint(1, 30, (2, 4, 11)):
    optimizer.zero_grad()
    model({arguments}).loss.backward()  # blame
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments", "rule"),
    [
        ("llama", "t, labels=t", None),
        ("llama", "input_ids=t[:, :-1], labels=t[:, 1:]", "misaligned-labels"),
        ("bert", "t, labels=t", "future-leak"),  # without is_decoder=True
    ],
)
def test_a_model_of_transformers(check, name, arguments, rule):
    require("transformers")
    import transformers

    assert transformers.LlamaForCausalLM and transformers.BertLMHeadModel  # an import is slow while it is recorded
    observed = check(TRANSFORMERS.format(name=name, arguments=arguments))
    assert alarms(observed) == ([(rule, observed.marked("blame"))] if rule else [])
    assert [model.untested for model in observed.result.models] == [{}]
