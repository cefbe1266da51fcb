"""The step that gives each row its split. The planner puts it where the key or the column is ready."""

from collections.abc import Iterator, Mapping, Sequence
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
from recordmill.transforms.accounting.stages import Stage, StageKind
from recordmill.transforms.kernels.arrays import (
    STRING,
    Indices,
    fields_of,
    is_list,
    is_text,
    items_of,
    leaf_type,
    list_array,
    number_array,
    sums_of,
    valid_of,
)
from recordmill.transforms.kernels.hashing import hash_keys, hash_named
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import convert
from recordmill.transforms.rows.faults import faults_at
from recordmill.transforms.rows.fingerprints import fingerprints, key_fingerprints, uniform
from recordmill.transforms.rows.notes import as_read_note, column_as_read
from recordmill.transforms.rows.shared import unshare
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.sources.reader import FILE_COLUMN
from recordmill.transforms.steps.base.column import KnownColumns
from recordmill.transforms.steps.base.keys import key_column, missing_keys
from recordmill.transforms.steps.base.step import Context, Step
from recordmill.transforms.steps.field_tree import FieldTree, used_part
from recordmill.transforms.text.ids import as_texts

_SALT = 0x73706C697473
"""Keeps splits independent of the other uses of the seed."""
_SHORTEST_TEXT = 32
"""Texts of fewer bytes repeat naturally, so their copies need not share a split."""
_ROW_HASH = "hash of the row"


@dataclass(frozen=True)
class KeyPart:
    """One column of a split key, with the way in which its values are hashed."""

    column: str
    normalized_by: VocabularyOptions | None = None
    """The values are first prepared as this vocabulary would prepare them, so that equal ids have equal splits."""
    tokens_of: str | None = None
    """The values are ids, and stand for their tokens in this vocabulary's artifact."""


def placeless_columns(spec: Spec) -> set[str]:
    """Return the columns that a split by row ignores, because they depend on where the input lies."""
    return {FILE_COLUMN, "path"} if spec.source and spec.source.format == "files" else {FILE_COLUMN}


class AssignSplits(Step):
    """Divide rows by `splits.column`, by a hash of the key or, without one, by a hash of the source's row."""

    assigns_splits = True
    texts: Mapping[str, str] = {}
    """The source's columns that are tokenized, in lower case, each with the name under which it is hashed."""
    text_fields: Mapping[str, FieldTree] = {}
    """The fields that are tokenized, of those columns that hold objects."""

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
        if not self.parts:
            return self._row_hashes(batch)
        columns = [self._key_values(part, batch, context) for part in self.parts]
        hashes = hash_keys(_SALT, (key_fingerprints(column, self._decimal) for column in columns))
        if _ROW_HASH in batch.notes:
            missing = missing_keys(columns)
            hashes[missing] = unshare(batch.notes[_ROW_HASH]).to_numpy()[missing]
        return hashes

    def _key_values(self, part: KeyPart, batch: Batch, context: Context) -> pa.Array:
        column = key_column(batch.column(part.column))
        if part.tokens_of:
            return _tokens(column, context.artifacts[part.tokens_of].tokens)
        if part.normalized_by:
            return key_column(_normalized(column, part.normalized_by))
        return _as_digits(column) if leaf_type(column.type) == pa.float32() else column

    def _row_hashes(self, batch: Batch) -> Indices:
        """Hash each row's tokenized columns if they are long enough, and otherwise all its columns."""
        names = {name: name for name in batch.columns if name not in self._ignored}
        texts = {name: self.texts[name.casefold()] for name in names if name.casefold() in self.texts}
        nested = {name: fields for name in texts if (fields := self.text_fields.get(name.casefold()))}
        used = batch.with_columns({name: used_part(batch.column(name), fields) for name, fields in nested.items()})
        sizes = sum((_text_bytes(used.columns[name]) for name in texts), np.zeros(len(batch), np.int64))
        short = np.flatnonzero(sizes < _SHORTEST_TEXT)
        if len(short) == len(batch):
            return self._hash_as_read(batch, names)
        hashes = self._hash_as_read(used, texts)
        if len(short) and (nested or texts != names):
            hashes[short] = self._hash_as_read(batch.take(short), names)
        return hashes

    def _hash_as_read(self, batch: Batch, names: Mapping[str, str]) -> Indices:
        """Hash some columns as the source spells them, so that declaring a type moves no row."""
        hashed = {}
        for name, hashed_name in names.items():
            note = batch.notes.get(as_read_note(name))
            hashed[hashed_name] = fingerprints(batch.column(name), self._decimal) if note is None else note
        return hash_named(hashed, len(batch))


class HashRows(AssignSplits):
    """Note the hash of the source's row, which stands in for a default key that is missing."""

    assigns_splits = False

    def __init__(self, options: Splits, parts: Sequence[KeyPart], spec: Spec) -> None:
        super().__init__(options, parts, spec)
        self.stage = Stage(StageKind.STEP, "splits by row")

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        hashes = number_array(self._row_hashes(batch))
        yield without_key_notes(batch).with_notes({_ROW_HASH: hashes}).select(self.keep)


def upper_shares(options: Splits) -> np.ndarray:
    """Return where each split ends, between 0 and 1."""
    shares = np.cumsum(list((options.fractions or {}).values()))
    return shares / shares[-1]


def without_key_notes(batch: Batch) -> Batch:
    kept = {name: note for name, note in batch.notes.items() if name != _ROW_HASH and column_as_read(name) is None}
    return replace(batch, notes=kept)


def _text_bytes(column: pa.Array) -> Indices:
    """Return how many bytes of text each row holds, at any depth."""
    if is_list(column.type):
        offsets, items = items_of(column)
        return sums_of(_text_bytes(items), offsets)
    if is_text(column.type):
        return pc.binary_length(column).fill_null(0).to_numpy()
    fields = fields_of(column).values() if pa.types.is_struct(column.type) else []
    return sum(map(_text_bytes, fields), np.zeros(len(column), np.int64))


def _as_digits(column: pa.Array) -> pa.Array:
    """Spell float32 values with their shortest digits, which are those of their text unless that had too many."""
    if is_list(column.type):
        offsets, items = items_of(column)
        return list_array(offsets, _as_digits(items), valid_of(column))
    return pc.add(column, pa.scalar(0, pa.float32())).cast(STRING)  # Adding zero turns -0.0 into 0.0.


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
