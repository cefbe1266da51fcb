"""`recordmill head`, `stats` and `files`."""

import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from recordmill.pipeline.commands.console import one_line, say, say_json, say_table, warn
from recordmill.schemas.errors import InputError, SpecError, unknown

if TYPE_CHECKING:
    from recordmill.schemas.manifest import FeatureInfo, Manifest
    from recordmill.transforms.tfrecord.display import Record, Tokens

app = typer.Typer()

CountOption = Annotated[int, typer.Option("-n", "--records", min=0, metavar="N", help="How many records to show.")]
_Dataset = Annotated[str, typer.Argument(metavar="DIR", help="The dataset's folder.", show_default=False)]
_Split = Annotated[str | None, typer.Option(metavar="NAME", help="Only this split.")]
_Version = Annotated[str | None, typer.Option(metavar="NAME", help="A version other than the current one.")]
_TEXT_WIDTH, _NUMBERS_WIDTH = 2000, 200
"""About how many characters are shown of one value."""


@app.command()
def head(
    target: Annotated[
        str, typer.Argument(metavar="DATASET_OR_FILE", help="A dataset or any TFRecord file.", show_default=False)
    ],
    count: CountOption = 5,
    split: _Split = None,
    version: _Version = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object a line, with full values.")] = False,
) -> None:
    """Show the first records of a dataset or a TFRecord file."""
    from recordmill.transforms.accounting.rejects import plain
    from recordmill.transforms.storage import storage
    from recordmill.transforms.tfrecord.display import listed, stored_tokens

    path = storage.resolve(os.getcwd(), target)
    tokens: dict[str, Tokens] = {}
    if storage.info(path):
        if split or version:
            raise SpecError(f"--split and --version go with a dataset's folder, but {target} is a file")
        records = _records([path], None, "record")
    else:
        folder, manifest, splits = _open(target, version, split)
        features, vocabularies = manifest.all_features, manifest.vocabularies
        stored = {name: stored_tokens(storage.join(folder, info.path)) for name, info in vocabularies.items()}
        tokens = {name: stored[info.vocabulary] for name, info in features.items() if info.vocabulary}
        records = (r for name, paths in splits.items() for r in _records(paths, features, f"{name}, record"))
    shown = 0
    for title, record in islice(records, count):
        shown += 1
        if as_json:
            say_json({name: plain(listed(value)) for name, value in record.items()})
        else:
            say_record(title, record, tokens)
    if count and not shown:
        warn("there are no records")


@app.command()
def stats(
    dataset: _Dataset,
    split: _Split = None,
    version: _Version = None,
    as_json: Annotated[bool, typer.Option("--json", help="All the figures, as in statistics.json.")] = False,
) -> None:
    """Show a dataset's statistics as tables."""
    from recordmill.transforms.dataset.lending import read_fitted
    from recordmill.transforms.dataset.versions import read_statistics
    from recordmill.transforms.report import tables

    folder, manifest, splits = _open(dataset, version, split)
    statistics = {name: part for name, part in read_statistics(folder).splits.items() if name in splits}
    if as_json:
        figures = {"splits": {name: part.model_dump(mode="json") for name, part in statistics.items()}}
        fitted = [each.model_dump(mode="json") for each in read_fitted(folder).steps]
        say_json({**figures, "fitted": fitted} if fitted else figures)
        return
    say(f"{manifest.name}, version {manifest.version}")
    for table in tables.overview(manifest, statistics, folder):
        say(f"\n{table.title}")
        say_table([table.header, *table.rows], numbers=table.numbers)
    if any(map(tables.has_estimates, statistics.values())):
        say(f"\n{tables.ESTIMATE} marks an approximate figure.")


@app.command()
def files(dataset: _Dataset, split: _Split = None, version: _Version = None) -> None:
    """List a dataset's shards, one full path a line."""
    for paths in _open(dataset, version, split)[2].values():
        for path in paths:
            say(path)


def say_record(title: str, record: "Record", tokens: Mapping[str, "Tokens"]) -> None:
    from recordmill.transforms.tfrecord.display import brief, is_textual

    say(one_line(title))
    say_table(
        [
            (
                name,
                brief(value, _TEXT_WIDTH if name in tokens or is_textual(value) else _NUMBERS_WIDTH, tokens.get(name)),
            )
            for name, value in record.items()
        ]
    )
    say()


def _open(path: str, version: str | None, split: str | None) -> tuple[str, "Manifest", dict[str, list[str]]]:
    """A version's folder and manifest, and the shards of the splits that are asked for."""
    from recordmill.loaders.finding import find_version
    from recordmill.transforms.storage import storage

    folder, manifest = find_version(path, version)
    if split is not None and split not in manifest.splits:
        raise SpecError(unknown("split", split, manifest.splits))
    chosen = {name: info for name, info in manifest.splits.items() if split in (None, name)}
    return (
        folder,
        manifest,
        {name: [storage.join(folder, s.path) for s in info.shards] for name, info in chosen.items()},
    )


def _records(
    paths: list[str], features: "Mapping[str, FeatureInfo] | None", title: str
) -> Iterator[tuple[str, "Record"]]:
    """Each record with a numbered title."""
    from recordmill.transforms.tfrecord.decode.frames import read_frames
    from recordmill.transforms.tfrecord.display import parse_record

    number = 0
    for path in paths:
        for frames in read_frames(path, max_record_size=2**31, block_bytes=64 << 10):
            for at in range(len(frames)):
                try:
                    record = parse_record(frames.payloads.item(at), features)
                except ValueError as error:
                    raise InputError(f"{path}: {frames.place(at)}: {error}") from None
                number += 1
                yield f"{title} {number}", record
