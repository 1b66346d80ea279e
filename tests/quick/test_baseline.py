"""Baselines, and six faults of intent that they catch."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from graphcheck.base.errors import GraphcheckError
from graphcheck.lint import baseline_check
from graphcheck.lint.baseline import Baseline, check_replaceable
from graphcheck.lint.findings import Ending
from graphcheck.lint.selection import Selection
from graphcheck.report import page, terminal
from graphcheck.source import files
from tests import cases
from tests.forking import command_in_forks
from tests.support import observe_here

SOURCES = {case.name.removeprefix("intent/"): case.source for case in cases.load("intent")}
HEADS = SOURCES["frozen_backbone_two_heads"]

# As the first release with baselines wrote it. Every later one has to read it.
FORMAT_1 = """\
# A graphcheck baseline: which loss term trains what, and the findings that are accepted for now.
format = 1
frozen = [
    "model.backbone",
]

[trains]
aux_loss = [
    "model.depth",
    "model.neck",
]
main_loss = [
    "model.classes",
    "model.neck",
]

[[accepted]]
rule = "gradient-reused"
code = "optimizer.step()"
use = "loss.backward()"
optimizer = "optimizer"
"""
FORMAT_2 = FORMAT_1.replace("format = 1\n", "format = 2\nmeasured = true\n")
UNCLEARED = HEADS.replace("    optimizer.zero_grad()\n", "")


@pytest.fixture
def result_of(project):
    names = (f"train{number}.py" for number in range(9))
    return lambda source: observe_here(project(source, next(names), prelude="")).result


def stored(text):
    Path("base.toml").write_text(text)
    return Baseline.read(Path("base.toml"))


def changes(result, baseline):
    return [
        each for each in baseline_check.compared(result, baseline, Selection()).findings if each.rule == "flow-changed"
    ]


@pytest.mark.parametrize(
    ("program", "old", "new", "message", "blamed", "on_map"),
    [
        (
            "actor_critic_advantage",
            "advantage.detach()",
            "advantage",
            "policy_loss now trains critic",
            "policy_loss =",
            "critic  policy_loss, value_loss",
        ),
        (
            "frozen_backbone_two_heads",
            "model.backbone.requires_grad_(False)",
            "model.backbone.eval()",
            "main_loss now trains model.backbone, which was frozen",
            "main_loss =",
            "model.backbone and model.neck  aux_loss, main_loss",
        ),
        (
            "frozen_backbone_two_heads",
            "model.depth(features)",
            "model.depth(features.detach())",
            "aux_loss no longer trains model.neck",
            "features.detach()",
            "model.classes and model.neck  main_loss",
        ),
        (
            "soft_actor_critic",
            "rsample()",
            "sample()",
            "value in actor_loss now trains nothing",
            "normal.sample()",
            "trains nothing: value in actor_loss",
        ),
        (
            "quantised_autoencoder",
            "latent + (chosen - latent).detach()",
            "chosen",
            "reconstruction no longer trains encoder",
            "argmin",
            "codebook  codebook_loss, reconstruction",
        ),
        (
            "soft_actor_critic",
            "F.mse_loss(q2, goal)",
            "F.mse_loss(q1, goal)",
            "q2_loss no longer trains critic.q2",
            "q2_loss =",
            "critic.q2  (trainable, and gets nothing)",
        ),
    ],
)
def test_a_fault_of_intent_shows_on_the_map_and_fails_against_its_twin(
    result_of, program, old, new, message, blamed, on_map
):
    twin, planted = result_of(SOURCES[program]), result_of(SOURCES[program].replace(old, new))
    baseline = stored(Baseline.of(twin).text())

    def shows(result):
        words = terminal.plain(terminal.report(result, verbose=True)).split()
        return on_map.replace("  ", " ") in re.sub(r" \d[\d.e-]*\b", "", " ".join(words))

    assert shows(planted) and not shows(twin)
    assert not changes(twin, baseline)
    (finding,) = (each for each in changes(planted, baseline) if message in each.message)
    assert blamed in files.line(finding.blame.file, finding.blame.line)
    assert "flow-changed" in page.render(baseline_check.compared(planted, baseline, Selection()), "train.py")


def test_a_freeze_is_blamed_on_its_switch(result_of):
    frozen = result_of(HEADS.replace("for step", "model.neck.requires_grad_(False)\nfor step"))

    (finding,) = changes(frozen, Baseline.of(result_of(HEADS)))

    assert finding.message == "aux_loss no longer trains model.neck; main_loss no longer trains model.neck"
    assert files.line(finding.blame.file, finding.blame.line) == "model.neck.requires_grad_(False)"


@pytest.mark.parametrize("text", [FORMAT_1, FORMAT_2], ids=["1", "2"])
def test_each_format_accepts_its_findings_after_lines_have_moved_and_weights_have_changed(result_of, text):
    assert Baseline.of(result_of(UNCLEARED)).text() == FORMAT_2
    edited = result_of("\n\n" + UNCLEARED.replace("0.4 * aux_loss", "aux_loss * (step + 1)"))

    result = baseline_check.compared(edited, stored(text), Selection())

    assert (result.findings, [each.rule for each in result.suppressed]) == ((), ["gradient-reused"])


SLICED = """
import torch
from torch import nn

neck, left, right = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
optimizer = torch.optim.SGD([*neck.parameters(), *left.parameters(), *right.parameters()], lr=0.1)
for x in torch.randn(4, 8, 4):
    optimizer.zero_grad()
    both = torch.cat([left(neck(x)), right(x)], 1)
    ce, kl = both[:, 0].square(), both[:, 1].abs()
    loss = (ce + 0.1 * kl).mean()
    loss.backward()
    optimizer.step()
"""
SLICED_IN_FORMAT_1 = 'format = 1\n[trains]\nloss = ["left", "neck", "right"]\n'


def test_a_map_that_was_only_corrected_passes_with_a_note_on_how_to_update_it(result_of):
    (note,) = changes(result_of(SLICED), stored(SLICED_IN_FORMAT_1))

    assert note.severity == "note"
    assert "ce now trains left and neck" in note.notes[0]
    assert "--update-baseline" in note.fixes[0].summary


def test_a_real_change_still_fails_against_format_1(result_of):
    (error,) = changes(result_of(SLICED.replace("neck(x)", "neck(x).detach()")), stored(SLICED_IN_FORMAT_1))

    assert (error.severity, error.message) == ("error", "loss no longer trains neck")


def test_a_run_that_does_not_measure_is_held_to_what_it_can_know(project):
    measured = stored(Baseline.of(observe_here(project(SLICED, prelude="")).result).text())
    inferred = observe_here(project(SLICED, prelude=""), measure=False).result
    cut = observe_here(project(SLICED.replace("neck(x)", "neck(x).detach()"), "cut.py", prelude=""), measure=False)

    assert measured.zero_gradient == {"ce": ["right"], "kl": ["left", "neck"]}
    assert not changes(inferred, measured)
    assert [each.message for each in changes(cut.result, measured)] == ["ce no longer trains neck"]


def test_a_router_that_has_died_is_a_change(result_of):
    dead, alive = cases.named("top_one_experts", "top_one_experts.fixed")

    (finding,) = changes(result_of(dead.source), stored(Baseline.of(result_of(alive.source)).text()))

    assert finding.message.endswith("no longer trains model.moe.gate")
    assert finding.blame.line in dead.blame


def test_a_new_finding_fails_and_a_mended_one_is_mentioned(result_of):
    written = HEADS.replace("    loss.backward()", "    model.depth.weight.data.mul_(0.5)\n    loss.backward()")

    result = baseline_check.compared(result_of(written), stored(FORMAT_1), Selection())

    assert [each.rule for each in result.findings] == ["inplace-overwrite"]
    assert "accepts gradient-reused, which no longer happens" in result.remarks[-1]


def test_a_run_that_was_cut_off_loses_nothing_and_writes_no_baseline(result_of):
    crashed = replace(result_of(HEADS.replace(" + 0.4 * aux_loss", "")), ending=Ending.CRASHED)

    assert not changes(crashed, stored(FORMAT_1))
    with pytest.raises(GraphcheckError, match="was not written"):
        baseline_check.updated(crashed, Path("base.toml"))
    assert Path("base.toml").read_text() == FORMAT_1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("format = ", "Invalid value"),
        ("", "no `format = 2`"),
        ("format = 3", "has format 3"),
        ("format = 2\nmeasured = 1", "true or false"),
        ("format = 1\nfroze = []", "no key 'froze'"),
        ("format = 1\ntrains = 3", "must be a table"),
        ("format = 1\n[trains]\nloss = 'net'", "trains.loss must be a list"),
        ("format = 1\n[[accepted]]\nrule = 'self-copy'", "has rule and code"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(project, text, cause):
    with pytest.raises(GraphcheckError, match=cause):
        stored(text)


def test_only_a_baseline_is_written_over(project):
    check_replaceable(project(FORMAT_1 + "<<<<<<< HEAD", "base.toml", prelude=""))

    with pytest.raises(GraphcheckError, match="which is not a baseline"):
        check_replaceable(project("[project]", "pyproject.toml", prelude=""))


@pytest.mark.slow
def test_fix_leaves_what_is_accepted_and_lists_a_changed_flow(project):
    stored(FORMAT_1)
    path = project(UNCLEARED.replace("depth(features)", "depth(features.detach())"), prelude="")

    ran = command_in_forks(path, "fix", "--baseline", "base.toml")

    assert (ran.status, ran.rules, ran.json["repair"]["verdict"]) == (1, ["flow-changed"], "none"), ran.err


def test_an_accepted_finding_that_is_ignored_too_is_not_called_mended(result_of):
    selection = Selection(ignore=frozenset({"gradient-reused"}))

    result = baseline_check.compared(selection.apply(result_of(UNCLEARED)), stored(FORMAT_1), selection)

    assert result.remarks == ()


def test_a_file_that_is_written_again_keeps_its_mode(result_of):
    (path := Path("base.toml")).touch(0o600)

    baseline_check.updated(result_of(UNCLEARED), path)

    assert (path.read_text(), path.stat().st_mode & 0o777) == (FORMAT_2, 0o600)
