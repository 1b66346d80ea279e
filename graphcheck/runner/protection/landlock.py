"""Have Linux refuse writes outside the writable folders, for this process and all that it starts.

Run as a script, this confines itself and then becomes the command in its arguments. So it imports nothing of ours.
"""

import os
import posix
import struct
import sys

PENDING_VARIABLE = "GRAPHCHECK_LANDLOCK"
WRITABLE_LIST = "writable"
RECEIPT = "landlock-enforced"

# From linux/landlock.h and linux/prctl.h.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_QUERY_VERSION = 1
_RULE_PATH_BENEATH = 1
_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_REMOVE_MAKE_AND_MOVE = sum(1 << bit for bit in range(4, 14))
_ALL_WRITES = _WRITE_FILE | _TRUNCATE | _REMOVE_MAKE_AND_MOVE
_MINIMUM_VERSION = 3  # earlier ones cannot refuse truncation


def writable_folders(scratch: str) -> list[str]:
    with open(os.path.join(scratch, WRITABLE_LIST), "rb", opener=posix.open) as file:
        return os.fsdecode(file.read()).split("\0")


def enforce_if_pending() -> None:
    # Children inherit the restriction and the kernel stacks only 16, so the first process takes the request away.
    scratch = os.environ.pop(PENDING_VARIABLE, "")
    if scratch and restrict([scratch, *writable_folders(scratch)]):
        open(os.path.join(scratch, RECEIPT), "w").close()


def restrict(writable: list[str]) -> bool:
    """Confine the calling thread, and what it starts, if the kernel can."""
    if sys.platform != "linux":
        return False
    import ctypes

    libc = ctypes.CDLL(None)

    def words(*values: int | bytes) -> list[object]:
        return [ctypes.c_long(value) if isinstance(value, int) else value for value in values]

    def allow(descriptor: int, access: int) -> None:
        libc.syscall(*words(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", access, descriptor), 0))

    if libc.syscall(*words(_CREATE_RULESET, 0, 0, _QUERY_VERSION)) < _MINIMUM_VERSION:
        return False
    handled = struct.pack("=Q", _ALL_WRITES)
    ruleset = libc.syscall(*words(_CREATE_RULESET, handled, len(handled), 0))
    if ruleset < 0:
        return False
    for folder in filter(os.path.isdir, writable):
        descriptor = os.open(folder, os.O_PATH)
        allow(descriptor, _ALL_WRITES)
        os.close(descriptor)
    for stream in ("/dev/stdout", "/dev/stderr"):  # `echo > /dev/stderr` reopens the file that it is redirected to
        if os.path.isfile(stream):
            descriptor = os.open(stream, os.O_PATH)
            allow(descriptor, _WRITE_FILE | _TRUNCATE)
            os.close(descriptor)
    libc.prctl(*words(_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    status: int = libc.syscall(*words(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)
    return status == 0


def _become(argv: list[str]) -> None:
    import signal

    enforce_if_pending()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        print(f"graphcheck: cannot run {argv[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    _become(sys.argv[1:])
