"""The counts of a pass say what became of its rows. Those of different workers add up."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from recordmill.schemas.manifest import StageCounts, TokenCounts
from recordmill.transforms.accounting.stages import Stage, StageKind


class Count(StrEnum):
    """Each of these is counted where it happens. None is worked out from the others."""

    IN = "in"
    OUT = "out"
    REJECTED = "rejected"
    FILTERED = "filtered"
    ADDED = "added"
    MERGED = "merged"
    UNMATCHED = "unmatched"
    SENT = "sent"
    RECEIVED = "received"


class Tokens(StrEnum):
    """These are counted for a step that packs rows. Their values are the fields of `TokenCounts`."""

    IN = "tokens_in"
    PACKED = "packed"
    PADDING = "padding"
    TRUNCATED = "truncated"
    REMAINDER = "remainder"


@dataclass
class Counts:
    rows: Counter[tuple[Stage, Count]] = field(default_factory=Counter)
    tokens: Counter[tuple[Stage, str, Tokens]] = field(default_factory=Counter)
    """The tokens of each split, by its name."""
    key_sums: Counter[Stage] = field(default_factory=Counter)
    """For each exchange, the sum of the keys that were sent less the sum of those that were received."""
    reasons: Counter[str] = field(default_factory=Counter)
    """The rejected rows by their reason."""
    warnings: set[str] = field(default_factory=set)
    own_types: set[tuple[str, str]] = field(default_factory=set)
    """Each family of types that a column was read in, where the plan could not settle one."""
    doubts: dict[tuple[str, str], str | None] = field(default_factory=dict)
    """By file and topic: why the file would be misread, or None once some rows have shown that it is not."""
    respellings: set[tuple[str, int, str]] = field(default_factory=set)
    """The unknown values that nearly equal a label, each after its column of ids and its split."""
    stopped_early: bool = False
    """Whether rows were skipped because the build was sure to fail."""
    thinned_notes: bool = False
    """Whether some rows lost their notes for the statistics."""
    read_unlisted_files: bool = False
    """Whether a `load` step asked for a file outside the listing, by which the next build looks for changes."""

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        total = cls()
        for part in parts:
            total.rows.update(part.rows)
            total.tokens.update(part.tokens)
            total.key_sums.update(part.key_sums)
            total.reasons.update(part.reasons)
            total.warnings |= part.warnings
            total.own_types |= part.own_types
            total.respellings |= part.respellings
            for (file, topic), message in part.doubts.items():
                total.note_doubt(file, topic, message)
            total.stopped_early |= part.stopped_early
            total.thinned_notes |= part.thinned_notes
            total.read_unlisted_files |= part.read_unlisted_files
        return total

    def note_doubt(self, file: str, topic: str, message: str | None) -> None:
        """Raise a doubt, or clear it for good. Which message is kept does not depend on the order of the calls."""
        earlier = self.doubts.get((file, topic), message)
        self.doubts[file, topic] = None if earlier is None or message is None else min(earlier, message)

    def of(self, stage: Stage) -> StageCounts:
        """Return a stage's counts as the manifest gives them."""
        return StageCounts(
            name=stage.name,
            rows_in=self.rows[stage, Count.IN],
            rows_out=self.rows[stage, Count.OUT],
            rejected=self.rows[stage, Count.REJECTED],
            filtered=self.rows[stage, Count.FILTERED],
            added=self.rows[stage, Count.ADDED],
            merged=self.rows[stage, Count.MERGED],
            unmatched=self.rows[stage, Count.UNMATCHED] if stage.kind is StageKind.JOIN else None,
            tokens=self._tokens_of(stage) or None,
        )

    def _tokens_of(self, stage: Stage) -> dict[str, TokenCounts]:
        splits = sorted({split for counted, split, _ in self.tokens if counted == stage})
        return {split: TokenCounts(**{what: self.tokens[stage, split, what] for what in Tokens}) for split in splits}
