"""`recordmill build`."""

import contextlib
import json
import logging
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from recordmill.pipeline.commands.console import echo, guard_output, warn
from recordmill.pipeline.commands.options import InputOption, JsonOption, SetOption, SpecArgument, VarOption
from recordmill.schemas.base import format_size
from recordmill.transforms.runtime import interrupts
from recordmill.transforms.runtime.monitor import LOGGER

if TYPE_CHECKING:
    from recordmill.pipeline.launcher import BuildResult
    from recordmill.schemas.manifest import Manifest

app = typer.Typer()

FittedFromOption = Annotated[
    str | None, typer.Option(metavar="DIR", help="Copy the vocabularies and fitted values of this dataset or version.")
]
IntoSplitOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Ignore `splits`, and put every row in this one.")
]
WithoutOption = Annotated[
    list[str] | None, typer.Option(metavar="FEATURE", help="Drop a feature and what only it needs; may repeat.")
]


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def build(
    context: typer.Context,
    spec: SpecArgument,
    output: Annotated[str, typer.Option(metavar="DIR", help="The dataset's folder.", show_default=False)],
    inputs: InputOption = None,
    settings: SetOption = None,
    variables: VarOption = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Local workers. By default one for each core, or fewer for a small input.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Read only the first N source rows.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Build all anew, even if unchanged or rolled back.")] = False,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Return once a Dataflow job is submitted.")] = False,
    fitted_from: FittedFromOption = None,
    into_split: IntoSplitOption = None,
    without: WithoutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Build a new version of a dataset from a spec, unless nothing has changed. Other flags go to Beam."""
    started = time.monotonic()
    try:
        # What a python step prints must not mix with the result.
        with (
            interrupts.report_stop("nothing was published"),
            _print_warnings(),
            contextlib.redirect_stdout(sys.stderr),
        ):
            interrupts.allow()
            from recordmill.pipeline import launcher
            from recordmill.pipeline.specs import apply_variant_flags, resolve_spec

            resolved = resolve_spec(spec, inputs or (), settings or (), variables or ())
            result = launcher.build(
                apply_variant_flags(resolved, fitted_from, into_split, without or (), output),
                output,
                workers=workers,
                limit=limit,
                force=force,
                wait=not no_wait,
                progress=True,
                beam_args=context.args,
            )
    except Exception as error:
        if as_json:
            print(
                json.dumps(_json_result(None) | {"error": str(error), "exit_status": getattr(error, "exit_status", 1)})
            )
        raise
    with guard_output(f"the build succeeded ({result.status}: {result.path})"):
        if as_json:
            print(json.dumps(_json_result(result)))
        else:
            _print_summary(result, time.monotonic() - started)
    if result.status == "published" and result.manifest:
        _warn_about_result(result.manifest, result.path)


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


@contextlib.contextmanager
def _print_warnings() -> Iterator[None]:
    """Print the build's logged warnings in the command's own format, and keep them from other log handlers."""
    handler = _WarningHandler()
    LOGGER.addHandler(handler)
    LOGGER.propagate = False
    try:
        yield
    finally:
        LOGGER.propagate = True
        LOGGER.removeHandler(handler)


def _json_result(result: "BuildResult | None") -> dict[str, Any]:
    """Return the object that `--json` prints. `result` is None if the build failed."""
    manifest = result.manifest if result else None
    return {
        "status": result.status if result else "failed",
        **{key: getattr(result, key, None) for key in ("version", "path", "job")},
        "rows": manifest and manifest.rows.model_dump(),
        "records": manifest and manifest.records,
        "splits": manifest and {name: split.records for name, split in manifest.splits.items()},
        "parts": _count_parts(result) if result else None,
        "warnings": manifest and manifest.warnings,
        "error": None,
        "exit_status": 0,
    }


def _count_parts(result: "BuildResult") -> dict[str, int] | None:
    if result.manifest is None or result.manifest.parts is None:
        return None
    reused = sum(part.reused or result.status == "unchanged" for part in result.manifest.parts)
    return {"converted": len(result.manifest.parts) - reused, "reused": reused}


def _print_summary(result: "BuildResult", seconds: float) -> None:
    from recordmill.transforms.dataset.diff import describe_partitions

    if result.status == "unchanged":
        echo(f"The spec and its inputs are unchanged, so {result.path} is up to date. --force builds anyway.")
    elif result.status == "validated":
        echo("The job is valid. This was a dry run, so nothing was submitted.")
    elif result.manifest is None:
        echo(f"{f'Submitted {result.job}' if result.job else 'The job is handed over.'}\nIt will publish {result.path}")
    else:
        echo(f"Published {result.path} in {seconds:.1f} s" + (f"\n  job: {result.job}" if result.job else ""))
        _print_contents(result.manifest)
        if parts := _count_parts(result):
            echo(f"  parts: {parts['converted']:,} converted, {parts['reused']:,} reused")
            for line in describe_partitions(result.manifest):
                echo(f"    {line}")


def _print_contents(manifest: "Manifest") -> None:
    rows = manifest.rows
    echo(f"  rows: {rows.read:,} read, {rows.filtered:,} filtered, {rows.rejected:,} rejected")
    for name, split in manifest.splits.items():
        shards, size = len(split.shards), format_size(sum(shard.bytes for shard in split.shards))
        echo(f"  {name}: {split.records:,} records in {shards} shard{'s' * (shards != 1)}, {size}")
    for name, vocabulary in manifest.vocabularies.items():
        special = ", ".join(f"{role} {number}" for role, number in vocabulary.special.items())
        echo(f"  vocabulary {name}: {vocabulary.size:,} tokens" + (f" (special ids: {special})" if special else ""))


def _warn_about_result(manifest: "Manifest", folder: str) -> None:
    """Warn of rejected rows, empty shards, and features that no record has."""
    from recordmill.transforms.dataset.versions import read_statistics

    if manifest.rows.rejected:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in manifest.rejected.items())
        warn(f"rows were rejected ({reasons}); they are in {folder}/rejected")
    for name, split in manifest.splits.items():
        if split.records and (empty := sum(not shard.records for shard in split.shards)):
            warn(f"{empty} of the {len(split.shards)} shards of {name} are empty")
    splits = read_statistics(folder).splits.values()
    for name in manifest.all_features:
        if manifest.records and not any(split.features[name].count for split in splits):
            warn(f"the feature {name} is missing from every record")
