"""Words that the rules about a model's forward pass share."""

from __future__ import annotations

from graphcheck.base.events import ModelOp, ModelTested
from graphcheck.lint import phrases
from graphcheck.lint.findings import Label
from graphcheck.lint.rules._rule import labels

ATTENTION = ("multi_head_attention_forward", "scaled_dot_product_attention")
SOFTMAXES = ("softmax", "log_softmax")

NEEDS = """
        It needs a dry run with weights, and without `--writable` or `--allow-writes`. The loss must be one of PyTorch's
        loss functions. Outside a module, a squared or absolute difference also counts, as does a gather from a
        `log_softmax`. Each model is tested once, at its second backward. Sharded and compiled models are not tested.
"""


def model(test: ModelTested) -> str:
    return phrases.networks(test.parameters)


def op(called: ModelOp) -> str:
    """A layer of `torch.nn` goes by its class, and any other op by its function."""
    return called.layer or ("indexing" if called.name == "__getitem__" else f"{called.name.strip('_')}()")


def marks(called: ModelOp, text: str, *, primary: bool = True) -> list[Label]:
    """Inside a library's model, its line is shown too."""
    return labels(called.site, text, primary=primary, calls=(called.name,))


def amount(moved: float, largest: float) -> str:
    return f"by up to {moved:.2g}, where the largest prediction is {largest:.2g}"
