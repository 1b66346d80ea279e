"""Trains tiny architectures of Transformers, with random weights, and prints each error and warning of any rule.

All are correct programs, so each line with a finding is a false alarm. Run `python -m benchmarks.architectures`,
with the names of some model types to run only those.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support import hide_tests, observe_here

ARCHITECTURES = {
    "causal": "gpt2 llama mistral qwen2 gemma2 phi gpt_neox opt bloom falcon mamba",
    "experts": "mixtral qwen2_moe olmoe granitemoe",
    "masked": "bert roberta distilbert albert electra deberta-v2",
    "encoder-decoder": "t5 bart pegasus switch_transformers",
    "vision": "vit swin convnext resnet mobilenet_v2",
}
_CLASSES = {
    "causal": "CausalLM",
    "experts": "CausalLM",
    "masked": "MaskedLM",
    "encoder-decoder": "Seq2SeqLM",
    "vision": "ImageClassification",
}
_SIZES = {
    32: "hidden_size d_model embedding_size dim n_embd word_embed_proj_dim pooler_hidden_size image_size",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim moe_intermediate_size "
    "shared_expert_intermediate_size ffn_hidden_size",
    2: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers num_experts_per_tok "
    "num_key_value_heads",
    4: "num_attention_heads encoder_attention_heads decoder_attention_heads num_experts num_local_experts",
    8: "head_dim d_kv patch_size",
    60: "vocab_size",
    0: "pad_token_id",
    1: "bos_token_id eos_token_id",
}
_OWN_SIZES = {
    "swin": {
        "embed_dim": 16,
        "depths": [2, 2],
        "num_heads": [2, 2],
        "window_size": 2,
        "patch_size": 4,
        "image_size": 32,
    },
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "mobilenet_v2": {"depth_multiplier": 0.25},
}
_MORE = {
    "t5": {"decoder_start_token_id": 0},
    "switch_transformers": {
        "decoder_start_token_id": 0,
        "expert_capacity": 3,
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
    },
}
_TOKENS = """
    mask = (torch.arange(14) < torch.tensor([14, 12, 9, 14, 6, 11])[:, None]).long()
    tokens = torch.randint(4, 60, (6, 14)) * mask
"""
_BATCHES = {
    "CausalLM": _TOKENS
    + "    batch = dict(input_ids=tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100))",
    "MaskedLM": _TOKENS
    + """    hidden = (torch.rand(6, 14) < 0.3) & (mask == 1)
    labels = tokens.masked_fill(~hidden, -100)
    batch = dict(input_ids=tokens.masked_fill(hidden, 3), attention_mask=mask, labels=labels)""",
    "Seq2SeqLM": _TOKENS
    + "    batch = dict(input_ids=tokens, attention_mask=mask, labels=torch.randint(4, 60, (6, 10)))",
    "ImageClassification": "\n    batch = dict(pixel_values=torch.randn(6, 3, 32, 32), labels=torch.arange(6) % 2)",
}
_PROGRAM = """\
import torch, transformers
torch.manual_seed(0)
model = transformers.AutoModelFor{task}.from_config(transformers.AutoConfig.for_model({name!r}, **{sizes}))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(6):{batch}
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def program(name, task):
    import transformers

    settings = transformers.AutoConfig.for_model(name)
    known = {*settings.to_dict(), *settings.attribute_map}
    sizes = {key: size for size, keys in _SIZES.items() for key in keys.split() if key in known}
    sizes = _OWN_SIZES.get(name, {**sizes, **_MORE.get(name, {})})
    return _PROGRAM.format(task=task, name=name, sizes=sizes, batch=_BATCHES[task])


def main(wanted):
    hide_tests()
    counts = Counter()
    for kind, names in ARCHITECTURES.items():
        for name in names.split():
            if wanted and name not in wanted:
                continue
            counts["architectures"] += 1
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "train.py")
                path.write_text(program(name, _CLASSES[kind]))
                lines = _problems(path)
            counts.update({problem for problem, _ in lines})
            print(f"{name:22}{kind:18}{'' if lines else 'clean'}", flush=True)
            for problem, text in lines:
                print(f"    {problem}: {text}")
    print(", ".join(f"{key}: {counts[key]}" for key in ("architectures", "alarm", "crash", "not tested")))
    return 1 if counts["alarm"] or counts["crash"] else 0


def _problems(path):
    try:
        observed = observe_here(path)
    except AssertionError as failure:  # of graphcheck's own
        return [("crash", str(failure))]
    if observed.error:
        return [("crash", observed.error.splitlines()[0])]
    lines = []
    for finding in observed.findings:
        lines.append(("alarm" if finding.fails else "note", f"{finding.rule}: {finding.message}"))
    for model in observed.result.models:
        for rule, reason in model.untested.items():
            lines.append(("not tested", f"{', '.join(model.modules)} for {rule}: {reason}"))
    return lines


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
