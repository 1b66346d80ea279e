"""Patches the functions that start a program, and has a policy decide about each command."""

from __future__ import annotations

import functools
import os
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from graphcheck.agent.imports import when_imported
from graphcheck.agent.protection.commands import DryRunPolicy
from graphcheck.agent.protection.patches import Patch
from graphcheck.base import system
from graphcheck.base.patching import patch, wrap
from graphcheck.sandbox.command_log import Command


def install(policy: DryRunPolicy, undo: ExitStack) -> None:
    replacements: dict[str, Any] = {"system": _run_line}
    replacements |= dict.fromkeys(("execv", "execve", "posix_spawn", "posix_spawnp"), _launch)
    replacements |= dict.fromkeys(("spawnv", "spawnve"), _spawn)  # only on Windows are these native
    for name, replacement in replacements.items():
        if original := getattr(system.native, name, None):
            patch(undo, os, name, Patch(original, functools.partial(replacement, policy, original)))
    when_imported("subprocess", functools.partial(_adapt_popen, policy, undo), undo)


def _run_line(policy: DryRunPolicy, original: Any, /, command: Any) -> Any:
    decision = policy.decide(command)
    status = original(command if decision.status is None else f"exit {decision.status}")
    if decision.noted and status:
        policy.note_failure(decision.noted)
    return status


def _launch(policy: DryRunPolicy, original: Any, /, path: Any, argv: Any, *environment: Any, **options: Any) -> Any:
    status = policy.decide([path, *argv[1:]]).status
    if status is not None:
        argv = system.do_nothing(status)
        path = argv[0]
    if environment and environment[0] is not None:
        environment = (policy.environment_for(environment[0]),)
    return original(path, argv, *environment, **options)


def _spawn(policy: DryRunPolicy, original: Any, /, mode: int, path: Any, argv: Any, *environment: Any) -> Any:
    status = policy.decide([path, *argv[1:]]).status
    return original(mode, path, argv, *map(policy.environment_for, environment)) if status is None else status


def _adapt_popen(policy: DryRunPolicy, undo: ExitStack, subprocess: Any) -> None:
    running: WeakKeyDictionary[Any, Command] = WeakKeyDictionary()

    def execute_child(original: Any, popen: Any, *arguments: Any) -> None:
        args, executable, preexec, close, keep, cwd, env, startupinfo, flags, shell, *streams = arguments
        args = args if isinstance(args, str | bytes | os.PathLike) else list(args)
        decision = policy.decide(_as_run(args, executable, shell), cwd)
        if decision.status is not None:
            args, executable, shell = system.do_nothing(decision.status), None, False
        elif decision.noted:
            running[popen] = decision.noted
        cwd = None if cwd is None else policy.directory_for(cwd)
        env = None if env is None else policy.environment_for(env)
        original(popen, args, executable, preexec, close, keep, cwd, env, startupinfo, flags, shell, *streams)

    def wait(original: Any, popen: Any, timeout: float | None = None) -> int:
        status: int = original(popen, timeout)
        noted = running.pop(popen, None)
        if noted and status > 0:
            policy.note_failure(noted)
        return status

    wrap(undo, subprocess.Popen, "_execute_child", execute_child)
    wrap(undo, subprocess.Popen, "wait", wait)


def _as_run(args: Any, executable: Any, shell: bool) -> Any:
    """What `Popen` runs for these arguments: a line for the shell, or words."""
    if not isinstance(args, list):
        return args if shell or os.name == "nt" else [executable or args]
    if shell:
        return " ".join(map(os.fsdecode, args))
    return [executable or args[0], *args[1:]] if args else []
