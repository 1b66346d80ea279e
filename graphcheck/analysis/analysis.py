"""All the summaries of one run, together."""

from __future__ import annotations

from graphcheck.analysis.history import History
from graphcheck.analysis.ledger import Ledger
from graphcheck.analysis.lifetimes import Lifetimes
from graphcheck.analysis.overwrites import Overwrites
from graphcheck.trace import Event


class Analysis:
    """`Check` feeds it every event, and the rules read its parts."""

    def __init__(self) -> None:
        self.history = History()
        self.overwrites = Overwrites(self.history)
        self.ledger = Ledger()
        self.lifetimes = Lifetimes()

    def observe(self, event: Event) -> None:
        self.history.observe(event)
        self.overwrites.observe(event)
        self.ledger.observe(event)
        self.lifetimes.observe(event)
