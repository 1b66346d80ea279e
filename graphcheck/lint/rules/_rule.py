"""What a rule consists of, and the pieces that most findings are built from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from textwrap import dedent
from typing import Any

from graphcheck.base.events import Leaf, Site
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.analysis.ranks import Ranks
from graphcheck.lint.findings import Finding, Fix, Label, Severity, Tensor
from graphcheck.source import files
from graphcheck.source.carriers import Carrier

_IMPORTS = "import torch\nfrom torch import nn\n"


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A check, and its page in the manual. Each rule's file defines one."""

    name: str
    check: Callable[[Analysis], Iterable[Finding]] = lambda analysis: ()
    # It runs in the parent, and is also given what `check` has found on any rank.
    compare: Callable[[Ranks, Sequence[Finding]], Iterable[Finding]] = lambda ranks, found: ()
    summary: str
    severity: Severity  # the usual one
    severity_when: str = ""  # the conditions for it and for others, as in "; note when ..."
    why: str
    bad: str
    good: str
    limits: str
    messages: tuple[str, ...] = ()  # the errors of PyTorch that it explains
    outranks: tuple[str, ...] = ()  # rules whose findings give way to an error or warning of this one on the same cause
    about_flow: bool = False  # its findings bring the table of which backward feeds which optimizer
    is_about_loss: bool = False  # its networks are healthy in themselves, and get no badge in a picture
    needs_steps: int = 1  # a report says so if the run was shorter
    is_provisional: bool = False  # it says that something never happens, which a later phase can refute
    needs_whole_run: bool = False  # it would misjudge a stretch whose past it has not seen
    judges_values: bool = False  # after a jump the weights are not those of the real run, so it only gives a note

    def example(self, which: str) -> str:
        """`bad` or `good`, as a program that runs."""
        return _IMPORTS + dedent(getattr(self, which)).rstrip() + "\n"


def labels(
    site: Site,
    text: str,
    *,
    number: int | None = None,
    primary: bool = False,
    calls: tuple[str, ...] = (),
    apart_from: Site | None = None,
) -> list[Label]:
    """A label on the user's line, with the lines that are needed to make sense of it.

    `calls` are the names by which the user's line would itself make this call; failing that, the library's line is
    shown too. Where `apart_from` shares the line's helper function, the line that called the helper is shown.
    """
    found = [Label(site.span, text, primary, number)]
    if site.library and ((site.is_built and primary) or (calls and not phrases.makes_call(site, *calls))):
        found.append(Label(site.library, "by way of this line", number=number))
    if (
        apart_from
        and (caller := site.divergence_from(apart_from)) != site.span
        and files.same_function(site, apart_from)
    ):
        found.append(Label(caller, "called from here", number=number))
    return found


def carried(carrier: Carrier | None) -> list[Label]:
    return [Label(carrier.span, f"carries {carrier.name} into the next iteration")] if carrier else []


def finding(
    rule: Rule, severity: Severity, message: str, blame: Site, use: Site | None, leaves: Iterable[Leaf], **rest: Any
) -> Finding:
    """Fills in the fields that follow from the two sites and the parameters."""
    concerned = frozenset(leaves)
    return Finding(
        rule=rule.name,
        severity=severity,
        message=message,
        blame=blame.span,
        use=use and use.span,
        tensors=tuple(Tensor(leaf.name, leaf.shape) for leaf in sorted(concerned, key=phrases.leaf)),
        leaves=concerned,
        sites=(blame, use),
        **rest,
    )


def parted(site: Site, other: Site) -> Site:
    """The site from the frame in which its stack first differs from the other's, without the frames below that."""
    return Site(site.frames[site.frames.index(site.divergence_from(other)) :])


def own_line(site: Site, other: Site) -> Site:
    """The site from its innermost frame that is not also the other's, as that of a shared helper is."""
    return Site(tuple(dropwhile(lambda frame: frame in other.frames, site.frames)) or site.frames, site.library)


def on_purpose(rule: Rule) -> Fix:
    return Fix("suppress", f"if this is intended, add `# graphcheck: ignore[{rule.name}]` to that line")


BACKWARD = ("backward", "grad")
STEP = ("step",)
CLEAR = ("zero",)
