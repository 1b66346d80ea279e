"""PyTorch has raised. Gathers what its message leaves out, while the graph and the stack are still there."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from graphcheck.record import stacks
from graphcheck.record.flow import Op, op_of, union, walk_ops
from graphcheck.record.notes import shape_of
from graphcheck.trace import Backward, FreedGraph, NoGraph, RefusedWrite

if TYPE_CHECKING:
    from graphcheck.record.backwards import Run
    from graphcheck.record.recorder import Recorder

_FORBIDDEN_WRITES = (
    "leaf Variable that requires grad is being used in an in-place operation",
    "is a view and is being modified inplace",
    "is being modified inplace with grad mode enabled",
    "is being modified inplace in normal mode",
)


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


class Refusals:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._explained: tuple[int, Backward] | None = None

    def backward_failed(self, error: RuntimeError, run: Run, roots: list[Any], outputs: Any, inputs: Any) -> None:
        backward = run.backward
        if self._explained == (id(error), backward):  # on its way out of a nested backward
            return
        self._explained = id(error), backward
        message = first_line(error)
        if "backward through the graph a second time" in message:
            self._freed(message, run, roots)
        elif (
            "does not require grad and does not have a grad_fn" in message
            or "not have been used in the graph" in message
        ):
            self._no_graph(message, backward, outputs, inputs)
        elif "ready only once" in message:
            self.recorder.reductions.marked_twice(message, backward)

    def _freed(self, message: str, run: Run, roots: list[Any]) -> None:
        backward, ops = run.backward, [op for _, op in walk_ops(roots) if op]
        found = next(((op, op.freed_by) for op in ops if op.freed_by and op.freed_by is not backward), None)
        found = found or self.recorder.backwards.retention.freed(roots)
        if not found and run.has_nested:  # an earlier checkpoint segment of this same backward freed it
            found = next(((op, backward) for op in ops if op.freed_by and op.clock < backward.clock), None)
        freed, freed_by = (found[0].upstream, found[1]) if found else (0, None)
        older = [op for op in ops if freed_by and op.clock < freed_by.clock and op.stack and op.upstream & freed]
        entered = older[0] if older else None
        site = stacks.resolve(entered.stack) if entered else None
        leads_to = self.recorder.notes.leaves(entered.upstream if entered else 0)
        self.recorder.emit(FreedGraph(message, backward, freed_by, site, entered.clock if entered else 0, leads_to))

    def _no_graph(self, message: str, backward: Backward, outputs: Any, inputs: Any) -> None:
        recorder, unused = self.recorder, None
        if "not have been used" in message:
            reached = recorder.backwards.join(outputs).upstream
            masks = [recorder.backwards.join([value]).upstream for value in inputs]
            missing = union(mask for mask in masks if not mask & reached)
            recorder.names.name_new(missing, inputs_too=True)
            unused = recorder.notes.leaves(missing)
        switch = None if torch.is_grad_enabled() else recorder.thread.grad_mode_set
        recorder.emit(NoGraph(message, backward, unused, stacks.resolve(switch)))

    def write_failed(self, error: RuntimeError, op: Op, target: torch.Tensor) -> None:
        recorder, message = self.recorder, first_line(error)
        if not any(phrase in message for phrase in _FORBIDDEN_WRITES):
            return
        with recorder.looking():
            base = target if target._base is None else target._base
            leaf, maker = None, op_of(target)
            made, made_by = (maker.stack, maker.name) if maker else (None, None)
            if "leaf Variable" in message:
                note = recorder.notes.of_leaf(base)
                recorder.names.name_new(note.bit, inputs_too=True)
                leaf = note.leaf
                made = made or note.flag_set or note.made_at
            elif not maker and (cuts := recorder.notes.of(target).cuts):
                made_by, made = list(cuts)[-1]
            name = leaf.name if leaf else recorder.names.of_tensors([target]).get(id(target))
            shape = shape_of(base if leaf else target)
            recorder.emit(
                RefusedWrite(message, stacks.here(), op.name, name, shape, leaf, stacks.resolve(made), made_by)
            )
        recorder.raising(error)
