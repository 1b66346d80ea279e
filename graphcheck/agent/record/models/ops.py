"""The kinds of op that the experiments tell apart, by PyTorch's names for them."""

from __future__ import annotations

from typing import Any

from graphcheck.agent.record.readers.functions import WEIGHING, Args, Kwargs, op_set
from graphcheck.base import op_names

GATHER = "gather"  # on log-probabilities, it is a cross entropy that is written by hand
CLASS_LOSSES = op_set("cross_entropy nll_loss") | {GATHER}
LOSSES = op_set("""
    cross_entropy nll_loss
    mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits
    poisson_nll_loss gaussian_nll_loss soft_margin_loss multilabel_soft_margin_loss multi_margin_loss
""")
# A loss that is written by hand is one of these, applied to a difference.
DIFFERENCES = op_set("sub subtract")
MAGNITUDES = op_set("pow __pow__ square abs")

LOOKUPS = op_set("embedding one_hot")
_CELLS = op_set("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
MULTI_HEAD = "multi_head_attention_forward"
FUSED_ATTENTION = "scaled_dot_product_attention"
SOFTMAXES = op_set("softmax log_softmax")
RESHAPES = op_set("view reshape view_as reshape_as")
REPEATS = op_set("expand expand_as repeat repeat_interleave tile broadcast_to")
NOISE = op_set("randn randn_like normal normal_ gumbel_softmax")
CODING = NOISE | op_set("argmin round sign")
NORMS = op_set("layer_norm group_norm instance_norm batch_norm rms_norm")
_TRANSPOSED = op_set("conv_transpose1d conv_transpose2d conv_transpose3d")
WEIGHTED = WEIGHING | _CELLS | _TRANSPOSED | {*op_names.RECURRENT, MULTI_HEAD, "bmm"}
SCALING = WEIGHTED | op_set("mul mul_ __rmul__ __imul__ div div_ __truediv__ addcmul lerp")


def with_argument(args: Args, kwargs: Kwargs, position: int, keyword: str, value: Any) -> tuple[Args, Kwargs]:
    if position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, keyword: value}
