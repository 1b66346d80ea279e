"""Writes belong to storages. Each is shown to the live saves in its storage, before and after it happens."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch

from graphcheck.record import stacks
from graphcheck.record.flow import Op, op_of
from graphcheck.record.functions import Args
from graphcheck.record.save import Save
from graphcheck.record.stacks import Stack
from graphcheck.record.values import Region, storage_of
from graphcheck.trace import Optimizer, Write

if TYPE_CHECKING:
    from graphcheck.record.recorder import Recorder


class Target(NamedTuple):
    tensor: torch.Tensor
    storage: torch.UntypedStorage
    version: int
    made_at: Stack | None
    overlapped: list[Save]


class Writing(NamedTuple):
    op: Op
    targets: list[Target]
    optimizer: Optimizer | None
    cached_casts: list[tuple[torch.Tensor, int | None]]


class Writes:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def begin(self, op: Op, tensors: list[torch.Tensor], args: Args, *, has_operands: bool) -> Writing | None:
        """None if this op's write can hurt nothing, as nearly all cannot."""
        recorder, updates_statistics = self.recorder, op.name == "batch_norm"
        if not updates_statistics:
            recorder.gradients.writing(op.name, tensors, args)
        # An op can save an operand that is a view of its own target, and so make it stale.
        may_hurt_itself = has_operands and not updates_statistics and torch.is_grad_enabled()
        targets = []
        for tensor in tensors:
            if (storage := storage_of(tensor)) is not None:
                saves = recorder.saves.on(storage, exempt_too=not updates_statistics)
                if (saves or may_hurt_itself) and (target := self._prepare(op, tensor, storage, saves, args)):
                    targets.append(target)
        casts = recorder.casts.before_write(tensors)
        return Writing(op, targets, recorder.steps.stepping(tensors), casts) if targets or casts else None

    def begin_step(self, op: Op, tensors: list[torch.Tensor], optimizer: Optimizer) -> Writing:
        targets = []
        for tensor in tensors if self.recorder.saves.any_alive() else ():
            if (storage := storage_of(tensor)) is not None and (saves := self.recorder.saves.on(storage)):
                targets.append(self._prepare(op, tensor, storage, saves, ()))
        return Writing(op, list(filter(None, targets)), optimizer, self.recorder.casts.before_write(tensors))

    def _prepare(
        self, op: Op, tensor: torch.Tensor, storage: torch.UntypedStorage, saves: list[Save], args: Args
    ) -> Target | None:
        if tensor.is_inference() or (saves and stacks.inside_fsdp()):  # FSDP frees and refills, with the same values
            return None
        if not saves:
            return Target(tensor, storage, tensor._version, None, [])
        overlapped = self._overlapped(saves, op, tensor, args)
        for save in overlapped:
            save.stepped |= op.name == "step"
            save.before = save.before or save.fingerprint()
        maker = op_of(tensor if tensor._base is None else tensor._base)
        made_at = maker.stack if maker and maker.name != "__setitem__" else None
        return Target(tensor, storage, tensor._version, made_at, overlapped)

    def end(self, writing: Writing) -> None:
        op = writing.op
        for target in writing.targets:
            bumped = target.tensor._version != target.version
            looked_again = self.recorder.saves.on(target.storage) if bumped else []
            for save in {*looked_again, *target.overlapped}:
                checked = save.holding == "saved" and save.tensor is not None
                if checked and save.tensor._version != save.version:  # type: ignore[union-attr]
                    save.version_writer = save.version_writer or self.describe(writing)
                elif save.op is not op and save.before is not None:
                    self._judge_values(save, self.describe(writing))
                else:
                    continue
                save.made_at = save.made_at or target.made_at
                if op.name == "data.__set__":
                    self.recorder.saves.moved(save)
        if writing.cached_casts:
            self.recorder.casts.after_write(writing.cached_casts, self.describe(writing))

    def describe(self, writing: Writing) -> Write:
        op = writing.op
        op.stack = op.stack or stacks.capture()
        site = stacks.resolve(op.stack) or self.recorder.backwards.site()
        return Write(site, self.recorder.clock, op.name, writing.optimizer)

    def _overlapped(self, saves: list[Save], op: Op, tensor: torch.Tensor, args: Args) -> list[Save]:
        if op.name == "data.__set__":  # it moves this tensor alone; aliases keep the old values
            return [save for save in saves if save.tensor is tensor]
        region = Region.of(tensor)
        if op.name == "__setitem__" and type(args[1]) in (int, slice) and tensor.dim():
            try:
                region = region.rows(args[1])
            except (IndexError, TypeError, ValueError):  # the write itself will say so
                return []
        return [save for save in saves if not save.exempt and (place := save.place()) and region.overlaps(place[1])]

    def _judge_values(self, save: Save, write: Write) -> None:
        now = save.fingerprint()
        if not save.differs(now):
            save.value_writer = None
        elif save.value_writer is None:
            save.value_writer = write
            if save.segment:
                save.segment.saw_write(save)
