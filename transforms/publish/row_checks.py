"""Checks of a build's row and record counts."""

import math

from recordmill.schemas.errors import CheckError, InputError, excerpt
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.output import Checks
from recordmill.schemas.statistics import Statistics
from recordmill.transforms.accounting.balance import require_equal
from recordmill.transforms.accounting.tolerance import is_tolerated, rejected_share
from recordmill.transforms.output import rejects
from recordmill.transforms.storage import storage

_SHOWN = 5


def check_records(manifest: Manifest, statistics: Statistics) -> None:
    """Raise if the shards or the statistics lost or duplicated records."""
    last = manifest.steps[-1]
    require_equal(f"{last.name} gave", last.rows_out, "the shards hold", manifest.records)
    for name, split in manifest.splits.items():
        require_equal(
            f"the statistics of {name} count", statistics.splits[name].records, "its shards hold", split.records
        )


def check_rows(manifest: Manifest, checks: Checks, folder: str, *, stopped_early: bool) -> None:
    """Apply `max_rejected` and `min_records`, and refuse an inner join that matched nothing.

    Args:
        manifest: The manifest of the version being built.
        checks: The spec's `checks`.
        folder: The version's folder, from which the error quotes some rejects.
        stopped_early: Whether the build stopped because it already had too many rejects.
    """
    rows = manifest.rows
    if stopped_early or not is_tolerated(checks, manifest.steps):
        tolerance = '"100%"' if stopped_early else rows.rejected
        raise CheckError(
            f"{_describe_reject_count(manifest, checks, stopped_early)}, more than checks.max_rejected "
            f"({checks.max_rejected}) allows. Nothing was published.\n{_show_rejects(manifest, folder)}\n"
            f"To publish without them, set `checks: {{max_rejected: {tolerance}}}` in the spec, "
            f"or add --set checks.max_rejected={tolerance}."
        )
    for stage in manifest.steps:
        if stage.rows_in and stage.unmatched == stage.rows_in and not stage.rows_out:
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


def _describe_reject_count(manifest: Manifest, checks: Checks, stopped_early: bool) -> str:
    """Say how many rows were rejected, and of how many."""
    rows = manifest.rows
    if stopped_early:
        return f"{rows.rejected:,} rows were rejected before the build stopped early"
    rejecting = [stage for stage in manifest.steps if stage.rejected]
    divisors = {max(stage.rows_in, rows.read) for stage in rejecting}
    if len(divisors) == 1:
        return f"{rows.rejected:,} of {divisors.pop():,} rows were rejected"
    by_stage = ", ".join(
        f"{stage.rejected:,} of {max(stage.rows_in, rows.read):,} in {stage.name}" for stage in rejecting
    )
    if isinstance(checks.max_rejected, int):
        return f"{rows.rejected:,} rows were rejected ({by_stage})"
    percent = math.ceil(round(rejected_share(manifest.steps) * 1e4, 6)) / 100
    return f"rows were rejected ({by_stage}), which adds up to {percent:g}%"


def _show_rejects(manifest: Manifest, folder: str) -> str:
    """Quote the first rejects, and say where the rest are."""
    lines = []
    for reject in rejects.first_rejects(folder, manifest.rejected_files, _SHOWN):
        lines.append(f"  {reject['file']}, line {reject['line']}: {reject['message']} [{reject['reason']}]")
        if reject["row"] is not None:
            lines.append(f"    {excerpt(reject['row'], 110)}")
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in manifest.rejected.items())
    return "\n".join([*lines, f"All of them ({reasons}) are in {storage.join(folder, rejects.FOLDER)}"])
