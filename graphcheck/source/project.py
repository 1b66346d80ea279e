"""The user's files taken together: who calls whom, and which value is given to which variable.

Calls are matched to functions by name alone, so the answers err on the side of "may".
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias, TypeVar, cast

from graphcheck.base.events import Span
from graphcheck.source import files
from graphcheck.source.syntax import Syntax, is_method

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Node = TypeVar("_Node", bound=ast.AST)


class Identifier(NamedTuple):
    """Identifies a variable: a function's local, or else any global, attribute, string key or result of that name."""

    name: str
    function: Function | None = None
    position: int | None = None  # in the tuple that it holds


class Binding(NamedTuple):
    """A value that an assignment, an argument, a `return` or a `for` gives to a variable."""

    variable: Identifier
    value: ast.expr
    position: int | None = None  # it gets this part of the value
    loop: ast.For | None = None  # it gets the value's items


class Project:
    """Answers questions about calls and variables across several files. It has the only call graph of the source."""

    def __init__(self, syntaxes: Mapping[str, Syntax]) -> None:
        self.trees: dict[str, ast.Module] = {}
        self.parents: dict[ast.AST, ast.AST] = {}
        self._syntax = syntaxes
        for path, syntax in self._syntax.items():
            self.trees[path] = syntax.tree
            self.parents |= syntax.parents
        self._paths = {tree: path for path, tree in self.trees.items()}
        self._by_type: dict[type, list[ast.AST]] = defaultdict(list)
        for node in self.parents:
            self._by_type[type(node)].append(node)
        self._locals: dict[Function, set[str]] = {}
        self._variables: dict[tuple[str, ast.AST], Identifier] = {}

    @classmethod
    def of_files(cls, paths: Iterable[str]) -> Project:
        return cls({path: files.syntax(path) for path in paths})

    def all(self, kind: type[_Node]) -> list[_Node]:
        return cast("list[_Node]", self._by_type[kind])

    def references(self, context: type[ast.expr_context]) -> list[ast.Name | ast.Attribute]:
        nodes: list[ast.Name | ast.Attribute] = [*self.all(ast.Name), *self.all(ast.Attribute)]
        return [node for node in nodes if isinstance(node.ctx, context)]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def span(self, node: ast.stmt | ast.expr) -> Span:
        *_, tree = self.ancestors(node)
        assert isinstance(tree, ast.Module)
        return files.span_of(node, self._paths[tree])

    def enclosing(self, span: Span) -> tuple[ast.stmt | ast.expr, ...]:
        return self._syntax[span.file].enclosing(span) if span.file in self._syntax else ()

    def function_of(self, node: ast.AST) -> Function | None:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, Function)), None)

    def blocks_around(self, node: ast.AST) -> Iterator[tuple[list[ast.stmt], ast.stmt]]:
        """Innermost first, up to the body of its function: each block, and the statement of it that holds the node."""
        for inner in (node, *self.ancestors(node)):
            if isinstance(inner, Function) and inner is not node:
                return
            if isinstance(inner, ast.stmt):
                fields = (value for _, value in ast.iter_fields(self.parents[inner]))
                yield next(block for block in fields if isinstance(block, list) and inner in block), inner

    def statements_after(self, frames: Iterable[Span]) -> Iterator[ast.stmt]:
        """Those written below the statement that each frame is in, up to the end of its function."""
        for frame in frames:
            for node in self.enclosing(frame)[-1:]:
                for block, statement in self.blocks_around(node):
                    yield from block[block.index(statement) + 1 :]

    @cached_property
    def functions(self) -> dict[str, list[ast.FunctionDef]]:
        """By the name that calls them, which for a constructor is that of its class."""
        found = defaultdict(list)
        for function in self.all(ast.FunctionDef):
            found[function.name].append(function)
            if function.name == "__init__" and isinstance(owner := self.parents[function], ast.ClassDef):
                found[owner.name].append(function)
        return dict(found)

    @cached_property
    def imports(self) -> dict[str, str]:
        """The dotted origin of each imported name."""
        found = {}
        for alias in self.all(ast.alias):
            package = getattr(self.parents[alias], "module", None)
            if package or alias.asname:
                found[alias.asname or alias.name] = f"{package}.{alias.name}" if package else alias.name
            else:
                root = alias.name.partition(".")[0]
                found[root] = root
        return found

    def origin(self, node: ast.expr) -> str:
        """`torch.optim.SGD` for `optim.SGD`; empty unless the expression begins with an imported name."""
        if isinstance(node, ast.Attribute):
            return (owner := self.origin(node.value)) and f"{owner}.{node.attr}"
        is_global = isinstance(node, ast.Name) and self.variable(node) == Identifier(node.id)
        return self.imports.get(last_name(node), "") if is_global else ""

    def callees(self, call: ast.Call) -> list[ast.FunctionDef]:
        """The user's functions that a call may reach. A variable that is called may hold a module."""
        for name in (last_name(call.func), self.origin(call.func).rpartition(".")[2]):  # the second, behind an `as`
            if name in self.functions:
                return self.functions[name]
        if self.variable(call.func) in self.assigned:
            return [*self.functions.get("forward", ()), *self.functions.get("__call__", ())]
        return []

    def with_callees(self, node: ast.AST, *, ignoring: Container[str] = ()) -> list[ast.AST]:
        """A node, and each function that it may call, directly or not. Calls with an ignored name lead nowhere."""
        found = [node]
        for caller in found:
            for name in sorted(called(caller)):
                if name not in ignoring:
                    found += [function for function in self.functions.get(name, ()) if function not in found]
        return found

    def variable(self, node: ast.AST) -> Identifier | None:
        match node:
            case ast.Name(id=name):
                return self.variable_named(name, node)
            case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
                return Identifier(name)
        return None

    def variable_named(self, name: str, place: ast.AST) -> Identifier:
        if (name, place) not in self._variables:
            scopes = (outer for outer in self.ancestors(place) if isinstance(outer, Function))
            owner = next((scope for scope in scopes if name in self._locals_of(scope)), None)
            self._variables[name, place] = Identifier(name, owner)
        return self._variables[name, place]

    def _locals_of(self, function: Function) -> set[str]:
        if function not in self._locals:
            nodes = list(own_nodes(function))
            stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
            shared = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
            self._locals[function] = (stored | {node.arg for node in nodes if isinstance(node, ast.arg)}) - shared
        return self._locals[function]

    @cached_property
    def assigned(self) -> set[Identifier | None]:
        parameters = (Identifier(node.arg, self.function_of(node)) for node in self.all(ast.arg))
        return {*map(self.variable, self.references(ast.Store)), *parameters}

    @cached_property
    def bindings(self) -> list[Binding]:
        found: list[Binding] = []
        for assign in self.all(ast.Assign):
            found += (binding for target in assign.targets for binding in self._bind(target, assign.value))
        singles: list[ast.AnnAssign | ast.NamedExpr] = [*self.all(ast.AnnAssign), *self.all(ast.NamedExpr)]
        for single in singles:
            found += self._bind(single.target, single.value) if single.value else ()
        for item in self.all(ast.withitem):
            found += self._bind(item.optional_vars, item.context_expr) if item.optional_vars else ()
        for loop in self.all(ast.For):
            found += (binding._replace(loop=loop) for binding in self._bind(loop.target, loop.iter, unpacks=False))
        results: list[ast.Return | ast.Yield] = [*self.all(ast.Return), *self.all(ast.Yield)]
        for result in results:
            if result.value and isinstance(function := self.function_of(result), ast.FunctionDef):
                found.append(Binding(Identifier(function.name), result.value))
                for position, part in enumerate(getattr(result.value, "elts", ())):
                    found.append(Binding(Identifier(function.name, position=position), part))
        for call in self.all(ast.Call):
            found += (binding for function in self.callees(call) for binding in self._arguments(call, function))
        return found

    def bindings_of(self, variable: Identifier | None) -> list[Binding]:
        return self._bindings_by_variable.get(variable, [])

    @cached_property
    def _bindings_by_variable(self) -> dict[Identifier | None, list[Binding]]:
        found: dict[Identifier | None, list[Binding]] = {}
        for binding in self.bindings:
            found.setdefault(binding.variable, []).append(binding)
        return found

    def _bind(self, target: ast.expr, value: ast.expr, *, unpacks: bool = True) -> Iterator[Binding]:
        if variable := self.variable(target):
            yield Binding(variable, value)
        for position, part in enumerate(getattr(target, "elts", ())):
            if unpacks and isinstance(value, ast.Tuple | ast.List) and position < len(value.elts):
                yield from self._bind(part, value.elts[position])
            elif variable := self.variable(part):
                yield Binding(variable, value, position)

    def _arguments(self, call: ast.Call, function: ast.FunctionDef) -> Iterator[Binding]:
        takes_self = is_method(function, self.parents[function])
        names = [parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)][takes_self:]
        given = [*zip(names, call.args, strict=False), *((word.arg, word.value) for word in call.keywords if word.arg)]
        return (Binding(Identifier(name, function), value) for name, value in given)

    def spread(self, known: set[Identifier], carries: Callable[[Binding], bool]) -> None:
        """Adds to `known` each variable that is bound to a value of the kind, until there are no more."""
        while new := {
            binding.variable for binding in self.bindings if binding.variable not in known and carries(binding)
        }:
            known |= new


def last_name(node: ast.AST) -> str:
    """`step` for `self.opt.step`."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def called(node: ast.AST) -> set[str]:
    """The last name of everything that is called in a node."""
    return {last_name(inner.func) for inner in ast.walk(node) if isinstance(inner, ast.Call)}


def with_callees(syntax: Syntax, node: ast.AST) -> list[ast.AST]:
    """As `Project.with_callees`, within one file."""
    return _of_one_file(syntax).with_callees(node)


def may_call(syntax: Syntax, node: ast.AST, name: str) -> bool:
    return any(name in called(each) for each in with_callees(syntax, node))


@lru_cache(maxsize=32)
def _of_one_file(syntax: Syntax) -> Project:
    return Project({"": syntax})


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """All that lies in a node, but for the functions that it only defines."""
    waiting = list(ast.iter_child_nodes(node))
    while waiting:
        yield (inner := waiting.pop())
        if not isinstance(inner, Function):
            waiting += ast.iter_child_nodes(inner)
