"""Sets up each Python process of a dry run, before the script's first line."""

from __future__ import annotations

import _thread
import io
import os
import pickle
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING

from graphcheck.agent import compilation, import_watch, imports, tracebacks
from graphcheck.agent.protection import setup as protection
from graphcheck.agent.stopping import when_torch_is_imported
from graphcheck.agent.torch_api import file_functions
from graphcheck.base import system
from graphcheck.base.channel import Channel
from graphcheck.base.environment import EARLIER_CELLS
from graphcheck.base.settings import HELPERS_ALLOWED, JumpPlan, Settings

if TYPE_CHECKING:
    from graphcheck.agent.fast_forward.controller import Controller


def start() -> None:
    channel = Channel.inherited()
    if channel is None or "resource_tracker import main" in " ".join(sys.orig_argv):
        return
    settings = Settings.received(channel)
    protection.install()
    if sys.orig_argv[1:2] == ["--"]:  # the script itself
        import_watch.watch(lambda record: channel.send("imports", pickle.dumps(record)))
    edited = settings.experiment.edited if settings.experiment else {}
    controller = _substitute(edited, settings.jump_plan) if edited or settings.jump_plan else None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # the process will be killed, with no chance to flush
    tracebacks.install(channel)
    _thread.start_new_thread(system.die_without_parent_pipe, (channel.folder,))

    def adapt(torch: ModuleType) -> None:
        from graphcheck.agent.cpu_fallback import remapping

        if not protection.relies_on_patches():  # what the training script starts is a tool, not the training
            os.environ[HELPERS_ALLOWED] = "1"
        if settings.no_weights:
            from graphcheck.agent.no_weights import setup

            setup.hide_gpus()
        remapping.install(_Once(channel, "remapped"))
        if settings.no_weights:
            setup.install(channel)
        if not settings.compile:
            compilation.switch_off(torch, _Once(channel, "uncompiled"), wholly=settings.no_weights)

    imports.speed_up(file_functions.COMPILER, "transformers.trainer", "transformers.modeling_utils", "lightning")
    when_torch_is_imported(channel, adapt)
    if settings.experiment:
        from graphcheck.agent.experiment import setup as experiment_setup

        experiment_setup.start(channel, settings.experiment, controller)
    if settings.overfit:
        when_torch_is_imported(channel, lambda _: _begin_overfit(channel))
    elif not (settings.experiment and settings.experiment.measures) and EARLIER_CELLS not in os.environ:
        from graphcheck.agent import collector

        collector.start(channel, settings, controller)


def _begin_overfit(channel: Channel) -> None:
    from graphcheck.agent.overfit.run import OverfitRun  # it imports torch

    OverfitRun(channel).begin()


def _substitute(edited: Mapping[str, bytes], jump_plan: JumpPlan | None) -> Controller | None:
    """What this imports takes longer than a plain dry run should have to wait."""
    from graphcheck.agent.substitution import Substitution

    substitution = Substitution(edited, jump_plan.training_names[0] if jump_plan else ())
    substitution.install()
    if jump_plan is None:
        return None
    from graphcheck.agent.fast_forward import preparation

    controller, substitution.instrument = preparation.prepare(jump_plan)
    return controller


class _Once:
    """Tells the parent of something, the first time it happens."""

    def __init__(self, channel: Channel, kind: str) -> None:
        self._channel = channel
        self._kind = kind
        self._sent = False

    def __call__(self) -> None:
        if not self._sent:
            self._sent = True
            self._channel.send(self._kind)
