"""PyTorch has raised. `message` is the first line of its error."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from graphcheck.base.errors import tells_of_no_memory
from graphcheck.base.events.backwards import Backward
from graphcheck.base.events.functions import CustomFunction
from graphcheck.base.events.parameters import Leaf, Leaves
from graphcheck.base.events.places import Site
from graphcheck.base.events.steps import ScalerCall


@dataclass(frozen=True)
class FreedGraph:
    """A backward ran into a graph that an earlier one had freed."""

    message: str
    backward: Backward
    freed_by: Backward | None
    entered_at: Site | None  # the forward line of the first freed op that this backward met
    made: int
    leads_to: Leaves
    only_through: Leaves  # those of them that this backward reaches in no other way


@dataclass(frozen=True)
class NoGraph:
    """A backward's loss had no graph, or did not depend on an input of `autograd.grad`."""

    message: str
    backward: Backward
    unused: Leaves | None  # for autograd.grad: the inputs that the output does not depend on
    switched_off_at: Site | None  # if grad mode is still off
    constant_at: Site | None  # where the loss was made from plain numbers


class Unwritable(Enum):
    """The kinds of tensor that autograd refuses to write into."""

    LEAF = auto()
    VIEW_OF_LEAF = auto()
    ONE_OF_SEVERAL_VIEWS = auto()
    VIEW_FROM_FUNCTION = auto()
    VIEW_FROM_NO_GRAD = auto()
    OTHER_VIEW = auto()


@dataclass(frozen=True)
class RefusedWrite:
    """Autograd has raised an error at an in-place op."""

    message: str
    target: Unwritable
    site: Site
    op: str
    name: str | None
    shape: tuple[int, ...]
    leaf: Leaf | None  # the target, or the leaf that it is a view of
    made_at: Site | None
    made_by: str | None  # the op, if what was made there is a view


@dataclass(frozen=True)
class FailedReduction:
    """DDP did not get each gradient exactly once."""

    message: str
    site: Site  # of the DDP constructor, if it was seen
    idle: Leaves
    twice: Leaves
    finds_unused: bool
    reentrant: bool


@dataclass(frozen=True)
class RefusedShard:
    """An op has met FSDP2's shard of a parameter, together with a whole tensor."""

    message: str
    site: Site
    leaf: Leaf
    owner: str  # the class of the module that gathers it


@dataclass(frozen=True)
class RefusedInference:
    """Autograd has raised, as it was asked to save, track or write a tensor from inference mode."""

    message: str
    site: Site
    name: str | None
    shape: tuple[int, ...]
    made_at: Site | None


@dataclass(frozen=True)
class FailedScaler:
    """A GradScaler has raised."""

    message: str
    call: ScalerCall


@dataclass(frozen=True)
class NanGradient:
    """Anomaly mode has stopped a backward."""

    message: str
    backward: Backward
    origin: tuple[str, Site | None] | None


@dataclass(frozen=True)
class FailedRecomputation:
    """A checkpoint saved other tensors in its recomputation than in its forward."""

    message: str
    backward: Backward
    checkpoint: Site | None
    parted_at: Site | None  # the first op that differs
    difference: str | None


class Operand(NamedTuple):
    """An input of an op that requires grad."""

    edge: int  # its place among the tensors that the node hands gradient to
    position: int | None  # among the arguments of a custom Function
    shape: tuple[int, ...] | None  # None where torch does not tell
    leaves: Leaves  # that it was computed from
    is_leaf: bool
    made_at: Site | None


class FailedNode(NamedTuple):
    """The node at which a backward has raised."""

    name: str
    op: str | None  # the call in the forward that it belongs to
    site: Site | None  # of that call
    operands: tuple[Operand, ...]
    function: CustomFunction | None
    asked_at: Site | None  # for a node of a second derivative: the backward with create_graph=True that made it


@dataclass(frozen=True)
class FailedBackward:
    """Any other error has ended a backward, or has kept it from starting."""

    message: str
    kind: str  # the name of the exception's class
    site: Site
    node: FailedNode | None = None
    raised_at: Site | None = None  # in a custom backward or a hook of the user's
    outputs: tuple[tuple[int, ...], ...] = ()  # their shapes, if it could not start from them

    @property
    def text(self) -> str:
        return f"{self.kind}: {self.message}"

    @property
    def is_out_of_memory(self) -> bool:
        return tells_of_no_memory(f"{self.kind}: {self.message}")


TorchError: TypeAlias = (
    FreedGraph
    | NoGraph
    | RefusedWrite
    | FailedReduction
    | RefusedInference
    | RefusedShard
    | FailedScaler
    | NanGradient
    | FailedRecomputation
    | FailedBackward
)
