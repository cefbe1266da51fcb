"""`recordmill build`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from recordmill.pipeline.commands.console import say, warn
from recordmill.schemas.base import format_size

if TYPE_CHECKING:
    from recordmill.pipeline.building import BuildResult

app = typer.Typer()

SpecArgument = Annotated[str, typer.Argument(metavar="SPEC", help="The YAML spec.", show_default=False)]
InputOption = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="GLOB", help="Replace source.path. Relative to the working folder; may repeat."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Replace a key of the spec, as in output.shuffle=true; may repeat."
    ),
]


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def build(
    context: typer.Context,
    spec: SpecArgument,
    output: Annotated[str, typer.Option(metavar="DIR", help="The dataset's folder.", show_default=False)],
    inputs: InputOption = None,
    settings: SetOption = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Local workers. By default one for each core.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Read only the first N source rows.")] = None,
) -> None:
    """Build a new version of a dataset from a spec. Other flags go to Beam."""
    from recordmill.pipeline import building
    from recordmill.pipeline.specs import resolve_spec

    started = time.monotonic()
    resolved = resolve_spec(spec, inputs or (), settings or ())
    result = building.build(resolved, output, workers=workers, limit=limit, progress=True, beam_args=context.args)
    _summarise(result, time.monotonic() - started)


def _summarise(result: "BuildResult", seconds: float) -> None:
    from recordmill.transforms.versions import read_statistics

    manifest, rows = result.manifest, result.manifest.rows
    say(f"Published {result.path} in {seconds:.1f} s")
    say(f"  rows: {rows.read:,} read, {rows.filtered:,} filtered, {rows.rejected:,} rejected")
    for name, split in manifest.splits.items():
        shards, size = len(split.shards), format_size(sum(shard.bytes for shard in split.shards))
        say(f"  {name}: {split.records:,} records in {shards} shard{'s' * (shards != 1)}, {size}")
    for name, vocabulary in manifest.vocabularies.items():
        say(f"  vocabulary {name}: {vocabulary.size:,} tokens")
    if rows.rejected:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in manifest.rejected.items())
        warn(f"rows were rejected ({reasons}); they are in {result.path}/rejected")
    for name, split in manifest.splits.items():
        if not split.records:
            warn(f"the split {name} is empty")
        elif empty := sum(not shard.records for shard in split.shards):
            warn(f"{empty} of the {len(split.shards)} shards of {name} are empty")
    splits = read_statistics(result.path).splits.values()
    for name in manifest.all_features:
        if manifest.records and not any(split.features[name].count for split in splits):
            warn(f"the feature {name} is missing from every record")
