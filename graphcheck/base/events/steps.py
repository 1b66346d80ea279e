"""What the program does with gradients and weights: clears, clips, steps and updates by hand."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from graphcheck.base.events.backwards import Backward
from graphcheck.base.events.parameters import Leaf, Leaves, Optimizer
from graphcheck.base.events.places import Site

# decay: a gradient that a step has applied was made smaller, and nothing has been added to it
Action: TypeAlias = Literal["clear", "assign", "edit", "rescale", "decay", "read"]


@dataclass(frozen=True)
class GradientAccess:
    """The program, not autograd, did something to `.grad`."""

    action: Action
    site: Site | None  # None where only the result was seen
    leaves: Leaves
    in_step: bool = False
    non_finite: bool = False  # what was cleared held NaN or inf


class Rounding(NamedTuple):
    """How much of one step was lost for a sample of one parameter, as it was too small for the dtype."""

    leaf: Leaf
    dtype: str
    pushed: int  # the sampled elements that had a gradient
    unmoved: int  # those of them that kept their value
    size: float  # the median of those
    needed: float  # the update that would move a weight of that size
    gradient: float  # the mean size, over the pushed elements
    rate: float
    exceeds_rate: bool  # the optimizer's updates are about as large as its rate, and each of them needs more
    is_out_of_reach: bool  # no gradient could move any of them, even at the full rate

    @property
    def is_mostly_lost(self) -> bool:
        return self.unmoved >= 0.9 * self.pushed


@dataclass(frozen=True)
class MaskedDrift:
    """The last step moved elements whose gradient this line had set to zero, and the program has left them so."""

    site: Site
    leaf: Leaf
    zeroed: int
    moved: int
    rows: tuple[int, int]  # the first and the last in which some moved
    is_sample: bool  # the counts are of a part of the elements
    change: float  # the largest
    weight_decay: float
    is_written: bool  # the program writes this parameter by itself too


@dataclass(frozen=True)
class MaskWithdrawn:
    """The program has put a parameter's masked elements back; or with None, this line's mask varies by the step."""

    site: Site
    leaf: Leaf | None


@dataclass(eq=False)
class Step:
    """An optimizer has stepped."""

    clock: int
    site: Site
    optimizer: Optimizer
    trainable: Leaves
    with_gradient: Leaves  # `.grad` is set and not all zero
    made_non_finite: Leaves  # by a gradient that held NaN or inf
    forwarded: Leaves
    drifted: dict[Leaf, Site | None]  # frozen there, with a `.grad` of zeros, and moved by this step
    gradient_sources: Leaves  # other parameters, whose gradient the program handed to these
    largest_gradient: float | None  # the norm; None if no `.grad` is set
    rate: float | None  # the highest learning rate
    rounding: tuple[Rounding, ...]  # measured now and then
    skipped: bool = False  # a fused optimizer was told by GradScaler to do nothing


@dataclass(frozen=True, eq=False)
class Clip:
    """PyTorch is about to clip gradients, by norm or by value."""

    site: Site
    bound: float
    leaves: Leaves
    with_gradient: Leaves


class Scaler(NamedTuple):
    """A GradScaler that the program has asked to be enabled."""

    number: int
    is_on: bool  # False for a CUDA scaler on a machine without a GPU
    initial_scale: float


@dataclass(frozen=True, eq=False)
class ScalerCall:
    """The program is about to call a method of a GradScaler. The last three fields are for `unscale_` and `step`."""

    method: str
    site: Site
    scaler: Scaler
    optimizer: Optimizer | None = None
    leaves: Leaves = frozenset()
    has_gradient: bool = True


@dataclass(frozen=True, eq=False)
class Schedule:
    """A plain description of one learning-rate scheduler."""

    optimizer: Optimizer
    length: tuple[str, int] | None  # the argument that says where it ends, if it is not meant to go on from there
    is_periodic: bool


@dataclass(frozen=True)
class ScheduleStep:
    """A scheduler has stepped, or with position 0 has been made."""

    schedule: Schedule
    site: Site
    position: int


@dataclass(frozen=True)
class WeightCopy:
    """A line has copied or blended weights, for the first time from this source."""

    site: Site
    source: Leaf | None  # None: no parameter
    is_onto_itself: bool


@dataclass(frozen=True)
class ManualUpdateReuse:
    """An update written by hand has applied gradient that it had applied before."""

    site: Site
    backward: Backward
    leaf: Leaf


@dataclass(frozen=True)
class MissedLeaf:
    """The program has looked for a gradient in a copy of a leaf, and no variable holds the leaf that got it."""

    site: Site
    copied_at: Site
    leaf: Leaf


@dataclass(frozen=True)
class IneffectiveFlag:
    """The program has set an attribute that looks like `requires_grad`, and that autograd does not read."""

    site: Site
    attribute: str
    value: bool
    leaves: Leaves
    is_on_module: bool


@dataclass(frozen=True)
class UnoptimizedCheck:
    """After a step: parameters in no optimizer that have received gradient."""

    unchanged: Leaves  # since an earlier step
    changed: Leaves
