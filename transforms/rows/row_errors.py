"""Row errors: what is wrong with some rows of a batch. They are values, not exceptions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import Indices


@dataclass(frozen=True)
class RowError:
    """One kind of error in some rows of a batch."""

    rows: Indices
    """The indices of the rows, ascending and distinct."""
    reason: Reason
    describe: Callable[[int], str]
    """Returns the message for one of `rows`. It is called only for rows that end up rejected."""
    original: Callable[[int], Any] | None = None
    """Returns the source row to show for one of `rows`, where the batch's `originals` cannot hold it."""

    def for_lists(self, offsets: Indices) -> "RowError":
        """Map an error in list items to the lists that hold them. Each gets the message of its first bad item."""
        lists = np.unique(np.searchsorted(offsets, self.rows, side="right") - 1)
        return RowError(lists, self.reason, lambda row: self.describe(self.rows[self.rows.searchsorted(offsets[row])]))

    def for_rows(self, rows: Indices) -> "RowError":
        """Map an error in a selection back to the batch that it was taken from, at the ascending `rows`."""
        return RowError(rows[self.rows], self.reason, lambda row: self.describe(int(rows.searchsorted(row))))

    def with_subject(self, subject: str) -> "RowError":
        """Put `subject: ` before each message."""
        return RowError(self.rows, self.reason, lambda row: f"{subject}: {self.describe(row)}")

    def with_advice(self, advice: str) -> "RowError":
        """Put `; advice` after each message."""
        return RowError(self.rows, self.reason, lambda row: f"{self.describe(row)}; {advice}")


def row_errors_at(rows: Indices, reason: Reason, describe: Callable[[int], str] | str) -> list[RowError]:
    """Return a list of one `RowError`, or an empty list if there are no rows."""
    if not len(rows):
        return []
    return [RowError(rows, reason, (lambda _: describe) if isinstance(describe, str) else describe)]
