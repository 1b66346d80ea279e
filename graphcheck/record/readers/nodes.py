"""Which of their saved values the common autograd nodes really use."""

# A node unpacks all of its slots, wanted or not. These are the slots whose values only some gradients depend on,
# with the indices of those gradients in `next_functions`.
_NORM = {"weight": (0,), "bias": ()}
NEEDED_FOR: dict[str, dict[str, tuple[int, ...]]] = {
    "Mul": {"self": (1,), "other": (0,)},
    "Div": {"self": (1,)},
    "Dot": {"self": (1,), "tensor": (0,)},
    "Mv": {"self": (1,), "vec": (0,)},
    "Mm": {"self": (1,), "mat2": (0,)},
    "Bmm": {"self": (1,), "mat2": (0,)},
    "Addmm": {"mat1": (2,), "mat2": (1,)},
    "Baddbmm": {"batch1": (2,), "batch2": (1,)},
    "Convolution": {"input": (1,), "weight": (0,)},
    "PreluKernel": {"weight": (0,)},
    "NativeLayerNorm": _NORM,
    "NativeGroupNorm": _NORM,
    "NativeBatchNorm": _NORM,
    "CudnnBatchNorm": _NORM,
    **{
        name: {"self": ()}
        for name in """
            Gather NllLoss NllLoss2D MaxPool2DWithIndices MaxPool3DWithIndices AvgPool2D AvgPool3D AdaptiveAvgPool2D
            AdaptiveAvgPool3D AdaptiveMaxPool2D AdaptiveMaxPool3D ReflectionPad1D ReflectionPad2D ReplicationPad2D
        """.split()  # noqa: SIM905
    },
}
# Their gradient depends only on the sign of what they saved.
READS_SIGNS = ("relu", "relu_", "leaky_relu", "leaky_relu_")
