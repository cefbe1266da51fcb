"""The launcher holds a build's lease while the build runs, and clears up if it fails."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator

from recordmill.schemas.errors import CheckError, RecordmillError
from recordmill.transforms.dataset import leases, versions
from recordmill.transforms.dataset.finished_parts import finished_files
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.dataset.watching import Watched
from recordmill.transforms.runtime import interrupts
from recordmill.transforms.storage import storage


class JobLost(RecordmillError):
    """The launcher cannot tell what became of a job, which may yet publish."""


@contextlib.contextmanager
def writable(dataset: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RecordmillError(f"cannot write to the output folder {dataset}: {error.strerror or error}") from None


def is_published(destination: Destination) -> bool:
    current = versions.current_version(destination.dataset)
    return current == destination.version or leases.is_released(destination.folder)


@contextlib.contextmanager
def attempt(
    destination: Destination, watched: Callable[[], Watched], *, here: bool = False, term: int = leases.ATTENDED
) -> Iterator[None]:
    """Hold the lease while the block runs a graph, and clear up if it fails.

    With `here`, the graph's workers are in this process, and have stopped if it fails.
    A failure that comes after `CURRENT` has moved is no failure.
    """
    with contextlib.ExitStack() as stack:
        try:
            with writable(destination.dataset):
                leases.take(destination.folder, term)
                stack.enter_context(leases.attend(destination.folder, lock=here))
            watched().save(destination.folder)
            interrupts.check()
            yield
            interrupts.hold()
        except JobLost:
            raise
        except BaseException as error:
            interrupts.hold()
            # Where storage itself is failing, what is left stays for `prune`.
            with contextlib.suppress(OSError, RecordmillError):
                if is_published(destination):
                    with contextlib.suppress(OSError):
                        leases.release(destination.folder)
                    return
                _give_up(destination, here=here, keep_rejects=isinstance(error, CheckError))
            if isinstance(error, Exception) and not isinstance(error, CheckError):
                # An input that changed is the cause of whatever went wrong in reading it.
                with contextlib.suppress(OSError):
                    watched().check(destination.folder)
            raise one_line_error(error) from None


def _give_up(destination: Destination, *, here: bool, keep_rejects: bool) -> None:
    folder = destination.folder
    if keep_rejects and leases.read(folder) is None:
        # The publishing step has cleared all else, and will not run again.
        storage.remove(storage.join(folder, versions.REFUSAL))
        storage.remove_empty_folders(folder)
        return
    if not here:
        # A worker may be publishing even now. The revoked lease stays, to stop it.
        leases.revoke(folder, even_if_running=True)
        if leases.has_manifest(folder):
            return
    storage.remove(storage.join(folder, versions.MANIFEST))
    if kept := finished_files(folder):
        storage.remove_files(file.path for file in storage.walk(folder) if file.path not in kept)
        storage.remove_empty_folders(folder)
    else:
        storage.remove(folder)
    if here:
        leases.release(folder)


def one_line_error(error: BaseException) -> BaseException:
    """Return a one-line error for a lack of memory, a full disk or a lost connection, or else `error` itself.

    The chain of causes is searched, since Beam wraps these in an error of its own.
    """
    cause: BaseException | None = error
    while isinstance(cause, Exception) and not isinstance(cause, RecordmillError):
        if isinstance(cause, MemoryError):
            return RecordmillError("the build ran out of memory, so nothing was published; try fewer --workers")
        if isinstance(cause, OSError) and cause.errno:
            reason = os.strerror(cause.errno) if cause.filename is None else f"{cause.strerror}: {cause.filename}"
            return RecordmillError(f"{reason}; nothing was published")
        if (full := os.strerror(errno.ENOSPC)) in str(cause):  # Libraries in C++ give only the words.
            return RecordmillError(f"{full}; nothing was published")
        cause = cause.__context__
    return error
