"""The words for each remedy, and the notes that warn of the wrong ones."""

from __future__ import annotations

import ast

from graphcheck.base import op_names
from graphcheck.base.events import Leaves, Site
from graphcheck.lint import phrases
from graphcheck.lint.analysis.conflict_groups import ConflictGroup
from graphcheck.lint.analysis.remedies import Advice, InferredOverwrite, Remedy
from graphcheck.lint.findings import Fix
from graphcheck.source import files, writes
from graphcheck.source.writes import Form

_NO_COPY = ".detach() and .data make no copy, so they do not help"


def fix_for(remedy: Remedy, group: ConflictGroup, advice: Advice) -> Fix:
    main = group.main_read
    write = group.write
    backward = group.backward
    writing = phrases.write(write)
    needing = phrases.backward(backward.site)
    loss = phrases.loss(backward.site)
    forward = _forward_line(group)
    saved = phrases.line(main.saved_at.span, write.site.span)
    match remedy:
        case Remedy.RESTRICT_BACKWARD:
            inputs = phrases.inputs_argument(group.applied or group.wanted, backward)
            return Fix("inputs", f"keep {loss} to its own parameters: pass {inputs} to its backward")
        case Remedy.MOVE_STEP if backward.accumulates:
            inputs = phrases.inputs_argument(group.wanted, backward)
            own = f", and keep {loss} to its own parameters with {inputs}" if backward.inputs is None else ""
            return Fix("reorder", f"move {writing} after the last backward that needs its weights{own}")
        case Remedy.MOVE_STEP | Remedy.MOVE_WRITE:
            return Fix("reorder", f"move {writing} after {needing}")
        case Remedy.EARLY_GRADIENT:
            return Fix(
                "early-gradient",
                f"take the gradient of {loss} with torch.autograd.grad before {writing}, and assign it to .grad "
                "where its backward is now",
            )
        case Remedy.REDO_FORWARD:
            return Fix(
                "redo-forward",
                f"run the forward of {forward} again after {writing}, so that {loss} uses the new weights",
            )
        case Remedy.MOVE_FORWARD:
            return Fix(
                "redo-forward", f"move the forward of {forward} after {writing}, as only the next iteration uses it"
            )
        case Remedy.DETACH:
            state = f"what {forward} hands on to later iterations"
            if carrier := group.carrier:
                state = (
                    f"{carrier.name}, which {phrases.line(carrier.span, write.site.span)} hands on to later iterations"
                )
            return Fix("detach", f"detach {state} (each member, if it is a tuple), and drop retain_graph=True")
        case Remedy.JOIN_LOSSES:
            return Fix(
                "reorder",
                "add the losses up and call backward once, or step after the last backward instead of in a hook",
            )
        case Remedy.OUT_OF_PLACE:
            return Fix("out-of-place", out_of_place(write.site, write.op) or f"make {writing} out of place")
        case Remedy.CLONE_SAVED if advice.offered[0] is Remedy.OUT_OF_PLACE:
            return Fix(
                "clone", "if other code relies on seeing this write, keep it, and clone the tensor where it is saved"
            )
        case Remedy.CLONE_SAVED if main.saved_via == "attribute":
            return Fix("clone", f"keep a clone of {main.name or 'the tensor'} on ctx, or pass one in on {saved}")
        case Remedy.CLONE_SAVED if main.saved_via == "recompute":
            return Fix("clone", f"give the checkpoint a clone of {main.name or 'the tensor'} as an argument")
        case Remedy.CLONE_SAVED:
            return Fix("clone", f"on {saved}, use a clone of {main.name or 'the tensor that it saves'}")
        case Remedy.CLONE_WRITTEN:
            return Fix("clone", f"write into a clone of the result of {saved}")
        case Remedy.CLONE_SHARED:
            return Fix("clone", f"copy where the memory is shared: clone the tensor of {writing}, or copy the array")
        case Remedy.SWAP_FORWARDS:
            return Fix(
                "reorder", "run the forward in training mode first, or call backward on the other loss before it"
            )
        case Remedy.ONE_FORWARD:
            return Fix("one-forward", "pass DDP broadcast_buffers=False, or join the batches into one forward")
        case Remedy.BIND_ARGUMENTS:
            return Fix(
                "bind",
                "pass the checkpoint all that it depends on as arguments, and change no mode or attribute of its "
                "modules until after the backward",
            )
        case Remedy.NARROW_AUTOCAST:
            return Fix(
                "narrow-autocast",
                "put only the forward and the loss under autocast, with the backward and the step outside it",
            )
        case Remedy.SNAPSHOT:
            raise AssertionError("it is the last resort of `fix`, and never advised")


def fix_after_crash(remedy: Remedy, overwrite: InferredOverwrite) -> Fix:
    """As `fix_for`, in words that need no more than a post-mortem knows."""
    needing = phrases.backward(overwrite.backward)
    write = overwrite.write
    match remedy:
        case Remedy.DETACH:
            return Fix("detach", "if a tensor from the earlier step is kept, such as a hidden state, detach it")
        case Remedy.REDO_FORWARD if overwrite.is_carried:
            return Fix("redo-forward", "if gradient should flow through it, compute it again after the step")
        case Remedy.REDO_FORWARD:
            step = f"{overwrite.optimizer}.step()"
            return Fix("redo-forward", f"run that forward again after {step}, and use its new result")
        case Remedy.MOVE_STEP:
            return Fix("reorder", f"step after {needing}, and give each backward inputs= with just its own parameters")
        case Remedy.OUT_OF_PLACE if write and write.layer:
            return Fix("out-of-place", f"build {write.layer.name} with inplace=False")
        case Remedy.OUT_OF_PLACE if write and (words := out_of_place(write.site, write.op)):
            return Fix("out-of-place", f"if nothing else has to see the write, {words}")
    return Fix("clone", f"let the forward use a clone of {overwrite.tensor}, or write only after {needing}")


def notes_for(remedy: Remedy, group: ConflictGroup) -> list[str]:
    """Why this is the first remedy, and not the one that people try."""
    backward = group.backward
    main = group.main_read
    loss = phrases.loss(backward.site)
    reached = group.conflicts[0].written & backward.reaches
    forwarded = group.conflicts[0].forwarded_after_write
    match remedy:
        case Remedy.RESTRICT_BACKWARD:
            return [f"the overwritten weights only matter for gradients that {loss} is not meant to give"]
        case Remedy.MOVE_STEP if reached and backward.accumulates and backward.inputs is None:
            return [f"moving the step alone would add the gradient of {loss} to {phrases.networks(reached)}"]
        case Remedy.EARLY_GRADIENT | Remedy.REDO_FORWARD if forwarded and not (
            group.is_carried or group.trained_by_both
        ):
            return [_moves_a_forward(forwarded)]
        case Remedy.EARLY_GRADIENT if group.passes_unrun_backward:
            return ["moving the step would take it past a backward that has not run yet"]
        case Remedy.EARLY_GRADIENT:
            assert group.write.optimizer is not None
            again = f"{group.write.optimizer.name} steps again first"
            reason = f"both losses train {phrases.networks(group.trained_by_both)}" if group.trained_by_both else again
            return [f"{reason}, so moving the step would mix two gradients, or lose one to zero_grad()"]
        case Remedy.REDO_FORWARD if group.is_carried:
            return [f"the forward of {_forward_line(group)} runs once, but is used after every step"]
        case Remedy.REDO_FORWARD if backward.site in group.analysis.history.reentrant:
            return ["moving the step would take inputs=, which a checkpoint allows only with use_reentrant=False"]
        case Remedy.REDO_FORWARD if forwarded:
            return [_moves_a_forward(forwarded)]
        case Remedy.DETACH:
            return ["a clone does not help: it keeps the link to the old graph"]
        case Remedy.JOIN_LOSSES:
            return ["this step runs from a hook, inside the earlier backward"]
        case Remedy.ONE_FORWARD:
            return ["under DistributedDataParallel, older releases of torch overwrite all buffers at every forward"]
        case Remedy.SWAP_FORWARDS:
            return ["in training mode it updates the running statistics, which the forward in eval mode used"]
        case Remedy.CLONE_SAVED if group.write.op in op_names.RENORM_WEIGHT:
            return ["with max_norm, a lookup rescales the rows of the weight in place", _NO_COPY]
        case Remedy.CLONE_SAVED | Remedy.CLONE_WRITTEN if main.saved_via != "recompute":
            return [_NO_COPY]
        case Remedy.MOVE_WRITE:
            notes = ["writing through .data only hides the error"] if main.raises else []
            if main.leaf in backward.reaches and backward.inputs is None and not group.trainers:
                notes.append(
                    "if this write is an update from .grad, also keep that backward from adding to it, with inputs="
                )
            return notes
    return []


def _moves_a_forward(forwarded: Leaves) -> str:
    return f"moving the step would also change the forward of {phrases.networks(forwarded)} that now follows it"


def _forward_line(group: ConflictGroup) -> str:
    return phrases.line(group.main_read.saved_at.divergence_from(group.write.site), group.write.site.span)


def out_of_place(site: Site, op: str) -> str | None:
    """None if this write has no plain counterpart."""
    span = site.all_frames[0]
    node = files.node_at(span)
    match writes.form_of(span, op), node:
        case Form.OPERATOR, ast.AugAssign(target, operator, value):
            name = ast.unparse(target)
            result = ast.unparse(ast.BinOp(target, operator, value))
            result = result if writes.keeps_dtype(node, op) else f"({result}).to({name}.dtype)"
            words = f"write it out of place: {name} = {result}"
        case Form.METHOD, _ if writes.keeps_dtype(node, op):
            words = f"call {op[:-1]}() in place of {op}(), and use its result"
        case Form.METHOD, _:
            words = f"call {op}() on a clone, and use its result"
        case Form.OUT, _:
            words = "give out= a clone, and use the result"
        case Form.FLAG, _:
            words = f"set inplace=False for this {op}"
        case _:
            return None
    return f"in {files.shown_path(span.file).rpartition('-packages/')[2]}, {words}" if site.library else words
