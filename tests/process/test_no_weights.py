"""`--no-weights`: nothing large is allocated, read or written, and the findings are those of an ordinary run."""

import json
import re
import textwrap

import pytest
import torch

from tests import cases, without_weights
from tests.forking import command_in_forks

PEAK_MB = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) // 1024"
LOOP = """
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3))
    optimizer = torch.optim.AdamW(net.parameters())
    x, labels = torch.randn(5, 4), torch.arange(5) % 3
    for step in range(6):
        out = net(x)
        loss = F.cross_entropy(out, labels)
        {}
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()
"""
IDIOMS = {
    "printing": "print(loss, f'{loss:.3f}', out.tolist(), out.detach().numpy().mean(), 1 / loss.item())",
    "assertions on values": """
        assert (out.softmax(1).sum(1) - 1).abs().max() < 1e-4
        assert not (out > 0.5).all()
    """,
    "a test of the loss": """
        if loss > 0.5:
            raise ValueError("diverged")
    """,
    "masks": """
        loss = loss + out[labels > 0].sum() + out[out > 0].sum() + out.masked_select(out < 0).sum()
    """,
    "sampling": """
        policy = torch.distributions.Categorical(logits=out)
        loss = loss + policy.log_prob(policy.sample()).sum()
    """,
    "inference mode": """
        with torch.inference_mode():
            assert net(x).argmax(1).to("cuda").reshape(-1, 1)[0].item() == 0
    """,
    "known values": """
        assert out.new_ones(5, dtype=torch.long).sum().tolist() == 5 and labels.to(out.device).tolist()[:3] == [0, 1, 2]
    """,
    "saved weights": """
        torch.save(net.state_dict(), "w.pt")
        import copy
        copy.deepcopy(net).load_state_dict(torch.load("w.pt"))
    """,
    "a saved optimizer": """
        torch.save(optimizer.state_dict(), "o.pt")
        optimizer.load_state_dict(torch.load(open("o.pt", "rb")))
    """,
    "a loaded file is overwritten": """
        torch.save(labels, "a.pt")
        kept = torch.load("a.pt")
        open("a.pt", "w").close()
        assert kept.sum() == 4
    """,
    "a saved module": """
        torch.save(net, "a.pt")
        new = torch.load("a.pt", weights_only=False)
        open("a.pt", "w")
        repr([*new.buffers()])
    """,
    "initialisers": """
        nn.init.trunc_normal_(nn.Linear(3, 3).weight, std=0.02, a=-0.04, b=0.04)
        nn.init.orthogonal_(out.detach() + 1)
    """,
    "autocast": """
        with torch.autocast("cpu"):
            assert net[0](x).dtype == torch.bfloat16
    """,
    "out=": "assert torch.cat([out.detach()] * 2, out=torch.empty(0)).shape == (10, 3)",
    "packed sequences": "nn.LSTM(3, 2)(nn.utils.rnn.pack_padded_sequence(out.view(5, 1, 3), [4]))",
}


def loop_with(lines):
    return LOOP.format(textwrap.indent(textwrap.dedent(lines), " " * 8).strip())


def run(path):
    return command_in_forks(path, "run", "--no-weights")


@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_ordinary_idiom_runs_and_raises_no_alarm(idiom, project):
    ran = run(project(loop_with(IDIOMS[idiom])))
    assert (ran.status, ran.json["steps"]) == (0, {"optimizer": 6}), ran.err
    assert "not judged: non-finite-loss, non-finite-gradient" in ran.err


def test_an_error_of_shapes_is_still_raised(project):
    assert run(project(loop_with("out @ x"))).json["outcome"] == "crashed"


# A sample, to save time. `python -m benchmarks.no_weights` judges all.
SAMPLE = """
    encoders_shared_by_two_optimizers.fixed vaegan_decoder_then_encoder.fixed vaegan_frozen_after_forward.fixed
    bounded_entity_embeddings.fixed cycle_translation_two_critics.fixed fused_loss_two_optimizers.fixed
    minimax_series_reconstruction.fixed momentum_contrast_queue.fixed ok_step_in_hook_single_backward
    padded_attention_pooling sac_agent_update unrolled_dynamics_trajectory alternating_block_training
    classifier_epoch_average cosine_margin_embedding gan_optimizer_loop head_warmup_then_finetune learned_position_table
    lstm_stream_language_model mixed_precision_switch ok_gradient_penalty ok_micro_batch_accumulation
    ok_shared_trunk_two_tasks pgd_robust_training.fixed residual_stack_regressor.fixed two_view_pretraining.fixed
    vaegan_steps_moved_to_the_end
"""


@cases.each(cases.named(*SAMPLE.split()))
def test_a_fixture_is_judged_as_labelled(case):
    assert without_weights.judge(case) is None


@cases.each([case for case in cases.load("awkward", "learning") if re.search("sparse_emb|anomaly_mode_h", case.name)])
def test_sparse_gradients_and_anomaly_mode_raise_no_alarm(case):
    assert without_weights.judge(case) is None


@pytest.mark.parametrize("test", ["size != 0.5", "np.isnan(size) or size != 0.5"])
def test_a_placeholder_that_steers_is_named_and_what_it_may_have_caused_is_only_a_note(project, test):
    ran = run(
        project(f"""
        net, head = nn.Linear(2, 2), nn.Linear(2, 2)
        optimizer = torch.optim.SGD([*net.parameters(), *head.parameters()], lr=0.1)
        for step in range(6):
            loss, extra = net(torch.ones(2)).square().sum(), head(torch.ones(2)).square().sum()
            print(extra.item())
            size = loss.item() / 2
            if {test}:
                loss = loss + extra
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        """)
    )
    assert ran.json["findings"] and ran.rules == []
    assert ran.json["remarks"][-1].endswith("may have steered the script, at train.py:8")


def test_weights_gradients_state_and_checkpoints_take_no_memory(project, graphcheck_run, tmp_path):
    weights = {f"{number}.weight": torch.zeros(8192, 8192) for number in range(2)}
    torch.save(weights, tmp_path / "half_a_gigabyte.pt")
    project(f"""
        import os, threading
        torch.optim.SGD([torch.ones(1)])
        before = {PEAK_MB}
        net = nn.Sequential(*(nn.Linear(8192, 8192, bias=False) for _ in range(200))).cuda()
        net.load_state_dict({{name: w.half() for name, w in torch.load("../half_a_gigabyte.pt").items()}}, strict=False)
        table = nn.Parameter(torch.randn(1_000_000, 8192) * 0.02)
        optimizer = torch.optim.Adam([table, *net.parameters()])
        def train():
            net(table[:4]).sum().backward()
            optimizer.step()
        (thread := threading.Thread(target=train)).start()
        thread.join()
        torch.save([net.state_dict(), optimizer.state_dict()], "out.pt")
        print({PEAK_MB} - before, os.path.getsize("out.pt") // 2**20)
    """)

    ran = graphcheck_run("--no-weights", "train.py")

    grown, written = map(int, ran.out.split())
    assert (ran.status, written) == (0, 0) and grown < 200, ran.err


def test_a_pretrained_model_needs_only_its_configuration_and_a_bug_in_its_training_is_found(project, graphcheck_run):
    pytest.importorskip("peft")
    sizes = dict(zip(without_weights.SIZES, (4096, 11008, 2, 32, 32), strict=True))
    project(json.dumps(without_weights.LLAMA | sizes), "llama/config.json", prelude="")
    project("""
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM
        model = AutoModelForCausalLM.from_pretrained("llama", dtype=torch.float16, device_map="auto", use_cache=False,
                                                     attn_implementation="flash_attention_2")
        assert (model.dtype, model.training, model.config.use_cache) == (torch.float16, False, False)
        model.gradient_checkpointing_enable()
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")).train()
        value = nn.Sequential(nn.Linear(4096, 8), nn.Linear(8, 1))
        policy_opt, value_opt = torch.optim.AdamW(model.parameters()), torch.optim.AdamW(value.parameters())
        tokens, mask = torch.randint(32000, (2, 64)), (torch.arange(64) < 50).expand(2, -1).long()
        for step in range(2):
            hidden = model(tokens, attention_mask=mask, output_hidden_states=True).hidden_states[-1].float()
            policy_loss = value(hidden).mean()
            value_opt.zero_grad()
            value(hidden.detach()).square().mean().backward()
            value_opt.step()
            policy_opt.zero_grad()
            policy_loss.backward()
            policy_opt.step()
    """)
    ran = graphcheck_run("--no-weights", "train.py")
    assert ran.rules == ["step-before-backward"] and ran.json["outcome"] == "finished", ran.err


def test_a_mixture_of_experts_runs(project):
    pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    ran = run(
        project("""
        from transformers import MixtralConfig, MixtralForCausalLM
        model, tokens = MixtralForCausalLM(MixtralConfig(num_hidden_layers=1)), torch.randint(99, (2, 8))
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
        """)
    )
    assert (ran.status, ran.json["findings"]) == (0, []), ran.err


def test_the_trainer_fine_tunes_a_7b_model_within_two_gigabytes(tmp_path):
    pytest.importorskip("transformers")
    report, parameters, _, peak = without_weights.fine_tune("7B, in full", tmp_path)
    assert (report["outcome"], report["backwards"], report["findings"]) == ("finished", 3, [])
    assert parameters > 6.7e9 and peak < 2048


@pytest.mark.parametrize("death", ["import os\nos.kill(os.getpid(), 9)", "raise MemoryError", "torch.ones(2**50)"])
def test_a_run_that_dies_for_memory_is_told_of_the_option(death, project):
    assert "--no-weights` checks a model that does not fit" in command_in_forks(project(death), "run").err


def test_real_files_never_get_empty_checkpoints(project, graphcheck_run):
    project("print('ran')")
    ran = graphcheck_run("--no-weights", "--allow-writes", "train.py")
    assert (ran.status, ran.out) == (2, "") and "empty checkpoints" in ran.err


def test_versions_are_those_of_an_ordinary_run(project):
    path = project(loop_with("out.sum().backward(retain_graph=True)\noptimizer.step()"))
    without, ordinary = (ran.json["findings"][0]["tensors"] for ran in (run(path), command_in_forks(path, "run")))
    assert without == ordinary
