"""Tensors that a backward reads again by itself: in a checkpoint's recomputation, or from a custom Function's ctx.

Having changed is not enough for these. They count when an op of the backward really reads them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from graphcheck.record import stacks, torch_api, values
from graphcheck.record.flow import KEY, Op
from graphcheck.record.functions import Args, Kwargs
from graphcheck.record.save import SHARD_STEPPED, Save
from graphcheck.record.values import Region, storage_of

if TYPE_CHECKING:
    from graphcheck.record.recorder import Recorder


class Call(NamedTuple):
    name: str
    stack: stacks.Stack | None
    settings: tuple[float, ...]
    weights: tuple[Save | None, ...]


class Replay:
    """What the backward of one node will read again."""

    def __init__(self) -> None:
        self.saves: list[Save] = []
        self.calls: list[Call] = []


class Segment(Replay):
    """A checkpointed stretch of the forward."""

    def __init__(self) -> None:
        super().__init__()
        self.open = True
        self.read: dict[tuple[int, Region], Save] = {}
        self.outside: set[int] = set()
        self.inside: set[int] = set()
        self._rewritten: set[int] = set()

    def saw_write(self, save: Save) -> None:
        place = save.place()
        if self.open and place and id(place[0]) not in self.outside:
            self._rewritten.add(id(save))

    def rewrote(self, save: Save) -> bool:
        """Whether the segment itself overwrote this activation, as its recomputation will too."""
        return id(save) in self._rewritten


class Playback:
    """One backward's way through a replay."""

    def __init__(self, replay: Replay) -> None:
        self.calls = iter(replay.calls)
        self.changed: dict[int, tuple[object, list[Save]]] = {}  # by the id of a storage, which is held with it
        self.reported: set[Save] = set()
        self.unread: dict[int, list[Save]] = {}
        for save in replay.saves:
            if place := save.place():
                self.unread.setdefault(id(place[0]), []).append(save)


class Replays:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def begin_segment(self) -> Segment:
        self.recorder.thread.segments.append(segment := Segment())
        return segment

    def end_segment(self, segment: Segment) -> None:
        self.recorder.thread.segments.remove(segment)
        segment.open = False
        segment.read.clear()
        segment.inside.clear()

    @contextmanager
    def recomputing(self, segment: Segment) -> Iterator[None]:
        thread = self.recorder.thread
        outer, thread.recomputing = thread.recomputing, segment
        try:
            yield
        finally:
            thread.recomputing = outer

    def saw(self, op: Op, inputs: list[torch.Tensor], targets: list[torch.Tensor], args: Args, kwargs: Kwargs) -> None:
        if not inputs or op.name in ("detach", "data") or self.recorder.thread.unwatched or stacks.inside_fsdp():
            return
        read = [tensor for tensor in inputs if not any(tensor is target for target in targets)]
        if op.name.endswith("_like") or op.name.startswith("new_"):
            read = []
        # Batch norm's momentum can count its calls, and only moves its statistics.
        kinds = (bool,) if op.name.endswith("_norm") else (bool, float)
        settings = tuple(value for value in (*args, *kwargs.values()) if type(value) in kinds)
        for segment in self.recorder.thread.segments:
            weights = tuple(self._log(segment, op, tensor) for tensor in read)
            segment.calls.append(Call(op.name, op.stack or stacks.capture(), settings, weights))
        if (run := self.recorder.backwards.current()) and (node := torch_api.current_node()) is not None:
            replay = self.recorder.thread.recomputing or getattr(node.metadata.get(KEY), "replay", None)
            if replay:
                if replay not in run.playbacks:
                    run.playbacks[replay] = Playback(replay)
                in_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
                self._check_values(run.playbacks[replay], node, read, in_graph or not isinstance(replay, Segment))
                self._check_call(run.playbacks[replay], node, op, settings, read)

    def made(self, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        if spreading := self.recorder.thread.spreading:
            self.recorder.thread.spreading = None
            for storage in map(storage_of, outputs):
                spreading[0].changed.setdefault(id(storage), (storage, []))[1].extend(spreading[1])
        keys = {id(storage_of(tensor)) for tensor in outputs} - {id(storage_of(tensor)) for tensor in inputs}
        for segment in self.recorder.thread.segments:
            segment.inside |= keys

    def _log(self, segment: Segment, op: Op, tensor: torch.Tensor) -> Save | None:
        if (storage := storage_of(tensor)) is None or id(storage) in segment.inside:
            return None
        key = id(storage), Region.of(tensor)
        if key not in segment.read:
            segment.outside.add(id(storage))
            segment.read[key] = self.recorder.saves.watch(tensor, op.outline(), "recompute")
            segment.saves.append(segment.read[key])
        return segment.read[key]

    def _check_values(self, playback: Playback, node: Any, read: list[torch.Tensor], matters: bool) -> None:
        """A changed value that only feeds a statistic is harmless, so it is followed until it meets the graph."""
        changed: list[Save] = []
        for key in (id(storage_of(tensor)) for tensor in read):
            for save in playback.unread.pop(key, ()):
                if save.before is SHARD_STEPPED or (save.before and save.differs(save.fingerprint())):
                    playback.changed.setdefault(key, (save.lies_in(), []))[1].append(save)
            changed += playback.changed[key][1] if key in playback.changed else ()
        changed = [save for save in dict.fromkeys(changed) if save not in playback.reported]
        if matters and (run := self.recorder.backwards.current()):
            playback.reported.update(changed)
            for save in changed:
                run.stale(save, node, raises=False)
        elif changed:
            self.recorder.thread.spreading = playback, changed

    def _check_call(
        self, playback: Playback, node: Any, op: Op, settings: tuple[float, ...], read: list[torch.Tensor]
    ) -> None:
        """Python state can differ too: a flag, a number, or which module a closure now refers to."""
        run, first = self.recorder.backwards.current(), next(playback.calls, None)
        same_line = first and first.stack and stacks.resolve(first.stack[:1]) == stacks.resolve(stacks.capture()[:1])
        if not run or not first or first.name != op.name or not same_line or len(first.weights) != len(read):
            playback.calls = iter(())  # the two runs took different paths, as they may with grad mode on and off
            return
        save, difference = Save(Op(op.name, op.clock), 0), None
        if repr(settings) != repr(first.settings) and len(settings) == len(first.settings):
            old, new = next(pair for pair in zip(first.settings, settings, strict=True) if len({*map(repr, pair)}) > 1)
            save.op.stack, save.holding = first.stack, "recompute"
            difference = f"{op.name} is called with {new!r} in place of {old!r}"
        for weight, tensor in zip(first.weights, read, strict=True):
            if weight and weight.tensor is not None and weight.tensor is not tensor:
                old_sum, new_sum = values.checksum(weight.tensor), values.checksum(tensor)
                if None not in (old_sum, new_sum) and old_sum != new_sum:
                    save, difference = weight, f"{op.name} gets another tensor in its place"
                    break
        if difference and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in read):
            playback.calls = iter(())
            run.stale(save, node, raises=False, difference=difference)
