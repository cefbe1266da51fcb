"""A build's warnings go to Python's logging, which shows them on standard error unless the program says otherwise."""

import logging
from collections.abc import Iterable

from recordmill.schemas.urls import without_secrets

LOGGER = logging.getLogger("recordmill.build")


def log_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        LOGGER.warning("%s", without_secrets(warning))
