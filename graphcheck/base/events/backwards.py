"""The events of a backward call. `clock` counts the backward calls and steps begun so far."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from graphcheck.base.events.losses import GraphCut, LossParts, LostGradient, TermGradient
from graphcheck.base.events.parameters import Leaf, Leaves, Optimizer
from graphcheck.base.events.places import Site


@dataclass(frozen=True, eq=False)
class Layer:
    """One call of a layer: a forward op that used parameters.

    What lies behind it is kept in bit masks, as sets would fill the memory for a deep network.
    """

    site: Site | None
    clock: int
    uses: Leaves
    behind_mask: int  # every leaf that its other inputs depend on
    nearest_mask: int  # of those, the parameters with no other parameter in between
    bits: dict[Leaf, int]  # shared by the layers of one backward

    @property
    def nearest(self) -> Leaves:
        return frozenset(leaf for leaf, bit in self.bits.items() if bit & self.nearest_mask)

    def follows(self, leaves: Leaves) -> bool:
        return any(self.bits.get(leaf, 0) & self.behind_mask for leaf in leaves)


class FirstNonFinite(NamedTuple):
    """The forward op at which NaN or inf entered a value."""

    op: str
    site: Site | None
    # Its own arithmetic, on finite or on infinite values; what it was given; or unknown, as earlier ops were not read.
    cause: Literal["op", "infinity", "input", "parameter", "unread"]
    name: str | None = None  # of the input or the parameter that held it


NEGLIGIBLE = 1e-5  # a gradient that is this small, or this share of its parts, may be only rounding noise


class Scope(NamedTuple):
    """The modules, optimizers and other objects that one frame can name, for use in a suggested edit."""

    modules: dict[str, Leaves]
    lists: dict[str, Leaves]
    optimizers: dict[str, Optimizer]
    scalers: set[str]
    numbers: set[str]  # variables that hold a Python number or string
    containers: dict[str, type]  # `tuple` or `list`, for each that holds only tensors


class GraphNode(NamedTuple):
    """One autograd node of a `Graph`."""

    label: str  # the node's name, or the leaf's
    children: tuple[int, ...]  # indices of the nodes that it hands gradient to
    site: Site | None
    leaf: Leaf | None


class Graph(NamedTuple):
    """A plain copy of one autograd graph, for drawing."""

    nodes: tuple[GraphNode, ...]
    roots: tuple[int, ...]
    stale: dict[int, tuple[StaleRead, ...]]
    non_finite: int | None = None  # the node at which NaN or inf began, in the forward or in the backward

    @property
    def shows_fault(self) -> bool:
        return bool(self.stale) or self.non_finite is not None


@dataclass(eq=False)
class Backward:
    """`backward()` or `autograd.grad()` begins. Those that it makes itself, as checkpoints do, are part of it."""

    clock: int
    site: Site
    accumulates: bool  # False for autograd.grad
    retains: bool
    creates_graph: bool
    inputs: Leaves | None  # None where the call has no `inputs`
    loss_is_finite: bool  # or it was not read, as no rule needs that
    is_from_scalars: bool  # False where it is given the gradient of a larger tensor, which is then no loss
    first_non_finite: FirstNonFinite | None  # only when asked for
    loss: LossParts | None  # None past a limit of distinct graphs
    is_scaled: bool  # by a GradScaler
    repeats: tuple[int, Site] | None  # the clock and site of the last backward on this very loss
    divisor: int  # the whole number by which the loss, a mean, was divided; or 1
    built: int  # the clock when the loss was computed
    reaches: Leaves
    nearest: Leaves
    layers: tuple[Layer, ...]  # in forward order, as the second call from this site had them
    cuts: tuple[GraphCut, ...]
    conversions: tuple[GraphCut, ...]  # values converted to Python or NumPy since the last backward
    switched: dict[Leaf, Site | None]  # requires_grad differs from the forward's; with the line that last set it
    forwarded: Leaves  # parameters that ran forward since the last backward or step
    off_graph: dict[Site, Leaves]  # since the last backward, where parameters were read or written outside any graph
    scopes: tuple[Scope, ...]  # one for each of site.frames; empty past a limit of sites


@dataclass(frozen=True)
class TermsMeasured:
    """The gradients of some terms of a backward's loss have been measured."""

    backward: Backward
    terms: tuple[TermGradient, ...]
    obstacle: str | None = None  # why they could not be


@dataclass(frozen=True)
class GradientHandedOn:
    """The program has put what `autograd.grad` returned, or something computed from that, into `.grad`."""

    call: Site
    leaves: Leaves


@dataclass(frozen=True)
class GradAccumulated:
    """A backward has added to the `.grad` of these leaves."""

    backward: Backward
    leaves: Leaves


@dataclass(frozen=True)
class BackwardEnd:
    """A backward has returned or raised."""

    backward: Backward
    completed: bool
    reused: frozenset[Site]  # earlier backward calls that had read the same saved tensors
    stale_reads: tuple[StaleRead, ...]
    non_finite: dict[Leaf, tuple[str, Site | None]]  # the node that first made each gradient NaN or infinite
    graph: Graph | None  # only when asked for
    has_nested: bool  # it ran another backward inside, as a reentrant checkpoint does
    lost: tuple[LostGradient, ...]  # looked for after a step that had next to no gradient


class InplaceLayer(NamedTuple):
    """A module that was built with `inplace=True`."""

    name: str
    built_at: Site | None


class Write(NamedTuple):
    """A call that changed a saved tensor. A whole optimizer step counts as one."""

    site: Site
    clock: int
    op: str
    optimizer: Optimizer | None = None
    seen: bool = True  # False: `site` is where the memory was shared, or failing that where it was saved
    layer: InplaceLayer | None = None


SavedVia = Literal["saved", "hooks", "attribute", "recompute", "autocast"]


@dataclass(frozen=True)
class StaleRead:
    """A backward used something that differs from what its forward used."""

    saved_via: SavedVia  # how the forward's tensor got to the backward
    raises: bool  # PyTorch's own version check fails here
    write: Write
    saved_at: Site
    saved_clock: int
    saved_version: int
    version: int
    node: str
    name: str | None
    shape: tuple[int, ...]
    leaf: Leaf | None
    is_member: bool  # of a module or another object, so that a write to it is meant to last
    made_at: Site | None  # of an activation
    leads_to: Leaves  # the leaves that the stale op hands gradient to
    retained_by: Backward | None
    difference: str | None = None  # for a recomputation that differs in other than a tensor's values
    only_through: Leaves = frozenset()  # the backward reaches these only through what is older than a step's write


# spent: an earlier backward used up the forward
AllReduceOutcome: TypeAlias = Literal["averaged", "bypassed", "no_sync", "spent"]


@dataclass(frozen=True)
class AllReduce:
    """Whether DDP averaged a backward's gradient across the ranks, and if not, why."""

    outcome: AllReduceOutcome
    backward: Backward
    leaves: Leaves
    methods: frozenset[tuple[str, str]]  # the file and the name of each that the user wrote for the wrapped modules


@dataclass(frozen=True)
class ManualSync:
    """After a backward that DDP did not average, the program has sent what looks like weights or gradients.

    It comes also in a world of one rank, which has no `Exchange`.
    """
