"""The `tfrecord` format: the features and feature lists of Example and SequenceExample records.

A record stores one value and a list of one alike. So the spec, or else the first records, fix each column's type before
the build, and every batch is converted to it.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import InputError, SpecError
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import (
    BINARY,
    canonical,
    depth_of,
    leaf_type,
    list_array,
    mask_of,
    number_array,
    offsets_of,
    take,
    valid_of,
)
from recordmill.transforms.records.decode.batches import unpack_strings
from recordmill.transforms.records.decode.examples import ParsedRecords, StoredFeature
from recordmill.transforms.records.decode.frames import Frames, read_frames
from recordmill.transforms.rows.batch import position_of
from recordmill.transforms.rows.cells.convert import ARROW_TYPES, Converted, convert
from recordmill.transforms.rows.row_errors import row_errors_at
from recordmill.transforms.sources.formats.tables import type_families
from recordmill.transforms.sources.input_files import ByteRange, InputFile
from recordmill.transforms.sources.reader import Reader, Rows
from recordmill.transforms.storage.signatures import LFS_POINTER_BYTES
from recordmill.transforms.storage.streams import check_readable

_PEEK_BYTES = 1 << 20
_TYPE_NAMES = {kind: name for name, kind in ARROW_TYPES.items()}


class TfrecordReader(Reader):
    """The reader of `tfrecord`. One worker reads each file."""

    schemaless = True

    def read_range(self, byte_range: ByteRange) -> Iterator[Rows]:
        for frames in self._frames(byte_range.file, self.block_bytes):
            yield self._rows(frames, byte_range.file, peeking=False)

    def peek(self, file: InputFile) -> Rows | None:
        frames = next(self._frames(file, _PEEK_BYTES), None)
        return self._rows(frames, file, peeking=True) if frames else None

    def _frames(self, file: InputFile, block_bytes: int) -> Iterator[Frames]:
        if file.size <= LFS_POINTER_BYTES:
            check_readable(file.path)
        return read_frames(file.path, max_record_size=self.read_plan.limits.max_record_size, block_bytes=block_bytes)

    def _rows(self, frames: Frames, file: InputFile, *, peeking: bool) -> Rows:
        """Parse records into rows. While `peeking`, the records themselves decide which features are lists."""
        records, read_plan = ParsedRecords(frames.payloads), self.read_plan
        named = {name.casefold() for name in read_plan.names}
        columns, row_errors = {}, list(records.row_errors)
        for name in filter(self.wants, dict.fromkeys(name for name, _ in records.keys)):
            is_feature_list, used = (name, True) in records.keys, name.casefold() in named
            if is_feature_list and used and (name, False) in records.keys:
                raise InputError(f"{file.path}: {name!r} is both a feature and a feature list, so it names no column")
            stored = records.feature(name, is_feature_list=is_feature_list)
            cells, found = (
                self._decode_cells(name, stored) if name in self.options.decode else self._convert_cells(name, stored)
            )
            # An unused feature stays a list, so that its length cannot reject a row.
            if used and not self._is_list(name, stored, is_feature_list, peeking):
                cells, several = _single_values(cells, stored)
                found += several
            if name in self.options.lists:
                cells, not_text = convert(cells, "string")
                found += not_text
            columns[name], found = stored.by_record(cells, found)
            row_errors += [row_error.with_subject(name) for row_error in found]
        for name in filter(self.wants, sorted(read_plan.required - columns.keys())):
            columns[name] = pa.nulls(len(frames), None if name in self.options.lists else read_plan.seen[name])
        rows = np.arange(len(frames))
        originals = pa.StructArray.from_arrays([frames.payloads.to_array(BINARY)], ["record"])
        position = position_of(file.index, frames.first + 1) + rows
        present = {name: mask_of(columns[name].is_valid()) for name in read_plan.expected & columns.keys()}
        return Rows(
            columns,
            position,
            row_errors,
            originals,
            rows,
            present=present,
            type_families=type_families(columns, read_plan),
        )

    def _is_list(self, name: str, stored: StoredFeature, is_feature_list: bool, peeking: bool) -> bool:
        """Return whether a cell, which is a feature or one step of a feature list, is a list."""
        if name in self.options.repeated:
            return True
        added_levels = (name in self.options.decode) + (name in self.options.lists)
        depth = None if added_levels else self.read_plan.depths.get(name)
        if depth is not None and (depth > is_feature_list or not is_feature_list):
            return depth > is_feature_list
        if peeking:
            return bool(stored.counts.max(initial=0) > 1)
        return depth_of(self.read_plan.seen.get(name) or pa.null()) > is_feature_list + added_levels

    def _convert_cells(self, name: str, stored: StoredFeature) -> Converted:
        """Return a feature's cells in one type, and their row errors.

        Records may store different kinds. Numbers are then converted to the column's type, and so is text if the type
        is declared.
        """
        kinds, declared = stored.kinds(), self.read_plan.types.get(name)
        if not kinds or (declared and len(kinds) == 1):
            return stored.cells(next(iter(kinds), None)), []
        planned = declared or _TYPE_NAMES.get(leaf_type(self.read_plan.seen.get(name) or pa.null()))
        target = planned or ("float32" if set(kinds) == {"int64", "float32"} else kinds[0])
        if target == "timestamp" or name in self.options.lists:
            target = "bytes"  # These are parsed later, from text.
        if kinds == [target]:
            return stored.cells(target), []
        fitting = [kind for kind in kinds if declared or (kind == "bytes") == (target in ("bytes", "string"))]
        candidates = [stored.cells(kind) for kind in fitting] or [stored.cells(None)]
        converted = [convert(cells, target, self.options.decimal) for cells in candidates]
        row_errors, rows = [row_error for _, found in converted for row_error in found], np.arange(len(stored.counts))
        for kind in kinds:
            if kind in fitting:
                rows[stored.cells_of_kind(kind)] += fitting.index(kind) * len(rows)
            else:
                problem = f"found {kind} values where other records hold {target}; the source's `types` can settle it"
                row_errors += row_errors_at(stored.cells_of_kind(kind), Reason.WRONG_TYPE, problem)
        return take(pa.concat_arrays([cells for cells, _ in converted]), rows), row_errors

    def _decode_cells(self, name: str, stored: StoredFeature) -> Converted:
        """Decode a feature's byte strings into lists of numbers, as the source's `decode` says."""
        packing, strings = self.options.decode[name], stored.cells("bytes")
        if not packing.packed:
            raise SpecError("give `raw` or `quantize`", (*self.read_plan.at, "decode", name))
        (inner, numbers, row_errors), offsets = (
            unpack_strings(strings.values, packing.raw, packing.quantize),
            offsets_of(strings),
        )
        cells = list_array(offsets, list_array(inner, canonical(numbers)), valid_of(strings))
        return cells, stored.mismatches("bytes") + [row_error.for_lists(offsets) for row_error in row_errors]


def _single_values(cells: pa.Array, stored: StoredFeature) -> Converted:
    """Return the one item of each list, and row errors for longer lists. An empty list is a missing value."""
    offsets, items = offsets_of(cells), cells.values
    one = np.diff(offsets) == 1
    row_errors = row_errors_at(
        np.flatnonzero(stored.counts > 1),
        Reason.WRONG_SHAPE,
        lambda at: f"found {stored.counts[at]} values instead of one; for a list, name it in the source's `repeated`",
    )
    return (items if one.all() and len(items) == len(one) else items.take(number_array(offsets[:-1], one))), row_errors
