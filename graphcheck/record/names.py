"""Gives leaves, optimizers and overwritten memory the names that the user's code has for them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import count
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import torch

from graphcheck.record import stacks, torch_api, variables
from graphcheck.record.notes import Mask, shape_of
from graphcheck.record.stacks import Owner
from graphcheck.record.values import Region, storage_of
from graphcheck.record.variables import Variable
from graphcheck.trace import Leaf, Module, Scope

if TYPE_CHECKING:
    from graphcheck.record.recorder import Recorder


class Named(NamedTuple):
    name: str
    shape: tuple[int, ...]
    leaf: Leaf | None
    is_member: bool  # of a module or another object, and so no passing value


class Names:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.notes = recorder, recorder.notes
        self._searched: Mask = 0
        self._members: WeakKeyDictionary[torch.UntypedStorage, dict[Region, Named]] = WeakKeyDictionary()
        self._passing: dict[Hashable, Named | None] = {}
        self._searches = 0

    def forget(self, bit: Mask) -> None:
        self._searched &= ~bit

    def name_new(self, mask: Mask, *, inputs_too: bool = False) -> None:
        """Search the stack, if one of these leaves or an optimizer has not been looked for yet."""
        new = mask & ~self._searched & (-1 if inputs_too else self.notes.parameters)
        if not new and not self.recorder.steps.has_unnamed:
            return
        unnamed = {key: tracked for key, tracked in list(self.recorder.steps.tracked.items()) if not tracked.named}
        # A program that makes parameters or optimizers in every iteration must not pay for a search each time.
        self._searches += 1
        if self._searches > 256 and self._searches.bit_count() > 1 and not inputs_too:
            return
        self.recorder.steps.has_unnamed = False
        found = _search_stack()
        self._searched |= new
        sizes: dict[int, int] = {}
        for tensor, name, modules in _tensors(found):
            note = self.notes.by_id.get(id(tensor))
            if note is not None and note.bit and note.leaf.name is None:
                self._searched |= note.bit
                note.leaf.name, note.leaf.shape = name, shape_of(tensor)
                note.leaf.modules = tuple(Module(m.name, _count_parameters(m.value, sizes)) for m in modules)
                note.leaf.training = vars(modules[-1].value).get("training", True) if modules else True
        names = {id(variable.value): variable.name for variable in found}
        for key, tracked in unnamed.items():
            optimizer, name = tracked.described, names.get(key, tracked.described.name)
            if len(optimizer.parameters) == 1 and (only := next(iter(optimizer.parameters)).name):
                name = name.replace("[...]", f"[{only}]")
            taken = {other.described.name for other in list(self.recorder.steps.tracked.values()) if other.named}
            numbered = (name if number == 1 else f"{name} #{number}" for number in count(1))
            optimizer.name, tracked.named = next(option for option in numbered if option not in taken), True

    def alias(self, whole: torch.Tensor, shard: torch.Tensor) -> None:
        mine, theirs = self.notes.of_leaf(whole).leaf, self.notes.of_leaf(shard).leaf
        mine.name, mine.modules = theirs.name, theirs.modules

    def of_memory(self, storage: torch.UntypedStorage, region: Region, key: Hashable) -> Named | None:
        """The tensor that this region is, or is part of. Activations with one `key` have one name."""
        for note in self.notes.each(self.notes.parameters):
            if note.leaf.name and (tensor := note()) is not None and _contains(tensor, storage, region):
                return Named(note.leaf.name, shape_of(tensor), note.leaf, is_member=True)
        if found := self._members.get(storage, {}).get(region):
            return found
        if key not in self._passing:
            tensors = _tensors(_search_stack())
            matches = (
                Named(name, shape_of(t), None, "." in name) for t, name, _ in tensors if _contains(t, storage, region)
            )
            if (found := next(matches, None)) and found.is_member:
                return self._members.setdefault(storage, {}).setdefault(region, found)
            self._passing[key] = found
        return self._passing[key]

    def of_tensors(self, tensors: list[torch.Tensor]) -> dict[int, str]:
        wanted = {id(tensor) for tensor in tensors}
        return {id(tensor): name for tensor, name, _ in _tensors(_search_stack()) if id(tensor) in wanted}

    def scopes(self) -> tuple[Scope, ...]:
        scopes = []
        for frame in stacks.frames():
            if stacks.owner(frame.f_code.co_filename) is Owner.USER:
                scopes.append(scope := Scope({}, {}, {}))
                for variable in variables.search(variables.roots_of(frame)):
                    self._add_to_scope(scope, variable)
        return tuple(scopes)

    def _add_to_scope(self, scope: Scope, variable: Variable) -> None:
        value, kind = variable.value, type(variable.value)
        if issubclass(kind, torch.nn.Module) and len(variable.modules) < 3:
            if parameters := _parameters(value):
                scope.modules[variable.code] = frozenset(self.notes.of_leaf(p).leaf for p in parameters)
        elif kind in (list, tuple) and value and all(issubclass(type(item), torch.nn.Parameter) for item in value):
            scope.lists[variable.code] = frozenset(self.notes.of_leaf(p).leaf for p in value)
        elif variable.code and (tracked := self.recorder.steps.tracked.get(id(value))):
            scope.optimizers[variable.code] = tracked.described


def _search_stack() -> list[Variable]:
    roots = []
    for depth, frame in enumerate(stacks.frames()):
        owner = stacks.owner(frame.f_code.co_filename)
        if owner is Owner.USER:
            roots += variables.roots_of(frame, depth / 1000)
        elif owner is Owner.LIBRARY:  # the user may have kept no variable, as in `Trainer(model=...).train()`
            roots += [root for root in variables.roots_of(frame, 3) if root[1] == "self"]
    return list(variables.search(roots))


def _tensors(found: list[Variable]) -> Iterator[tuple[torch.Tensor, str, tuple[Variable, ...]]]:
    """Each tensor once, as the member of a module if it is one."""
    seen = set()
    for variable in found:
        if issubclass(type(variable.value), torch.nn.Module):
            for key, tensor in torch_api.module_members(variable.value)[1].items():
                if tensor is not None and id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield tensor, f"{variable.name}.{key}", (*variable.modules, variable)
    for variable in found:
        if issubclass(type(variable.value), torch.Tensor) and id(variable.value) not in seen:
            yield variable.value, variable.name, variable.modules


def _parameters(module: torch.nn.Module) -> list[torch.Tensor]:
    found, seen, queue = {}, {id(module)}, [module]
    for current in queue:
        children, tensors = torch_api.module_members(current)
        found.update({id(t): t for t in tensors.values() if isinstance(t, torch.nn.Parameter)})
        queue += [child for child in children.values() if child is not None and id(child) not in seen]
        seen.update(map(id, children.values()))
    return list(found.values())


def _count_parameters(module: torch.nn.Module, cache: dict[int, int]) -> int:
    if id(module) not in cache:
        cache[id(module)] = len(_parameters(module))
    return cache[id(module)]


def _contains(tensor: torch.Tensor, storage: torch.UntypedStorage, region: Region) -> bool:
    return storage_of(tensor) is storage and Region.of(tensor).contains(region)
