"""Tensors that a backward reads again by itself: in a checkpoint's recomputation, or from a custom Function's ctx.

Having changed is not enough for these. They count when an op of the backward really reads them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch

from graphcheck.agent.record.readers import stacks, values
from graphcheck.agent.record.readers.functions import ALIASING, Args, Kwargs
from graphcheck.agent.record.readers.values import Region, storage_of
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.op import Op
from graphcheck.agent.record.state.saves import SHARD_STEPPED, Divergence, RereadCheck, Save, Segment, SegmentCall
from graphcheck.agent.record.state.tensors import shape_of
from graphcheck.agent.record.trackers.saves import Saves
from graphcheck.agent.torch_api import internals
from graphcheck.base import op_names

REREADS_KEY = "graphcheck.rereads"  # in the metadata of a custom Function's node
_FROM_NUMBERS = ("tensor", "as_tensor", "scalar_tensor", "full", "arange")
_LONGEST_LIST = 16


class Recomputation:
    """Compares what a backward reads and runs again with its forward, and notes any difference."""

    def __init__(self, context: Context, saves: Saves) -> None:
        self._context = context
        self._saves = saves

    def begin_segment(self) -> Segment:
        self._context.thread.segments.append(segment := Segment())
        return segment

    def end_segment(self, segment: Segment) -> None:
        self._context.thread.segments.remove(segment)
        segment.open = False
        segment.read.clear()
        segment.inside.clear()

    @contextmanager
    def recomputing(self, segment: Segment) -> Iterator[None]:
        thread = self._context.thread
        outer = thread.recomputing
        thread.recomputing = segment
        if run := self._context.backward():
            run.last_recomputed = segment
        try:
            yield
        except Exception:
            if run:
                run.failed_recomputing = True
            raise
        finally:
            thread.recomputing = outer

    def saw(self, op: Op, inputs: list[torch.Tensor], targets: list[torch.Tensor], args: Args, kwargs: Kwargs) -> None:
        if not inputs and op.name not in _FROM_NUMBERS:
            return
        if op.name in ALIASING or self._context.thread.in_other_hook or stacks.inside_fsdp():
            return
        read = [tensor for tensor in inputs if not any(tensor is target for target in targets)]
        if op.name.endswith("_like") or op.name.startswith("new_"):
            read = []
        # Batch norm's momentum can count its calls, and only moves its statistics.
        settings = _settings((*args, *kwargs.values()))
        if op.name in op_names.UPDATE_STATISTICS:
            settings = tuple(value for value in settings if type(value) is bool)
        random_state = _random_state(inputs[0]) if "dropout" in op.name and all(settings[:2]) else None
        for segment in self._context.thread.segments:
            weights = tuple(self._log(segment, op, tensor) for tensor in read)
            segment.calls.append(
                SegmentCall(op.name, op.stack or stacks.capture(), settings, weights, _shapes(read), random_state)
            )
        if (run := self._context.backward()) and (node := internals.current_node()) is not None:
            rereads = self._context.thread.recomputing or node.metadata.get(REREADS_KEY)
            if rereads:
                if rereads not in run.reread_checks:
                    run.reread_checks[rereads] = RereadCheck(rereads)
                in_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
                self._check_values(run.reread_checks[rereads], node, read, in_graph or not isinstance(rereads, Segment))
                self._check_call(run.reread_checks[rereads], node, op, settings, read, random_state)

    def made(self, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        if changed_inputs := self._context.thread.changed_inputs:
            self._context.thread.changed_inputs = None
            check, changed = changed_inputs
            for output in outputs:
                storage = storage_of(output)
                # Another index gives another view, and leaves the tensor behind it as it was.
                is_view = any(storage_of(each) is storage and each is not output for each in inputs)
                saves = [save for save in changed if not (is_view and save in check.differences)]
                check.changed.setdefault(id(storage), (storage, []))[1].extend(saves)
        keys = {id(storage_of(tensor)) for tensor in outputs} - {id(storage_of(tensor)) for tensor in inputs}
        for segment in self._context.thread.segments:
            segment.inside |= keys

    def _log(self, segment: Segment, op: Op, tensor: torch.Tensor) -> Save | None:
        if (storage := storage_of(tensor)) is None or id(storage) in segment.inside:
            return None
        key = id(storage), Region.of(tensor)
        if key not in segment.read:
            segment.outside.add(id(storage))
            segment.read[key] = self._saves.watch(tensor, op.bare_copy(), "recompute")
            segment.saves.append(segment.read[key])
        return segment.read[key]

    def _check_values(self, check: RereadCheck, node: Any, read: list[torch.Tensor], matters: bool) -> None:
        """A changed value that only feeds a statistic is harmless, so it is followed until it meets the graph."""
        changed: list[Save] = []
        for key in (id(storage_of(tensor)) for tensor in read):
            for save in check.unread.pop(key, ()):
                if save.before is SHARD_STEPPED or (save.before and save.differs(save.fingerprint())):
                    check.changed.setdefault(key, (save.lies_in(), []))[1].append(save)
            changed += check.changed[key][1] if key in check.changed else ()
        changed = [save for save in dict.fromkeys(changed) if save not in check.reported]
        if matters:
            check.reported.update(changed)
            for save in changed:
                if save in check.differences:  # all that follows differs too
                    check.calls = iter(())
                self._context.note_stale(save, node, raises=False, difference=check.differences.get(save))
        elif changed:
            self._context.thread.changed_inputs = check, changed

    def _is_on_line_of(self, call: SegmentCall, read: list[torch.Tensor]) -> bool:
        """A segment that is all PyTorch's own code has no line, and shows that of the backward."""
        here = stacks.resolve(stacks.capture()[:1])
        run = self._context.backward()
        has_no_line = here is None or (run is not None and here.span == run.backward.site.all_frames[0])
        if has_no_line or here == stacks.resolve(call.stack and call.stack[:1]):
            return True
        # A checkpoint that is written by hand calls it once from its forward, and once from its backward.
        return call.shapes == _shapes(read) and not stacks.in_one_call(stacks.capture()[:1], (call.stack or ())[:1])

    def _check_call(
        self,
        check: RereadCheck,
        node: Any,
        op: Op,
        settings: tuple[object, ...],
        read: list[torch.Tensor],
        random_state: int | None,
    ) -> None:
        """Python state can differ too: a flag, a number, or which module a closure now refers to."""
        first = next(check.calls, None)
        same_line = first and self._is_on_line_of(first, read)
        if not first or first.name != op.name or not same_line or len(first.weights) != len(read):
            if first and not check.divergence:
                check.divergence = Divergence(
                    stacks.capture(),
                    f"runs {op.name} where the forward ran {first.name}",
                    _shapes(read) != first.shapes,
                )
            check.calls = iter(())  # the two runs took different paths, as they may with grad mode on and off
            return
        if _shapes(read) != first.shapes and not check.divergence:
            was, now = next(pair for pair in zip(first.shapes, _shapes(read), strict=True) if pair[0] != pair[1])
            check.divergence = Divergence(
                first.stack, f"gets shape {list(now)} in place of {list(was)}", is_of_shapes=True
            )
        save = Save(Op(op.name, op.clock), 0)
        save.op.stack = first.stack
        save.saved_via = "recompute"
        difference = None
        may_spread = True
        if repr(settings) != repr(first.settings) and len(settings) == len(first.settings):
            old, new = next(pair for pair in zip(first.settings, settings, strict=True) if len({*map(repr, pair)}) > 1)
            difference = f"{_in_words(op)} is called with {new!r} in place of {old!r}"
        elif random_state != first.random_state:
            difference = f"{op.name} draws another mask, as the random state was not restored"
        for weight, tensor in zip(first.weights, read, strict=True):
            if weight and _is_replaced(weight, tensor):
                may_spread = _shapes(read) == first.shapes  # a table that has grown gives the same rows
                save = weight
                difference = f"{_in_words(op)} gets another tensor in its place"
                break
        if difference and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in read):
            check.calls = iter(())
            self._context.note_stale(save, node, raises=False, difference=difference)
        elif difference and may_spread and random_state == first.random_state:
            check.differences[save] = difference
            earlier = self._context.thread.changed_inputs
            self._context.thread.changed_inputs = check, earlier[1] if earlier else [save]


def _in_words(op: Op) -> str:
    return "the indexing" if op.name in ("__getitem__", "__setitem__") else op.name


def _settings(arguments: Iterable[object]) -> tuple[object, ...]:
    """Those inside an index or a list of sizes too."""
    found: list[object] = []
    for value in arguments:
        if type(value) in (bool, int, float, str):
            found.append(value)
        elif isinstance(value, slice):
            found += _settings((value.start, value.stop, value.step))
        elif isinstance(value, (tuple, list)):
            found += _settings(value[:_LONGEST_LIST])
        elif type(value).__module__ == "numpy" and isinstance(value, Real):
            found.append(float(value))
    return tuple(found)


def _random_state(tensor: torch.Tensor) -> int | None:
    with internals.without_torch_dispatch():
        if values.is_capturing():
            return None
        if tensor.is_mps:
            return values.checksum(torch.mps.get_rng_state())
        if tensor.is_cuda:
            return values.checksum(torch.cuda.get_rng_state(tensor.device))
        return values.checksum(torch.get_rng_state()) if tensor.is_cpu else None


def _shapes(tensors: list[torch.Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple(map(shape_of, tensors))


def _is_replaced(read: Save, tensor: torch.Tensor) -> bool:
    """Whether the forward read other memory, with other values."""
    place = read.place()
    storage = storage_of(tensor)
    if place is None or storage is None or (place[0] is storage and place[1] == Region.of(tensor)):
        return False
    old = values.fingerprint(*place)
    new = values.checksum(tensor)
    if old is None or new is None:
        return False
    if old.is_of_writes:  # two weights differ, but two results may well be equal
        return isinstance(tensor, torch.nn.Parameter)
    return old.checksum != new
