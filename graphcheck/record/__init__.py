"""Turns live PyTorch into the events of `graphcheck.trace`. It measures, and never names a rule."""
