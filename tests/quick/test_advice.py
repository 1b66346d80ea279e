"""The advice that users see."""

import linecache
import runpy
import subprocess

import pytest

import graphcheck
from graphcheck.fixes import plan
from graphcheck.fixes.edits import Sources
from graphcheck.fixes.program import Program
from graphcheck.lint.analysis.remedies import Remedy
from graphcheck.report import json, picture, sarif
from tests import cases
from tests.support import observe, observe_here

CASES = {case.name: case for case in cases.load()}


def first_fix(project, name, **options):
    return observe_here(project(CASES[name].source, prelude=""), steps=6, **options).findings[0].fixes[0]


@pytest.mark.parametrize(
    ("name", "kind", "added"),
    [
        ("overwrite/vaegan_decoder_then_encoder", "reorder", "enc_loss.backward(inputs=list(G.encoder.parameters()))"),
        ("overwrite/vaegan_encoder_clipped_first", "inputs", "inputs=list(vaegan.decoder.parameters())"),
        ("overwrite/encoders_shared_by_two_optimizers", "early-gradient", "torch.autograd.grad(c_loss"),
        ("overwrite/cycle_translation_two_critics", "inputs", "[*critic_a.parameters(), *critic_b.parameters()]"),
        ("overwrite/lstm_chunked_language_model", "detach", "state = tuple(part.detach() for part in state)"),
        ("repairs/gan_lazy_penalty", "early-gradient", "torch.autograd.grad(g_loss"),
        ("overwrite/residual_conv_classifier", "out-of-place", "out = (out + x).to(out.dtype)"),
        ("overwrite/momentum_contrast_queue", "clone", ".clone()"),
        ("silent/checkpointed_critic_reentrant", "redo-forward", "loss_g = F.softplus(-discriminator(fake)).mean()"),
    ],
)
def test_the_first_suggestion(project, name, kind, added):
    fix = first_fix(project, name)
    assert fix.kind == kind
    assert any(line.startswith("+") and added in line for line in fix.diff.splitlines())


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("overwrite/optimizer_in_backward_hooks", {}, "call backward once"),
        ("silent/batchnorm_consistency_training", {}, "run the forward in training mode first"),
        ("repairs/trainer_update_methods", {}, "move self.opt_d.step() after"),
        # The error ends the run before any step shows whose gradient this is.
        ("overwrite/vaegan_decoder_then_encoder", {"strict": True}, "inputs=list(G.encoder.parameters())"),
        ("repairs/optional_adversarial_term", {"strict": True}, "move opt_d.step() after"),
    ],
)
def test_words_alone_where_the_run_supports_no_edit(project, name, options, words):
    fix = first_fix(project, name, **options)
    assert fix.diff is None and words in fix.summary


@pytest.mark.parametrize("strict", [False, True], ids=["dry run", "watch"])
@cases.each(
    [case for case in cases.load("overwrite", "silent") if not case.is_clean and not cases.needs_own_process(case)]
)
@pytest.mark.slow
def test_a_suggested_diff_applies_and_cures_its_finding(project, case, strict):
    path = project(case.source, prelude="")
    before = observe_here(path, steps=4, strict=strict, locate=False)
    first = before.findings[0]
    assert ("untested" in before.text) == any(finding.fixes[0].diff for finding in before.findings)
    if first.fixes[0].diff:
        subprocess.run(["patch", "-sp0"], input=first.fixes[0].diff, text=True, check=True)
        linecache.clearcache()
        after = observe_here(path, steps=4, locate=False)
        assert after.error is None, after.error
        assert (
            set(after.rules) <= {*before.rules, *case.labels.get("also", "").split(",")}
            or case.labels.get("also") == "any"
        )
        assert first.message not in [finding.message for finding in after.findings]


def test_every_front_end_says_that_a_diff_is_untested(project):
    source = "hidden = torch.ones(2, requires_grad=True).exp()\nhidden += 1\nhidden.sum().backward()\n"
    with pytest.raises(RuntimeError) as raised, graphcheck.watch() as report:
        runpy.run_path(str(project(source)))
    result = report._result()
    assert "+hidden = hidden + 1" in json.document(result)["findings"][0]["fixes"][0]["diff"]
    assert report.findings[0].fixes[0].diff == json.document(result)["findings"][0]["fixes"][0]["diff"]
    texts = [raised.value.__notes__[0], str(report), report._repr_html_(), picture.dot(result, "modules")]
    for text in (*texts, str(json.document(result)["remarks"]), str(sarif.document(result)["runs"][0]["results"])):
        assert "untested" in text


def test_a_gradient_is_not_taken_ahead_of_the_branch_that_builds_its_loss(project):
    result = observe_here(project(CASES["repairs/optional_adversarial_term"].source, prelude=""), steps=2).result
    (choice,) = plan.choices(Program(Sources(), result))
    assert {edit.remedies for edit in choice.edits if edit.claim == "same"} == {(Remedy.MOVE_STEP,)}


@pytest.mark.parametrize(
    ("write", "wrong"),
    [
        ("with torch.no_grad(): torch.linalg.vector_norm(torch.rand(3, 2), dim=1, out=saved)", "training mode"),
        ("torch.jit.CompilationUnit('def f(t):\\n  t.add_(1)\\n').f(x)", "DDP"),
    ],
)
def test_advice_for_batch_norm_is_given_only_for_its_statistics(check, write, wrong):
    observed = check(f"""
        x, saved = torch.rand(4, 3), torch.rand(3)
        loss = (nn.BatchNorm1d(3)(x) * saved).square().sum()
        {write}
        loss.backward()
    """)
    assert observed.rules == ["inplace-overwrite"] and wrong not in observed.text


def test_statistics_are_found_however_they_are_passed(check):
    observed = check("""
        weight, mean = torch.ones(3, requires_grad=True), torch.ones(3)
        loss = (weight * mean).sum()
        torch.batch_norm(torch.rand(4, 3), None, None, mean, torch.ones(3), training=True, momentum=0.5, eps=1e-5,
                         cudnn_enabled=False)
        loss.backward()
    """)
    assert observed.only("inplace-overwrite").silent


def test_the_debug_switch_shows_why_there_is_no_edit(project, monkeypatch, capsys):
    monkeypatch.setattr(plan, "choices", lambda program: 1 / 0)
    for value, is_shown in ("", False), ("1", True):
        monkeypatch.setenv("GRAPHCHECK_DEBUG", value)
        assert first_fix(project, "overwrite/residual_conv_classifier").diff is None
        assert ("ZeroDivisionError" in capsys.readouterr().err) == is_shown


def test_a_step_is_not_moved_past_a_forward_that_wants_the_new_weights(check):
    finding = check("""
        gen, critic = nn.Linear(2, 2), nn.Linear(2, 1)
        gen_opt, critic_opt = (torch.optim.SGD(net.parameters(), lr=0.1) for net in (gen, critic))
        old = critic(gen(torch.randn(3, 2))).sum()
        critic(torch.randn(3, 2)).sum().backward()
        critic_opt.step()
        (old + critic(gen(torch.randn(3, 2))).sum()).backward()
        gen_opt.step()
    """).only("step-before-backward")
    assert [fix.kind for fix in finding.fixes] == ["redo-forward"]
    assert finding.retained_at is None


@pytest.mark.parametrize(
    ("later", "note"),
    [
        ("0", "moving the step alone would add the gradient of gain to reward"),
        ("reward(policy(x)).sum()", "moving the step would also change the forward of reward that now follows it"),
    ],
)
def test_a_note_names_only_the_networks_that_it_is_true_of(check, later, note):
    observed = check(f"""
        encoder, reward, policy, x = nn.Linear(2, 2), nn.Linear(2, 1), nn.Linear(2, 2), torch.randn(3, 2)
        world_opt = torch.optim.SGD([*encoder.parameters(), *reward.parameters()], lr=0.1)
        policy_opt = torch.optim.SGD(policy.parameters(), lr=0.1)
        gain = reward(policy(x)).sum()
        reward(encoder(x)).sum().backward()
        world_opt.step()
        gain = gain + {later}
        gain.backward()
        policy_opt.step()
    """)
    assert note in observed.only("step-before-backward").notes


def test_a_forward_outside_the_closure_is_redone_and_not_detached(check):
    observed = check("""
        model = nn.Linear(2, 2)
        optimizer, out = torch.optim.LBFGS(model.parameters()), model(torch.randn(3, 2))
        def closure():
            optimizer.zero_grad()
            loss = out.square().sum()
            loss.backward()
            return loss
        optimizer.step(closure)
    """)
    assert observed.only("freed-graph").fixes[0].kind == "redo-forward"


def test_the_report_on_the_vaegan(project):
    observed = observe_here(project(CASES["overwrite/vaegan_decoder_then_encoder"].source, prelude=""))
    head, _, _ = observed.text.partition("\nhelp:")
    assert head.splitlines() == [
        "error[step-before-backward]: opt_dec.step() overwrites weights that enc_loss.backward() still needs",
        "  --> train.py:80:5",
        "   |",
        "67 |     mean, logvar, rebuilt = G(real)",
        "   |                             ------- 1. saves G.decoder.to_image.weight [32, 3, 5, 5] at version 1",
        "...",
        "80 |     opt_dec.step()",
        "   |     ^^^^^^^^^^^^^^ 2. overwrites it (now version 2), and 2 more parameters of G.decoder",
        "...",
        "85 |     enc_loss.backward()",
        "   |     ------------------- 3. needs the old values on its way to G.encoder",
        "   |",
        "   = note: retain_graph=True on line 79 keeps this graph alive",
        "   = note: moving the step alone would add the gradient of enc_loss to G.decoder",
    ]
    assert observed.text.endswith("1 error; the script finished (opt_dis 4 steps, opt_dec 4, opt_enc 4)")


REPLAYED = """
    policy = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)
    {}
    for t in range(len(scores)):
        optimizer.zero_grad()
        scores[t].sum().backward(retain_graph=True)
        optimizer.step()
"""


def test_a_rollout_is_not_moved_into_the_loop_that_goes_through_it(check):
    run = check(REPLAYED.format("scores = []\n    for _ in range(3): scores.append(policy(torch.randn(1, 2)))"))
    assert not run.only("step-before-backward").has_diff


def test_a_forward_that_the_head_of_the_loop_reads_is_copied_and_not_moved(check):
    diff = check(REPLAYED.format("scores = policy(torch.ones(3, 2))")).only("step-before-backward").fixes[0].diff
    assert [line for line in diff.splitlines()[2:] if line[0] in "+-"] == ["+    scores = policy(torch.ones(3, 2))"]


LEAKS_FROM = """
    critic = nn.Linear(4, 1)
    gen_opt, critic_opt = (torch.optim.SGD(net.parameters(), lr=0.1) for net in (gen, critic))
    for x in torch.randn(3, 8, 4):
        gen_opt.zero_grad()
        critic_opt.zero_grad()
        fake = {forward}
        critic(fake).mean().backward()
        gen_opt.step()
        critic(fake.detach()).square().mean().backward()
        critic_opt.step()
"""
IN_DDP = """
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    gen = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))"""


@pytest.mark.parametrize(
    ("built", "forward"), [(IN_DDP, "gen(x)"), ("\n    gen = nn.GRU(4, 4)", "gen(x)[0]")], ids=["DDP", "GRU"]
)
def test_advice_names_no_private_list_of_parameters(project, built, forward):
    observed = observe(project(built + LEAKS_FROM.format(forward=forward)))
    finding = observed.only("gradient-leak")
    assert finding.fixes[0].summary.endswith("inputs=list(gen.parameters())")
    edit = plan.corrections_for(Program(Sources(), observed.result), finding)[0]
    assert [splice.text for splice in edit.splices] == ["inputs=list(gen.parameters())"]
