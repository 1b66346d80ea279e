from __future__ import annotations

from collections.abc import Iterator

from graphcheck.base import torch_messages
from graphcheck.base.events import RefusedInference, Site
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.findings import Finding, Fix, Label, Tensor
from graphcheck.lint.rules._rule import Rule, labels
from graphcheck.source import carriers, grad_switches


def check(analysis: Analysis) -> Iterator[Finding]:
    event = analysis.history.last_torch_error(RefusedInference)
    if event is None:
        return
    marks = []
    blame = event.site
    decorator = None
    if made_at := event.made_at:
        blame = Site(made_at.frames)
        if switched := grad_switches.innermost(made_at, ("inference_mode",)):
            switch, blame, function = switched
            decorator = switch if function else None
            marks.append(Label(switch, "results in here can never take part in autograd", primary=bool(decorator)))
        if cache := carriers.of_cache(made_at):
            marks.append(Label(cache.span, f"keeps it in {cache.name}"))
        text = f"makes it {phrases.shape(event.shape)}" if event.shape else "makes it"
        marks.append(Label(blame.span, text, number=1, primary=not decorator))
    need = "writes into it" if torch_messages.INFERENCE[1] in event.message else "needs it for a backward"
    marks += labels(event.site, need, number=2 if marks else None, primary=not marks)
    subject = f"the result of {phrases.code(blame.span)}" if made_at else event.name or "a tensor"
    yield Finding(
        rule=RULE.name,
        severity="error",
        message=f"{subject} comes from inference mode, and {phrases.code(event.site.span)} {need}",
        blame=decorator or blame.span,
        takes_effect_at=blame.span,
        use=event.site.span,
        silent=False,
        tensors=(Tensor(event.name, event.shape),),
        fixes=(
            Fix(
                "no-grad",
                "use torch.no_grad() in place of inference_mode there; if gradient should flow through it, use neither",
            ),
            Fix("clone", "clone the tensor after the block, which gives an ordinary one"),
        ),
        labels=tuple(marks),
        raised=event.message,
        only_if_fatal=True,
        subject=event,
        sites=(blame, event.site),
    )


RULE = Rule(
    name="inference-tensor",
    check=check,
    summary="A tensor from `inference_mode` is needed for a backward, or is changed in place outside that mode.",
    severity="error",
    severity_when=", when PyTorch's error ends the run",
    messages=torch_messages.INFERENCE,
    why="""
        A tensor that is made under `inference_mode` can never be saved for a backward. It may be a teacher's output, or
        a cache that a validation pass filled first. PyTorch raises where the tensor is used, and does not say where it
        was made. Use `no_grad` there.
    """,
    bad="""
        teacher, student = nn.Linear(4, 4), nn.Linear(4, 1)
        with torch.inference_mode():
            features = teacher(torch.randn(8, 4))
        student(features).sum().backward()
    """,
    good="""
        teacher, student = nn.Linear(4, 4), nn.Linear(4, 1)
        with torch.no_grad():
            features = teacher(torch.randn(8, 4))
        student(features).sum().backward()
    """,
    limits="""
        If the tensor was made before `watch()` began, the report blames the line that uses it.
    """,
)
