"""Set protection up in the parent, switch it on in each child, and read what it did."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from graphcheck.runner import system
from graphcheck.runner.helper_command import helper_command
from graphcheck.runner.protection import commands, mounts, native, patches
from graphcheck.runner.protection.commands import Command
from graphcheck.runner.protection.redirection import Redirection
from graphcheck.runner.protection.terms import VARIABLE, Terms

_COMMAND_LOG = "commands"
_PATCHED = "patched"
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_MODE": "DISABLED",  # read by Transformers
    "COMET_START_ONLINE": "0",
}
# Variable: default under ~/.cache. Downloading and building again on every run would cost minutes.
_SHARED_CACHES = {"HF_HOME": "huggingface", "TORCH_HOME": "torch", "TORCH_EXTENSIONS_DIR": "torch_extensions"}
# Compilers write these and `import` reads them, so neither could go through the redirection.
_BUILD_CACHES = ("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@dataclass(frozen=True)
class Protection:
    """What protection did during a run."""

    landlock: int  # the version that was in force, or 0
    covered: tuple[str, ...]  # folders under a mount
    writable: tuple[str, ...]
    patched: bool  # some Python process redirected its writes
    held_back: tuple[str, ...]  # absolute paths that the run would have left written, created or deleted
    python_only: frozenset[str]  # of those, the ones that only Python's file functions could see
    python_only_folders: frozenset[str]
    commands: tuple[Command, ...]  # those that ran without the patches

    def is_covered(self, path: Path) -> bool:
        return any(path.is_relative_to(folder) for folder in self.covered)

    def is_open(self, path: Path) -> bool:
        """Whether any program could write there, and read it back."""
        return self.is_covered(path) or any(path.is_relative_to(folder) for folder in self.writable)


def prepare(
    scratch: Path, writable: Sequence[Path], projects: Sequence[Path] = (), *, shares_caches: bool = True
) -> dict[str, str]:
    """Lay out `scratch`, create the `writable` folders, and return what to add to the child's environment."""
    made = [str(folder.resolve()) for folder in writable if not folder.exists()]
    for folder in (scratch / "tmp", scratch / "build", *writable):
        folder.mkdir(parents=True, exist_ok=True)
    caches = shared_caches() if shares_caches else {}
    folders = [scratch / "tmp", scratch / "build", *writable, *caches.values()]
    projects = [folder.resolve() for folder in projects]
    wanted = [*filter(None, map(_repository_around, projects)), *projects]
    real = [*(str(folder.resolve()) for folder in folders), *system.SPECIAL_FOLDERS]
    terms = Terms(real, made, [*dict.fromkeys(map(str, wanted))], {}, 0)
    terms.write(scratch)
    (scratch / _COMMAND_LOG).touch()
    return {
        VARIABLE: str(scratch),
        **dict.fromkeys(("TMPDIR", "TEMP", "TMP") if os.name == "nt" else ("TMPDIR",), str(scratch / "tmp")),
        "PYTHONDONTWRITEBYTECODE": "1",  # unlike a cache prefix, this keeps existing bytecode in use
        "HF_HUB_DISABLE_XET": "1",  # Xet downloads in native code, past the redirection
        **{name: str(scratch / "build" / name.lower()) for name in _BUILD_CACHES if name not in caches},
        **_TRACKERS_OFF,
    }


def command(argv: list[str]) -> list[str]:
    """What to launch so that the kernel confines `argv` even if it never runs our Python code."""
    return [*helper_command(f"{__package__}.launcher"), *argv] if sys.platform == "linux" else argv


def install() -> None:
    """Patch this process, if its environment came from `prepare`."""
    if (scratch := os.environ.get(VARIABLE)) and not isinstance(os.stat, patches.Patch):
        terms = Terms.read(Path(scratch))
        covered = [folder for folder, identity in terms.covered.items() if mounts.identity(folder) == identity]
        redirection = Redirection(scratch, [*terms.writable, *covered], terms.made)
        Path(scratch, _PATCHED).touch()
        for_good = ExitStack()
        patches.install(redirection, for_good)
        native.install(redirection, for_good)
        commands.install(redirection, os.path.join(scratch, _COMMAND_LOG))


def relies_on_patches() -> bool:
    """Whether files are to be protected, and a process without our patches could change them."""
    scratch = os.environ.get(VARIABLE)
    return scratch is not None and not Terms.read(Path(scratch)).landlock


def summarize(scratch: Path) -> Protection:
    """Read what happened from `scratch`, however the run ended."""
    terms = Terms.read(scratch)
    redirection = Redirection(str(scratch), [])
    python_only = redirection.changes()
    return Protection(
        landlock=terms.landlock,
        covered=tuple(terms.covered),
        writable=tuple(terms.writable),
        patched=(scratch / _PATCHED).exists(),
        held_back=tuple(sorted({*python_only, *mounts.changes(list(terms.covered), scratch)})),
        python_only=frozenset(python_only),
        python_only_folders=frozenset(path for path in python_only if os.path.isdir(redirection.location_of(path))),
        commands=commands.read(scratch / _COMMAND_LOG),
    )


def _repository_around(folder: Path) -> Path | None:
    """A script in `src/` may well write to `../runs`. A repository of dotfiles is no project."""
    root = next((parent for parent in (folder, *folder.parents) if os.path.exists(parent / ".git")), None)
    return None if root == Path(os.path.expanduser("~")).resolve() else root


def shared_caches() -> dict[str, Path]:
    """The library caches that exist and are no part of the project."""
    project = Path.cwd()
    home = Path(os.path.expanduser("~")).resolve()
    base = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    caches = {}
    for variable, default in _SHARED_CACHES.items():
        cache = Path(os.path.expanduser(os.environ.get(variable) or base / default)).resolve()
        inside_project = cache.is_relative_to(project) and not home.is_relative_to(project)
        if cache.is_dir() and not inside_project and not project.is_relative_to(cache):
            caches[variable] = cache
    return caches
