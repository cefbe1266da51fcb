"""Why a file gives no value."""

from recordmill.schemas.base import format_size
from recordmill.schemas.reasons import Reason
from recordmill.schemas.urls import without_secrets


class Unusable(Exception):
    """A file whose row is rejected. The message follows the file's name."""

    def __init__(self, message: str, reason: Reason = Reason.UNREADABLE_FILE) -> None:
        super().__init__(without_secrets(message))
        self.reason = reason


def check_size(size: float, limit: int, what: str) -> None:
    if size > limit:
        raise Unusable(f"{what} {format_size(size)}, more than limits.max_record_size ({format_size(limit)})")
