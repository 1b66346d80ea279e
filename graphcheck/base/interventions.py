"""The changes that an experiment can make to a running program, without editing it.

Each is plain data, so that the parent can send it to the script's process. `agent.experiment.interventions` has the
function that carries it out.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from graphcheck.base.events import Site

Lines: TypeAlias = tuple[tuple[str, int, int], ...]  # for each frame: its file, and its first and last line


def lines_of(site: Site) -> Lines:
    return tuple((frame.file, frame.line, frame.end_line) for frame in site.frames)


@dataclass(frozen=True)
class Intervention:
    """A change to how PyTorch behaves during an experiment. Two are equal if they make the same change."""

    wording: ClassVar[str]  # for a report; it follows "your script"
    is_seen_by_meter: ClassVar[bool] = True  # if not, a step is measured first and changed afterwards

    at: Lines = ()  # the call that it applies to, where it does not apply to all


class CopySavedTensors(Intervention):
    """Every backward gets each tensor as it was at forward time. This makes the reference of a proof."""

    wording = "with copies of its saved tensors"


class HoldWeights(Intervention):
    """Learning rates are zero, and random draws do not depend on their order. So redoing a forward changes nothing."""

    wording = "with the weights held still"
    is_seen_by_meter = False


class KeepGraphs(Intervention):
    """Every backward retains its graph."""

    wording = "with all graphs kept"


@dataclass(frozen=True, kw_only=True)
class RegisterParameter(KeepGraphs):
    """Also, the parameter that is made `at` becomes a member of the module that gets an attribute there."""

    wording = "with all graphs kept and that parameter registered"

    name: str


class NoInferenceMode(Intervention):
    """Inference mode only switches gradients off."""

    wording = "with inference mode as a mere no_grad"


@dataclass(frozen=True, kw_only=True)
class SkipNoGrad(Intervention):
    """In the call `at`, one `no_grad` or `inference_mode` holds only for the lines `except_at`."""

    wording = "with gradients on for that call"

    switch: Lines  # the head of its `with`, or of the function that it decorates
    except_at: Lines


class CreateGraph(Intervention):
    """The backward `at` gets `create_graph=True`."""

    wording = "with a graph for those gradients"


class SkipBackward(Intervention):
    """The backward `at` does nothing."""

    wording = "without the second backward"


@dataclass(frozen=True, kw_only=True)
class RestoreGradients(Intervention):
    """After the backward `at`, one optimizer's gradients are as they were before it."""

    wording = "with the leaked gradient taken out"

    optimizer: int  # optimizers are numbered in the order in which they were made
    except_shared_with: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class ClearAfterStep(Intervention):
    """Gradients are cleared after `step`, and not by the call `at`."""

    wording = "with a clear after each step"

    step: Lines


@dataclass(frozen=True, kw_only=True)
class ClipAtStep(Intervention):
    """The clip `at` does nothing. Its `code` runs as `step` begins."""

    wording = "with the clip at the step"

    step: Lines
    code: str


class ScaleClipBound(Intervention):
    """The bound of the clip `at` is multiplied by the scale of the GradScaler."""

    wording = "with the bound multiplied by the scale"


class NoAutocastCache(Intervention):
    """Autocast casts each weight anew whenever it is used."""

    wording = "without autocast's cache"


class NoDdp(Intervention):
    """DistributedDataParallel only passes the call on, and all gradients are averaged after each backward."""

    wording = "with gradients averaged by hand"


class KeepGraphAtCut(Intervention):
    """On the line `at`, `detach()` and `item()` give the tensor itself."""

    wording = "with the graph kept on that line"


class AllowForbiddenWrites(Intervention):
    """A write that autograd refuses goes through `.data`, which gives the values as written and no true gradient."""

    wording = "with the write allowed"
