from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from graphcheck.base.events import Leaf, Optimizer, Site, Span
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.findings import Finding, Fix, Label
from graphcheck.lint.rules._rule import Rule, finding, labels

_RENEWALS = 3
_REGISTER = Fix("add-parameters", "if they should learn, wrap them in nn.Parameter: a module registers no plain tensor")


class _LeftOut(NamedTuple):
    """The key by which parameters in no optimizer are grouped into findings."""

    optimizer: Optimizer
    may_be_forgotten: bool  # nothing shows that they are meant to stay fixed
    is_target: bool
    update: Span | None  # a line that may yet write them


def check(analysis: Analysis) -> Iterator[Finding]:
    grad_history = analysis.grad_history
    if (grad_history.unoptimized or analysis.weight_changes.renewed) and not any(
        each.sharded for each in grad_history.optimizer_histories
    ):
        yield from _left_out(analysis)
        yield from _made_anew(analysis)
    for missed in analysis.by_hand.missed_leaves.values():
        name = phrases.value(missed.copied_at)
        yield finding(
            RULE,
            "warning",
            f"{name} is the result of an op on a leaf, so its .grad stays None",
            missed.copied_at,
            missed.site,
            [missed.leaf],
            fixes=(
                Fix("add-parameters", "convert or scale the tensor first, and call requires_grad_() on the result"),
            ),
            labels=(
                *labels(missed.copied_at, "the gradient goes to what this op was given", number=1, primary=True),
                *labels(missed.site, "finds None", number=2),
            ),
        )


def _made_anew(analysis: Analysis) -> Iterator[Finding]:
    weight_changes = analysis.weight_changes
    for site, count in weight_changes.renewed.items():
        if count >= _RENEWALS and (leaves := weight_changes.latest_new[site] - analysis.grad_history.owned):
            yield finding(
                RULE,
                "warning",
                f"{phrases.code(site.span)} runs on new parameters in every step, which no optimizer holds",
                site,
                None,
                leaves,
                count=count,
                fixes=(
                    Fix(
                        "add-parameters",
                        "make the layer once, in __init__ and before the optimizer, and only call it here",
                    ),
                    Fix("freeze", "if it is meant to be fixed or random, call requires_grad_(False) on it"),
                ),
                labels=tuple(labels(site, "starts afresh each time, so it never learns", primary=True)),
            )


def _hidden(leaf: Leaf, op: Site, optimizer: Optimizer) -> Finding:
    return finding(
        RULE,
        "warning",
        f"{leaf.name} is not a parameter but the result of an op on one, so no optimizer updates it",
        op,
        None,
        [leaf],
        optimizer=optimizer.name,
        fixes=(Fix("add-parameters", "convert or reshape the tensor first, and wrap the result in nn.Parameter"),),
        labels=tuple(labels(op, "gives a plain tensor, which a module does not register", primary=True)),
    )


def _left_out(analysis: Analysis) -> Iterator[Finding]:
    grad_history = analysis.grad_history
    owned = grad_history.owned
    groups: dict[_LeftOut, set[Leaf]] = {}
    trained = owned | grad_history.moved
    partly_owned = {module.name for leaf in owned for module in leaf.modules}
    for leaf, site in grad_history.unoptimized.items():
        if leaf not in owned and (appliers := grad_history.appliers(site)):
            if leaf.hidden_by:
                yield _hidden(leaf, leaf.hidden_by, appliers[0])
            else:
                is_target = analysis.losses.only_gives_targets(leaf, trained)
                may_be_forgotten = leaf.training and not leaf.is_attribute and not is_target
                update = None
                if may_be_forgotten:
                    update, is_replaced = analysis.pending_steps.manual_updates(_network_of(leaf, partly_owned))
                    may_be_forgotten = not is_replaced
                groups.setdefault(_LeftOut(appliers[0], may_be_forgotten, is_target, update), set()).add(leaf)

    for (optimizer, may_be_forgotten, is_target, update), leaves in groups.items():
        step = grad_history.optimizer_histories[optimizer].last_step
        networks = phrases.networks(leaves)
        assert step is not None
        blame = optimizer.created or step.site
        add = Fix(
            "add-parameters",
            f"if they should learn, give them to {optimizer.name}; layers in a plain list need an nn.ModuleList",
        )
        freeze = Fix(
            "freeze",
            "if they are meant to stay fixed, call requires_grad_(False) on them, which saves their gradient too",
        )
        if may_be_forgotten:
            fixes = [add, freeze]
        elif any(leaf.is_attribute for leaf in leaves):
            fixes = [_REGISTER, freeze]
        else:
            fixes = [freeze]
        target_note = "that gradient comes only through the target of a loss, which is usually fixed"
        yield finding(
            RULE,
            "warning" if may_be_forgotten else "note",
            f"no optimizer updates {networks}, though "
            f"{'it gets' if len(phrases.groups(leaves)) == 1 else 'they get'} gradient",
            blame,
            None,
            leaves,
            optimizer=optimizer.name,
            fixes=tuple(fixes),
            labels=(Label(blame.span, f"leaves out {phrases.plural(len(leaves), 'parameter')}", primary=True),),
            notes=(target_note,) if is_target else (),
            doubt=update and f"`{phrases.code(update)}` ({phrases.line(update, blame.span)}) may update it later",
        )


def _network_of(leaf: Leaf, partly_owned: set[str]) -> str:
    """The largest that no optimizer has a part of: a line that writes a larger one is about the trained part."""
    return next((module.name for module in leaf.modules if module.name not in partly_owned), leaf.name or "")


RULE = Rule(
    name="unoptimized-parameter",
    check=check,
    summary="A parameter gets gradient, but is in no optimizer and never changes.",
    severity="warning",
    severity_when=(
        "; note when its module is in eval mode, it only computes the target of a loss, it is a plain tensor in a "
        "module, or a later line may update it"
    ),
    about_flow=True,
    needs_steps=2,
    is_provisional=True,
    needs_whole_run=True,
    why="""
        These often end up in no optimizer: layers in a plain Python list, the parameters of a loss, layers that are
        unfrozen after the optimizer was built, `nn.Parameter(...).to(device)`, and a layer that is made inside
        `forward`. They never train. The rest of the model learns around them, so the loss still falls.
    """,
    bad="""
        body, head = nn.Linear(4, 4), nn.Linear(4, 1)
        optimizer = torch.optim.SGD(body.parameters(), lr=0.1)
        for x in torch.randn(3, 8, 4):
            optimizer.zero_grad()
            head(body(x)).square().mean().backward()
            optimizer.step()
    """,
    good="""
        body, head = nn.Linear(4, 4), nn.Linear(4, 1)
        optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
        for x in torch.randn(3, 8, 4):
            optimizer.zero_grad()
            head(body(x)).square().mean().backward()
            optimizer.step()
    """,
    limits="""
        It needs two steps. A network that you keep fixed on purpose looks like a forgotten one if it is in train mode
        with `requires_grad` on. It gets only a note if it just computes a target: the second argument of a loss
        function, or one side of a distance such as `(a - b).square()` whose other side is trained.

        If a line in the training loops writes the network, as a federated server's `load_state_dict` does, the finding
        is a note until the whole script has run. If a line replaces the network with a copy, it stays a note.

        A plain tensor is reported only if the optimizer holds other plain tensors. It must also be used as a matrix or
        a kernel, have the shape of a bias or a factor for them, or lie beside one of its own shape.
    """,
)
