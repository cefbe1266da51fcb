"""`checks.max_rejected`: applying it to a finished pass, and stopping a pass early that is sure to fail it."""

import threading
from collections import Counter
from collections.abc import Hashable, Sequence

from recordmill.schemas.manifest import StageCounts
from recordmill.schemas.output import Checks
from recordmill.transforms.accounting.counts import READ, Count, Counts, Stage

_REJECTS_TO_COLLECT = 10_000
"""A build that is sure to fail continues until it has this many rejects to show."""


def rejected_share(stages: Sequence[StageCounts]) -> float:
    """Add up each stage's rejects as a fraction of its input rows, or of the rows read if those are more.

    A single divisor for all stages would let a fan-out hide the rejects that came before it.
    """
    read = stages[0].rows_in
    return sum(stage.rejected / max(stage.rows_in, read) for stage in stages if stage.rejected)


def is_tolerated(checks: Checks, stages: Sequence[StageCounts]) -> bool:
    """Return whether the rejects of a pass are within `checks.max_rejected`."""
    return checks.tolerates(sum(stage.rejected for stage in stages), rejected_share(stages))


class SureToFail(Exception):
    """Raised to abandon a worker's current element, because the build has too many rejects to publish."""


class RejectTracker:
    """Tracks the rejects of the last pass across the workers of one process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen: set[Hashable] = set()
        self._rejected: Counter[Stage] = Counter()
        self._finished = Counts()
        self.sure_to_fail = False

    def add_finished(self, counts: Counts) -> None:
        """Add a finished bundle's counts. Call it only if all the workers are in this process."""
        with self._lock:
            self._finished.rows.update(counts.rows)

    def add_rejects(self, checks: Checks, stage: Stage, position: tuple[int, ...], rows: int) -> None:
        """Count `rows` rejects, and raise `SureToFail` if there are now too many.

        `position` is that of the first one. It keeps a retried bundle from being counted twice.
        """
        with self._lock:
            if (stage, position) not in self._seen:
                self._seen.add((stage, position))
                self._rejected[stage] += rows
            rejected = self._rejected.total()
            if rejected > _REJECTS_TO_COLLECT and not checks.tolerates(rejected, self._known_share()):
                self.sure_to_fail = True
        if self.sure_to_fail:
            raise SureToFail

    def _known_share(self) -> float:
        """Return the rejected fraction over the stages whose whole input is known: those after a shuffle."""
        rows = self._finished.rows
        return sum(
            rejected / max(rows[stage, Count.IN], rows[READ, Count.IN])
            for stage, rejected in self._rejected.items()
            if rows[stage, Count.SENT]
        )
