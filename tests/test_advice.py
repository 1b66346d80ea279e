"""The suggestion follows from what the trace shows."""

import pytest

from tests import cases
from tests.support import observe

CASES = {case.name: case for case in cases.load("forum", "overwrite")}


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("forum/vaegan_decoder_then_encoder", "reorder", "inputs=list(G.encoder.parameters())"),
        ("forum/vaegan_encoder_clipped_first", "inputs", "inputs=list(vaegan.decoder.parameters())"),
        ("forum/encoders_shared_by_two_optimizers", "early-gradient", "c_loss"),
        ("overwrite/cycle_translation_two_critics", "inputs", "[*critic_a.parameters(), *critic_b.parameters()]"),
        ("overwrite/lstm_chunked_language_model", "detach", "line 30"),
        ("overwrite/optimizer_in_backward_hooks", "reorder", "call backward once"),
        ("overwrite/residual_conv_classifier", "out-of-place", "out = out + x"),
        ("overwrite/momentum_contrast_queue", "clone", "model.queue"),
        ("overwrite/autoencoder_target_sync", "reorder", "after loss.backward()"),
    ],
)
def test_the_first_suggestion(project, name, kind, words):
    fix = observe(project(CASES[name].source, prelude=""), steps=6).findings[0].fixes[0]
    assert fix.kind == kind
    assert words in fix.summary


def test_a_step_is_not_moved_past_a_forward_that_wants_the_new_weights(check):
    finding = check("""
        gen, critic = nn.Linear(2, 2), nn.Linear(2, 1)
        gen_opt, critic_opt = (torch.optim.SGD(net.parameters(), lr=0.1) for net in (gen, critic))
        old = critic(gen(torch.randn(3, 2))).sum()
        critic(torch.randn(3, 2)).sum().backward(); critic_opt.step()
        (old + critic(gen(torch.randn(3, 2))).sum()).backward(); gen_opt.step()
    """).only("step-before-backward")
    assert [fix.kind for fix in finding.fixes] == ["redo-forward"]
    assert finding.retained_at is None


def test_a_forward_outside_the_closure_is_redone_and_not_detached(check):
    observed = check("""
        model = nn.Linear(2, 2)
        optimizer, out = torch.optim.LBFGS(model.parameters()), model(torch.randn(3, 2))
        def closure(): optimizer.zero_grad(); loss = out.square().sum(); loss.backward(); return loss
        optimizer.step(closure)
    """)
    assert observed.only("freed-graph").fixes[0].kind == "redo-forward"


def test_the_report_on_the_vaegan(project):
    observed = observe(project(CASES["forum/vaegan_decoder_then_encoder"].source, prelude=""))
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
