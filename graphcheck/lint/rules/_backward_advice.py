"""What the known errors of a backward mean, and what to do about each."""

from __future__ import annotations

import re
from typing import NamedTuple

from graphcheck.base import torch_messages
from graphcheck.base.events import FailedBackward
from graphcheck.lint import phrases
from graphcheck.lint.findings import Fix
from graphcheck.lint.rules import _functions


class Known(NamedTuple):
    """An error in plain words. In a template, `{op}` is the op or the Function, and `{call}` the backward call."""

    message: str
    fixes: tuple[Fix, ...]
    is_in_function: bool = False  # the fault is in the code of a custom backward
    is_portable: bool = True  # it would be raised on any device, and with any values


_FIRST_ORDER = Fix("first-order", "if no loss has to be differentiated through that gradient, drop create_graph=True")
_PLAIN_OPS = Fix("plain-ops", "compute it from ordinary ops, or in a custom Function with a backward of your own")
_OTHER_SHAPE = re.compile(r"at index (\d+) - got (\[.*?\]) but expected shape compatible with (\[.*?\])")
_TWICE = "{call} needs the second derivative of "

# The first pattern that is found in PyTorch's message decides.
_BY_MESSAGE = {
    r"derivative for .*attention.*backward": Known(
        _TWICE + "fused attention, which has none",
        (
            Fix("math-attention", "run that forward inside `with torch.nn.attention.sdpa_kernel(SDPBackend.MATH):`"),
            _FIRST_ORDER,
        ),
    ),
    r"Double backwards is not supported for CuDNN RNNs|derivative for .*cudnn_rnn_backward": Known(
        _TWICE + "cuDNN's RNN, which has none",
        (Fix("no-cudnn", "run that forward inside `with torch.backends.cudnn.flags(enabled=False):`"), _FIRST_ORDER),
    ),
    r"derivative for .*mkldnn_rnn_layer_backward": Known(
        _TWICE + "oneDNN's RNN, which has none",
        (Fix("no-mkldnn", "run that forward inside `with torch.backends.mkldnn.flags(enabled=False):`"), _FIRST_ORDER),
    ),
    r"RNN backward can only be called in training mode": Known(
        "{call} passes through an RNN that ran in eval mode, for which cuDNN has no backward",
        (Fix("train-mode", "call train() on the RNN before its forward, and set its dropout to 0 if it is frozen"),),
    ),
    r"does not currently support double backward": Known(
        _TWICE + "compiled code, which has none",
        (Fix("uncompiled", "use the uncompiled module for the forward that create_graph=True differentiates"),),
    ),
    r"compiled with non-empty donated buffers": Known(
        "{call} keeps the graph of compiled code, whose backward reuses the memory of what it saved",
        (Fix("no-donation", "before compiling, set `donated_buffer = False` in the config that the error names"),),
    ),
    torch_messages.ONCE_DIFFERENTIABLE: Known(
        _TWICE + "{op}, whose backward is marked @once_differentiable",
        (
            Fix(
                "differentiable-backward",
                "drop the decorator, and write that backward in torch ops on the saved inputs and outputs only",
            ),
            _FIRST_ORDER,
        ),
    ),
    r"derivative for .*backward.* is not implemented": Known(
        _TWICE + "{op}, which PyTorch lacks", (_PLAIN_OPS, _FIRST_ORDER), is_portable=False
    ),
    torch_messages.NO_DERIVATIVE.pattern: Known(
        "{call} needs the derivative of {op}, which PyTorch lacks",
        (Fix("detach", "if no gradient has to pass through it, detach its input"), _PLAIN_OPS),
    ),
    r"no autograd formula was registered": Known(
        "{call} passes through the custom operator {op}, which has no backward",
        (Fix("register-backward", "give it one with torch.library.register_autograd, or detach its input"),),
    ),
    r"must implement either the backward or vjp": Known(
        "{call} passes through {op}, which has no backward",
        (Fix("write-backward", "give the class a static method backward(ctx, ...), with a gradient for each output"),),
    ),
    r"expected Variable or None": Known(
        "the backward of {op} returns something that is neither a tensor nor None",
        (Fix("return-tensors", "convert each gradient to a tensor of its input's dtype and device"),),
        is_in_function=True,
    ),
    r"invalid gradient at index \d+ - expected (device|type|layout|dtype)|isFloatingType\(grad": Known(
        "the backward of {op} returns a gradient of another type or device than its input's",
        (Fix("match-input", "make each gradient like its input, as with zeros_like or .to(input)"),),
        is_in_function=True,
    ),
    r"backward\(\) (takes \d+|missing \d+ required) positional argument": Known(
        "the backward of {op} does not take one gradient for each output of its forward",
        (Fix("match-outputs", "give it ctx, and then one parameter for each value that forward returns"),),
        is_in_function=True,
    ),
    torch_messages.HOOK_RESULT.pattern: Known(
        "a hook in {call} returns a gradient that does not fit the one it was given",
        (Fix("hook-result", "return None from the hook, or a gradient of the same shape, dtype and device"),),
    ),
    r"torch.utils.checkpoint is incompatible with|Checkpointing is not compatible with .grad": Known(
        "{call} names its inputs, which a reentrant checkpoint does not allow",
        (Fix("non-reentrant", "pass use_reentrant=False to checkpoint"),),
    ),
    r"none of output has requires_grad=True": Known(
        "{call} recomputes a reentrant checkpoint, none of whose outputs needs a gradient",
        (Fix("non-reentrant", "pass use_reentrant=False to checkpoint"),),
    ),
    r"Found dtype \w+ but expected": Known(
        "the inputs of {op} have different dtypes, which its forward accepts and its backward does not",
        (Fix("match-dtype", "cast them to one dtype before the call, as with target.to(prediction.dtype)"),),
    ),
    r"does not have a deterministic implementation": Known(
        "{op} has no deterministic backward on this device",
        (Fix("warn-only", "use another op, or pass warn_only=True to torch.use_deterministic_algorithms"),),
    ),
    r"In-place leakyReLu backward": Known(
        "{op} ran in place with a negative slope, from which its backward cannot tell the input's sign",
        (Fix("out-of-place", "pass inplace=False"),),
    ),
    r"grad can be implicitly created only for": Known(
        "{call} is given a loss that is not one real number",
        (Fix("reduce", "reduce the loss with mean() or sum(), or pass a gradient of its shape"),),
    ),
    r"Mismatch in shape: ": Known(
        "{call} is given a gradient of another shape than its output's",
        (Fix("match-output", "pass a gradient of the output's shape; retain_graph has to be given by keyword"),),
    ),
    r"One of the differentiated Tensors does not require grad": Known(
        "{call} is asked for the gradient of a tensor that does not require grad",
        (Fix("require-grad", "call requires_grad_() on it before the forward, or leave frozen parameters out"),),
    ),
    torch_messages.VERSION_ERROR: Known(
        "{call} needs a tensor that was overwritten, and whose forward was not watched",
        (Fix("watch-forward", "run the forward under the check too, or call graphcheck.post_mortem() on the error"),),
    ),
}
_OUT_OF_MEMORY = Known(
    "{call} runs out of memory",
    (
        Fix(
            "less-memory",
            "use a smaller batch and accumulate, or checkpoint activations; the op that fails is seldom the one "
            "that took the memory",
        ),
    ),
    is_portable=False,
)


def explain(failure: FailedBackward, call: str, op: str) -> Known | None:
    if known := _about_gradients(failure, op):
        return known
    matches = (known for pattern, known in _BY_MESSAGE.items() if re.search(pattern, failure.message))
    known = _OUT_OF_MEMORY if failure.is_out_of_memory else next(matches, None)
    return known and known._replace(message=known.message.format(call=call, op=op))


def _about_gradients(failure: FailedBackward, op: str) -> Known | None:
    """PyTorch gives only a position for these, and counts in a different way for each."""
    node = failure.node
    if not node or not node.function:
        return None
    function = node.function
    order = f": {', '.join(function.parameters)}" if function.parameters else ""
    one_each = Fix("match-inputs", f"return a gradient or None for each argument of forward, in its order{order}")
    if found := re.search(r"incorrect number of gradients \(expected (\d+), got (\d+)\)", failure.message):
        given, returned = phrases.plural(int(found[1]), "argument"), phrases.plural(int(found[2]), "gradient")
        return Known(f"{op}.backward returns {returned} for {given}", (one_each,), is_in_function=True)
    if found := re.search(r"gradient different than None at position (\d+)", failure.message):
        name = _functions.parameter(function, int(found[1]) - 1)
        return Known(f"{op}.backward returns a gradient for {name}, which is not a tensor", (one_each,), True)
    if found := _OTHER_SHAPE.search(failure.message):
        name = "an input"
        for operand in node.operands:
            if operand.edge == int(found[1]) and operand.position is not None:
                name = _functions.parameter(function, operand.position)
        either = Fix("match-shape", f"give {name} the shape that {op} is written for, or return one of its shape")
        return Known(f"{op}.backward returns a gradient {found[2]} for {name}, which is {found[3]}", (either, one_each))
    return None
