"""`recordmill head`, `stats` and `files`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from recordmill.pipeline.commands.console import one_line, say, say_json, say_table, warn
from recordmill.pipeline.commands.targets import Targets, record_files
from recordmill.pipeline.commands.transcripts import say_transcript
from recordmill.schemas.errors import InputError, SpecError, unknown

if TYPE_CHECKING:
    from recordmill.schemas.manifest import FeatureInfo, Manifest
    from recordmill.schemas.statistics import SplitStatistics
    from recordmill.transforms.records.decode.frames import Frames
    from recordmill.transforms.records.display import Record, Tokens
    from recordmill.transforms.report.tables import Table
    from recordmill.transforms.text.transcripts import Transcript

app = typer.Typer()

CountOption = Annotated[int, typer.Option("-n", "--records", min=0, metavar="N", help="How many records to show.")]
_Dataset = Annotated[str, typer.Argument(metavar="DIR", help="The dataset's folder.", show_default=False)]
_Split = Annotated[str | None, typer.Option(metavar="NAME", help="Only this split.")]
_Version = Annotated[str | None, typer.Option(metavar="NAME", help="A version other than the current one.")]
_TEXT_WIDTH, _NUMBERS_WIDTH = 2000, 200
"""About how many characters are shown of one value."""
_BLOCK_BYTES = 64 << 10


@app.command()
def head(
    target: Targets,
    count: CountOption = 5,
    split: _Split = None,
    version: _Version = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object a line, with full values.")] = False,
) -> None:
    """Show the first records of a dataset or of TFRecord files."""
    from recordmill.transforms.accounting.rejects import plain
    from recordmill.transforms.records.display import listed, stored_tokens
    from recordmill.transforms.storage import storage

    tokens: dict[str, Tokens] = {}
    if paths := record_files(target, split, version):
        records = _records_of_files(paths)
    else:
        folder, manifest, splits = _open(target[0], version, split)
        features, vocabularies = manifest.all_features, manifest.vocabularies
        stored = {name: stored_tokens(storage.join(folder, info.path)) for name, info in vocabularies.items()}
        tokens = {name: stored[info.vocabulary] for name, info in features.items() if info.vocabulary}
        records = _records_of_splits(folder, manifest, splits)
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
    dataset: Targets,
    split: _Split = None,
    version: _Version = None,
    as_json: Annotated[bool, typer.Option("--json", help="All the figures, as in statistics.json.")] = False,
) -> None:
    """Show the statistics of a dataset or of TFRecord files as tables."""
    from recordmill.transforms.dataset.lending import read_fitted
    from recordmill.transforms.dataset.versions import read_statistics
    from recordmill.transforms.report import tables

    if paths := record_files(dataset, split, version):
        _file_stats(paths, as_json)
        return
    folder, manifest, splits = _open(dataset[0], version, split)
    statistics = {name: part for name, part in read_statistics(folder).splits.items() if name in splits}
    if as_json:
        figures = {"splits": {name: part.model_dump(mode="json") for name, part in statistics.items()}}
        fitted = [each.model_dump(mode="json") for each in read_fitted(folder).steps]
        say_json({**figures, "fitted": fitted} if fitted else figures)
        return
    say(f"{manifest.name}, version {manifest.version}")
    _say_tables(tables.overview(manifest, statistics, folder), statistics.values())


@app.command()
def files(dataset: _Dataset, split: _Split = None, version: _Version = None) -> None:
    """List a dataset's shards, one full path a line."""
    for paths in _open(dataset, version, split)[2].values():
        for path in paths:
            say(path)


def say_record(
    title: str, record: "Record", tokens: Mapping[str, "Tokens"], transcripts: Sequence["Transcript"] = ()
) -> None:
    from recordmill.transforms.records.display import brief, is_textual

    say(one_line(title))
    wide = {name for name, value in record.items() if name in tokens or is_textual(value)}
    wide -= {transcript.feature for transcript in transcripts}
    widths = dict.fromkeys(record, _NUMBERS_WIDTH) | dict.fromkeys(wide, _TEXT_WIDTH)
    say_table([(name, brief(value, widths[name], tokens.get(name))) for name, value in record.items()])
    for transcript in transcripts:
        say_transcript(transcript)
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


def _file_stats(paths: list[str], as_json: bool) -> None:
    from recordmill.loaders.foreign import ForeignFiles
    from recordmill.pipeline.commands.file_statistics import file_statistics
    from recordmill.transforms.report import tables

    found = ForeignFiles(paths)
    for warning in found.warnings:
        warn(warning)
    statistics = file_statistics(found)
    if as_json:
        schema = found.manifest.model_dump(mode="json", include={"features", "feature_lists"})
        say_json({"files": found.records, **schema, "splits": {"all": statistics.model_dump(mode="json")}})
        return
    say(f"{len(found):,} records in {paths[0] if len(paths) == 1 else f'{len(paths):,} files'}")
    if found.names:
        _say_tables([tables.features("Features", found.manifest, statistics)], [statistics])


def _say_tables(shown: Iterable["Table"], statistics: Iterable["SplitStatistics"]) -> None:
    from recordmill.transforms.report import tables

    for table in shown:
        say(f"\n{table.title}")
        say_table([table.header, *table.rows], numbers=table.numbers)
    if any(map(tables.has_estimates, statistics)):
        say(f"\n{tables.ESTIMATE} marks an approximate figure.")


def _records_of_files(paths: list[str]) -> Iterator[tuple[str, "Record"]]:
    """Each record with a numbered title."""
    from recordmill.loaders.foreign import file_frames

    for path in paths:
        title = "record" if len(paths) == 1 else f"{path}, record"
        for number, record in enumerate(_parsed(path, file_frames(path, _BLOCK_BYTES), None), 1):
            yield f"{title} {number}", record


def _records_of_splits(folder: str, manifest: "Manifest", splits: Iterable[str]) -> Iterator[tuple[str, "Record"]]:
    """Each record with a numbered title."""
    from recordmill.transforms.records.containers.registry import container_of
    from recordmill.transforms.records.decode.identity import CHECKED_WHOLE, check_shard
    from recordmill.transforms.storage import storage

    for split in splits:
        number = 0
        for shard in manifest.splits[split].shards:
            if not storage.is_remote(folder) and shard.bytes <= CHECKED_WHOLE:
                check_shard(folder, shard, whole=True)  # Reading stops early, and so may not reach the checksum.
            frames = container_of(manifest).read(folder, shard, block_bytes=_BLOCK_BYTES)
            for record in _parsed(storage.join(folder, shard.path), frames, manifest.all_features):
                number += 1
                yield f"{split}, record {number}", record


def _parsed(path: str, batches: Iterable["Frames"], features: "Mapping[str, FeatureInfo] | None") -> Iterator["Record"]:
    from recordmill.transforms.records.display import parse_record

    for frames in batches:
        for at in range(len(frames)):
            try:
                yield parse_record(frames.payloads.item(at), features)
            except ValueError as error:
                raise InputError(f"{path}: {frames.place(at)}: {error}") from None
