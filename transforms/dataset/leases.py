"""The file `VERSION.lease` lies beside a version's folder from the start of its build until it is published.

It tells `prune` a running build from an abandoned one. It also tells a published version, which has a manifest and
no lease, from one that wrote its manifest and then lost the race: whoever moves `CURRENT` away from a version first
removes the lease that a kill may have left it.
"""

import contextlib
import json
import math
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from recordmill.schemas.errors import RecordmillError
from recordmill.transforms.dataset.versions import MANIFEST
from recordmill.transforms.storage import storage

SUFFIX = ".lease"
ATTENDED, DETACHED = 15 * 60, 24 * 60 * 60
"""The seconds that a lease lasts: where the launcher renews it, and where a job may queue with nobody to do so."""
_SECONDS_BETWEEN_RENEWALS = 60

_renewed: dict[str, float] = {}
"""When this process last saw to each folder's lease."""


@dataclass(frozen=True)
class Lease:
    expires: float
    """In seconds since 1970. Zero means revoked: the version will never be published."""
    term: int = DETACHED
    host: str | None = None
    """The machine on which a process holds the folder's lock for as long as the build runs."""

    def encode(self) -> bytes:
        """Return the content of the lease's file.

        A revoked lease is empty, so it can be written even on a full disk.
        """
        return json.dumps(asdict(self)).encode() + b"\n" if self.expires else b""


REVOKED = Lease(0)


def read(folder: str) -> Lease | None:
    return _decode(storage.read_if_present(folder + SUFFIX))


def take(folder: str, term: int, host: str | None = None) -> None:
    storage.update(folder + SUFFIX, lambda _: Lease(time.time() + term, term, host).encode())


def release(folder: str) -> None:
    storage.remove(folder + SUFFIX)


def has_manifest(folder: str) -> bool:
    return storage.info(storage.join(folder, MANIFEST)) is not None


def is_released(folder: str) -> bool:
    """Return whether a version has been published, and its build has ended."""
    return has_manifest(folder) and read(folder) is None


def renew(folder: str) -> None:
    """Extend the lease, or take one for a build that has none. Stop if it has been revoked."""

    def change(content: bytes | None) -> bytes | None:
        lease, now = _decode(content), time.time()
        if lease == REVOKED:
            raise RecordmillError(f"the build of {folder} was given up as abandoned, so it was not published")
        if lease is None:
            return None if has_manifest(folder) else Lease(now + DETACHED).encode()
        # Of a thousand workers, only the first to find it due writes.
        due = lease.expires < now + lease.term - _SECONDS_BETWEEN_RENEWALS / 2
        return replace(lease, expires=now + lease.term).encode() if due else None

    storage.update(folder + SUFFIX, change)


def keep_alive(folder: str) -> None:
    """Call `renew` if this process has not done so lately. Workers call this for every element."""
    if time.monotonic() - _renewed.get(folder, -math.inf) > _SECONDS_BETWEEN_RENEWALS:
        _renewed[folder] = time.monotonic()
        with contextlib.suppress(OSError):
            renew(folder)


@contextlib.contextmanager
def attend(folder: str, *, lock: bool) -> Iterator[None]:
    """Renew a lease from a thread. With `lock`, all the work is in this process, so its death ends the lease."""
    done = threading.Event()

    def renewing() -> None:
        while not done.wait(_SECONDS_BETWEEN_RENEWALS):
            with contextlib.suppress(OSError, RecordmillError):
                renew(folder)

    with contextlib.ExitStack() as stack:
        if lock and not storage.is_remote(folder):
            stack.enter_context(storage.locked(folder))
            take(folder, ATTENDED, socket.gethostname())
        _renewed[folder] = math.inf
        threading.Thread(target=renewing, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            del _renewed[folder]


def is_running(folder: str, lease: Lease) -> bool:
    if lease.host != socket.gethostname() or storage.is_remote(folder):
        return lease.expires > time.time()
    try:
        with storage.locked(folder, wait=False) if storage.exists(folder) else contextlib.nullcontext():
            return False
    except BlockingIOError:
        return True


def revoke(folder: str, *, even_if_running: bool = False) -> bool:
    """Keep a build from ever publishing. Return False if it has no lease, or is left alone because it still runs."""
    revoked = False

    def change(content: bytes | None) -> bytes | None:
        nonlocal revoked
        lease = _decode(content)
        revoked = lease is not None and (even_if_running or not is_running(folder, lease))
        return REVOKED.encode() if revoked and lease != REVOKED else None

    storage.update(folder + SUFFIX, change)
    return revoked


def _decode(content: bytes | None) -> Lease | None:
    try:
        return None if content is None else Lease(**json.loads(content))
    except (ValueError, TypeError):
        return REVOKED
