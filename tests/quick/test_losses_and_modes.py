"""The rules about what reaches a loss and about the life of a model, on forms and look-alikes beyond the fixtures."""

import re

import pytest

from graphcheck.base.events import Span
from graphcheck.fixes.edits import Sources, Splice
from graphcheck.fixes.plan import corrections_for
from graphcheck.fixes.program import Program
from graphcheck.fixes.reaching import unreached_lines
from graphcheck.lint.measurements import Line
from tests import programs

HELPERS = (programs.HERE / "losses" / "helpers.py").read_text(encoding="utf-8").partition("\n")[2]

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def run(check):
    def run(source, **options):
        return check(re.sub(r"(?m)^from tests\.programs\.losses\.helpers .*$", lambda _: HELPERS, source), **options)

    return run


@programs.each("losses/buggy")
def test_a_bug_gets_one_finding_on_its_line(run, program):
    observed = run(program.source)
    assert observed.rules == [program.rule], observed.text
    finding = observed.only(program.rule)
    assert finding.fixes and finding.blame.line == observed.marked("blame"), observed.text


@programs.each("losses/correct")
def test_a_look_alike_gets_not_even_a_note(run, program):
    observed = run(program.source)
    assert (observed.findings, observed.error) == ((), None), observed.text


@programs.each("losses/notes")
def test_where_intent_decides_there_is_only_a_note(run, program):
    assert [(finding.rule, finding.severity) for finding in run(program.source).findings] == [(program.rule, "note")]


@pytest.mark.parametrize("copy", ["double()", "clone()", "cpu()", "bfloat16().float()", "type(torch.float64)"])
@pytest.mark.parametrize(
    ("activation", "rules"),
    [("softmax(1)", ["double-activation"]), ("sigmoid()", ["wrong-loss-input"]), ("log_softmax(1)", [])],
)
def test_a_cast_or_a_copy_does_not_hide_an_activation(run, copy, activation, rules):
    lines = f"net = nn.Linear(4, 3)\nupdate(net, F.cross_entropy(net(batch()).{activation}.{copy}, labels()))\n"
    assert run(HEAD + lines).rules == rules


EDITS = {
    "policy_gradient_with_a_column_of_log_probabilities": "-(chosen.squeeze(1) * torch.randn(8))",
    "weights_for_each_sample_on_a_loss_with_kept_axes": "(errors.flatten() * torch.rand(6))",
    "sigmoid_before_a_cross_entropy": "scores = net(batch())  #",
    "relu_before_a_binary_loss": "nn.Linear(4, 1),\n)",
    "train_that_is_called_only_before_the_epochs": "    net.train()\n    for _ in range(10):",
    "functional_dropout_that_is_not_told_the_mode": "0.3, training=self.training)",
    "loop_that_puts_a_relu_after_every_layer": None,
    "likelihood_from_a_distribution": None,
    "sigmoid_for_images_from_minus_one_to_one": None,
}
HEAD = "from tests.programs.losses.helpers import *\nimport torch.nn.functional as F\n"
WITHOUT_AN_EDIT = {
    "another term needs the probabilities": """
net = nn.Linear(4, 1)
out = net(batch()).sigmoid()
update(net, F.binary_cross_entropy_with_logits(out, torch.rand(8, 1)) + out.mean())
""",
    "a metric needs the probabilities": """
net = nn.Linear(4, 1)
out = net(batch()).sigmoid()
update(net, F.binary_cross_entropy_with_logits(out, torch.rand(8, 1)))
positives = (out > 0.5).sum()
""",
    "one line builds every relu": """
net = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(2)))
update(net, F.cross_entropy(net(batch()), labels()))
""",
    "train() would thaw a frozen layer": """
net = noisy()
net[1].eval()
for _ in range(2):
    update(net, F.cross_entropy(net(batch()), labels()))
    net.eval()
    net(batch())
""",
}


def edited(observed):
    """The program after the first edit that is proposed for its one finding."""
    (finding,) = (finding for finding in observed.findings if finding.fails)
    sources = Sources()
    edits = corrections_for(Program(sources, observed.result), finding)
    return sources.spliced(edits[0].splices)[str(observed.path)].text if edits else None


@pytest.mark.parametrize(("name", "expected"), EDITS.items(), ids=EDITS)
def test_the_evident_edit_leaves_no_finding(run, name, expected):
    text = edited(run((programs.HERE / "losses" / "buggy" / f"{name}.py").read_text(encoding="utf-8")))
    if expected is None:
        assert text is None
    else:
        assert expected in text
        run(text).assert_clean()


@pytest.mark.parametrize("source", WITHOUT_AN_EDIT.values(), ids=WITHOUT_AN_EDIT)
def test_an_edit_that_would_break_something_else_is_not_proposed(run, source):
    assert edited(run(HEAD + source)) is None


def test_a_proof_needs_the_edit_and_the_lines_of_the_finding_to_run(tmp_path):
    path = str(tmp_path / "train.py")
    (tmp_path / "train.py").write_text("a = 1\nb = 2\n")
    base = Sources()
    after = base.spliced([Splice(path, 0, 0, "c = 3\n")])

    def unreached(*ran):
        lines = unreached_lines(base, after, [Span(path, 2, 2)], {Line(path, 2)}, {Line(path, n) for n in ran})
        return [line.number for line in lines]

    assert (unreached(1, 2, 3), unreached(1, 2), unreached(2, 3)) == ([], [3], [1])
