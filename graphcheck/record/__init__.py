"""Turns live PyTorch into the events of `graphcheck.trace`. It measures, and never names a rule."""

from graphcheck.record.recorder import Listener, recording

__all__ = ["Listener", "recording"]
