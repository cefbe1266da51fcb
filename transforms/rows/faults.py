"""A fault says what is wrong with some rows of a batch. Messages are made only for the rows that end up rejected."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import Indices


@dataclass(frozen=True)
class Fault:
    rows: Indices
    """Ascending, with no row twice."""
    reason: Reason
    describe: Callable[[int], str]
    """The message for one of `rows`."""
    whole: Callable[[int], Any] | None = None
    """The source row, where the batch's `originals` cannot hold it."""

    def of_lists(self, offsets: Indices) -> "Fault":
        """Turn a fault of items into a fault of the lists that hold them, each described by its first."""
        lists = np.unique(np.searchsorted(offsets, self.rows, side="right") - 1)
        return Fault(lists, self.reason, lambda row: self.describe(self.rows[self.rows.searchsorted(offsets[row])]))

    def of_rows(self, rows: Indices) -> "Fault":
        """Turn a fault of a selection into a fault of the whole that it was taken from, at ascending `rows`."""
        return Fault(rows[self.rows], self.reason, lambda row: self.describe(int(rows.searchsorted(row))))

    def about(self, subject: str) -> "Fault":
        return Fault(self.rows, self.reason, lambda row: f"{subject}: {self.describe(row)}")

    def advising(self, advice: str) -> "Fault":
        return Fault(self.rows, self.reason, lambda row: f"{self.describe(row)}; {advice}")


def faults_at(rows: Indices, reason: Reason, describe: Callable[[int], str] | str) -> list[Fault]:
    """Return a list of one fault, or none if there are no rows."""
    if not len(rows):
        return []
    return [Fault(rows, reason, (lambda _: describe) if isinstance(describe, str) else describe)]
