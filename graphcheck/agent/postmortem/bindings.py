"""What an expression of the user's may stand for, judged from live variables and without running any code."""

from __future__ import annotations

import ast
import inspect
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch

from graphcheck.agent.record.readers import variables
from graphcheck.agent.torch_api import internals

_MAX_ITEMS = 256
_SEQUENTIAL = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ParameterList)
_KEYED = (torch.nn.ModuleDict, torch.nn.ParameterDict)


@dataclass(frozen=True)
class Bindings:
    """Looks up what an expression in one function of the user's may evaluate to.

    A name may have several values, as a loop's variable has, or none.
    """

    live: Mapping[str, Any]
    assumed: Mapping[str, list[Any]] = field(default_factory=dict)

    @classmethod
    def of_frame(cls, frame: FrameType) -> Bindings:
        return cls(ChainMap(variables.locals_of(frame), frame.f_globals))

    @classmethod
    def of_call(cls, function: FunctionType, given: list[list[Any]], named: dict[str, list[Any]]) -> Bindings:
        """For a call that has returned, so that only its arguments, its closure and its globals are known."""
        code = function.__code__
        assumed: dict[str, list[Any]] = {name: [] for name in (*code.co_varnames, *code.co_cellvars)}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                assumed[name] = [cell.cell_contents]
            except ValueError:
                assumed[name] = []
        parameters = code.co_varnames[: code.co_argcount]
        defaults = zip(reversed(parameters), ([value] for value in reversed(function.__defaults__ or ())), strict=False)
        return cls(function.__globals__, assumed | dict(defaults) | dict(zip(parameters, given, strict=False)) | named)

    def in_loop(self, loop: ast.For) -> Bindings:
        """The loop's variables stand for any item of what its header mentions."""
        items = [item for value in self._mentioned(loop.iter) for item in contents(value)]
        names = (node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name))
        return replace(self, assumed={**self.assumed, **dict.fromkeys(names, items)})

    def values(self, node: ast.AST | None) -> list[Any]:
        match node:
            case ast.Name(name) if name in self.assumed:
                return self.assumed[name]
            case ast.Name(name) if name in self.live:
                return [self.live[name]]
            case ast.Constant(value):
                return [value]
            case ast.Attribute(owner, name):
                return [member for value in self.values(owner) for member in _attribute(value, name)]
            case ast.Subscript(owner, index):
                keys = [key for key in self.values(index) if type(key) in (int, str)]
                return [item for value in self.values(owner) for item in _items(value, keys)]
            case ast.Tuple(elements) | ast.List(elements):
                return [[value for element in elements for value in self.values(element)]]
            case ast.Call(ast.Attribute(owner, "parameters" | "named_parameters")):
                modules = (value for value in self.values(owner) if is_a(value, torch.nn.Module))
                return [internals.parameters_in(module) for module in modules]
            case ast.Call(ast.Attribute(owner, "items" | "values" | "detach" | "view" | "unsqueeze" | "squeeze")):
                return self.values(owner)
        return []

    def named(self, name: str) -> list[Any]:
        """The values of a dotted name, such as `self.hidden`."""
        return self.values(ast.parse(name, mode="eval").body)

    def _mentioned(self, node: ast.AST) -> Iterator[Any]:
        if found := self.values(node):
            yield from found
        else:
            for child in ast.iter_child_nodes(node):
                yield from self._mentioned(child)


def is_a(value: object, kind: type | tuple[type, ...]) -> bool:
    """`isinstance` would ask a proxy for its class."""
    return issubclass(type(value), kind)


def contents(value: Any, depth: int = 3) -> Iterator[Any]:
    """The value itself, or what it holds if it is a container."""
    if (items := _as_dict(value)) is None:
        yield value
    elif depth:
        for item in items.values():
            yield from contents(item, depth - 1)


def _as_dict(value: Any) -> dict[Any, Any] | None:
    if is_a(value, (*_SEQUENTIAL, *_KEYED)):
        children, tensors = internals.module_members(value)
        members = children | tensors
        return members if is_a(value, _KEYED) else dict(enumerate(members.values()))
    if is_a(value, dict):
        return dict(islice(dict.items(value), _MAX_ITEMS))
    base: Any = next((base for base in (list, tuple) if is_a(value, base)), None)
    return dict(enumerate(islice(base.__iter__(value), _MAX_ITEMS))) if base else None


def _items(value: Any, keys: list[Any]) -> list[Any]:
    if is_a(value, torch.Tensor):  # a view of it
        return [value]
    items = _as_dict(value) or {}
    return [items[key] for key in keys if key in items] or list(items.values())


def _attribute(value: Any, name: str) -> list[Any]:
    if is_a(value, torch.Tensor) and name in ("data", "T"):
        return [value]
    if is_a(value, torch.nn.Module):
        children, tensors = internals.module_members(value)
        if name in (members := children | tensors):
            return [members[name]]
    if name in (own := variables.attributes_of(value)):
        return [own[name]]
    member = inspect.getattr_static(value, name, None)
    if is_a(member, staticmethod):
        return [member.__func__]
    if is_a(member, FunctionType):
        return [member if is_a(value, type) else MethodType(member, value)]
    return []
