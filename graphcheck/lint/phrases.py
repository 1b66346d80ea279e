"""How reports speak of calls, losses and parameters, in the user's own words."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable

from graphcheck.base.events import Backward, Leaf, Leaves, Scope, Site, Span, Term, Write
from graphcheck.source import files, sums
from graphcheck.source.syntax import has_private_name

_LONGEST = 52


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listed(words: Iterable[str], most: int = 4) -> str:
    words = list(dict.fromkeys(words))
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def ranks(numbers: Iterable[int], most: int = 6) -> str:
    distinct = sorted(set(numbers))
    return f"{'ranks' if len(distinct) > 1 else 'rank'} {listed(map(str, distinct), most)}"


def shape(sizes: tuple[int, ...]) -> str:
    return str(list(sizes))


def line(span: Span, seen_from: Span | None = None) -> str:
    position = files.position(span.file, span.line)
    if seen_from and seen_from.file != span.file:
        return str(position)
    if seen_from and files.position(span.file, seen_from.line).cell == position.cell:
        return f"line {position.line}"
    return position.in_its_file


def code(span: Span) -> str:
    """The code at a span, shortened if it is long."""
    node = files.node_at(span)
    if isinstance(node, (ast.Subscript, ast.Attribute)) and isinstance(node.ctx, ast.Store):
        return f"{files.text_of(node, span.file)} = ..."
    text = files.text_of(node, span.file) if node else files.line(span.file, span.line).strip()
    if len(text) > _LONGEST and isinstance(node, ast.Call):
        text = f"{files.text_of(node.func, span.file)}(...)"
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2 - 2]}...{text[-_LONGEST // 2 + 1 :]}"
    return text or line(span)


def makes_call(site: Site, *names: str) -> bool:
    """Whether the user's own line makes a call by such a name, rather than a library making it for them."""
    node = files.node_at(site.span)
    called = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
    return site.library is None or any(name in called for name in names)


def backward(site: Site) -> str:
    if not makes_call(site, "backward", "grad"):
        return f"the backward in {code(site.span)}"
    node = files.node_at(site.span)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "backward":
        receiver = files.text_of(node.func.value, site.span.file)
        if isinstance(node.func.value, ast.Name):
            receiver = (len(site.frames) > 1 and _argument_for(receiver, site)) or receiver
        elif not isinstance(node.func.value, (ast.Attribute, ast.Call, ast.Subscript)):
            receiver = f"({receiver})"
        if not node.args:
            return f"{receiver}.backward()" if len(receiver) <= _LONGEST else f"the backward on {line(site.span)}"
    return code(site.span)


def write(write: Write) -> str:
    if write.optimizer:
        return f"{write.optimizer.name}.step()"
    return f"the in-place layer {write.layer.name}" if write.layer else code(write.site.span)


def loss(site: Site) -> str:
    """The loss of a backward call: `enc_loss`, also in `scaler.scale(enc_loss).backward()`."""
    node = files.node_at(site.span)
    root = None
    if isinstance(node, ast.Call) and makes_call(site, "backward", "grad"):
        root = node.args[0] if node.args else node.func.value if isinstance(node.func, ast.Attribute) else None
    if isinstance(root, ast.Call) and ast.unparse(root.func).endswith(".scale") and root.args:
        root = root.args[0]
    if root is None or len(text := files.text_of(root, site.span.file)) > _LONGEST // 2:
        return f"the loss of {line(site.span)}" if root or not site.library else f"the loss in {code(site.span)}"
    if len(site.frames) > 1 and (given := _argument_for(text, site)):
        return given
    return text


def term(term: Term) -> str:
    """`penalty` in `loss + 10 * penalty`; or what its own line calls it, where a list or a dict is summed."""
    if term.added_at and not term.is_number and (node := sums.operand(term.added_at.span, term.position)):
        return code(files.span_of(sums.without_factors(node), term.added_at.span.file))
    return value(term.site) if term.site else "a term"


def value(site: Site) -> str:
    """The result of an op: the variable that it goes into, or else its code."""
    return sums.name_given(site.span) or code(site.span)


def is_named(site: Site) -> bool:
    return sums.name_given(site.span) is not None


def _argument_for(name: str, site: Site) -> str | None:
    """What the caller passed, where a helper calls backward on one of its parameters."""
    function = files.function_at(site.span)
    call = files.node_at(site.frames[1])
    if not function or not isinstance(call, ast.Call) or not ast.unparse(call.func).endswith(function.name):
        return None
    given = files.arguments_of(call, function, site.span.file)
    return files.text_of(given[name], site.frames[1].file) if isinstance(given.get(name), ast.Name) else None


def leaf(leaf: Leaf) -> str:
    return leaf.name or f"{'a parameter' if leaf.is_parameter else 'an input'} of shape {shape(leaf.shape)}"


def groups(leaves: Iterable[Leaf]) -> dict[str, list[Leaf]]:
    """The leaves by the largest module that they make up wholly, or else each by its own name."""
    ordered = sorted(leaves, key=leaf)
    counts = Counter(module for each in ordered for module in each.modules)
    found: dict[str, list[Leaf]] = {}
    for each in ordered:
        whole = next((module.name for module in each.modules if counts[module] >= module.size), None)
        found.setdefault(whole or leaf(each), []).append(each)
    return found


def networks(leaves: Iterable[Leaf]) -> str:
    found = groups(leaves)
    members = [each for group in found.values() for each in group]
    if len(found) > 3 and (module := common_module(members)):
        return f"{len(members)} parameters of {module}"
    return listed(found)


def common_module(leaves: Iterable[Leaf]) -> str | None:
    paths = [each.modules for each in leaves]
    shared = [level[0].name for level in zip(*paths, strict=False) if len(set(level)) == 1]
    return shared[-1] if shared else None


def parameter_list(wanted: Leaves, scope: Scope) -> str | None:
    """An expression for just these parameters that is valid in a scope."""
    for name, leaves in scope.lists.items():
        if leaves == wanted and _is_public(name):
            return name
    chosen = []
    missing = set(wanted)
    for name, leaves in sorted(scope.modules.items(), key=lambda item: -len(item[1])):
        if leaves <= missing and _is_public(name):
            chosen.append(name)
            missing -= leaves
    if not missing and len(chosen) == 1:
        return f"list({chosen[0]}.parameters())"
    if not missing and 0 < len(chosen) <= 4:
        return "[" + ", ".join(f"*{name}.parameters()" for name in chosen) + "]"
    owner = next((name for name, optimizer in scope.optimizers.items() if optimizer.parameters == wanted), None)
    return owner and f'[p for group in {owner}.param_groups for p in group["params"]]'


def _is_public(expression: str) -> bool:
    """DDP and recurrent layers keep private lists of their parameters, which advice must not name."""
    try:
        return not has_private_name(ast.parse(expression))
    except SyntaxError:  # the name of an attribute may be any string
        return False


def inputs_argument(wanted: Leaves, call: Backward) -> str:
    expression = parameter_list(wanted, call.scopes[0]) if call.scopes else None
    return f"inputs={expression}" if expression else f"inputs= with the parameters of {networks(wanted)}"
