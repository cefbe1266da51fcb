"""Reading record files that have no manifest. A pre-scan of all the records infers their schema."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from recordmill.loaders.options import check_names
from recordmill.schemas.errors import InputError
from recordmill.schemas.manifest import FeatureInfo, Manifest
from recordmill.transforms.kernels.arrays import STRING, list_array, number_array, offsets_of
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.records.containers import array_record
from recordmill.transforms.records.decode.batches import validity_mask
from recordmill.transforms.records.decode.examples import ParsedRecords, StoredFeature
from recordmill.transforms.records.decode.frames import BLOCK_BYTES, Frames, read_frames

MAX_FEATURES = 10_000
_LARGEST_RECORD = 2**31
"""No protobuf message is larger."""


def file_frames(path: str, block_bytes: int = BLOCK_BYTES) -> Iterator[Frames]:
    """Yield the records of a TFRecord or ArrayRecord file. The format is detected from the content."""
    if array_record.has_signature(path):
        return array_record.read_file(path, block_bytes)
    return read_frames(path, max_record_size=_LARGEST_RECORD, block_bytes=block_bytes)


@dataclass
class _FeatureScan:
    """What the pre-scan has seen of one feature or feature list. Lengths are per record, or per step of a list."""

    kinds: dict[str, None] = field(default_factory=dict)
    """The kinds (int64, float32 or bytes) seen with values, in order of first appearance."""
    empty_kind: str | None = None
    """The kind of the first list without values. It is used if no record has any."""
    records: int = 0
    """The number of records that have the feature."""
    shortest: int = _LARGEST_RECORD
    longest: int = 0
    is_text: bool = True

    def add(self, stored: StoredFeature, *, is_feature_list: bool) -> None:
        kinds, has_kind = stored.kinds(), stored.has_kind()
        if stored.counts.any():
            self.kinds |= dict.fromkeys(kinds)
        else:
            self.empty_kind = self.empty_kind or next(iter(kinds), None)
        self.records += stored.records()
        counts = stored.counts if is_feature_list else stored.counts[has_kind]
        self.shortest = int(counts.min(initial=self.shortest))
        self.longest = int(counts.max(initial=self.longest))
        if self.is_text and "bytes" in kinds:
            # Packed numbers can pass for UTF-8, but seldom without a NUL.
            values = Spans.of(stored.cells("bytes").values)
            self.is_text = bool(values.data.all()) and not len(values.not_utf8())

    def info(self, kind: str, records: int, *, is_feature_list: bool) -> FeatureInfo:
        """Return the schema of the column for one `kind`. `records` is the total in all files."""
        mixed = len(self.kinds) > 1
        regular = self.shortest == self.longest and not (mixed and is_feature_list)
        if self.longest == 1 and (regular or not is_feature_list):
            shape = []
        else:
            shape = [self.longest] if regular and self.longest else [-1]
        lacking = not is_feature_list and (mixed or (not shape and self.shortest == 0))
        value_type = "string" if kind == "bytes" and self.is_text else kind
        return FeatureInfo(type=value_type, shape=shape, optional=self.records < records or lacking)


class RecordFiles:
    """TFRecord or ArrayRecord files from any writer, with an inferred schema.

    If a feature's kind differs between records, each kind gets its own column, so no value is converted or lost.

    Args:
        paths: The files, which the constructor reads once in full.
        features: The columns that `batches` returns. The default is all.
    """

    def __init__(self, paths: Sequence[str], features: Sequence[str] | None = None) -> None:
        self.records: dict[str, int] = dict.fromkeys(paths, 0)
        """The number of records in each file."""
        self.warnings: list[str] = []
        self._stored_names: dict[str, str] = {}
        sections = self._columns(self._prescan())
        self.manifest = Manifest.model_construct(features=sections[False], feature_lists=sections[True])  # type: ignore[call-arg]
        """A partial manifest, with only the features and feature lists."""
        self.names = list(dict.fromkeys(self.manifest.all_features if features is None else features))
        check_names("feature", self.names, self.manifest.all_features)

    def __len__(self) -> int:
        return sum(self.records.values())

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the records in the same form as `Dataset.arrow_batches`."""
        for path, expected in self.records.items():
            count = 0
            for records in _parse_file(path):
                count += len(records)
                yield pa.RecordBatch.from_arrays([self._column(records, name) for name in self.names], self.names)
            if count != expected:
                raise InputError(f"{path} changed while it was read")

    def _prescan(self) -> dict[tuple[str, bool], _FeatureScan]:
        """Count the records, and summarize each feature by its name and whether it is a feature list."""
        seen: dict[tuple[str, bool], _FeatureScan] = {}
        for path in self.records:
            for records in _parse_file(path):
                self.records[path] += len(records)
                if len(seen.keys() | records.keys.keys()) > MAX_FEATURES:
                    raise InputError(f"{path}: the records have more than {MAX_FEATURES:,} different features")
                for name, is_feature_list in records.keys:
                    stored = records.feature(name, is_feature_list=is_feature_list)
                    seen.setdefault((name, is_feature_list), _FeatureScan()).add(
                        stored, is_feature_list=is_feature_list
                    )
        return seen

    def _columns(self, seen: dict[tuple[str, bool], _FeatureScan]) -> dict[bool, dict[str, FeatureInfo]]:
        """Return the features (under False) and feature lists (under True), sorted, since writers use any order."""
        sections: dict[bool, dict[str, FeatureInfo]] = {False: {}, True: {}}
        for (name, is_feature_list), found in sorted(seen.items()):
            title = f"{name} (feature list)" if is_feature_list and (name, False) in seen else name
            kinds = list(found.kinds) or [found.empty_kind or "bytes"]
            if len(kinds) > 1:
                self.warnings.append(f"{title!r} holds {' and '.join(kinds)} values, so each kind has its own column")
            for kind in kinds:
                column = f"{title} ({kind})" if len(kinds) > 1 else title
                if column in self._stored_names:
                    raise InputError(f"{column!r} would name two features; read the files as a spec's source instead")
                self._stored_names[column] = name
                sections[is_feature_list][column] = found.info(kind, len(self), is_feature_list=is_feature_list)
        return sections

    def _column(self, records: ParsedRecords, name: str) -> pa.Array:
        is_feature_list = name in self.manifest.feature_lists
        info = (self.manifest.feature_lists if is_feature_list else self.manifest.features)[name]
        stored = records.feature(self._stored_names[name], is_feature_list=is_feature_list)
        cells = stored.cells("bytes" if info.type == "string" else info.type)
        offsets, items = offsets_of(cells), cells.values.view(STRING) if info.type == "string" else cells.values
        if info.shape:
            cells = list_array(offsets, items, None if is_feature_list else validity_mask(cells))
        elif len(items) == len(cells):
            cells = items
        else:
            cells = items.take(number_array(offsets[:-1], np.diff(offsets) > 0))
        return stored.by_record(cells, [])[0]


def _parse_file(path: str) -> Iterator[ParsedRecords]:
    for frames in file_frames(path):
        records = ParsedRecords(frames.payloads)
        for row_error in records.row_errors:
            raise InputError(
                f"{path}: {frames.describe_position(row_error.rows[0])}: {row_error.describe(row_error.rows[0])}"
            )
        yield records
