from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from graphcheck.base.events import FailedBackward, FailedNode, Leaves, Operand, Site
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.findings import Finding, Fix, Label, Tensor
from graphcheck.lint.rules import _backward_advice, _functions
from graphcheck.lint.rules._rule import BACKWARD, Rule, labels

_OFTEN = 3  # fewer caught errors may be a script that tries out what works
_IN_OWN_CODE = Fix(
    "debug-backward",
    "correct that line; it runs only during the backward, on what the forward has saved and on gradients that may be "
    "None or not contiguous",
)
_IN_AN_OP = Fix("check-inputs", "check the dtypes, devices and shapes that this op is given, or compute it another way")
_SOMEWHERE = Fix("check-hooks", "the traceback shows which hook or library raised it")


def check(analysis: Analysis) -> Iterator[Finding]:
    history = analysis.history
    if last := history.last_torch_error(FailedBackward):
        yield explained(last)
    for counted in history.failed_backwards.values():
        failure = counted.first
        if counted.count >= _OFTEN and not failure.is_out_of_memory and not history.is_fatal(failure.text):
            found = replace(explained(failure), count=counted.count, raised=None, only_if_fatal=False)
            yield found.as_note("the script catches this error, and goes on with a gradient that is incomplete")


def explained(failure: FailedBackward) -> Finding:
    node = failure.node
    call = phrases.backward(failure.site)
    op = _name_of(node)
    known = _backward_advice.explain(failure, call, op)
    returning = _functions.returning(node.function) if node and node.function else None

    # In the order in which they ran. The cause is the first of `causes` that there is.
    steps: list[tuple[Site, str, tuple[str, ...]]] = []
    forward = node.site if node and not failure.is_out_of_memory else None
    asked_at = node.asked_at if node else None
    if forward:
        steps.append((forward, f"runs {op}", (op, "apply")))
    if asked_at:
        steps.append((asked_at, "asks for a graph of its gradient, with create_graph=True", BACKWARD))
    steps.append((failure.site, "differentiates that again" if asked_at else "runs the backward", BACKWARD))
    inside = failure.raised_at
    if inside:
        steps.append((inside, f"raises {failure.kind}", ()))
    elif returning and known and known.is_in_function:
        inside = Site((returning,))
        steps.append((inside, "does not fit the forward", ()))
    blame = failure.site if failure.is_out_of_memory else inside or forward or asked_at or failure.site
    marks: list[Label] = []
    for number, (site, text, calls) in enumerate(steps, 1):
        marks += labels(site, text, number=number if steps[1:] else None, primary=site is blame, calls=calls)

    if known:
        message, fixes = known.message, known.fixes
    elif node:
        message = f"{call} raises {failure.kind} in the backward of {op}"
        fixes = (_IN_OWN_CODE if inside else _IN_AN_OP,)
    else:
        message = f"{call} raises {failure.kind}" + (" in code that it calls back, such as a hook" if inside else "")
        fixes = (_IN_OWN_CODE if inside else _SOMEWHERE,)
    notes = [f"the error is: {failure.text}"]
    operands = node.operands if node else ()
    if node and operands:
        notes.append(f"{op} was given {phrases.listed((_told(node, each) for each in operands), most=6)}")
    if failure.outputs:
        notes.append(f"it starts from {phrases.listed(f'a tensor {phrases.shape(each)}' for each in failure.outputs)}")
    return Finding(
        rule=RULE.name,
        severity="error",
        message=message,
        blame=blame.span,
        use=failure.site.span,
        silent=False,
        tensors=tuple(Tensor(_variable(each, node), each.shape) for each in operands if each.shape is not None),
        fixes=fixes,
        labels=tuple(marks),
        notes=tuple(notes),
        raised=failure.text,
        only_if_fatal=True,
        may_be_of_imitation=not (known and known.is_portable),
        sites=(blame, failure.site),
    )


def _name_of(node: FailedNode | None) -> str:
    if node is None:
        return "an op"
    if node.function and not node.asked_at:
        return node.function.name
    return (node.op or node.name).strip("_")


def _variable(operand: Operand, node: FailedNode | None) -> str | None:
    if operand.is_leaf:
        return next(iter(operand.leaves)).name
    if operand.made_at is None or (node and not node.function and operand.made_at == node.site):
        return None  # it is made inside that very call
    return phrases.value(operand.made_at)


def _told(node: FailedNode, operand: Operand) -> str:
    """As in `scales = scene.log_scales.exp() [10, 3]`."""
    text = _variable(operand, node) or "a tensor"
    if operand.shape is not None:
        text += f" {phrases.shape(operand.shape)}"
    parameters: Leaves = frozenset(leaf for leaf in operand.leaves if leaf.name)
    if not operand.is_leaf and parameters and phrases.networks(parameters) not in text:
        text += f" (from {phrases.networks(parameters)})"
    if node.function and operand.position is not None:
        return f"{_functions.parameter(node.function, operand.position)} = {text}"
    return text


_EXAMPLE = """
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, factor):
                ctx.factor = factor
                return x * factor

            @staticmethod
            def backward(ctx, gradient):
                return gradient * ctx.factor{rest}

        Scale.apply(nn.Linear(4, 1)(torch.randn(8, 4)), 2.0).sum().backward()
"""

RULE = Rule(
    name="backward-error",
    check=check,
    summary="A backward raises an error that no other rule explains.",
    severity="error",
    severity_when=", when the error ends the run; note when the script catches it again and again",
    messages=(
        "derivative for ... is not implemented",
        "Double backwards is not supported for CuDNN RNNs",
        "does not currently support double backward",
        "trying to differentiate twice a function that was marked with @once_differentiable",
        "returned an incorrect number of gradients",
        "returned an invalid gradient at index",
        "grad can be implicitly created only for scalar outputs",
    ),
    why="""
        PyTorch's traceback ends at `backward()`, and its message names a node or a kernel that your script never
        mentions. The report shows the forward line that made that node. For a second derivative, it also shows the call
        with `create_graph=True`. For a custom Function or a hook, it shows the line in that code.
    """,
    bad=_EXAMPLE.format(rest=""),
    good=_EXAMPLE.format(rest=", None"),
    limits="""
        The report lists only the inputs that require grad. A GPU may raise an error a few ops late; set
        `CUDA_LAUNCH_BLOCKING=1` to get the right op. Running out of memory is reported only if it ends the run.

        The finding is only a note if the dry run itself may be the cause: when the CPU stands in for a GPU, with
        `--no-weights`, or after skipping ahead.
    """,
)
