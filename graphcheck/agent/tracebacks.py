"""Crashes and warnings are shown as plain Python would, without our frames. The parent is told of a crash."""

from __future__ import annotations

import os
import pickle
import sys
import traceback
import warnings
from contextlib import suppress
from types import FrameType, TracebackType
from typing import Any

from graphcheck.base.channel import Channel
from graphcheck.base.errors import chain_of, text_of
from graphcheck.base.events import PACKAGE_FOLDER, Span

_runs_cells = False


def name_cells() -> None:
    """In a process that runs the cells of a notebook or of a kernel, which Python knows by other names and lines."""
    global _runs_cells
    _runs_cells = True


def install(channel: Channel) -> None:
    show = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        for link in chain_of(error.with_traceback(trace)):
            link.__traceback__ = _without_ours(link.__traceback__)
        with suppress(OSError):
            channel.send("directory", os.fsencode(os.getcwd()))
        if place := _last_own_line(error):
            channel.send("crashed-at", pickle.dumps(place))
        channel.send("crash", text_of(error).encode(errors="replace"))
        if _runs_cells:
            _show_by_cells(error)
        else:
            show(kind, error, error.__traceback__)

    sys.excepthook = excepthook
    show_warning = warnings.showwarning

    def showwarning(message: Any, category: Any, filename: str, lineno: int, *rest: Any, **options: Any) -> None:
        """PyTorch blames whoever called it, which is now our function mode."""
        if filename.startswith(PACKAGE_FOLDER):
            frame: FrameType | None = sys._getframe(1)
            torch = getattr(sys.modules.get("torch"), "__path__", ())
            while frame and frame.f_code.co_filename.startswith((PACKAGE_FOLDER, warnings.__file__, *torch)):
                frame = frame.f_back
            filename, lineno = (frame.f_code.co_filename, frame.f_lineno) if frame else (filename, lineno)
        if _runs_cells:
            from graphcheck.source import files

            if (position := files.position(filename, lineno)).cell:
                filename, lineno = position.part, position.line
        show_warning(message, category, filename, lineno, *rest, **options)

    warnings.showwarning = showwarning


def _show_by_cells(error: BaseException) -> None:
    from graphcheck.source import files
    from graphcheck.source.notebook import is_notebook

    whole = traceback.TracebackException.from_exception(error)
    link: Any = whole
    while link:
        frames = []
        in_cells = [index for index, frame in enumerate(link.stack) if is_notebook(frame.filename)]
        for frame in link.stack[min(in_cells, default=0) :]:
            position = files.position(frame.filename, frame.lineno or 0)
            frames.append(
                (position.part, position.line, frame.name, files.typed_line(frame.filename, frame.lineno or 0))
            )
        link.stack = traceback.StackSummary.from_list(frames)
        if getattr(link, "filename", None) and link.lineno:  # of a SyntaxError
            position = files.position(link.filename, int(link.lineno))
            link.filename, link.lineno = position.part, str(position.line)
            del link.stack[0 if position.cell else len(frames) :]  # that cell has not begun
        link = link.__cause__ or link.__context__
    print("".join(whole.format()), end="", file=sys.stderr)


def _last_own_line(error: BaseException) -> Span | None:
    """Torch may never have been imported, so this cannot ask the recorder whose a file is."""
    installed = (os.path.dirname(os.__file__) + os.sep, PACKAGE_FOLDER)
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        is_installed = file.startswith(installed) or "site-packages" in file or "dist-packages" in file
        if os.path.exists(file) and not is_installed:
            return Span(os.path.abspath(file), line, line)
    return None


def _without_ours(trace: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while trace:
        if not trace.tb_frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            kept.append(trace)
        elif kept and kept[-1].tb_frame.f_code.co_name == "handle_torch_function":
            del kept[-2:]  # the function that asked for our mode runs again below it
        trace = trace.tb_next
    for entry in reversed(kept):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace
