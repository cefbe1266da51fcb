"""Every row accounted for: the ledgers' counts as the manifest gives them, and the checks that they must pass."""

from collections.abc import Sequence
from itertools import pairwise

from recordmill.schemas.errors import CheckError, InputError, RecordmillError, excerpt
from recordmill.schemas.manifest import Manifest, RowCounts, StageCounts
from recordmill.schemas.output import Checks
from recordmill.schemas.statistics import Statistics
from recordmill.transforms.accounting.counter import REASONS, Tally
from recordmill.transforms.storage import storage
from recordmill.transforms.write import rejects

_SHOWN = 5
_JOINED = " source"


def stage_counts(tally: Tally, stages: Sequence[str]) -> list[StageCounts]:
    counts = []
    for stage in stages:
        rows_in, rows_out, rejected, filtered = (tally[stage, what] for what in ("in", "out", "rejected", "filtered"))
        change = rows_out + rejected + filtered - rows_in
        counts.append(
            StageCounts(
                name=stage,
                rows_in=rows_in,
                rows_out=rows_out,
                rejected=rejected,
                filtered=filtered,
                added=max(change, 0),
                merged=max(-change, 0),
                unmatched=tally[stage, "unmatched"] if stage + _JOINED in stages else None,
            )
        )
    return counts


def row_counts(stages: Sequence[StageCounts]) -> RowCounts:
    rejected, filtered = sum(stage.rejected for stage in stages), sum(stage.filtered for stage in stages)
    return RowCounts(read=stages[0].rows_in, rejected=rejected, filtered=filtered)


def reason_counts(tally: Tally) -> dict[str, int]:
    ranked = sorted(tally.items(), key=lambda item: (-item[1], item[0]))
    return {reason: count for (stage, reason), count in ranked if stage == REASONS}


def check_consistency(manifest: Manifest, statistics: Statistics) -> None:
    """Refuse a build in which the runner lost or repeated work."""
    chain = [stage for stage in manifest.steps if not stage.name.endswith(_JOINED)]
    pairs = [(f"{a.name} gave", a.rows_out, f"{b.name} took", b.rows_in) for a, b in pairwise(chain)]
    pairs.append((f"{chain[-1].name} gave", chain[-1].rows_out, "the shards hold", manifest.records))
    pairs += [
        (f"the statistics of {name} count", statistics.splits[name].records, "its shards hold", split.records)
        for name, split in manifest.splits.items()
    ]
    for first, expected, second, found in pairs:
        if expected != found:
            raise RecordmillError(
                f"the runner lost or repeated rows, so nothing was published: "
                f"{first} {expected:,}, but {second} {found:,}"
            )


def check_rows(manifest: Manifest, checks: Checks, folder: str, *, stopped_early: bool) -> None:
    """Apply `max_rejected` and `min_records`, and refuse a join that matched nothing."""
    rows = manifest.rows
    # After a fan-out there are more rows to reject than were read.
    read = max(stage.rows_in for stage in manifest.steps if stage.rejected or stage is manifest.steps[0])
    read = max(read, rows.rejected)
    if stopped_early or not checks.tolerates(rows.rejected, read):
        extent = " before the build stopped early" if stopped_early else ""
        tolerance = '"100%"' if stopped_early else rows.rejected
        raise CheckError(
            f"{rows.rejected:,} of {read:,} rows were rejected{extent}, more than checks.max_rejected "
            f"({checks.max_rejected}) allows. Nothing was published.\n{_show_rejects(manifest, folder)}\n"
            f"To publish without them, set `checks: {{max_rejected: {tolerance}}}` in the spec, "
            f"or add --set checks.max_rejected={tolerance}."
        )
    for stage in manifest.steps:
        if stage.rows_in and stage.unmatched == stage.rows_in:
            raise InputError(
                f"{stage.name}: none of the {stage.rows_in:,} rows has a match; "
                "check that both sides spell the key alike, leading zeros included"
            )
    if manifest.records < checks.min_records:
        cause = f"{rows.read:,} rows were read, {rows.filtered:,} filtered and {rows.rejected:,} rejected"
        shown = f"\n{_show_rejects(manifest, folder)}" if rows.rejected else ""
        raise CheckError(
            f"there are {manifest.records:,} records, fewer than checks.min_records ({checks.min_records}): "
            f"{cause if rows.read else 'the input has no rows'}. Nothing was published.{shown}"
        )


def _show_rejects(manifest: Manifest, folder: str) -> str:
    lines = []
    for reject in rejects.first_rejects(folder, manifest.rejected_files, _SHOWN):
        lines.append(f"  {reject['file']}, line {reject['line']}: {reject['message']} [{reject['reason']}]")
        lines.append(f"    {excerpt(reject['row'], 110)}")
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in manifest.rejected.items())
    return "\n".join([*lines, f"All of them ({reasons}) are in {storage.join(folder, rejects.FOLDER)}"])
