"""The operating system bounds what a template may take for one chat. Only a helper process may ask it to."""

import contextlib
import signal
import sys
from collections.abc import Iterator

_BASE_BYTES, _BYTES_PER_CHARACTER = 128 << 20, 256
BASE_SECONDS, _CHARACTERS_PER_SECOND = 5, 10_000
OUT_OF_TIME = -getattr(signal, "SIGVTALRM", 0)
"""The exit status of a process that has used up its time."""


@contextlib.contextmanager
def limited(size: int) -> Iterator[None]:
    """Limit the work on a chat of some `size`. More memory raises `MemoryError`, and more CPU time ends the process.

    A signal handler would not do, since it waits for an operation that is written in C.
    """
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            stack.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
            signal.setitimer(signal.ITIMER_VIRTUAL, BASE_SECONDS + size / _CHARACTERS_PER_SECOND)
        if sys.platform == "linux":
            import resource

            with open("/proc/self/statm", "rb", buffering=0) as pages:
                used = int(pages.read(64).split()[0]) * resource.getpagesize()
            soft, hard = resource.getrlimit(resource.RLIMIT_AS)
            most = used + _BASE_BYTES + _BYTES_PER_CHARACTER * size
            if soft == resource.RLIM_INFINITY or most < soft:
                stack.callback(resource.setrlimit, resource.RLIMIT_AS, (soft, hard))
                resource.setrlimit(resource.RLIMIT_AS, (most, hard))
        yield
