"""These shortcuts speed up start-up and exit. They change the whole process, so only the command takes them."""

import contextlib
import gc
import importlib
import logging
import sys
from collections.abc import Iterator

_CONNECTORS = (
    *("bson", "pymongo", "boto3", "apitools", "google.api_core", "google.auth", "google.cloud"),
    "apache_beam.io.gcp.bigquery",
)
"""Clients that Beam imports if they are installed. A local build uses none: its files go through `storage`."""
_owned = False


@contextlib.contextmanager
def own_process() -> Iterator[None]:
    """Collect garbage rarely, since most objects are modules that stay, and not at all on the way out."""
    global _owned
    _owned = True
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.freeze()


def import_beam_for_local_run() -> None:
    """In the command's own process, import Beam without its connectors, which are a third of its import time."""
    if not _owned or "apache_beam" in sys.modules:
        return
    hidden = [name for name in _CONNECTORS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    logging.disable(logging.WARNING)
    try:
        importlib.import_module("apache_beam")
    finally:
        logging.disable(logging.NOTSET)
        for name in hidden:
            del sys.modules[name]
    gc.freeze()
    gc.set_threshold(100_000)
