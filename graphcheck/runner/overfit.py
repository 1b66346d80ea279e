"""The parent's side of `--overfit`."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import replace

from graphcheck.base.channel import Channel
from graphcheck.base.debug import hidden_output
from graphcheck.lint.findings import Overfit
from graphcheck.runner.process import Launch, launched


def overfit(launch: Launch, show: Callable[[Overfit], None]) -> Overfit:
    """Always protected, as what this run saves is worthless. `show` gets the verdicts on the way."""

    def follow(_: float, channel: Channel) -> None:
        if so_far := _latest(channel):
            show(so_far)

    launch = launch.without_real_files()
    settings = replace(launch.settings, overfit=True)
    with (
        hidden_output() as output,
        launched(replace(launch, settings=settings, output=output, while_waiting=follow)) as ended,
    ):
        found = _latest(ended.channel)
        crash = b"\n".join(ended.channel.received("crash")).decode().partition("\n")[0]
    if crash and (found is None or found.fits is None):
        found = found or Overfit(None, None, 0, None, "")
        return found._replace(words=f"the test could not be made: on the repeated batch, the script raised {crash}")
    return found or Overfit(None, None, 0, None, "the test could not be made, as no step was seen")


def _latest(channel: Channel) -> Overfit | None:
    return max(map(pickle.loads, channel.received("overfit")), key=lambda each: each.steps, default=None)
