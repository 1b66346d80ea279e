"""One more backward through a live graph, for one term of its loss.

The nodes are called one by one, and not by the engine. So nothing is freed, no `.grad` changes, and the hooks of DDP
and other libraries do not fire.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, TypeAlias

import torch

from graphcheck.agent.record.readers import stacks
from graphcheck.agent.record.readers.stacks import Owner
from graphcheck.agent.record.rerun.rerun import Refused, Rerun
from graphcheck.agent.record.state.graph import HOOKS_KEY, Edge, edges_of, in_forward_order
from graphcheck.agent.record.trackers.gradient_trace import GradientTrace
from graphcheck.agent.torch_api import internals

# The gradients that have arrived at each node, by the number of its input.
Arrivals: TypeAlias = dict[Any, dict[int, torch.Tensor]]


def runs_programs_code(node: Any) -> bool:
    return (internals.is_custom(node) and not internals.is_ddp_sink(node)) or any(_users_hooks(node).values())


class ExtraBackward:
    """Sends one term's gradient to the leaves, and shows each step to a trace."""

    def __init__(self, rerun: Rerun, trace: GradientTrace, *, skips_zeros: bool) -> None:
        self._rerun = rerun
        self._trace = trace
        self._skips_zeros = skips_zeros  # not where other ranks may wait in a node's collective
        self._at_leaves: Arrivals = {}

    def run(self, seeds: dict[Edge, torch.Tensor], order: list[Any], term: set[Edge], sums: Container[Any]) -> None:
        """`order` has the nodes from the loss down. `sums` are those that lead from the loss to the term."""
        arrivals: Arrivals = {}
        for edge, seed in seeds.items():
            if edge in term or edge[0] in sums:
                _add(arrivals, edge, seed)
        # The term may read one of the sums again, as in `total + total.exp()`, so they are passed twice.
        at_term: Arrivals = {}
        for node in order:
            if node in sums:
                for edge, gradient in self._call(node, arrivals):
                    if edge in term or edge[0] in sums:
                        _add(at_term if edge in term else arrivals, edge, gradient)
        self._send(arrivals | at_term, order)
        for node, arrived in self._at_leaves.items():
            self._trace.arrive(node, _through_hooks(self._rerun, node, arrived)[0])

    def in_place_of_engine(self, outputs: Any, seeds: Any, *_: Any, **__: Any) -> tuple[()]:
        """For the backward that a reentrant checkpoint runs inside its own. It reads the `.grad` of its inputs."""
        with internals.without_torch_function():
            arrivals: Arrivals = {}
            for edge, seed in zip(edges_of(outputs), seeds, strict=True):
                _add(arrivals, edge, seed)
            roots = list(arrivals)
            self._trace.learn_ops(roots)
            known = set(self._at_leaves)
            self._send(arrivals, from_the_loss_down(roots))
            inputs = [node for node in self._at_leaves if node not in known and not _is_parameter(node)]
        for node in inputs:
            node.variable.grad = self._at_leaves[node][0]
        return ()

    def _send(self, arrivals: Arrivals, order: Iterable[Any]) -> None:
        for node in order:
            if hasattr(node, "variable") and node in arrivals:
                _add(self._at_leaves, (node, 0), arrivals.pop(node)[0])
            for edge, gradient in self._call(node, arrivals):
                _add(arrivals, edge, gradient)

    def _call(self, node: Any, arrivals: Arrivals) -> list[tuple[Edge, torch.Tensor]]:
        if node not in arrivals:
            return []
        arrived = _through_hooks(self._rerun, node, arrivals.pop(node))
        given = [arrived.get(number) for number in range(len(internals.input_metadata(node)))]
        if not self._trace.receive(node, given) and self._skips_zeros:
            return []
        results = self._custom(node, given) if internals.is_custom(node) else _native(node, given)
        edges = node.next_functions
        results = [_fitted(result, edge) for edge, result in zip(edges, results, strict=True)]
        self._trace.send(node, given, results)
        return [(edge, result) for edge, result in zip(edges, results, strict=True) if result is not None]

    def _custom(self, node: Any, given: list[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
        if internals.is_ddp_sink(node):
            return given
        if internals.is_compiled(node):
            raise Refused("would use up the buffers of compiled code")
        arguments = []
        for gradient, wanted in zip(given, internals.input_metadata(node), strict=True):
            device = next(each.device for each in given if each is not None)
            zeros = torch.zeros(wanted.shape, dtype=wanted.dtype, device=device) if gradient is None else None
            arguments.append(zeros if gradient is None else gradient.clone())
        with self._rerun.undone() as undo:
            undo.keep(node, *vars(node).values())
            returned = node.apply(*arguments)
            returned = returned if isinstance(returned, tuple) else (returned,)
            # It returns something for each argument of its forward, and has an edge only for each tensor.
            needed = [each for each, is_needed in zip(returned, node.needs_input_grad, strict=False) if is_needed]
            copies = iter([each if each is None else each.detach().clone() for each in needed])
        return [None if child is None else next(copies, None) for child, _ in node.next_functions]


def from_the_loss_down(roots: list[Any]) -> list[Any]:
    return [node for node, _ in in_forward_order(roots)][::-1]


def inside_the_engine(engine: Callable[..., Any], work: Callable[[], None]) -> None:
    """Outside a backward, a checkpoint would repeat its forward for every single tensor that it is asked for."""
    with torch.enable_grad():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        root = leaf.neg()
    root.register_hook(lambda _: work())  # type: ignore[no-untyped-call]
    engine((root,), (leaf.detach(),), False, False, (), allow_unreachable=True, accumulate_grad=True)


def _native(node: Any, given: list[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
    with internals.with_torch_function():  # a checkpoint may run the program's forward
        results = node(*given)
    return results if isinstance(results, tuple) else (results,)


def _fitted(gradient: torch.Tensor | None, edge: Edge) -> torch.Tensor | None:
    """As the engine does, it undoes a broadcast and a promotion."""
    if gradient is None or edge[0] is None:
        return None
    wanted = internals.input_metadata(edge[0])[edge[1]]
    if gradient.is_complex() and not wanted.dtype.is_complex:
        gradient = gradient.real
    if not gradient.is_sparse:
        gradient = gradient.sum_to_size(wanted.shape)
    return gradient.to(wanted.dtype)


def _add(arrivals: Arrivals, edge: Edge, gradient: torch.Tensor) -> None:
    node, number = edge
    waiting = arrivals.setdefault(node, {})
    if number in waiting:
        dense_first = sorted((waiting[number], gradient), key=lambda each: each.is_sparse)
        gradient = dense_first[0] + dense_first[1]
    waiting[number] = gradient


def _is_parameter(node: Any) -> bool:
    return isinstance(node.variable, torch.nn.Parameter)


def _users_hooks(node: Any) -> dict[int, list[Callable[..., Any]]]:
    """Those of the tensors that the node made. The user's may change the gradient; a library's collects it."""
    tables = {0: internals.hooks_of(node.variable)} if hasattr(node, "variable") else node.metadata.get(HOOKS_KEY, {})
    found = {}
    for number, table in tables.items():
        found[number] = [hook for hook in (table or {}).values() if stacks.owner_of_function(hook) is Owner.USER]
    return found


def _through_hooks(rerun: Rerun, node: Any, arrived: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    for number, hooks in _users_hooks(node).items():
        if hooks and number in arrived:
            gradient = arrived[number].clone()
            with rerun.undone():
                for hook in hooks:
                    gradient = gradient.clone()  # what is written in the block is put back, unless it was made there
                    changed = hook(gradient)
                    gradient = gradient if changed is None else changed
                arrived[number] = gradient.clone()
    return arrived
