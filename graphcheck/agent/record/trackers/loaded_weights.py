"""What becomes of stored weights: whether a load takes them, and whether they last until the training."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from graphcheck.agent.record.readers import stacks
from graphcheck.agent.record.readers.functions import WEIGHING
from graphcheck.agent.record.readers.stacks import Owner, Stack
from graphcheck.agent.record.readers.values import storage_of
from graphcheck.agent.record.state.context import Context
from graphcheck.agent.record.state.op import Mask, union
from graphcheck.agent.record.state.seen_op import SeenOp
from graphcheck.agent.record.state.sink import Sink
from graphcheck.agent.record.state.tensors import TensorTable, shape_of
from graphcheck.base.events import Site
from graphcheck.base.events.evidence import NotLoaded, Reinitialised, Shape, Withdrawn

_LOADS_READ = 8  # of each line
_INITIALISING = frozenset(("uniform_", "normal_", "kaiming_uniform_", "constant_", "fill_", "zero_"))


@dataclass(eq=False)
class _Load:
    """The matrices that one call has filled, and that no backward has reached yet."""

    site: Site
    matrices: Mask = 0
    was_used: bool = False
    overwritten: dict[Stack, Mask] = field(default_factory=dict)


@dataclass(eq=False)
class _Shortfall:
    """A load that has left parameters out. A later one may make up for it."""

    evidence: NotLoaded
    left: Mask
    keys: frozenset[str]


@dataclass(eq=False)
class LoadedWeights:
    """Emits `NotLoaded` and `Reinitialised`."""

    _context: Context
    _sink: Sink
    _tensors: TensorTable

    def __post_init__(self) -> None:
        self.untrained: list[_Load] = []
        self._shortfalls: list[_Shortfall] = []
        self._loads: Counter[Stack] = Counter()
        self._ever_loaded: Mask = 0
        self._used_keys: set[int] = set()  # the hash of each set of keys that some module has taken from
        self._in_file: dict[str, Shape] = {}
        self._on_new_layers: set[Stack] = set()
        self._by_storage: dict[int, Mask] | None = None

    def file_read(self, content: object) -> None:
        if shapes := _shapes_in(content):
            self._in_file = shapes

    def parameter_set(self, parameter: torch.Tensor) -> None:
        """`from_pretrained`, of Transformers or of `nn.Embedding`, puts parameters in place without a load."""
        if parameter.ndim > 1 and _is_in_from_pretrained():
            site = stacks.here()._replace(library=None)
            if not self.untrained or self.untrained[-1].site != site:
                self.untrained.append(_Load(site, was_used=self._context.clock > 0))
            self.untrained[-1].matrices |= self._tensors.of_leaf(parameter).bit
            self._by_storage = None

    def loaded(
        self, module: torch.nn.Module, given: Mapping[str, Any], missing: set[str], unused: set[str], *, assigns: bool
    ) -> None:
        stack = stacks.capture()
        self._loads[stack] += 1
        if self._loads[stack] > _LOADS_READ and not self.untrained and not self._shortfalls:
            return
        named = dict(module.named_parameters(remove_duplicate=False))
        bits = {name: self._tensors.of_leaf(parameter).bit for name, parameter in named.items()}
        filled = 0
        for name, parameter in named.items():
            if name not in missing and (assigns or not _is_itself(parameter, given, name)):
                filled |= bits[name]
        keys = frozenset(given)
        self._ever_loaded |= filled
        if filled:
            self._used_keys.add(hash(keys))
        self._make_up_for_earlier_loads(filled, keys)
        site = stacks.site_of(stack)
        matrices = filled & union(bits[name] for name in named if named[name].ndim > 1)
        is_allocation = assigns and not self._in_file  # of a model that was built on the meta device
        if matrices and self._loads[stack] <= _LOADS_READ and not is_allocation:
            self.untrained.append(_Load(site, matrices, was_used=self._context.clock > 0))
            self._by_storage = None

        left = {name: shape_of(named[name]) for name in named if not bits[name] & self._ever_loaded}
        stored = {key: shape_of(given[key]) for key in unused if isinstance(given.get(key), torch.Tensor)}
        takes_nothing = bool(named) and not filled and hash(keys) not in self._used_keys
        takes_nothing &= len(unused) == len(keys) or not missing  # and no buffer either
        if takes_nothing and not self._context.clock:  # the script may have dropped the keys that did not fit
            stored = {**self._in_file, **stored}
        matches = _matches(left, stored)
        if matches or (takes_nothing and missing):
            example = next(iter(named)), next(iter(given), None)
            count = sum(bool(bit & filled) for bit in bits.values())
            evidence = NotLoaded(
                site=site, parameters=len(named), loaded=count, keys=len(keys), matches=matches, example=example
            )
            awaited = union(bits[name] for name, _ in matches) or union(bits.values())
            self._shortfalls = [*self._shortfalls[-15:], _Shortfall(evidence, awaited, keys)]
            self._sink.emit(evidence)

    def _make_up_for_earlier_loads(self, filled: Mask, keys: frozenset[str]) -> None:
        """A script may try one spelling after another, or hand one file to several modules."""
        for shortfall in list(self._shortfalls):
            if filled & shortfall.left or (filled and keys == shortfall.keys):
                self._shortfalls.remove(shortfall)
                self._sink.emit(Withdrawn(shortfall.evidence))
        for load in self.untrained:
            load.matrices &= ~filled
        self.untrained = [load for load in self.untrained if load.matrices]

    def saw(self, seen: SeenOp) -> None:
        name = seen.op.name
        if name in WEIGHING:
            for load in self.untrained:
                load.was_used |= bool(load.matrices & seen.op.uses) and not load.overwritten
        elif name == "data.__set__":
            self._by_storage = None
        elif _initialises(name) and seen.result.ndim > 1 and not _is_in_from_pretrained():
            self._initialised(seen.result, seen.stack)

    def _initialised(self, tensor: torch.Tensor, stack: Stack) -> None:
        bit = self._parameter_at(tensor)
        load = next((load for load in self.untrained if load.matrices & bit), None)
        if load:
            load.overwritten[stack] = load.overwritten.get(stack, 0) | bit
        elif len(self._on_new_layers) < 1024:
            self._on_new_layers.add(stack)

    def _parameter_at(self, tensor: torch.Tensor) -> Mask:
        """The loaded matrix that it is the whole of, also as its `.data`."""
        if self._by_storage is None:
            self._by_storage = {}
            for info in self._tensors.each(union(load.matrices for load in self.untrained)):
                if (parameter := info()) is not None and (storage := storage_of(parameter)) is not None:
                    self._by_storage[id(storage)] = self._by_storage.get(id(storage), 0) | info.bit
        storage = storage_of(tensor)
        for info in self._tensors.each(self._by_storage.get(id(storage), 0)):
            parameter = info()
            if parameter is None or storage_of(parameter) is not storage:
                continue
            if (parameter.shape, parameter.storage_offset()) == (tensor.shape, tensor.storage_offset()):
                return info.bit
        return 0

    def backward_begins(self, used: Mask) -> None:
        """`used` are the parameters in its forward, frozen or not."""
        for load in self.untrained:
            lost = union(load.overwritten.values()) & load.matrices
            if lost & used:
                stack = max(load.overwritten, key=lambda each: load.overwritten[each].bit_count())
                evidence = Reinitialised(
                    site=stacks.site_of(stack),
                    loaded_at=load.site,
                    leaves=self._tensors.leaves(lost),
                    loaded=len(self._tensors.each(load.matrices)),
                    hits_new_layers=stack in self._on_new_layers,
                    was_used=load.was_used,
                )
                self._sink.emit(evidence)
        self.untrained = []
        self._by_storage = None


def _initialises(name: str) -> bool:
    return name in _INITIALISING or (name == "copy_" and stacks.inside_initialiser())


def _is_in_from_pretrained() -> bool:
    codes = (frame.f_code for frame in stacks.frames() if frame.f_code.co_name == "from_pretrained")
    return any(stacks.owner(code.co_filename) is not Owner.USER for code in codes)


def _is_itself(parameter: torch.Tensor, given: Mapping[str, Any], name: str) -> bool:
    """A script may fill the module's own `state_dict()` with what fits, and load that."""
    stored = given.get(name)
    if not isinstance(stored, torch.Tensor) or storage_of(stored) is None:
        return False
    return storage_of(stored) is storage_of(parameter)


def _shapes_in(content: object, depth: int = 3) -> dict[str, Shape]:
    shapes = {}
    if isinstance(content, dict) and depth:
        for key, value in dict.items(content):
            if isinstance(key, str) and isinstance(value, torch.Tensor):
                shapes[key] = shape_of(value)
            else:
                shapes.update(_shapes_in(value, depth - 1))
    return shapes


def _matches(left: dict[str, Shape], stored: dict[str, Shape]) -> tuple[tuple[str, str], ...]:
    by_shape: dict[Shape, list[str]] = {}
    for key, shape in sorted(stored.items()):
        by_shape.setdefault(shape, []).append(key)
    found = []
    for name, shape in left.items():
        for key in by_shape.get(shape, ()):
            if _is_same_name(name, key):
                by_shape[shape].remove(key)
                found.append((name, key))
                break
    return tuple(found)


def _is_same_name(name: str, key: str) -> bool:
    """But for the parts that wrappers add, such as `module.` or `base_layer.`."""
    shorter, longer = sorted((name.split("."), key.split(".")), key=len)
    rest = iter(longer)
    return len(shorter) > 1 and all(part in rest for part in shorter)
