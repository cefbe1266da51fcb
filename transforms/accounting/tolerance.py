"""`checks.max_rejected` is applied here: to a finished pass, and to one that is already sure to fail it."""

import threading
from collections import Counter
from collections.abc import Hashable, Sequence

from recordmill.schemas.manifest import StageCounts
from recordmill.schemas.output import Checks
from recordmill.transforms.accounting.counts import Count, Counts
from recordmill.transforms.accounting.stages import READ, Stage

_REJECTS_TO_COLLECT = 10_000
"""A build that is sure to fail goes on until it has this many rejects to show."""


def rejected_share(stages: Sequence[StageCounts]) -> float:
    """Add up each stage's rejects as a share of its input or, if more were read, of the rows read.

    One common divisor would let a fan-out hide the rejects that came before it.
    """
    read = stages[0].rows_in
    return sum(stage.rejected / max(stage.rows_in, read) for stage in stages if stage.rejected)


def is_tolerated(checks: Checks, stages: Sequence[StageCounts]) -> bool:
    return checks.tolerates(sum(stage.rejected for stage in stages), rejected_share(stages))


class SureToFail(Exception):
    """Stops a worker's current element, because the build has more rejects than it can publish."""


class RejectWatch:
    """Follows the rejects of the last pass among the workers of one process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen: set[Hashable] = set()
        self._rejected: Counter[Stage] = Counter()
        self._finished = Counts()
        self.sure_to_fail = False

    def note_finished(self, counts: Counts) -> None:
        """Take in a finished bundle's counts. Call this only if all the workers are in this process."""
        with self._lock:
            self._finished.rows.update(counts.rows)

    def note_rejects(self, checks: Checks, stage: Stage, place: tuple[int, ...], rows: int) -> None:
        """Count some rejects, once however often their bundle runs, and raise `SureToFail` if they are too many."""
        with self._lock:
            if (stage, place) not in self._seen:
                self._seen.add((stage, place))
                self._rejected[stage] += rows
            rejected = self._rejected.total()
            if rejected > _REJECTS_TO_COLLECT and not checks.tolerates(rejected, self._certain_share()):
                self.sure_to_fail = True
        if self.sure_to_fail:
            raise SureToFail

    def _certain_share(self) -> float:
        """Return the share of the stages whose whole input is known: those that reject only after their exchange."""
        rows = self._finished.rows
        return sum(
            rejected / max(rows[stage, Count.IN], rows[READ, Count.IN])
            for stage, rejected in self._rejected.items()
            if rows[stage, Count.SENT]
        )
