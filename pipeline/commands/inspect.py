"""`recordmill head`, `stats` and `files`."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from recordmill.pipeline.commands.console import echo, print_json, print_record, print_table, warn
from recordmill.pipeline.commands.options import (
    CountOption,
    DatasetArgument,
    SplitOption,
    TargetsArgument,
    VersionOption,
    record_files,
)
from recordmill.schemas.errors import InputError, SpecError, unknown

if TYPE_CHECKING:
    from recordmill.loaders.record_files import RecordFiles
    from recordmill.schemas.manifest import FeatureInfo, Manifest
    from recordmill.schemas.statistics import SplitStatistics
    from recordmill.transforms.records.decode.frames import Frames
    from recordmill.transforms.records.decode.single import Record
    from recordmill.transforms.records.formatting import TokenLookup
    from recordmill.transforms.report.tables import Table

app = typer.Typer()

_BLOCK_BYTES = 64 << 10


@app.command()
def head(
    target: TargetsArgument,
    count: CountOption = 5,
    split: SplitOption = None,
    version: VersionOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object a line, with full values.")] = False,
) -> None:
    """Show the first records of a dataset or of TFRecord files."""
    from recordmill.transforms.accounting.rejects import to_jsonable
    from recordmill.transforms.records.formatting import load_token_lookup, to_python
    from recordmill.transforms.storage import storage

    tokens: dict[str, TokenLookup] = {}
    if paths := record_files(target, split, version):
        records = _records_of_files(paths)
    else:
        folder, manifest, splits = _open_dataset(target[0], version, split)
        features, vocabularies = manifest.all_features, manifest.vocabularies
        stored = {name: load_token_lookup(storage.join(folder, info.path)) for name, info in vocabularies.items()}
        tokens = {name: stored[info.vocabulary] for name, info in features.items() if info.vocabulary}
        records = _records_of_splits(folder, manifest, splits)
    shown = 0
    for title, record in islice(records, count):
        shown += 1
        if as_json:
            print_json({name: to_jsonable(to_python(value)) for name, value in record.items()})
        else:
            print_record(title, record, tokens)
    if count and not shown:
        warn("there are no records")


@app.command()
def stats(
    dataset: TargetsArgument,
    split: SplitOption = None,
    version: VersionOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="All the figures, as in statistics.json.")] = False,
) -> None:
    """Show the statistics of a dataset or of TFRecord files as tables."""
    from recordmill.transforms.dataset.fitted_version import read_fitted
    from recordmill.transforms.dataset.versions import read_statistics
    from recordmill.transforms.report import tables

    if paths := record_files(dataset, split, version):
        _print_file_statistics(paths, as_json)
        return
    folder, manifest, splits = _open_dataset(dataset[0], version, split)
    statistics = {name: each for name, each in read_statistics(folder).splits.items() if name in splits}
    if as_json:
        figures = {"splits": {name: each.model_dump(mode="json") for name, each in statistics.items()}}
        fitted = [each.model_dump(mode="json") for each in read_fitted(folder).steps]
        print_json({**figures, "fitted": fitted} if fitted else figures)
        return
    echo(f"{manifest.name}, version {manifest.version}")
    _print_tables(tables.overview(manifest, statistics, folder), statistics.values())


@app.command()
def files(dataset: DatasetArgument, split: SplitOption = None, version: VersionOption = None) -> None:
    """List a dataset's shards, one full path a line."""
    for paths in _open_dataset(dataset, version, split)[2].values():
        for path in paths:
            echo(path)


def _open_dataset(path: str, version: str | None, split: str | None) -> tuple[str, "Manifest", dict[str, list[str]]]:
    """Return a version's folder, its manifest, and the shard paths of `split` or of every split."""
    from recordmill.transforms.dataset.versions import find_version
    from recordmill.transforms.storage import storage

    folder, manifest = find_version(path, version)
    if split is not None and split not in manifest.splits:
        raise SpecError(unknown("split", split, manifest.splits))
    chosen = {name: info for name, info in manifest.splits.items() if split in (None, name)}
    shards = {name: [storage.join(folder, shard.path) for shard in info.shards] for name, info in chosen.items()}
    return folder, manifest, shards


def _print_file_statistics(paths: list[str], as_json: bool) -> None:
    from recordmill.loaders.record_files import RecordFiles
    from recordmill.transforms.report import tables

    found = RecordFiles(paths)
    for warning in found.warnings:
        warn(warning)
    statistics = _compute_statistics(found)
    if as_json:
        schema = found.manifest.model_dump(mode="json", include={"features", "feature_lists"})
        print_json({"files": found.records, **schema, "splits": {"all": statistics.model_dump(mode="json")}})
        return
    echo(f"{len(found):,} records in {paths[0] if len(paths) == 1 else f'{len(paths):,} files'}")
    if found.names:
        _print_tables([tables.features("Features", found.manifest, statistics)], [statistics])


def _compute_statistics(files: "RecordFiles") -> "SplitStatistics":
    """Compute the statistics of any TFRecord files, with the summaries that a build uses."""
    from recordmill.schemas.features import Feature
    from recordmill.schemas.statistics import SplitStatistics
    from recordmill.transforms.records.encode.features import to_values
    from recordmill.transforms.stats.collector import FeatureSummary, sketch_capacity

    infos, is_feature_list = files.manifest.all_features, files.manifest.feature_lists
    features = {name: Feature(type=info.type, shape=info.shape) for name, info in infos.items()}
    capacity = sketch_capacity(len(features))
    summaries = {
        name: FeatureSummary(feature, name in is_feature_list, capacity, lists_categories=False)
        for name, feature in features.items()
    }
    for number, batch in enumerate(files.batches()):
        for name, column in zip(files.names, batch.columns, strict=True):
            values = to_values(name, column, features[name], is_feature_list=name in is_feature_list)
            summaries[name].add(values, len(batch), defaulted=0, seed=number)
    described = {name: summary.describe() for name, summary in summaries.items()}
    return SplitStatistics(records=len(files), source_rows=len(files), features=described)


def _print_tables(shown: Iterable["Table"], statistics: Iterable["SplitStatistics"]) -> None:
    from recordmill.transforms.report import tables

    for table in shown:
        echo(f"\n{table.title}")
        print_table([table.header, *table.rows], numbers=table.numbers)
    if any(map(tables.has_estimates, statistics)):
        echo(f"\n{tables.ESTIMATE} marks an approximate figure.")


def _records_of_files(paths: list[str]) -> Iterator[tuple[str, "Record"]]:
    """Yield each record of some TFRecord files, with a numbered title."""
    from recordmill.loaders.record_files import file_frames

    for path in paths:
        title = "record" if len(paths) == 1 else f"{path}, record"
        for number, record in enumerate(_parse_records(path, file_frames(path, _BLOCK_BYTES), None), 1):
            yield f"{title} {number}", record


def _records_of_splits(folder: str, manifest: "Manifest", splits: Iterable[str]) -> Iterator[tuple[str, "Record"]]:
    """Yield each record of some splits, with a numbered title."""
    from recordmill.transforms.records.containers.registry import container_of
    from recordmill.transforms.records.decode.shard_checks import MAX_FULL_CHECK_BYTES, check_shard
    from recordmill.transforms.storage import storage

    for split in splits:
        number = 0
        for shard in manifest.splits[split].shards:
            if not storage.is_remote(folder) and shard.bytes <= MAX_FULL_CHECK_BYTES:
                check_shard(folder, shard, whole=True)  # Reading stops early, and so may not reach the checksum.
            frames = container_of(manifest).read(folder, shard, block_bytes=_BLOCK_BYTES)
            for record in _parse_records(storage.join(folder, shard.path), frames, manifest.all_features):
                number += 1
                yield f"{split}, record {number}", record


def _parse_records(
    path: str, batches: Iterable["Frames"], features: "Mapping[str, FeatureInfo] | None"
) -> Iterator["Record"]:
    from recordmill.transforms.records.decode.single import parse_record

    for frames in batches:
        for at in range(len(frames)):
            try:
                yield parse_record(frames.payloads.item(at), features)
            except ValueError as error:
                raise InputError(f"{path}: {frames.describe_position(at)}: {error}") from None
