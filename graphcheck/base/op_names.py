"""Names of PyTorch's functions, by what they do, and of private members. It imports no torch."""

# These give the values of their first argument, in the same order: as another dtype, device or class, or reshaped.
COPIES = (
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"),
    *("as_subclass", "clone", "contiguous"),
)
KEEP_ORDER = (*COPIES, "view", "reshape", "flatten", "squeeze", "unsqueeze")
KEEP_VALUES = (*KEEP_ORDER, "view_as", "permute", "transpose")

REGRESSION_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
LOSSES_ON_LOGITS = {"cross_entropy": "softmax", "binary_cross_entropy_with_logits": "sigmoid"}  # which each applies
UPDATE_STATISTICS = ("batch_norm", "instance_norm", "native_batch_norm")
RENORM_WEIGHT = ("embedding", "embedding_bag")  # with `max_norm`
CONVERSIONS_TO_PYTHON = ("item", "tolist", "numpy", "__array__", "__float__", "__int__")  # a value leaves PyTorch
REBUILDS = ("tensor", "as_tensor", "asarray", "new_tensor")  # and comes back, with no graph
DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
ONLY_IN_EVAL_MODE = ("_transformer_encoder_layer_fwd",)
WITH_MODE = (*DROPOUTS, *RECURRENT, *ONLY_IN_EVAL_MODE, "batch_norm", "scaled_dot_product_attention")
TAKE_INPLACE_FLAG = (
    *("relu", "relu6", "leaky_relu", "rrelu", "elu", "selu", "celu", "silu", "mish", "_threshold", "threshold"),
    *("hardtanh", "hardswish", "hardsigmoid"),
    *DROPOUTS,
)

# A subclass of the user's can reach these through `self`, and an edit must not.
PRIVATE_MEMBERS = ("_flat_weights", "_parameters", "_modules", "_buffers")
