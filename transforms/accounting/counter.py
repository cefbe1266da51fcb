"""`RowCounter`: the one place where rows are counted, filtered and rejected."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from recordmill.transforms.accounting.counts import Count, Counts, Stage, Tokens
from recordmill.transforms.accounting.rejects import RejectTables
from recordmill.transforms.kernels.arrays import Indices, Mask
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.faults import Fault
from recordmill.transforms.rows.notes import at_source

_REJECTS_AT_ONCE = 16384


class RowCounter:
    """One worker's counts and rejected rows.

    Args:
        keep_rejects: Whether to keep rejected rows as well as count them. Only the last pass does.
        on_rejects: Called for each chunk of kept rejects with the stage, the first row's `Batch.full_position` and the
            number of rows. It may raise an exception to stop the work.
    """

    def __init__(
        self, keep_rejects: bool = True, on_rejects: Callable[[Stage, tuple[int, ...], int], None] | None = None
    ) -> None:
        self.counts = Counts()
        self.rejects = RejectTables()
        self._keep_rejects, self._on_rejects = keep_rejects, on_rejects

    def count(self, stage: Stage, what: Count, rows: int) -> None:
        self.counts.rows[stage, what] += int(rows)

    def count_tokens(self, stage: Stage, split: str, what: Tokens, tokens: int) -> None:
        self.counts.tokens[stage, split, what] += int(tokens)

    def sent(self, stage: Stage, rows: int, key_sum: int = 0) -> None:
        """Count rows sent to a shuffle. The sum of their keys reveals a loss that a repeat would otherwise hide."""
        self.count(stage, Count.SENT, rows)
        self.counts.key_sums[stage] += key_sum

    def received(self, stage: Stage, rows: int, key_sum: int = 0) -> None:
        """Count rows received from a shuffle."""
        self.count(stage, Count.RECEIVED, rows)
        self.counts.key_sums[stage] -= key_sum

    def sift(self, stage: Stage, batch: Batch, keep: Mask, faults: Sequence[Fault] = ()) -> Batch:
        """Reject the rows that have an error, filter out the others that are not in `keep`, and return the rest."""
        valid = self.screen(stage, batch, faults)
        self.count(stage, Count.FILTERED, (valid & ~keep).sum())
        return batch.filter(valid & keep)

    def reject(self, stage: Stage, batch: Batch, faults: Sequence[Fault]) -> Batch:
        """Reject each row that has an error, for its first one, and return the rest."""
        return batch.filter(self.screen(stage, batch, faults)) if faults else batch

    def screen(self, stage: Stage, batch: Batch, faults: Sequence[Fault]) -> Mask:
        """Reject rows as `reject` does, but return a mask of the rest."""
        keep = np.ones(len(batch), np.bool_)
        for fault in faults:
            rows = fault.rows[keep[fault.rows]]
            keep[rows] = False
            for start in range(0, len(rows), _REJECTS_AT_ONCE):
                self.reject_rows(stage, batch, rows[start : start + _REJECTS_AT_ONCE], fault)
        return keep

    def to_table(self, batch: Batch) -> pa.Table:
        """Return `Batch.to_table`, with the originals that the receiver needs to show a rejected row."""
        return batch.to_table(self.rejects.originals_for_shuffle(at_source(batch)) if self._keep_rejects else None)

    def reject_rows(self, stage: Stage, batch: Batch, rows: Indices, fault: Fault) -> None:
        """Count and keep some of the rows of a `RowError`. The caller removes them from the batch."""
        self.count(stage, Count.REJECTED, len(rows))
        self.counts.reasons[fault.reason.value] += len(rows)
        if self._keep_rejects:
            self.rejects.add(stage, at_source(batch), rows, fault)
            if self._on_rejects:
                self._on_rejects(stage, batch.place(rows[0]), len(rows))
