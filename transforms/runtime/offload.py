"""Work that holds the GIL runs in a helper process, so that the local runner's threads still use every core.

A helper is a fresh interpreter that talks over its standard streams: it opens no port, imports nothing of the
user's main program, and ends when its parent does.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from recordmill.schemas.errors import RecordmillError

R = TypeVar("R")

WORTH_A_PROCESS = 4 << 20
"""Work on fewer bytes than this, in total, does not pay for starting an interpreter."""


class HelperDied(RecordmillError):
    def __init__(self, status: int) -> None:
        super().__init__(f"a worker process died with status {status}; it may have run out of memory")
        self.status = status

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return type(self), (self.status,)


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.work = 0
        self.idle: list[subprocess.Popen[bytes]] = []

    def stop_idle(self) -> None:
        with self.lock:
            while self.idle:
                _stop(self.idle.pop())

    def forget_helpers(self) -> None:
        """A forked process must not talk to its parent's helpers."""
        self.lock, self.idle = threading.Lock(), []


_pool = _Pool()
atexit.register(_pool.stop_idle)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget_helpers)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def helper_processes() -> Iterator[None]:
    """Let `offload` use helpers, one for each thread that calls it at the same time."""
    with _pool.lock:
        _pool.users += 1
    try:
        yield
    finally:
        with _pool.lock:
            _pool.users -= 1
            _pool.work = 0
        _pool.stop_idle()


def offload(function: Callable[..., R], *arguments: Any, size: int) -> R:
    """Call a module-level function, in a helper if one is allowed and worth it. `size` is the work, in bytes."""
    with _pool.lock:
        _pool.work += size
        allowed = _pool.users and _pool.work >= WORTH_A_PROCESS
    return in_helper(function, *arguments) if allowed else function(*arguments)


def in_helper(function: Callable[..., R], *arguments: Any) -> R:
    """Call a module-level function in a helper, however little the work. The helper then waits for more."""
    with _pool.lock:
        helper = _pool.idle.pop() if _pool.idle else None
    if helper is None or helper.poll() is not None:
        helper = _start()
    try:
        pickle.dump((function, arguments), helper.stdin, protocol=5)  # type: ignore[arg-type]
        helper.stdin.flush()  # type: ignore[union-attr]
        failed, result = pickle.load(helper.stdout)  # type: ignore[arg-type]
    except (EOFError, OSError, pickle.UnpicklingError):
        raise HelperDied(_stop(helper)) from None
    with _pool.lock:
        _pool.idle.append(helper)
    if failed:
        raise result
    return result


def _start() -> subprocess.Popen[bytes]:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
    )


def _stop(helper: subprocess.Popen[bytes]) -> int:
    with contextlib.suppress(OSError), helper:
        helper.kill()
    return helper.wait()


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the work prints must not mix with the replies.
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                reply = False, function(*arguments)
            except Exception as error:
                reply = True, error
            pickle.dump(reply, replies, protocol=5)
            replies.flush()
            del reply, arguments


if __name__ == "__main__":
    _serve()
