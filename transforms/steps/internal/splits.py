"""The steps that assign each row its split, and that name it. The planner decides where they go."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import excerpt
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.schemas.splits import Splits
from recordmill.schemas.vocabularies import VocabularyOptions
from recordmill.transforms.accounting.counts import Stage, StageKind
from recordmill.transforms.kernels.arrays import (
    STRING,
    Indices,
    fields_of,
    is_list,
    is_text,
    items_of,
    leaf_type,
    number_array,
    sums_of,
    take,
)
from recordmill.transforms.kernels.hashing import hash_keys, hash_named
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import convert
from recordmill.transforms.rows.fingerprints import fingerprints, key_fingerprints, uniform
from recordmill.transforms.rows.hidden_columns import raw_fingerprints_name, raw_fingerprints_source
from recordmill.transforms.rows.row_errors import row_errors_at
from recordmill.transforms.rows.shared import unshare
from recordmill.transforms.sources.reader import FILE_COLUMN, ReadPlan
from recordmill.transforms.steps.base.column import Column, Origin
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.fields import FieldTree, select_fields
from recordmill.transforms.steps.base.keys import key_column, missing_keys
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import RowStep, Step
from recordmill.transforms.steps.items import Items
from recordmill.transforms.text.ids import to_normalized_text

SPLIT_COLUMN = "_split"
_SALT = 0x73706C697473
"""Keeps splits independent of the other uses of the seed."""
_MIN_TEXT_BYTES = 32
"""Texts of fewer bytes repeat naturally, so their copies need not share a split."""
_ROW_HASH = "hash of the row"


@dataclass(frozen=True)
class KeyColumn:
    """One column of a split key, with the way in which its values are hashed."""

    column: str
    normalized_by: VocabularyOptions | None = None
    """If set, the values are first normalized as by this vocabulary, so that equal ids have equal splits."""
    tokens_of: str | None = None
    """If the values are ids, the analysis of their vocabulary. Their tokens are hashed in their place."""


def ignored_columns(spec: Spec, read_plan: ReadPlan) -> frozenset[str]:
    """Return the columns that a split by row ignores, because they depend on the input's file names or layout."""
    own = {FILE_COLUMN, "path"} if spec.source and spec.source.format == "files" else {FILE_COLUMN}
    return read_plan.virtual_columns | own


@dataclass(frozen=True)
class RowKey:
    """How a whole source row is hashed, where the splits have no key."""

    ignored: frozenset[str] = frozenset()
    """The result of `ignored_columns`."""
    texts: Mapping[str, str] = field(default_factory=dict)
    """The source's columns that are tokenized, in lower case, each with the name under which it is hashed."""
    text_fields: FieldTree = field(default_factory=dict)
    """The fields that are tokenized, of those columns that hold objects."""


class AssignSplits(RowStep[Splits]):
    """Assign splits by `splits.column`, by a hash of the key or, without a key, by a hash of the source's row."""

    def __init__(self, options: Splits, key: Sequence[KeyColumn] | RowKey, spec: Spec) -> None:
        super().__init__(options, ("splits",), spec)
        self._key_columns, self._row_key = ((), key) if isinstance(key, RowKey) else (tuple(key), RowKey())
        self._seed, self._decimal = spec.seed, spec.decimal

    def bind(self, scope: Scope) -> None:
        self.read_key(scope)
        scope.write_split()

    def read_key(self, scope: Scope) -> list[Column]:
        """Declare the columns of the key, and return them."""
        if not self._key_columns:
            scope.read_all()
        for each in self._key_columns:
            if each.tokens_of:
                scope.use_artifact(each.tokens_of, reports_misses=True)  # Existing ids keep their tokens.
        return [scope.read(each.column, "column" if self.options.column else "key") for each in self._key_columns]

    def apply(self, batch: Batch, context: StepContext) -> Iterator[Batch]:
        if self.options.column is None:
            draws = uniform(self._seed, self.key_hashes(batch, context))
            split = np.searchsorted(cumulative_fractions(self.options)[:-1], draws, side="right")
            yield replace(drop_key_hashes(batch), split=split).select(context.keep)
            return
        values, row_errors = convert(batch.column(self.options.column), "string")
        split = pc.index_in(values, pa.array(self.options.names, STRING)).fill_null(-1).to_numpy().astype(np.int64)
        names = ", ".join(self.options.names or ())
        row_errors += row_errors_at(
            np.flatnonzero(split < 0),
            Reason.UNKNOWN_SPLIT,
            lambda row: f"{self.options.column}: {excerpt(values[row].as_py())} is not among `splits.names`: {names}",
        )
        yield context.reject(replace(batch, split=split), row_errors)

    def key_hashes(self, batch: Batch, context: StepContext) -> Indices:
        """Return the hash of each row's key."""
        if not self._key_columns:
            return self._row_hashes(batch)
        columns = [self._key_values(key, batch, context) for key in self._key_columns]
        hashes = hash_keys(_SALT, (key_fingerprints(column, self._decimal) for column in columns))
        if _ROW_HASH in batch.hidden:
            missing = missing_keys(columns)
            hashes[missing] = unshare(batch.hidden[_ROW_HASH]).to_numpy()[missing]
        return hashes

    def _key_values(self, key: KeyColumn, batch: Batch, context: StepContext) -> pa.Array:
        column = key_column(batch.column(key.column))
        if key.tokens_of:
            return _ids_to_tokens(column, context.bundle.artifacts[key.tokens_of].tokens)
        if key.normalized_by:
            return key_column(_normalize(column, key.normalized_by))
        return _as_digits(column) if leaf_type(column.type) == pa.float32() else column

    def _row_hashes(self, batch: Batch) -> Indices:
        """Hash each row's tokenized columns if they are long enough, and otherwise all its columns."""
        names = {name: name for name in batch.columns if name not in self._row_key.ignored}
        texts = {name: self._row_key.texts[name.casefold()] for name in names if name.casefold() in self._row_key.texts}
        nested = {name: fields for name in texts if (fields := self._row_key.text_fields.get(name.casefold()))}
        used = batch.with_columns({name: select_fields(batch.column(name), fields) for name, fields in nested.items()})
        sizes = sum((_text_bytes(used.columns[name]) for name in texts), np.zeros(len(batch), np.int64))
        short = np.flatnonzero(sizes < _MIN_TEXT_BYTES)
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
            raw = batch.hidden.get(raw_fingerprints_name(name))
            hashed[hashed_name] = fingerprints(batch.column(name), self._decimal) if raw is None else raw
        return hash_named(hashed, len(batch))


class HashRows(AssignSplits):
    """Write the hash of the source's row to a hidden column. It replaces the default key where that is missing."""

    def __init__(self, options: Splits, key: RowKey, spec: Spec) -> None:
        super().__init__(options, key, spec)
        self.stage = Stage(StageKind.STEP, "splits by row")

    def bind(self, scope: Scope) -> None:
        self.read_key(scope)

    def apply(self, batch: Batch, context: StepContext) -> Iterator[Batch]:
        hashes = number_array(self._row_hashes(batch))
        yield drop_key_hashes(batch).with_hidden({_ROW_HASH: hashes}).select(context.keep)


class NameSplits(RowStep[None]):
    """Make the column `_split`, which holds the name of each row's split, just before a step that reads it."""

    def __init__(self, reader: Step | None, spec: Spec) -> None:
        """`reader` is the step that reads the column, or None for the features."""
        self.options, self.at = None, reader.at if reader else ("features",)
        self.stage = Stage(StageKind.STEP, f"{SPLIT_COLUMN} for {reader.stage.name if reader else 'the features'}")
        self._names = spec.split_names

    def bind(self, scope: Scope) -> None:
        scope.read_split()
        scope.write(SPLIT_COLUMN, Origin.COMPUTED)

    def apply(self, batch: Batch, context: StepContext) -> Iterator[Batch]:
        yield batch.with_columns({SPLIT_COLUMN: take(pa.array(self._names, STRING), batch.split)})


def cumulative_fractions(options: Splits) -> np.ndarray:
    """Return the cumulative fractions of the splits. The last is 1."""
    totals = np.cumsum(list((options.fractions or {}).values()))
    return totals / totals[-1]


def drop_key_hashes(batch: Batch) -> Batch:
    """Drop the hidden columns that were only needed to hash the key."""
    kept = {
        name: column
        for name, column in batch.hidden.items()
        if name != _ROW_HASH and raw_fingerprints_source(name) is None
    }
    return replace(batch, hidden=kept)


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
    items = Items.of(column)
    return items.nested(pc.add(items.values, pa.scalar(0, pa.float32())).cast(STRING))  # Adding 0 turns -0.0 into 0.0.


def _ids_to_tokens(ids: pa.Array, tokens: pa.Array) -> pa.Array:
    items = Items.of(ids)
    return items.nested(tokens.take(items.values.cast(pa.int64())))


def _normalize(column: pa.Array, options: VocabularyOptions) -> pa.Array:
    """Return texts as a vocabulary normalizes them. Null becomes the empty text, which has the same fingerprint."""
    items = Items.of(column)
    return items.nested(to_normalized_text(items.values, options)[0])
