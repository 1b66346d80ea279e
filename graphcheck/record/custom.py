"""Custom autograd Functions, whose `apply` no function mode sees. Reentrant checkpoints are among them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch

from graphcheck.record import stacks, torch_api
from graphcheck.record.flow import FROZEN, Op, merge, node_of, union
from graphcheck.record.functions import Args, Kwargs, tensors_in
from graphcheck.record.replays import Replay, Segment
from graphcheck.record.save import Save

if TYPE_CHECKING:
    from graphcheck.record.recorder import Recorder

__tracebackhide__ = True  # from pytest

_Context = torch.autograd.function.BackwardCFunction


class CustomFunctions:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def install(self, undo: ExitStack) -> None:
        def apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
            if (
                torch.compiler.is_compiling()
                or torch_api.transforms_active()
                or not self.recorder.watches_this_thread()
            ):
                return torch_api.apply_function(function, args, kwargs)
            return self._apply(function, args, kwargs)

        torch_api.patch(undo, "apply", lambda _: classmethod(apply))
        torch_api.patch(undo, "saved_tensors", self._with_originals)

    def _apply(self, function: type, args: Args, kwargs: Kwargs) -> Any:
        recorder, thread = self.recorder, self.recorder.thread
        op, inputs = Op(function.__name__, recorder.clock), tensors_in((*args, *kwargs.values()))
        op.stack, unchanged = stacks.capture(), _Inputs([])
        with recorder.looking():
            unchanged = _Inputs(inputs)
            recorder.flow.join(op, [value for value in args if isinstance(value, torch.Tensor)])
        # DeepSpeed, FairScale and many diffusion models have a class of their own by this name.
        checkpoints = function.__name__ == "CheckpointFunction" and torch.is_grad_enabled()
        segment = recorder.replays.begin_segment() if checkpoints else None
        outer, thread.call = thread.call, (op, unchanged, None)
        try:
            result = torch_api.apply_function(function, args, kwargs)
        finally:
            thread.call = outer
            if segment:
                recorder.replays.end_segment(segment)
        with recorder.looking():
            outputs = tensors_in((result,))
            ctx = next((node for tensor in outputs if isinstance(node := node_of(tensor), _Context)), None)
            if segment:
                self._end_checkpoint(op, segment, outputs, connected=ctx is not None)
            if ctx is not None:
                op.replay = segment or self._attributes(op, ctx)
            if ctx is not None or not segment:
                recorder.flow.spread(op, outputs, inputs)
        return result

    def _end_checkpoint(self, op: Op, segment: Segment, outputs: list[torch.Tensor], *, connected: bool) -> None:
        """The segment ran under no_grad, so what looks like a cut in its outputs is its own parameters."""
        notes, inner = self.recorder.notes, union(save.op.uses for save in segment.saves)
        if connected:
            op.uses, op.is_weight = op.uses | inner, False
        cuts = merge(op.cuts, {("checkpoint", op.stack): inner}) if inner and not connected else op.cuts
        for tensor in outputs:
            if (note := notes.by_id.get(id(tensor))) is not None:
                note.cuts = {key: mask for key, mask in cuts.items() if key != FROZEN or not connected}

    def _attributes(self, op: Op, ctx: Any) -> Replay | None:
        tensors = tensors_in(vars(ctx).values())
        if not tensors:
            return None
        replay = Replay()
        replay.saves = [self.recorder.saves.watch(tensor, op.outline(), "attribute") for tensor in tensors]
        return replay

    def _with_originals(self, original: Any) -> property:
        fetching = self.recorder.saves.fetching

        def saved_tensors(ctx: Any) -> tuple[Any, ...]:
            saves = fetching[get_ident()] = list[Save]()
            try:
                tensors: tuple[Any, ...] = original.__get__(ctx)
            finally:
                fetching.pop(get_ident(), None)
            if len(saves) != sum(tensor is not None for tensor in tensors):  # other hooks made them
                return tensors
            originals = (None if save.is_alias or save.late_hooks else save.tensor for save in saves)
            return tuple(t if t is None or (kept := next(originals)) is None else kept for t in tensors)

        return property(saved_tensors)


class _Inputs:
    """The inputs that are still inputs when the Function saves: one that it marks dirty has become an output."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._nodes = [(tensor, node_of(tensor)) for tensor in tensors]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (tensor for tensor, node in self._nodes if node_of(tensor) is node)
