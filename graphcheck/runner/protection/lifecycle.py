"""Set protection up in the parent, switch it on in each child, and read what it did."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import commands, landlock, native, patches
from .overlay import Overlay

_SCRATCH_VARIABLE = "GRAPHCHECK_OVERLAY"
_COMMAND_LOG = "commands"
_SYSTEM_FOLDERS = ("/dev", "/proc")
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_MODE": "DISABLED",  # read by Transformers
    "COMET_START_ONLINE": "0",
}
# Variable: default under ~/.cache. Downloading and building again on every run would cost minutes.
_SHARED_CACHES = {"HF_HOME": "huggingface", "TORCH_HOME": "torch", "TORCH_EXTENSIONS_DIR": "torch_extensions"}
# Compilers write these and `import` reads them, so neither could go through the overlay.
_BUILD_CACHES = ("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@dataclass(frozen=True)
class Protection:
    """What protection did during a run."""

    kernel_enforced: bool
    held_back: tuple[str, ...]
    """Absolute paths that the run would have left written, created or deleted."""
    commands: tuple[str, ...]
    """Command lines that ran outside the overlay. Only the kernel keeps those from changing files."""


def prepare(scratch: Path, writable: Sequence[Path], *, use_landlock: bool = True) -> dict[str, str]:
    """Lay out `scratch`, create the `writable` folders, and return what to add to the child's environment."""
    scratch = scratch.resolve()
    for folder in (scratch / "tmp", scratch / "build", *writable):
        folder.mkdir(parents=True, exist_ok=True)
    caches = _shared_caches()
    folders = [scratch / "tmp", scratch / "build", *writable, *caches.values(), *map(Path, _SYSTEM_FOLDERS)]
    (scratch / landlock.WRITABLE_LIST).write_bytes(b"\0".join(bytes(folder.resolve()) for folder in folders))
    (scratch / _COMMAND_LOG).touch()
    return {
        _SCRATCH_VARIABLE: str(scratch),
        landlock.PENDING_VARIABLE: str(scratch) if use_landlock else "",
        "TMPDIR": str(scratch / "tmp"),
        "PYTHONDONTWRITEBYTECODE": "1",  # unlike a cache prefix, this keeps existing bytecode in use
        "HF_HUB_DISABLE_XET": "1",  # Xet downloads in native code, past the overlay
        **{name: str(scratch / "build" / name.lower()) for name in _BUILD_CACHES if name not in caches},
        **_TRACKERS_OFF,
    }


def command(argv: list[str]) -> list[str]:
    """What to launch so that the kernel confines `argv` even if it never runs our Python code."""
    return [sys.executable, "-I", "-S", "-B", landlock.__file__, *argv] if sys.platform == "linux" else argv


def install() -> None:
    """Protect files from this process, if its environment came from `prepare`."""
    scratch = os.environ.get(_SCRATCH_VARIABLE)
    if not scratch or isinstance(os.stat, patches.Patch):
        return
    landlock.enforce_if_pending()
    overlay = Overlay(scratch, landlock.writable_folders(scratch))
    patches.install(overlay)
    native.install(overlay)
    commands.install(overlay, os.path.join(scratch, _COMMAND_LOG), _SCRATCH_VARIABLE)


def summarize(scratch: Path) -> Protection:
    """Read what happened from `scratch`, however the run ended."""
    return Protection(
        kernel_enforced=(scratch / landlock.RECEIPT).exists(),
        held_back=tuple(sorted(Overlay(str(scratch), []).changes())),
        commands=commands.read(scratch / _COMMAND_LOG),
    )


def _shared_caches() -> dict[str, Path]:
    """The library caches that exist and are no part of the project."""
    project, home = Path.cwd(), Path(os.path.expanduser("~")).resolve()
    base = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    caches = {}
    for variable, default in _SHARED_CACHES.items():
        cache = Path(os.path.expanduser(os.environ.get(variable) or base / default)).resolve()
        inside_project = cache.is_relative_to(project) and not home.is_relative_to(project)
        if cache.is_dir() and not inside_project and not project.is_relative_to(cache):
            caches[variable] = cache
    return caches
