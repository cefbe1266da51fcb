"""This step gives each row its split. The planner puts it where the key or the column is ready."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import excerpt
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.schemas.splits import Splits
from recordmill.schemas.vocabularies import VocabularyOptions
from recordmill.transforms.kernels.arrays import STRING, Indices, is_list, items_of, leaf_type, list_array, valid_of
from recordmill.transforms.kernels.hashing import combine, hash_keys, hash_named, hash_values
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.read.fields import FieldPath
from recordmill.transforms.read.reader import FILE_COLUMN
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import convert
from recordmill.transforms.rows.faults import faults_at
from recordmill.transforms.rows.fingerprints import fingerprints, uniform
from recordmill.transforms.rows.notes import as_read_note, column_as_read
from recordmill.transforms.rows.shared import unshare
from recordmill.transforms.rows.uuids import with_uuid_bytes
from recordmill.transforms.steps.lineage import KnownColumns
from recordmill.transforms.steps.step import Context, Step
from recordmill.transforms.text.ids import as_texts

_SALT = 0x73706C697473
"""Keeps splits independent of the other uses of the seed."""


@dataclass(frozen=True)
class KeyPart:
    """A key part is one column of a split key, with the way in which its values are hashed."""

    column: str
    normalized_by: VocabularyOptions | None = None
    """The values are first prepared as this vocabulary would prepare them, so that equal ids have equal splits."""
    tokens_of: str | None = None
    """The values are ids, and stand for their tokens in this vocabulary's artifact."""
    as_read: str | None = None
    """The values are those of this column of a source. If that has a type, its note is hashed instead."""
    is_compared: bool = False
    """A step compares the column's typed values, so equal ones must share a split however they were spelled."""


def placeless_columns(spec: Spec) -> set[str]:
    """Return the columns that a split by row ignores, because they depend on where the input lies."""
    return {FILE_COLUMN, "path"} if spec.source and spec.source.format == "files" else {FILE_COLUMN}


class AssignSplits(Step):
    """Divides rows by a hash of the key or, without one, of all the source's columns; or by `splits.column`."""

    assigns_splits = True
    uuids: frozenset[FieldPath] = frozenset()
    """The columns and fields that hold UUIDs, which are hashed by their bytes however a file stores them."""

    def __init__(self, options: Splits, parts: Sequence[KeyPart], spec: Spec) -> None:
        super().__init__(options, ("splits",), spec)
        self.parts, self._seed, self._decimal = tuple(parts), spec.seed, spec.decimal
        self._ignored = placeless_columns(spec)
        option = "column" if options.column else "key"
        self.reads = tuple(ColumnUse.column(part.column, "splits", option) for part in parts)
        self.reads_whole_row = not parts
        self.artifacts = tuple(part.tokens_of for part in parts if part.tokens_of)
        self.reports_misses = True  # The ids that it meets keep their tokens.

    def traced(self, columns: KnownColumns) -> Self:
        return super().traced(columns).replaced(_ignored=self._ignored | columns.from_places)

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        if self.options.column is None:
            draws = uniform(self._seed, self.key_hashes(batch, context))
            split = np.searchsorted(upper_shares(self.options)[:-1], draws, side="right")
            yield replace(without_key_notes(batch), split=split).select(self.keep)
            return
        values, faults = convert(batch.column(self.options.column), "string")
        split = pc.index_in(values, pa.array(self.options.names, STRING)).fill_null(-1).to_numpy().astype(np.int64)
        names = ", ".join(self.options.names)
        faults += faults_at(
            np.flatnonzero(split < 0),
            Reason.UNKNOWN_SPLIT,
            lambda row: f"{self.options.column}: {excerpt(values[row].as_py())} is not among `splits.names`: {names}",
        )
        yield context.counter.reject(self.stage, replace(batch, split=split), faults)

    def key_hashes(self, batch: Batch, context: Context) -> Indices:
        if self.parts:
            return hash_keys(_SALT, (self._fingerprints(part, batch, context) for part in self.parts))
        parts = [KeyPart(name, as_read=name) for name in batch.columns if name not in self._ignored]
        return hash_named({part.column: self._fingerprints(part, batch, context) for part in parts}, len(batch))

    def _fingerprints(self, part: KeyPart, batch: Batch, context: Context) -> pa.Array:
        column = batch.column(part.column)
        if part.tokens_of:
            column = _tokens(column, context.artifacts[part.tokens_of].tokens)
        elif part.normalized_by:
            column = _normalized(column, part.normalized_by)
        elif part.is_compared and _has_many_spellings(column):
            # A float32's shortest digits are those of its text, unless that had more than the type can hold.
            column = _as_digits(column) if column.type == pa.float32() else column
        elif part.as_read and as_read_note(part.as_read) in batch.notes:
            as_read = unshare(batch.notes[as_read_note(part.as_read)])
            if self.parts and _has_many_spellings(column) and _is_spelled_variously(column, as_read):
                context.counter.counts.warnings.add(
                    f"equal values of {part.column!r} are spelled in several ways, and a split key is hashed as it is "
                    "spelled, so they can be in several splits; derive a copy that is computed, such as `epoch(x)` or "
                    "`x + 0`, and name that one as `splits.key`"
                )
            return as_read
        return fingerprints(with_uuid_bytes(column, (part.as_read or part.column,), self.uuids), self._decimal)


def upper_shares(options: Splits) -> np.ndarray:
    """Return where each split ends, between 0 and 1."""
    shares = np.cumsum(list((options.fractions or {}).values()))
    return shares / shares[-1]


def without_key_notes(batch: Batch) -> Batch:
    return replace(batch, notes={name: note for name, note in batch.notes.items() if column_as_read(name) is None})


def _has_many_spellings(column: pa.Array) -> bool:
    """Return whether the column's type makes equal values of texts whose fingerprints differ."""
    kind = leaf_type(column.type)
    return bool(kind == pa.float32() or pa.types.is_timestamp(kind))


def _as_digits(column: pa.Array) -> pa.Array:
    return pc.add(column, pa.scalar(0, pa.float32())).cast(STRING)  # Adding zero turns -0.0 into 0.0.


def _is_spelled_variously(column: pa.Array, as_read: pa.Array) -> bool:
    values = hash_values(column)
    return len(np.unique(values)) < len(np.unique(combine(values, np.where(values, hash_values(as_read), 0))))


def _tokens(ids: pa.Array, tokens: pa.Array) -> pa.Array:
    if is_list(ids.type):
        offsets, items = items_of(ids)
        return list_array(offsets, _tokens(items, tokens), valid_of(ids))
    return tokens.take(ids.cast(pa.int64()))


def _normalized(column: pa.Array, options: VocabularyOptions) -> pa.Array:
    if is_list(column.type):
        offsets, items = items_of(column)
        return list_array(offsets, _normalized(items, options), valid_of(column))
    return as_texts(column, options)[0]  # The empty text in place of null has the fingerprint of null.
