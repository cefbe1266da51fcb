"""Helper processes for work that holds the GIL, so that the local runner's threads can still use every core.

A helper is a fresh interpreter that talks over its standard streams. It opens no port, does not import the user's main
program, and exits when its parent does.
"""

import atexit
import contextlib
import importlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from recordmill.schemas.errors import RecordmillError

R = TypeVar("R")

MIN_OFFLOAD_BYTES = 4 << 20
"""The total bytes of work below which starting an interpreter does not pay."""


class HelperDied(RecordmillError):
    """A helper process exited without answering."""

    def __init__(self, status: int) -> None:
        super().__init__(f"a worker process died with status {status}; it may have run out of memory")
        self.status = status

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return type(self), (self.status,)


class Helper:
    """A helper process. It imports `modules`, and then takes one call at a time."""

    def __init__(self, *modules: str) -> None:
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}
        command = [sys.executable, "-P", "-m", __name__, *modules]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
        )

    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        """Call a module-level function there, and return its result or raise its error."""
        if not self.is_alive():
            raise HelperDied(self.stop())
        try:
            pickle.dump((function, arguments), self._process.stdin, protocol=5)  # type: ignore[arg-type]
            self._process.stdin.flush()  # type: ignore[union-attr]
            failed, result = pickle.load(self._process.stdout)  # type: ignore[arg-type]
        except (EOFError, OSError, pickle.UnpicklingError):
            raise HelperDied(self.stop()) from None
        except BaseException:
            self.stop()  # The next call would get this one's answer.
            raise
        if failed:
            raise result
        return result

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> int:
        """End the process, and return its status."""
        with contextlib.suppress(OSError), self._process:
            self._process.kill()
        return self._process.wait()


class _Pool:
    """The idle helpers, the number of open `helper_processes` blocks, and the bytes of work seen in them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.open_blocks = 0
        self.work_bytes = 0
        self.idle: list[Helper] = []
        self.libraries: dict[Callable[[int], None], tuple[int, set[int]]] = {}
        """By the function that sets a library's limit on threads: its former limit, and the threads that use it."""

    def stop_idle(self) -> None:
        with self.lock:
            while self.idle:
                self.idle.pop().stop()

    def forget_helpers(self) -> None:
        """Drop the helpers after a fork, since a child must not talk to its parent's."""
        self.lock, self.idle = threading.Lock(), []


_pool = _Pool()
atexit.register(_pool.stop_idle)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget_helpers)


worker_cores: ContextVar[int | None] = ContextVar("worker_cores", default=None)
"""The cores of a cluster's worker that shares its machine with others, and has only its share of the memory."""


def available_cores() -> int:
    if cores := worker_cores.get():
        return cores
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def helper_processes() -> Iterator[None]:
    """Let `offload` use helpers within the block: one for each thread that calls it concurrently."""
    with _pool.lock:
        _pool.open_blocks += 1
    try:
        yield
    finally:
        with _pool.lock:
            _pool.open_blocks -= 1
            _pool.work_bytes = 0
            while _pool.libraries:
                set_limit, (former, _) = _pool.libraries.popitem()
                set_limit(former)
        _pool.stop_idle()


def share_cores(get_limit: Callable[[], int], set_limit: Callable[[int], None]) -> None:
    """Divide a library's own threads among the threads that call this, until the `helper_processes` block ends.

    When every core has a worker, a library's thread pool only adds the cost of handing work over.
    """
    with _pool.lock:
        if _pool.open_blocks:
            former, threads = _pool.libraries.setdefault(set_limit, (get_limit(), set()))
            if threading.get_ident() not in threads:
                threads.add(threading.get_ident())
                set_limit(max(former // len(threads), 1))


def offload(function: Callable[..., R], *arguments: Any, size: int) -> R:
    """Call a module-level function, in a helper process if `helper_processes` is open and there is enough work.

    Args:
        function: The function. It, its arguments and its result must be picklable.
        arguments: Its arguments.
        size: The amount of work in this call, in bytes.
    """
    with _pool.lock:
        _pool.work_bytes += size
        allowed = _pool.open_blocks and _pool.work_bytes >= MIN_OFFLOAD_BYTES
    return call_in_helper(function, *arguments) if allowed else function(*arguments)


def start_helper(module: str) -> None:
    """Start a helper that imports a module, unless one is idle, so that a later call need not wait for that."""
    with _pool.lock:
        if not _pool.idle:
            _pool.idle.append(Helper(module))


def call_in_helper(function: Callable[..., R], *arguments: Any) -> R:
    """Call a module-level function in a helper process, however little the work. The helper is kept for reuse."""
    with _pool.lock:
        helper = _pool.idle.pop() if _pool.idle else None
    if helper is None or not helper.is_alive():
        helper = Helper()
    try:
        return helper.call(function, *arguments)
    finally:
        if helper.is_alive():
            with _pool.lock:
                _pool.idle.append(helper)


def _serve() -> None:
    """Run in the helper: answer pickled calls from standard input until it closes."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the work prints must not mix with the replies.
    for module in sys.argv[1:]:
        with contextlib.suppress(ImportError):  # The call that needs the module reports that.
            importlib.import_module(module)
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
