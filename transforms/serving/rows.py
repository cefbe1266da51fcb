"""A caller's rows get the types that the build's source gave them here. Values may be typed, or text."""

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import InputError, unknown
from recordmill.schemas.sources import BaseSource
from recordmill.transforms.kernels.arrays import canonical, is_list, is_text, leaf_type
from recordmill.transforms.plan.sources import column_types
from recordmill.transforms.plan.stored import StoredRecipe
from recordmill.transforms.read.places import LINE_COLUMN, PATH_COLUMN
from recordmill.transforms.read.reader import FILE_COLUMN, ReadPlan
from recordmill.transforms.read.registry import reader_class
from recordmill.transforms.read.source import typed_column
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import ARROW_TYPES, convert, describe_type
from recordmill.transforms.rows.faults import Fault
from recordmill.transforms.steps.split_names import SPLIT_COLUMN

MADE_COLUMNS = (FILE_COLUMN, PATH_COLUMN, LINE_COLUMN, SPLIT_COLUMN)
"""A build makes these columns itself, so they are never absent there."""

GivenRows: TypeAlias = Sequence[Mapping[str, Any]] | pa.Table


class RejectedRow(InputError):
    """The build would have rejected one of the caller's rows."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(f"row {index + 1}: {problem}")
        self.index, self.problem = index, problem

    def __reduce__(self) -> tuple[type, tuple[int, str]]:
        return type(self), (self.index, self.problem)


def names_in(rows: GivenRows) -> frozenset[str]:
    if isinstance(rows, pa.Table):
        return frozenset(rows.column_names)
    return frozenset(str(name) for row in rows for name in row)


class InputColumn:
    """Reads one column of the caller's rows."""

    def __init__(self, recipe: StoredRecipe, name: str, given: Collection[str], types: Mapping[str, str]) -> None:
        self.name, self._stored = name, recipe.types.get(name)
        self._options, self._own_name, is_joined = _source_of(recipe, name)
        reader = reader_class(self._options.format)
        self._may_be_absent = reader.varying and name not in MADE_COLUMNS
        self._keeps_null = is_joined or not reader.untyped
        self._spelling = name if name in given else None if reader.varying else _in_any_case(name, given)
        if self._spelling is None and not self._may_be_absent:
            raise InputError(f"the rows lack a column that is needed: {unknown('column', name, given)}")
        kind = types.get(name) or ("string" if reader.untyped and name != "_line" else None)
        self._plan = ReadPlan(self._options, types={self._own_name: kind} if kind else {})
        is_float = self._stored is None or pa.types.is_floating(leaf_type(self._stored))
        self._holds_floats = kind.startswith("float") if kind else is_float
        """Elsewhere NaN is pandas' spelling of a missing value."""
        self._was_text = reader.untyped and kind == "string"
        self._spelling_matters = _spelling_matters(recipe, name)
        cut = self._options.model_copy(update={"lists": {}})
        self._plan_for_lists = ReadPlan(cut, types=self._plan.types)

    def read(self, rows: GivenRows) -> tuple[pa.Array, list[Fault]]:
        column = self._given(rows)
        if self._was_text and column.null_count < len(column):
            column = self._spelled(column)
        has_empty_cells = self._plan.types.get(self._own_name) == "string" or self._own_name in self._options.lists
        if has_empty_cells and not self._keeps_null and column.null_count and not is_list(column.type):
            # A text file has an empty cell where the caller has no value.
            column = convert(column, "string")[0].fill_null("")
        is_cut = is_list(column.type)
        column, faults = typed_column(self._own_name, column, self._plan_for_lists if is_cut else self._plan)
        if self._plan.types or self._stored is None or column.type == self._stored:
            return column, faults
        column, more = _as_stored(column, self._stored)
        return column, faults + [fault.about(self.name) for fault in more]

    def _spelled(self, column: pa.Array) -> pa.Array:
        """Return typed values as the source's text would have them, or refuse those with several spellings."""
        kind = leaf_type(column.type)
        if is_text(kind) or pa.types.is_integer(kind) or pa.types.is_null(kind):
            return column
        if self._spelling_matters:
            raise InputError(
                f"{self.name} was text in the source and its spelling matters, but here it is {describe_type(kind)}; "
                "give it as text, as pandas does with `dtype=str`"
            )
        if self._options.decimal == "," and pa.types.is_floating(column.type):
            return pc.replace_substring(convert(column, "string")[0], ".", ",")
        return column

    def _given(self, rows: GivenRows) -> pa.Array:
        if self._spelling is None:
            return pa.nulls(len(rows))
        if isinstance(rows, pa.Table):
            return canonical(rows[self._spelling])
        try:
            values = [row.get(self._spelling) if self._may_be_absent else row[self._spelling] for row in rows]
        except KeyError:
            lacking = next(index for index, row in enumerate(rows) if self._spelling not in row)
            raise RejectedRow(lacking, f"there is no {self.name!r}; give a missing value as None or null") from None
        try:
            return canonical(pa.array(values, from_pandas=not self._holds_floats))
        except (pa.ArrowException, OverflowError):
            return self._mixed(values)

    def _mixed(self, values: list[Any]) -> pa.Array:
        """Return values of several kinds, such as 7 and "8", as text. The column's type then reads them all."""
        with contextlib.suppress(pa.ArrowException):
            return canonical(pa.array(list(map(_as_text, values))))
        raise InputError(f"{self.name}: the rows hold values of different kinds")


def read_rows(columns: Sequence[InputColumn], rows: GivenRows) -> tuple[Batch, list[Fault]]:
    """Return the rows as a batch, in which each one's position is its index."""
    arrays, faults = {}, []
    for column in columns:
        arrays[column.name], found = column.read(rows)
        faults += found
    return Batch(arrays, np.arange(len(rows)), np.zeros(len(rows), np.int64)), faults


def types_of(recipe: StoredRecipe) -> dict[str, str]:
    """Return the types that the spec declares or lends. Release 0.1.0 let a float32 feature round what steps saw."""
    spec = recipe.spec
    types = column_types(spec, recipe.steps)
    if recipe.fitted.columns is None:
        rounded = {spec.column_of(name) for name, each in spec.all_features.items() if each.value_type == "float32"}
        types |= dict.fromkeys((rounded & types.keys()) - spec.source.types.keys(), "float32")
    return types


def _source_of(recipe: StoredRecipe, name: str) -> tuple[BaseSource, str, bool]:
    """Return the source that a column came from, its name there, and whether that source was joined."""
    for step in recipe.steps:
        if (source := step.second_source) and name.startswith(source.prefix):
            options, own_name = source.read_plan.options, name.removeprefix(source.prefix)
            is_declared = own_name in options.types or own_name in options.lists
            is_key = any(use.text == name for use in step.reads)
            if name in recipe.fitted.joined.get(step.stage.name, ()) or (is_declared and not is_key):
                return options, own_name, True
    return recipe.spec.source, name, False


def _spelling_matters(recipe: StoredRecipe, name: str) -> bool:
    """Return whether a step turns the column's text into ids, or a feature stores that text."""
    for step in recipe.steps:
        if step.reads_spelling and any(use.text == name for use in step.reads):
            return True
        if name in step.writes:
            return False
    features = recipe.spec.all_features.items()
    return any(recipe.spec.column_of(each) == name and f.value_type in ("string", "bytes") for each, f in features)


def _in_any_case(name: str, given: Collection[str]) -> str | None:
    matches = [each for each in given if each.strip().casefold() == name.strip().casefold()]
    return matches[0] if len(matches) == 1 else None


def _as_text(value: Any) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_as_text, value))
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    return str(value).lower() if isinstance(value, bool) else str(value)


def _as_stored(column: pa.Array, stored: pa.DataType) -> tuple[pa.Array, list[Fault]]:
    """Give a column the type that its format gave it in the build, as far as that keeps its values."""
    ours, theirs = leaf_type(column.type), leaf_type(stored)
    kind = next((name for name, known in ARROW_TYPES.items() if known == theirs), None)
    kind = "int64" if pa.types.is_integer(theirs) else kind
    if pa.types.is_null(ours) or pa.types.is_struct(ours) or not kind:
        with contextlib.suppress(pa.ArrowException):
            if pa.types.is_struct(ours):
                schemas = [pa.schema([("column", each)]) for each in (stored, column.type)]
                stored = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
            return column.cast(stored), []
        return column, []
    if kind == "timestamp" and not (is_text(ours) or pa.types.is_temporal(ours)):
        return column, []
    converted, faults = convert(column, kind)
    is_wider = faults and kind == "int64" and pa.types.is_floating(ours)
    return (column, []) if is_wider else (converted, faults)
