"""`graphcheck fix` on the labelled programs, with the real verifier, and judged by an oracle of its own."""

import re

import pytest

from tests import cases, oracle, trainers
from tests.cases import FIXTURES, Case, each
from tests.forking import command_in_forks
from tests.one_line_faults import REPAIRED, version
from tests.support import in_fork

# These have no label for it, as their twins differ in more than the bug.
OTHERS = {
    "learning/lipschitz_critic": "create_graph=True",
    "learning/sentence_pair_accumulation": "MAX_NORM)\n            optimizer.step()",
    "learning/car_mask_mixed_precision": "scaler.unscale_(optimizer)\n        nn.utils.clip",
    "learning/ratings_helper_and_loop": "pairs)\n    optimizer.step()",
    "flow/consistency_summariser_task": "updater)\n        return loss.item()",
    "refused/ddp_alternating_tasks": "find_unused_parameters=True",
}


def repaired(project, source, *options):
    path = project(source, prelude="")
    ran = command_in_forks(path, "fix", "--apply", *options)
    return ran, path.read_text()


def is_like_twin(case, text):
    twin = Case.read(FIXTURES / f"{case.name}.fixed.py").source
    expected, actual = (oracle.gradients(source, copying=False, still=True) for source in (twin, text))
    return oracle.agree(expected, actual, in_state=False)


@each([case for case in cases.load() if case.labels.get("repair") == "twin"])
def test_a_repair_has_the_gradients_of_the_twin(case, project):
    ran, text = repaired(project, case.source, "--allow-changed")
    assert (ran.status, ran.json["repair"].get("applied")) == (0, True), ran.err
    assert in_fork(lambda: is_like_twin(case, text)), ran.err


def repaired_as_labelled(project, case):
    ran, text = repaired(project, case.source, "--allow-changed")
    verdict = ran.json["repair"]["verdict"]
    assert verdict != "none" and case.labels["repair"] in ("any", verdict) and "allow_mutation" not in text, ran.err
    assert ".clone().clone()" not in text
    return ran, text


def assert_oracle_agrees(case, ran, text):
    assert in_fork(lambda: oracle.is_right(case.source, text, ran.json["repair"]["verdict"])), ran.err


# Each of these has a test of its own.
MASKED_CRITIC, OPTIONAL_DDP, HAND_UPDATED = SPECIAL = cases.named(
    "masked_critic_batch_norm", "gan_optional_ddp", "hand_updated_leaf_and_inputs"
)
REPAIRABLE = [case for case in cases.load("repairs") if case.labels.get("repair") in ("exact", "changed", "any")]


@each([case for case in REPAIRABLE if case not in SPECIAL])
def test_a_tempting_or_intricate_program(case, project):
    ran, text = repaired_as_labelled(project, case)
    assert_oracle_agrees(case, ran, text)


def test_a_repair_says_that_it_changes_running_statistics(project):
    """The repair draws its noise once more, which the oracle cannot follow."""
    ran, _ = repaired_as_labelled(project, MASKED_CRITIC)
    assert "changes: other values end up in BatchNorm1d." in ran.err


def test_a_program_that_may_use_ddp_is_not_repaired_with_autograd_grad(project):
    ran, text = repaired_as_labelled(project, OPTIONAL_DDP)
    assert_oracle_agrees(OPTIONAL_DDP, ran, text)
    assert "autograd.grad" not in text


def test_a_leaf_that_is_updated_by_hand_keeps_its_gradient(project):
    ran, text = repaired_as_labelled(project, HAND_UPDATED)
    assert_oracle_agrees(HAND_UPDATED, ran, text)
    assert "[mask]" in text  # the oracle only compares modules


@each([case for case in cases.load() if case.labels.get("repair") == "harmless"])
def test_a_note_gets_no_edit(case, project):
    ran, text = repaired(project, case.source, "--allow-changed", "--steps", "6")
    assert (ran.status, text) == (0, case.source) and "note[" in ran.err, ran.err


def test_a_detach_of_what_is_kept_is_not_exact(project):
    source = Case.read(FIXTURES / "flow/classifier_epoch_average.py").source
    ran, text = repaired(project, source)
    assert (ran.json["repair"]["verdict"], text) == ("changed", source), ran.err


OVERFLOWING = """
import torch
from torch import nn
torch.manual_seed(0)
net = nn.Linear(3, 3)
optimizer = torch.optim.Adam(net.parameters(), fused={fused})
scaler = torch.amp.GradScaler("cpu")
for factor in {factors}:
    h = net(torch.randn(5, 3)).sigmoid()
    h *= 2
    optimizer.zero_grad()
    scaler.scale(factor * h[:, 0].sum() + h.sum()).backward()
    scaler.step(optimizer)
    scaler.update()
"""


@pytest.mark.parametrize(
    ("fused", "factors", "words"),
    [
        (True, "[1e38] * 3 + [1] * 2", "in the 2 optimizer steps compared"),
        (False, "[1e38] * 3", "the scaler let no step through"),
    ],
    ids=["fused", "plain"],
)
def test_a_proof_counts_no_step_that_the_scaler_skipped(project, fused, factors, words):
    ran, _ = repaired(project, OVERFLOWING.format(fused=fused, factors=factors))
    assert words in ran.err


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_rules(name, project):
    ran, text = repaired(project, Case.read(FIXTURES / f"{name}.py").source, "--allow-changed")
    assert OTHERS[name] in text, ran.err


@pytest.mark.parametrize("name", REPAIRED)
def test_the_edit_that_the_help_names_is_proved(name, project):
    ran, text = repaired(project, version(REPAIRED[name], repaired=False), "--allow-changed")
    assert (ran.status, text) == (0, version(REPAIRED[name], repaired=True)), ran.err
    assert "rejected" not in ran.err


def test_a_forward_that_spans_methods_is_repeated_and_then_its_write_is_repaired(project):
    source = trainers.program(10)
    ran, text = repaired(project, source, "--allow-changed", "--select", "step-before-backward,inplace-overwrite")
    assert "allow_mutation" not in text and in_fork(lambda: oracle.is_right(source, text, "changed")), ran.err
    tried = re.findall(r"trying candidate \d+: (.*)", ran.err)
    assert len(set(tried)) == len(tried) > 1


GAN = """
import torch
from torch import nn
torch.manual_seed(0)
G, D = nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
opt_g, opt_d = torch.optim.SGD(G.parameters(), 0.1), torch.optim.SGD(D.parameters(), 0.1)
for x in torch.randn(8, 5, 3):
    score = D(G(x)).mean()
    opt_d.zero_grad()
    score.backward(retain_graph=True)
    opt_d.step()
{}
    (-score).backward()
    opt_g.step()
"""


def test_no_step_moves_across_a_line_that_did_not_run(project):
    between = "    opt_g.zero_grad()\n    if score > 99:\n        best = D[0].weight.clone()"
    ran, text = repaired(project, GAN.format(between))
    assert "moves a statement across train.py:14, which did not run" in ran.err
    assert "not covered: train.py:14, which did not run" in ran.err
    assert text.index("opt_d.step()") < text.index("if score > 99") and "autograd.grad" in text


def test_only_the_exact_repairs_are_written_unless_others_are_allowed(project):
    source = GAN.format("").replace("retain_graph=True", "inputs=[*D.parameters()], retain_graph=True")
    ran, text = repaired(project, source)
    assert (ran.status, ran.json["repair"]["verdict"]) == (1, "exact"), ran.err
    assert "remains: error[gradient-reused]" in ran.err and "opt_g.zero_grad()" not in text
    ran, text = repaired(project, source, "--allow-changed")
    assert ran.json["repair"]["verdict"] == "changed" and "opt_g.zero_grad()" in text, ran.err


def test_a_loop_over_a_dict_of_losses(project):
    source = GAN.partition("    opt_d.zero_grad()")[0] + (
        "    optimizers = {'d': opt_d, 'g': opt_g}\n"
        "    for name, loss in {'d': score, 'g': -score}.items():\n"
        "        optimizers[name].zero_grad()\n"
        "        loss.backward(retain_graph=True)\n"
        "        optimizers[name].step()\n"
    )
    ran, text = repaired(project, source)
    assert "group['params']" in text, ran.err
    assert in_fork(lambda: oracle.is_right(source, text, "exact"))


def test_a_layer_in_a_sequential_is_named(project):
    path = project(Case.read(FIXTURES / "repairs/configurable_activation_stack.py").source, prelude="")
    (finding,) = command_in_forks(path, "run").json["findings"]
    assert finding["message"].startswith("the in-place layer model.1.0 overwrites")
    assert "+def get_activation(name, inplace=False):" in finding["fixes"][0]["diff"]
