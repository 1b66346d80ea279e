"""Which parameters an expression in the user's files stands for, also on a line that never ran."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from graphcheck.base.events import Backward, Leaf, Leaves, all_of
from graphcheck.source.project import Identifier, Project, last_name

# For each parameter of the running function: the caller's expression, and the caller's own arguments.
Arguments: TypeAlias = "dict[str, tuple[ast.expr, Arguments]]"
_Followed: TypeAlias = frozenset[Identifier | None]

_LISTING_METHODS = ("parameters", "named_parameters", "modules", "named_modules", "children", "values", "items")
_LISTING_FUNCTIONS = ("list", "tuple", "set", "zip", "chain", "enumerate", "reversed", "sorted", "iter")
_SELECTING_FUNCTIONS = ("filter", "next", "islice")


class Referent(NamedTuple):
    """The leaves that an expression in the source stands for."""

    leaves: Leaves = frozenset()
    is_exact: bool = True  # false if it may be only some of them
    unknown: tuple[ast.expr, ...] = ()  # the parts of it that the run has no name for


class Lookup:
    """Finds the leaves that an expression such as `critic.parameters()` stands for.

    It starts from the variables that the run saw at its backward calls, and follows loops and assignments.
    """

    def __init__(self, project: Project, backwards: Iterable[Backward], leaves: Iterable[Leaf]) -> None:
        self._project = project
        self._named = [leaf for leaf in leaves if leaf.name]
        self._by_text: dict[tuple[Identifier, str], set[Leaves]] = {}
        self._by_attribute: dict[str, set[Leaves]] = {}
        for backward in backwards:
            for frame, scope in zip(backward.site.frames, backward.scopes, strict=False):
                groups = {name: optimizer.parameters for name, optimizer in scope.optimizers.items()}
                for place in project.enclosing(frame)[-1:]:
                    self._learn(place, scope.modules | scope.lists | groups)

    def _learn(self, place: ast.AST, variables: dict[str, Leaves]) -> None:
        for text, leaves in variables.items():
            root = text.partition(".")[0].partition("[")[0]
            key = self._project.variable_named(root, place), text.replace('"', "'")
            self._by_text.setdefault(key, set()).add(leaves)
            attribute = text.rpartition(".")[2]
            if "." in text and attribute.isidentifier():
                self._by_attribute.setdefault(attribute, set()).add(leaves)

    def spelling(self, node: ast.expr, arguments: Arguments) -> tuple[Identifier | None, str]:
        """The variable that an expression starts from, and its text, in the terms of the outermost caller."""
        root = node
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        text = ast.unparse(node)
        if not isinstance(root, ast.Name):
            return None, text
        if root.id in arguments:
            variable, start = self.spelling(*arguments[root.id])
            return variable, start + text.removeprefix(root.id)
        if items := self._items_of(root):
            return None, f"(each of {self.spelling(items, arguments)[1]}){text.removeprefix(root.id)}"
        return self._project.variable(root), text

    def find(self, node: ast.expr, arguments: Arguments, followed: _Followed = frozenset()) -> Referent:
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            return self._find_variable(node, arguments, followed)
        parts, is_exact = self._parts(node)
        if parts is None:
            return Referent(unknown=(node,))
        return _joined([self.find(part, arguments, followed) for part in parts], is_exact=is_exact)

    def _parts(self, node: ast.expr) -> tuple[list[ast.expr] | None, bool]:
        """What a collection is made of, and whether it takes all of that."""
        match node:
            case ast.Constant() | ast.Lambda():
                return [], True
            case ast.List(parts) | ast.Tuple(parts) | ast.Set(parts) | ast.Dict(values=parts):
                return parts, True
            case ast.Starred(value):
                return [value], True
            case ast.BinOp(left, ast.Add(), right):
                return [left, right], True
            case ast.IfExp(_, one, other):
                return [one, other], False
            case ast.ListComp(item, loops) | ast.GeneratorExp(item, loops):
                return [item], not any(loop.ifs for loop in loops)
            case ast.Call(ast.Attribute(owner, method)) if method in _LISTING_METHODS:
                return [owner], method != "children" and not node.args and not node.keywords
            case ast.Call(function, parts) if last_name(function) in (*_LISTING_FUNCTIONS, *_SELECTING_FUNCTIONS):
                return parts, last_name(function) in _LISTING_FUNCTIONS
            case ast.Call(function, [parameters, *_]) if self._project.origin(function).startswith("torch.optim."):
                return [parameters], True
        return None, False

    def _find_variable(
        self, node: ast.Name | ast.Attribute | ast.Subscript, arguments: Arguments, followed: _Followed
    ) -> Referent:
        if isinstance(node, ast.Name):
            if node.id in arguments:
                return self.find(*arguments[node.id], followed)
            if items := self._items_of(node):
                return self.find(items, arguments, followed)
        for variable, text in (self.spelling(node, arguments), self.spelling(node, {})):
            if variable and (seen := self._by_text.get((variable, text))):
                return Referent(all_of(seen), len(seen) == 1)
        if isinstance(node, ast.Name):
            return self._find_assigned(node, arguments, followed)
        return self._find_member(node, arguments, followed)

    def _find_assigned(self, node: ast.Name, arguments: Arguments, followed: _Followed) -> Referent:
        if named := frozenset(leaf for leaf in self._named if leaf.name == node.id):
            return Referent(named, len(named) == 1)
        variable = self._project.variable(node)
        if variable in followed:  # `nets = [nets]` adds nothing
            return Referent()
        values = [binding.value for binding in self._project.bindings_of(variable)]
        found = _joined(
            [self.find(value, arguments, followed | {variable}) for value in values], is_exact=len(values) == 1
        )
        # An empty list is filled by calls that this does not follow.
        return found if found.leaves and not found.unknown else Referent(unknown=(node,))

    def _find_member(self, node: ast.Attribute | ast.Subscript, arguments: Arguments, followed: _Followed) -> Referent:
        owner = self.find(node.value, arguments, followed)
        is_known = owner.leaves and not owner.unknown
        if isinstance(node, ast.Subscript):
            key = node.slice.value if isinstance(node.slice, ast.Constant) else None
            if is_known and (seen := self._by_attribute.get(str(key))):  # the run spells a ModuleDict's as `nets.key`
                return Referent(all_of(seen), len(seen) == 1)
            is_all = key == "params"
            return owner._replace(is_exact=owner.is_exact and is_all) if is_known else Referent(unknown=(node,))
        if is_known and node.attr in ("param_groups", "module"):
            return owner
        if seen := self._by_attribute.get(node.attr):
            return Referent(all_of(seen), len(seen) == 1)
        candidates = owner.leaves if is_known else self._named
        members = frozenset(leaf for leaf in candidates if node.attr in (leaf.name or "").split(".")[1:])
        return Referent(members, is_exact=False) if members else Referent(unknown=(node,))

    def _items_of(self, name: ast.Name) -> ast.expr | None:
        """What the loop or comprehension that sets this variable goes through."""
        for outer in self._project.ancestors(name):
            loops = [outer] if isinstance(outer, ast.For) else getattr(outer, "generators", [])
            for loop in loops:
                targets = [last_name(part) for part in getattr(loop.target, "elts", [loop.target])]
                if name.id not in targets or name in ast.walk(loop.iter):
                    continue
                match loop.iter:
                    case ast.Call(ast.Name("zip"), columns) if len(columns) == len(targets):
                        return columns[targets.index(name.id)]
                items: ast.expr = loop.iter
                return items
        return None


def _joined(parts: list[Referent], *, is_exact: bool) -> Referent:
    unknown = tuple(node for part in parts for node in part.unknown)
    return Referent(all_of(part.leaves for part in parts), is_exact and all(part.is_exact for part in parts), unknown)
