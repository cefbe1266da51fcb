"""Rows are counted, filtered and rejected in this one place, so that every row is accounted for."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from recordmill.transforms.accounting.counts import Count, Counts, Tokens
from recordmill.transforms.accounting.rejects import RejectTables
from recordmill.transforms.accounting.stages import Stage
from recordmill.transforms.kernels.arrays import Indices, Mask
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.faults import Fault
from recordmill.transforms.rows.packed import at_source

_REJECTS_AT_ONCE = 16384


class RowCounter:
    """Collects one worker's counts and rejected rows.

    Only the last pass keeps its rejects. `on_rejects` is told the stage, the first row's place and the number of each
    few rejects, and may raise an exception to stop the work.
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
        """Count rows that leave for other workers. With the sum of their keys, a loss cannot hide behind a repeat."""
        self.count(stage, Count.SENT, rows)
        self.counts.key_sums[stage] += key_sum

    def received(self, stage: Stage, rows: int, key_sum: int = 0) -> None:
        self.count(stage, Count.RECEIVED, rows)
        self.counts.key_sums[stage] -= key_sum

    def sift(self, stage: Stage, batch: Batch, keep: Mask, faults: Sequence[Fault] = ()) -> Batch:
        """Return the rows to `keep` that have no fault. The others are rejected if they have one, and else filtered."""
        sound = self.screen(stage, batch, faults)
        self.count(stage, Count.FILTERED, (sound & ~keep).sum())
        return batch.filter(sound & keep)

    def reject(self, stage: Stage, batch: Batch, faults: Sequence[Fault]) -> Batch:
        """Return the rows without a fault. Each of the others is rejected for its first."""
        return batch.filter(self.screen(stage, batch, faults)) if faults else batch

    def screen(self, stage: Stage, batch: Batch, faults: Sequence[Fault]) -> Mask:
        """Reject rows as `reject` does, but return the mask of those that remain."""
        keep = np.ones(len(batch), np.bool_)
        for fault in faults:
            rows = fault.rows[keep[fault.rows]]
            keep[rows] = False
            for start in range(0, len(rows), _REJECTS_AT_ONCE):
                self.reject_rows(stage, batch, rows[start : start + _REJECTS_AT_ONCE], fault)
        return keep

    def to_table(self, batch: Batch) -> pa.Table:
        """Return an unshared batch as a table for other workers, with what they need to show a rejected row."""
        return batch.to_table(self.rejects.originals_to_carry(at_source(batch)) if self._keep_rejects else None)

    def reject_rows(self, stage: Stage, batch: Batch, rows: Indices, fault: Fault) -> None:
        """Count and keep some of a fault's rows. The caller takes them out of the batch."""
        self.count(stage, Count.REJECTED, len(rows))
        self.counts.reasons[fault.reason.value] += len(rows)
        if self._keep_rejects:
            self.rejects.add(stage, at_source(batch), rows, fault)
            if self._on_rejects:
                self._on_rejects(stage, batch.place(rows[0]), len(rows))
