"""`recordmill verify`, `export`, `encode`, `decode` and `parser`."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from recordmill.pipeline.commands.console import say, warn
from recordmill.pipeline.commands.targets import Targets, record_files
from recordmill.schemas.errors import RecordmillError

if TYPE_CHECKING:
    from recordmill.loaders.tokenizer import FeatureIds

app = typer.Typer()

_Dataset = Annotated[str, typer.Argument(metavar="DIR", help="The dataset's folder.", show_default=False)]
_Version = Annotated[str | None, typer.Option(metavar="NAME", help="A version other than the current one.")]
_Feature = Annotated[str, typer.Option(metavar="NAME", help="A feature that holds ids.", show_default=False)]


@app.command()
def verify(dataset: Targets, version: _Version = None) -> None:
    """Check every CRC, count and checksum of a dataset, or every CRC of TFRecord files."""
    from recordmill.loaders.finding import find_version
    from recordmill.pipeline.commands.verifying import find_damage

    if paths := record_files(dataset, None, version):
        _verify_files(paths)
        return
    folder, manifest = find_version(dataset[0], version)
    if found := _report_damage(find_damage(folder, manifest)):
        raise RecordmillError(f"{folder} has {found} damaged file{'s' * (found != 1)}")
    shards = sum(len(split.shards) for split in manifest.splits.values())
    say(f"{folder} is intact: {manifest.records:,} records in {shards} shard{'s' * (shards != 1)}")


@app.command()
def export(
    dataset: Targets,
    output: Annotated[
        str,
        typer.Option(
            metavar="PATH", help="A .parquet or .npz file, or a folder for a file per split.", show_default=False
        ),
    ],
    kind: Annotated[
        Literal["parquet", "npz"] | None, typer.Option("--format", help="By default the suffix of PATH, else parquet.")
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Only this split.")] = None,
    features: Annotated[
        list[str] | None, typer.Option("--feature", metavar="NAME", help="Only this feature; may repeat.")
    ] = None,
    version: _Version = None,
) -> None:
    """Write the records of a dataset or of TFRecord files as Parquet or npz."""
    from recordmill.loaders import open_dataset
    from recordmill.pipeline.commands.exporting import export_files, export_splits

    if paths := record_files(dataset, split, version):
        written = export_files(paths, output, kind, features)
    else:
        written = export_splits(open_dataset(dataset[0], version), output, kind, split, features)
    for path, records in written:
        say(f"Wrote {records:,} records to {path}")


@app.command()
def encode(dataset: _Dataset, feature: _Feature, version: _Version = None) -> None:
    """Turn each line of text on stdin into a feature's ids."""
    from recordmill.pipeline.commands.id_lines import encode_lines

    encode_lines(_feature_ids(dataset, version, feature), sys.stdin.buffer, sys.stdout.buffer)


@app.command()
def decode(dataset: _Dataset, feature: _Feature, version: _Version = None) -> None:
    """Turn each line of ids on stdin back into text."""
    from recordmill.pipeline.commands.id_lines import decode_lines

    ids = _feature_ids(dataset, version, feature)
    decode_lines(ids.vocabulary, sys.stdin.buffer, sys.stdout.buffer, whole=ids.holds_several)


@app.command()
def parser(dataset: _Dataset, version: _Version = None) -> None:
    """Print a TensorFlow parse function that needs no recordmill."""
    from recordmill.loaders.finding import find_version
    from recordmill.loaders.tf_source import parser_source

    say(parser_source(find_version(dataset, version)[1]))


def _verify_files(paths: list[str]) -> None:
    from recordmill.pipeline.commands.verifying import RecordFile, find_damage_in_files

    files = [RecordFile(path) for path in paths]
    if found := _report_damage(find_damage_in_files(files)):
        raise RecordmillError(f"found {found} damaged file{'s' * (found != 1)} among {len(files):,}")
    for file in files:
        if file.others:
            warn(f"{file.path}: {file.others:,} of {file.records:,} records are neither Examples nor SequenceExamples")
        elif not file.records:
            warn(f"{file.path} has no records")
    subject = f"{paths[0]} is" if len(paths) == 1 else f"{len(paths):,} files are"
    say(f"{subject} intact: {sum(file.records for file in files):,} records")


def _report_damage(problems: Iterable[str]) -> int:
    """Print each problem as it is found, and return their number."""
    found = 0
    for problem in problems:
        warn(problem, "damage")
        found += 1
    return found


def _feature_ids(dataset: str, version: str | None, feature: str) -> "FeatureIds":
    from recordmill.loaders.finding import find_version
    from recordmill.loaders.tokenizer import FeatureIds

    return FeatureIds(*find_version(dataset, version), feature)
