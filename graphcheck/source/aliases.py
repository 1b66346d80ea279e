"""Whether anything else holds a tensor that is written in place, and so would miss the write if it went to a copy."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from graphcheck.base import op_names
from graphcheck.base.events import Site, Span
from graphcheck.source import dataflow, files, writes
from graphcheck.source.project import last_name, own_nodes
from graphcheck.source.syntax import Syntax, covers, is_imported, parameters_of

# Calls whose result may share memory with their first operand, or hold it.
_SHARING = frozenset((
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze", "expand"),
    *("expand_as", "broadcast_to", "t", "transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims"),
    *("narrow", "select", "diagonal", "unfold", "as_strided", "chunk", "split", "tensor_split", "unbind", "rearrange"),
    *("detach", "contiguous", "to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "numpy"),
    *("as_tensor", "from_numpy", "dropout", "get", "pop", "values", "items"),
))  # fmt: skip
_COLLECTING = ("list", "tuple", "dict", "zip", "enumerate", "reversed", "iter", "next")
_METADATA = ("shape", "dtype", "device", "ndim", "requires_grad")
_STORED = "some.attribute"  # stands for wherever a called function may have stored its argument
_OUTSIDE = "outside"  # stands for memory that code beyond the function can reach


class Sharing(NamedTuple):
    """Which other code may see a tensor that a function writes in place."""

    is_seen: bool  # by the function itself later on, or through an attribute or a global
    parameters: frozenset[str]  # through which a caller may have it


def may_be_seen_elsewhere(site: Site, op: str, made_at: Site | None = None) -> bool:
    """Whether another variable, or one of the callers of this call, may go on to read the written tensor."""
    made = made_at.all_frames if made_at else ()
    frames = site.all_frames
    node = files.node_at(frames[0])
    is_layer = isinstance(node, ast.Call) and op in op_names.TAKE_INPLACE_FLAG and not is_imported(node.func)
    if is_layer and made == frames:  # one layer of a container writes what another has made
        return False
    if any(_keeps_its_result(frame) for frame in made if frame not in frames):
        return True
    operand = writes.written_operand(node, op)
    operands = [operand] if operand else []
    for index, frame in enumerate(frames):
        found = sharing(frame, operands, made, is_rebound=not index and not is_layer and _can_rebind(frame))
        function = files.function_at(frame)
        if found.is_seen or not found.parameters or function is None or not frames[index + 1 :]:
            return found.is_seen
        call = files.node_at(frames[index + 1])
        if not isinstance(call, ast.Call) or (function.name == "forward" and frames[index + 1] in made):
            return False
        given = files.arguments_of(call, function, frame.file)
        operands = [given[name] for name in found.parameters if name in given]
    return False


def sharing(span: Span, operands: list[ast.expr], made: tuple[Span, ...] = (), *, is_rebound: bool = False) -> Sharing:
    """For the operands of the call or statement at `span`. With `is_rebound`, their own variable gets the copy."""
    syntax = files.syntax(span.file)
    statement = files.statement_at(span)
    if statement is None:
        return Sharing(True, frozenset())
    variables = _Variables(span, made)
    parameters: set[str] = set()
    for each in _in_order(syntax, statement):
        if each is statement:
            memory = set().union(*map(variables.memory_of, operands))
            own = {dataflow.dotted(operand) for operand in operands} if is_rebound else set()
            holders = [name for name in variables.holders(memory) if name not in own or "." in name]
            if _OUTSIDE in memory or any(variables.is_outside(name, memory) for name in holders):
                return Sharing(True, frozenset())
            if any(_is_read_after(span, name) for name in holders) or any(_is_read_later_in(span, n) for n in own):
                return Sharing(True, frozenset())
            parameters |= {token for token in memory if isinstance(token, str)}
        variables.follow(each, is_certain=_is_certain(syntax, each, statement))
    return Sharing(False, frozenset(parameters))


class _Variables:
    """Tracks which variables of a function may share memory, statement by statement.

    A piece of memory is a token: the name of a parameter, or a new object for each tensor that the function makes.
    """

    def __init__(self, span: Span, made: tuple[Span, ...]) -> None:
        function = files.function_at(span)
        self._held: dict[str, set[object]] = {name: {name} for name in parameters_of(function)}
        self._made = [frame for frame in made if frame.file == span.file and files.function_at(frame) is function]
        self._has_been_made = False
        self._remembering = _functions_that_store_an_argument(files.tree(span.file))
        # At the top of a file, any function can read a variable.
        scope = function or files.tree(span.file)
        inner = [node for node in own_nodes(scope) if isinstance(node, ast.FunctionDef)]
        self._shared = set().union(*map(_free_names, inner))

    def holders(self, memory: set[object]) -> list[str]:
        return [name for name, held in self._held.items() if held & memory]

    def is_outside(self, name: str, memory: set[object]) -> bool:
        """An attribute, or a container that came from elsewhere."""
        is_given = any(isinstance(token, str) for token in self._held[name] - memory)
        return "." in name or name in self._shared or is_given

    def memory_of(self, node: ast.expr) -> set[object]:
        match node:
            case ast.Name(name):
                return self._held.get(name, {_OUTSIDE})
            case ast.Attribute(value, attribute) if attribute in ("data", "T", "mT", "real", "imag"):
                return self.memory_of(value)
            case ast.Attribute(attr=attribute) if attribute in _METADATA:
                return set()
            case ast.Attribute(attr="saved_tensors"):  # that anything else sees such a write is the very fault
                return {object()}
            case ast.Attribute(owner):
                return {_OUTSIDE if isinstance(token, str) else token for token in self.memory_of(owner)}
            case ast.Subscript(value) | ast.Starred(value) | ast.NamedExpr(value=value):
                return self.memory_of(value)
        return {object()}.union(*map(self.memory_of, self._passed_on(node)))

    def _passed_on(self, node: ast.expr) -> list[ast.expr]:
        match node:
            case ast.Tuple(parts) | ast.List(parts) | ast.Dict(values=parts) | ast.BoolOp(values=parts):
                return parts
            case ast.IfExp(_, one, other) | ast.BinOp(one, ast.Add(), (ast.List() | ast.Tuple()) as other):
                return [one, other]
            case ast.ListComp(generators=loops) | ast.GeneratorExp(generators=loops):
                return [loop.iter for loop in loops if last_name(getattr(loop.iter, "func", loop.iter)) != "range"]
            case ast.Call(function, arguments, keywords):
                name = last_name(function)
                is_method = isinstance(function, ast.Attribute) and not is_imported(function)
                if name in _COLLECTING or name[:1].isupper():
                    return [*arguments, *(word.value for word in keywords)]
                if name in _SHARING or name.endswith("_") or any(word.arg == "inplace" for word in keywords):
                    is_layer = is_method and arguments and last_name(getattr(function, "value", function)) == "self"
                    return [function.value] if is_method and not is_layer else arguments[:1]  # type: ignore[attr-defined]
                # The run saw the tensor made on an earlier line, so a call that gives it now has only passed it on.
                if self._has_been_made and not is_imported(function):
                    return arguments
        return []

    def follow(self, statement: ast.stmt, *, is_certain: bool) -> None:
        makes_it = not hasattr(statement, "body") and any(covers(statement, frame) for frame in self._made)
        self._has_been_made &= not makes_it
        if self._remembering and not hasattr(statement, "body"):
            self._note_stored_arguments(statement)
        match statement:
            case ast.Assign(targets, value):
                memory = self.memory_of(value)
                for target in targets:
                    self._assign(target, memory, is_certain)
            case ast.AnnAssign(target, _, value) if value:
                self._assign(target, self.memory_of(value), is_certain)
            case ast.For(target, items):
                self._assign(target, self.memory_of(items), is_certain)
            case ast.AugAssign(target, _, (ast.List() | ast.Tuple()) as parts):
                self._assign(target, self.memory_of(parts), is_certain=False)
            case ast.Expr(ast.Call(function, arguments)) if _may_keep_arguments(function):
                receiver = dataflow.dotted(getattr(function, "value", function)) or ""
                kept = set().union(*map(self.memory_of, arguments))
                self._held.setdefault(receiver, {_OUTSIDE})
                self._held[receiver] = self._held[receiver] | kept
        self._has_been_made |= makes_it

    def _note_stored_arguments(self, statement: ast.stmt) -> None:
        """A call of any module may reach a `forward` that stores its input."""
        for call in ast.walk(statement):
            if isinstance(call, ast.Call) and not is_imported(call.func):
                given = [*call.args, *(word.value for word in call.keywords)]
                if self._remembering & {last_name(call.func), "forward"}:
                    self._held[_STORED] = self._held.get(_STORED, set()).union(*map(self.memory_of, given))

    def _assign(self, target: ast.expr, memory: set[object], is_certain: bool) -> None:
        match target:
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:  # the pieces of a `chunk` or a tuple are apart from one another
                    piece: set[object] = {token if isinstance(token, str) else _Piece(token, part) for token in memory}
                    self._assign(part, piece, is_certain)
                    for whole in self.holders(memory):
                        if whole not in map(dataflow.dotted, parts):
                            self._held[whole] = self._held[whole] | piece
            case ast.Subscript(container, index):
                if not isinstance(index, ast.Slice | ast.Tuple):  # those copy into a tensor
                    self._assign(container, memory, is_certain=False)
            case _ if name := dataflow.dotted(target):
                self._held[name] = memory if is_certain else self._held.get(name, set()) | memory


class _Piece(NamedTuple):
    """One part of a value that was unpacked."""

    whole: object
    target: ast.expr


def stores_an_argument(function: ast.AST | None) -> bool:
    """As by `self.last_input = x`. A constructor's arguments are settings and layers, and do not count."""
    if not isinstance(function, ast.FunctionDef) or function.name == "__init__":
        return False
    parameters = parameters_of(function)
    for node in own_nodes(function):
        match node:
            case ast.Assign([ast.Attribute(), *_], ast.Name(name)) if name in parameters:
                return True
    return False


@lru_cache(maxsize=32)
def _functions_that_store_an_argument(tree: ast.AST) -> set[str]:
    return {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and stores_an_argument(node)}


def _may_keep_arguments(function: ast.expr) -> bool:
    """As `features.append(h)` does, or `record(h)`."""
    name = last_name(function)
    return name != "print" and not name.endswith("_") and not is_imported(function)


def _free_names(function: ast.FunctionDef) -> set[str]:
    return set().union(*map(dataflow.reads, function.body)) - parameters_of(function) - _assigned_in(function)


def _assigned_in(function: ast.FunctionDef) -> set[str]:
    return {node.id for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _statements(scope: ast.AST) -> list[ast.stmt]:
    found = (node for node in own_nodes(scope) if isinstance(node, ast.stmt))
    return sorted(found, key=lambda node: (node.lineno, node.col_offset))


def _in_order(syntax: Syntax, statement: ast.stmt) -> Iterator[ast.stmt]:
    """From the start of its function to the statement, and once more through any loop that it is in."""
    around = syntax.statements_around(statement)
    statements = _statements(syntax.parents[around[-1]])
    yield from statements[: statements.index(statement) + 1]
    for loop in around[1:]:
        if isinstance(loop, ast.For | ast.While):
            turn = [loop, *_statements(loop)]
            position = turn.index(statement) + 1
            yield from (*turn[position:], *turn[:position])


def _is_certain(syntax: Syntax, statement: ast.stmt, write: ast.stmt) -> bool:
    """Whether no branch or loop can skip it on the way to the write."""
    around = syntax.statements_around(write)
    outer = syntax.parents[statement]
    if isinstance(outer, ast.With):
        return _is_certain(syntax, outer, write)
    if isinstance(statement, ast.For):
        return statement in around
    return any(statement in syntax.block_of(each) for each in around)


def _keeps_its_result(span: Span) -> bool:
    """Whether the function at `span` also leaves what it returns in an attribute or a container."""
    function = files.function_at(span)
    if function is None:
        return False
    variables = _Variables(span, ())
    for statement in _statements(function):
        if isinstance(statement, ast.Return) and statement.value:
            memory = {token for token in variables.memory_of(statement.value) if not isinstance(token, str)}
            is_attribute = isinstance(statement.value, ast.Attribute)
            if is_attribute or any(variables.is_outside(name, memory) for name in variables.holders(memory)):
                return True
        variables.follow(statement, is_certain=statement in function.body)
    return False


def _can_rebind(span: Span) -> bool:
    """A write that is a statement of its own can hand its variable the copy."""
    statement = files.statement_at(span)
    return isinstance(statement, ast.Expr | ast.AugAssign) or isinstance(files.node_at(span), ast.Subscript)


def _is_read_later_in(span: Span, name: str | None) -> bool:
    """In the rest of the same statement, as in `x.relu_() + x`."""
    statement = files.statement_at(span)
    if statement is None or not isinstance(files.node_at(span), ast.Call):
        return False
    uses = (node for node in ast.walk(statement) if isinstance(node, ast.Name) and node.id == name)
    return any(_reads_before_result(node, span, statement) for node in uses if isinstance(node.ctx, ast.Load))


def _reads_before_result(node: ast.Name, span: Span, statement: ast.stmt) -> bool:
    """`x + relu_(x)` sees the write too: its first operand is the same tensor."""
    if (node.lineno, node.col_offset) >= (span.end_line, span.end_column or 0):
        return True
    parent = files.syntax(span.file).parents[node]
    return (
        not hasattr(statement, "body")
        and isinstance(parent, ast.expr)
        and covers(parent, span)
        and (parent is not files.node_at(span))
    )


def _is_read_after(span: Span, name: str) -> bool:
    statement = files.statement_at(span)
    if statement is None or _is_read_later_in(span, name):
        return True
    if isinstance(statement, ast.Assign) and name in dataflow.writes(statement):
        return False
    syntax = files.syntax(span.file)
    for own in syntax.statements_around(statement):
        block = syntax.block_of(own)
        loop = syntax.parents[own]
        later = block[block.index(own) + 1 :]
        if isinstance(loop, ast.For | ast.While) and name not in dataflow.writes(getattr(loop, "target", ast.Pass())):
            later = [*later, *block]
        for each in later:
            if name in dataflow.inherited(dataflow.flattened([each])) or name in _read_by_tests(each):
                return True
            if name in dataflow.rebinds(each) and each in block[block.index(own) + 1 :]:
                return False
            if name in dataflow.rebinds(each):
                break
    return False


def _read_by_tests(statement: ast.stmt) -> set[str]:
    return set().union(*(dataflow.reads(node.test) for node in ast.walk(statement) if isinstance(node, ast.If)))
