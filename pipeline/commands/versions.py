"""`recordmill versions`, `diff`, `rollback` and `prune`."""

import json
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from recordmill.pipeline.commands.console import echo, guard_output
from recordmill.pipeline.commands.options import DatasetArgument, JsonOption
from recordmill.schemas.base import format_size
from recordmill.schemas.errors import RecordmillError

if TYPE_CHECKING:
    from recordmill.transforms.dataset.history import Version

app = typer.Typer()


@app.command()
def versions(folder: DatasetArgument, as_json: JsonOption = False) -> None:
    """List the versions of a dataset, oldest first, with the builds that are running or abandoned."""
    from recordmill.transforms.dataset.versions import read_rollbacks

    dataset, found = _open_dataset(folder)
    rollbacks = read_rollbacks(dataset)
    rows = []
    for version in reversed(found):
        manifest, current = version.manifest(), version.state == "current"
        shards = [shard for split in manifest.splits.values() for shard in split.shards] if manifest else []
        rows.append(
            {
                "version": version.name,
                "state": version.state,
                "path": version.folder,
                "created": manifest and manifest.created,
                "records": manifest and manifest.records,
                "bytes": manifest and sum(shard.bytes for shard in shards),
                "rolled_back": not current and any(rollback.left == version.name for rollback in rollbacks),
                "holds_builds": current and any(rollback.restored == version.name for rollback in rollbacks),
            }
        )
    if as_json:
        print(json.dumps(rows, indent=1))
        return
    for row in rows:
        echo(_format_version(row))


@app.command()
def diff(
    folder: DatasetArgument,
    old: Annotated[str | None, typer.Argument(help="By default the version before NEW.", show_default=False)] = None,
    new: Annotated[str | None, typer.Argument(help="By default the current version.", show_default=False)] = None,
    as_json: JsonOption = False,
) -> None:
    """Show what changed between two versions: spec, records, schema, drift, vocabularies and inputs."""
    from recordmill.transforms.dataset.comparison import Snapshot
    from recordmill.transforms.dataset.diff import describe_diff, diff_versions
    from recordmill.transforms.dataset.history import find_published

    dataset, found = _open_dataset(folder)
    later = find_published(dataset, new) if new else next((v for v in found if v.state == "current"), None)
    if later is None:
        raise RecordmillError(f"{dataset} has no current version")
    after = Snapshot.read(later.folder)
    before = [version for version in found if version.published and version.name < later.name]
    before.sort(key=lambda version: version.name != after.manifest.parent)
    if not (old or before):
        raise RecordmillError(f"there is no version before {later.name} to compare it with")
    changes = diff_versions(Snapshot.read((find_published(dataset, old) if old else before[0]).folder), after)
    if as_json:
        print(json.dumps(changes, indent=1))
    else:
        echo("\n".join(describe_diff(changes)))


@app.command()
def rollback(
    folder: DatasetArgument,
    version: Annotated[
        str | None, typer.Argument(help="By default the one before the current one.", show_default=False)
    ] = None,
) -> None:
    """Make an earlier version current. Builds are then held until one is run with --force."""
    from recordmill.transforms.dataset.history import roll_back

    done = roll_back(_open_dataset(folder)[0], version)
    with guard_output(f"{done.restored} is now current"):
        echo(f"Rolled back from {done.left} to {done.restored}. Builds now exit 3 until one is run with --force.")


@app.command()
def prune(
    folder: DatasetArgument,
    keep: Annotated[int, typer.Option(min=0, metavar="N", help="Keep the newest N versions.", show_default=False)],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
) -> None:
    """Remove old versions and abandoned builds.

    The current version, running builds, what a stable vocabulary extends and other people's files all stay.
    """
    from recordmill.transforms.dataset import history

    removed = False
    for each in history.prune(_open_dataset(folder)[0], keep, dry_run=dry_run):
        verb = "Kept" if not each.removed else "Would remove" if dry_run else "Removed"
        kind = "the abandoned build " if each.version.state == "abandoned" else ""
        echo(f"{verb} {kind}{each.version.name}{f': {each.note}' if each.note else ''}")
        removed |= each.removed
    if not removed:
        echo("Nothing to remove.")


def _open_dataset(folder: str) -> tuple[str, list["Version"]]:
    """Return a dataset's full path and its versions, newest first."""
    from recordmill.transforms.dataset.history import list_versions
    from recordmill.transforms.storage import storage

    dataset = storage.resolve(os.getcwd(), folder)
    if found := list(list_versions(dataset)):
        return dataset, found
    raise RecordmillError(f"{dataset} is not a dataset's folder: it has no versions")


def _format_version(row: dict[str, Any]) -> str:
    size = "" if row["records"] is None else f"{row['records']:>15,} records {format_size(row['bytes']):>10}"
    notes = {"rolled back": row["rolled_back"], "builds are held until --force": row["holds_builds"]}
    notes["damaged"] = row["records"] is None and row["state"] in ("current", "published")
    return f"{row['version']}  {row['state']:9}{size}  {', '.join(note for note in notes if notes[note])}".rstrip()
