"""Turns live PyTorch into the events of `graphcheck.trace`. It measures, and never names a rule."""

from graphcheck.record.recorder import Listener, Rewrite, recording

__all__ = ["Listener", "Rewrite", "recording"]
