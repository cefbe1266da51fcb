"""Row errors: what is wrong with some rows of a batch. They are values, not exceptions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import Indices


@dataclass(frozen=True)
class Fault:
    """One kind of error in some rows of a batch."""

    rows: Indices
    """The indices of the rows, ascending and distinct."""
    reason: Reason
    describe: Callable[[int], str]
    """Returns the message for one of `rows`. It is called only for rows that end up rejected."""
    original: Callable[[int], Any] | None = None
    """Returns the source row to show for one of `rows`, where the batch's `originals` cannot hold it."""

    def of_lists(self, offsets: Indices) -> "Fault":
        """Map an error in list items to the lists that hold them. Each gets the message of its first bad item."""
        lists = np.unique(np.searchsorted(offsets, self.rows, side="right") - 1)
        return Fault(lists, self.reason, lambda row: self.describe(self.rows[self.rows.searchsorted(offsets[row])]))

    def of_rows(self, rows: Indices) -> "Fault":
        """Map an error in a selection back to the batch that it was taken from, at the ascending `rows`."""
        return Fault(rows[self.rows], self.reason, lambda row: self.describe(int(rows.searchsorted(row))))

    def about(self, subject: str) -> "Fault":
        """Put `subject: ` before each message."""
        return Fault(self.rows, self.reason, lambda row: f"{subject}: {self.describe(row)}")

    def advising(self, advice: str) -> "Fault":
        """Put `; advice` after each message."""
        return Fault(self.rows, self.reason, lambda row: f"{self.describe(row)}; {advice}")


def faults_at(rows: Indices, reason: Reason, describe: Callable[[int], str] | str) -> list[Fault]:
    """Return a list of one `RowError`, or an empty list if there are no rows."""
    if not len(rows):
        return []
    return [Fault(rows, reason, (lambda _: describe) if isinstance(describe, str) else describe)]
