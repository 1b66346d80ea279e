"""Keep a dry run from changing the user's files, while the script still reads back what it wrote.

Writes made through Python go to a scratch folder. Where the kernel has Landlock, all other writes fail. Real files are
never touched, so there is nothing to restore after a crash or a kill.
"""

from .lifecycle import Protection, command, install, prepare, summarize

__all__ = ["Protection", "command", "install", "prepare", "summarize"]
