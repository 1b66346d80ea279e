"""The verifier and the command, through real processes."""

import os
import re
import subprocess
import sys
from contextlib import closing

import pytest

from graphcheck.base.settings import Settings
from graphcheck.fixes.edits import Sources, Splice
from graphcheck.fixes.experiments import ProofExperiments
from graphcheck.fixes.plan import Candidate
from graphcheck.fixes.program import Edit
from graphcheck.fixes.verify import Rejection, Verifier
from graphcheck.runner.process import Launch
from tests import oracle
from tests.cases import FIXTURES, Case
from tests.forking import command_in_forks, use_forks
from tests.support import Ran, command, in_fork, observe_here

OFF = r"the gradient of opt_dec is (2[5-9]|3[01])% off at step 1"  # an estimate of 28%
RESIDUAL = """
net = nn.Linear(3, 3)
opt = torch.optim.SGD(net.parameters(), 0.1)
def step():
    x = {}
    h = net(x).tanh()
    h += x
    opt.zero_grad()
    h.square().mean().backward()
    opt.step()
"""


def source_of(name):
    return Case.read(FIXTURES / f"{name}.py").source


@pytest.fixture
def fix(project, tmp_path):
    def run(*arguments, **options):
        report = tmp_path / "report.json"
        done = subprocess.run(command("fix", "--json", report, *arguments), capture_output=True, text=True, **options)
        return Ran.of(done, report)

    return run


def reasons(path, *attempts):
    """Why the verifier rejects each attempt, which is a claim and replacements of text."""
    return in_fork(lambda: list(_reasons(path, attempts)))


def _reasons(path, attempts):
    use_forks()
    diagnosis = observe_here(path).result
    launch = Launch(command=[sys.executable, str(path)], settings=Settings(steps=6), timeout=300)
    with closing(ProofExperiments(launch, diagnosis, lambda text: None)) as experiments:
        verifier = Verifier(experiments, diagnosis, lambda result: result)
        for claim, replacements in attempts:
            text = path.read_text()
            splices = tuple(
                Splice(str(path), text.index(a), text.index(a) + len(a), b) for a, b in replacements.items()
            )
            outcome = verifier.verify(Candidate(Sources(), ()).then([Edit("", splices, claim)]))
            assert isinstance(outcome, Rejection)
            yield outcome.reason


def test_the_verifier_rejects_what_only_makes_the_error_go_away(project):
    path = project(source_of("overwrite/vaegan_decoder_then_encoder"), prelude="")
    moved, deleted = reasons(
        path,
        ("same", {"    opt_dec.step()\n": "", "    opt_enc.step()\n": "    opt_dec.step()\n    opt_enc.step()\n"}),
        ("redone", {"    opt_dec.step()\n": ""}),
    )
    assert re.fullmatch(OFF, moved)
    assert deleted == "opt_dec steps 0 times instead of 4"


def test_the_verifier_rejects_a_detach_that_cuts_off_a_network(project):
    path = project(source_of("overwrite/conv_gan_shared_scores"), prelude="")
    cut = {"    errG.backward()": "    bce(netD(fake.detach()), ones).backward()"}
    as_redo, as_detach = reasons(path, ("redone", cut), ("detached-constant", cut))
    assert as_redo == "with the weights held still, the gradient of optimizerG is 100% off at step 1"
    assert "parameters of optimizerG no longer get a gradient" in as_detach


def test_an_exact_repair_is_applied(project):
    source = source_of("overwrite/vaegan_decoder_then_encoder")
    path = project(source, prelude="")
    ran = command_in_forks(path, "fix", "--apply")
    assert (ran.status, ran.json["repair"]["verdict"]) == (0, "exact"), ran.err
    assert max(ran.json["repair"]["errors"].values()) < 1e-6
    assert re.search(OFF, ran.err)
    assert in_fork(lambda: oracle.is_right(source, path.read_text(), "exact"))


def test_a_changed_repair_needs_to_be_allowed(project):
    source = source_of("overwrite/lstm_chunked_language_model")
    path = project(source, prelude="")
    ran = command_in_forks(path, "fix", "--apply")
    assert (ran.status, ran.json["repair"]["verdict"], path.read_text()) == (1, "changed", source), ran.err
    assert "+        state = tuple(part.detach() for part in state)" in ran.json["repair"]["diff"]
    assert "changes: gradients now stop at state" in ran.err


def test_shared_parameters_get_two_repairs(project):
    path = project(source_of("overwrite/shared_trunk_two_heads"), prelude="")
    ran = command_in_forks(path, "fix", "--apply", "--allow-changed", "--pick", "2")
    assert (ran.status, ran.json["repair"]["verdict"]) == (0, "changed"), ran.err
    assert "repair 1[exact]" in ran.err and "repair 2[changed]" in ran.err
    assert "draw any random numbers again" in ran.err and "repaired train.py with repair 2" in ran.err
    assert path.read_text().count("features = net.trunk(images)") == 2


def test_an_endless_unseeded_script_in_two_files(project, fix):
    model = project(
        """
        import torch
        class Critic(torch.nn.Linear):
            def forward(self, x):
                score = super().forward(x).sigmoid()
                score *= 2
                return score
        """,
        "model.py",
        prelude="",
    )
    train = project(
        """
        import random, numpy, torch
        from model import Critic
        assert __file__ == __import__("os").path.abspath("train.py")
        G, D, rng = torch.nn.Linear(3, 3).cuda(), Critic(3, 1).to("cuda"), numpy.random.default_rng()
        opt_g, opt_d = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
        while True:
            x = torch.randn(4, 3, device="cuda") * random.SystemRandom().random() + numpy.random.rand() + rng.normal()
            score = D(G(x)).mean()
            opt_d.zero_grad()
            score.backward(retain_graph=True)
            opt_d.step()
            opt_g.zero_grad()
            (-score).backward()
            opt_g.step()
            torch.save(G.state_dict(), "checkpoint.pt")
        """,
        prelude="",
    )
    ran = fix("--apply", "train.py")
    assert (ran.status, ran.json["repair"]["verdict"]) == (0, "exact"), ran.err
    assert "score = score * 2" in model.read_text()
    assert "(-score).backward(inputs=list(G.parameters()))\n    opt_d.step()" in train.read_text()
    assert set(os.listdir()) - {"__pycache__"} == {"model.py", "train.py"}


def test_nothing_is_proved_of_a_script_that_does_not_repeat_itself(project, fix):
    path = project(RESIDUAL.format("torch.tensor(list(__import__('os').urandom(3))) / 255"))
    before = path.read_text()
    ran = fix("--apply", "train.py:step")
    assert (ran.status, ran.json["repair"], path.read_text()) == (1, {"verdict": "none", "diff": ""}, before)
    assert "does not repeat itself" in ran.err and "help:" in ran.err


def test_an_installed_package_is_named_and_never_edited(project, fix):
    library = project(RESIDUAL.format("torch.randn(3)"), "site-packages/blocks.py")
    project("Name: blocks\nVersion: 1.2\n", "site-packages/blocks-1.2.dist-info/METADATA", prelude="")
    project("blocks.py,,\n", "site-packages/blocks-1.2.dist-info/RECORD", prelude="")
    # Under these hooks the overwrite is silent, and they must not displace those of the reference.
    project("""
        import blocks
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda saved: saved):
            for _ in range(3):
                blocks.step()
        """)
    before = library.read_text()
    ran = fix("--apply", "-m", "train", env=os.environ | {"PYTHONPATH": str(library.parent)})
    assert (ran.status, library.read_text()) == (1, before), ran.err
    assert "the fault is in blocks 1.2" in ran.err and ran.json["findings"][0]["silent"]
    assert "+    h = (h + x).to(h.dtype)" in ran.json["repair"]["diff"]


@pytest.mark.parametrize(("source", "status"), [("nn.Linear(1, 1)(torch.ones(1)).backward()", 0), ("pass", 2)])
def test_with_nothing_to_repair(project, fix, source, status):
    project(source)
    ran = fix("train.py")
    assert (ran.status, ran.json["repair"]["verdict"]) == (status, "none")


def test_an_edit_that_leaves_a_second_cut_is_no_repair(project):
    path = project("""
        net = nn.Linear(3, 1)
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for x in torch.randn(4, 2, 3):
            penalty = torch.tensor([p.pow(2).sum().item() for p in net.parameters()]).sum()
            opt.zero_grad()
            (net(x).square().mean() + penalty).backward()
            opt.step()
    """)
    ran = command_in_forks(path, "fix")
    assert ran.json["repair"]["verdict"] == "none" and "is not enough" in ran.err, ran.err


def test_a_finding_that_the_baseline_accepts_is_neither_new_nor_repaired(project):
    source = """
        a, b = nn.Linear(3, 1), nn.Linear(3, 1)
        opt_a, opt_b = torch.optim.SGD(a.parameters(), lr=0.01), torch.optim.SGD(b.parameters(), lr=0.01)
        for _ in range(8):
            a(torch.randn(4, 3)).square().mean().backward()
            opt_a.step()
            {}
            b(torch.randn(4, 3)).square().mean().backward()
            opt_b.step()
    """
    path = project(source.format("opt_b.zero_grad()"))
    assert command_in_forks(path, "run", "--baseline", "base.toml", "--update-baseline").status == 0

    ran = command_in_forks(project(source.format("")), "fix", "--baseline", "base.toml")

    assert re.findall(r"^\+ +(.*)", ran.json["repair"]["diff"], re.MULTILINE) == ["opt_b.zero_grad()"], ran.err


def test_with_an_exact_repair_and_a_changed_one_plain_apply_is_offered(project):
    path = project("""
        net = nn.Linear(3, 3)
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for x in torch.randn(3, 2, 3):
            h = net(x).tanh()
            h += x
            h.square().mean().backward()
            opt.step()
    """)
    assert "nothing was written: --apply writes the exact repairs" in command_in_forks(path, "fix").err


def test_a_repair_is_proved_though_only_the_recorder_sees_the_optimizers_steps(project):
    script = project("""
        class Descent:
            def __init__(self, parameters):
                self.parameters = list(parameters)

            def step(self):
                for each in self.parameters:
                    each.data.add_(each.grad, alpha=-0.01)

        net = nn.Linear(4, 1)
        optimizer = Descent(net.parameters())
        while True:
            net.zero_grad()
            h = net(torch.randn(8, 4)).exp()
            h += 1
            h.mean().backward()
            optimizer.step()
    """)
    ran = command_in_forks(script, "fix")
    assert ran.json["steps"] == {"optimizer": 6} and ran.json["repair"]["verdict"] == "exact"
    assert "in the 6 backward calls compared" in ran.err
