"""Schema merging for formats whose files store their own types.

A column or field that a file lacks is null, and names match in any letter case. Integers are widened across all files,
and a mix of bytes and text becomes text. Other related types stay as each file has them, since a common type would
change digits or hashes. Unrelated types are refused.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import InputError
from recordmill.transforms.accounting.balance import describe_type_conflict
from recordmill.transforms.kernels.arrays import (
    BINARY,
    STRING,
    is_list,
    items_of,
    leaf_type,
    list_array,
    valid_of,
    with_leaf_type,
)
from recordmill.transforms.rows.batch import position_of
from recordmill.transforms.rows.cells.convert import ARROW_TYPES, Converted, cast_exactly, convert, describe_type
from recordmill.transforms.rows.row_errors import RowError
from recordmill.transforms.sources.fields import FieldPath
from recordmill.transforms.sources.formats.tables import family_of, planned_type, promote, row_positions, type_families
from recordmill.transforms.sources.input_files import InputFile
from recordmill.transforms.sources.reader import ColumnTypes, ReadPlan, Rows
from recordmill.transforms.sources.usage import Usage
from recordmill.transforms.sources.widening import WideningResult, has_declared_type, types_changed_error, unify_types


class FileTypes:
    """The mapping from one file's columns and types to those of the read plan."""

    def __init__(
        self, file: InputFile, types: Mapping[str, pa.DataType], read_plan: ReadPlan, is_all_null: Callable[[str], bool]
    ) -> None:
        """Match the file's `types` to the plan.

        `is_all_null` says whether a column has no value in the file. Its type is then only the writer's default.
        """
        self.file, self.read_plan, self.usage = file, read_plan, Usage(read_plan)
        self.fields = self.usage.fields
        self.names = _match_names(types, read_plan.seen)
        """The plan's name for each of the file's columns."""
        self.types = {self.names[name]: dtype for name, dtype in types.items()}
        self.all_null = {
            known_as
            for name, known_as in self.names.items()
            if read_plan.seen.get(known_as) not in (None, pa.null(), types[name]) and is_all_null(name)
        }

    def check(self) -> None:
        """Raise `TypesChanged` if the file needs wider types than the plan has."""
        wanted = self.read_plan.columns
        wider = {
            name: dtype
            for name, dtype in self._wider_types().items()
            if self._is_strict(name)
            and (wanted is None or name in wanted)
            and not has_declared_type(name, dtype, self.read_plan)
        }
        if wider:
            raise types_changed_error(self.read_plan, wider, position_of(self.file.index, 1))

    def widened(self, rows: int) -> WideningResult:
        """Return the types that this file widens, given its number of rows."""
        return WideningResult(self._wider_types(), rows, self.file.size)

    def rows(self, found: Mapping[str, pa.Array], before: int, count: int, absent: Collection[str] = ()) -> Rows:
        """Convert a batch of the file's columns to the plan's names and types.

        Args:
            found: The columns, under the file's names.
            before: The number of earlier rows in the file.
            count: The number of rows in the batch.
            absent: The columns to add as nulls.
        """
        read_plan = self.read_plan
        original = {self.names[name]: column for name, column in found.items()}
        columns, row_errors = {}, list[RowError]()
        for name, column in (original | dict.fromkeys(absent, pa.nulls(count))).items():
            planned = None if name in read_plan.options.lists else read_plan.seen.get(name)
            if planned is not None and pa.types.is_null(leaf_type(column.type)) and name in read_plan.types:
                columns[name] = promote(column, planned)
            elif planned is not None and self._is_strict(name) and name not in read_plan.types:
                values = pa.nulls(count) if name in self.all_null else column
                columns[name], cast_errors = self._conform(values, planned, (name,))
                row_errors += [row_error.with_subject(name) for row_error in cast_errors]
            else:
                columns[name] = promote(column, planned_type(read_plan, name))
        feature_columns = {name: column for name, column in original.items() if name in self.fields.feature_only}
        position = row_positions(self.file, before, count)
        rows = Rows(dict(columns), position, row_errors, type_families=type_families(feature_columns, read_plan))
        if not row_errors:
            return rows
        # The reject file must show the values from before the conversion.
        shown = pa.StructArray.from_arrays(
            [original.get(name, column) for name, column in columns.items()], list(columns)
        )
        return replace(rows, originals=shown, original_index=np.arange(count))

    def _is_strict(self, name: str) -> bool:
        """Return whether a column must have the plan's type in every batch."""
        read_plan = self.read_plan
        if read_plan.fields is None or not read_plan.seen or name in self.fields.feature_only:
            return False
        return name in read_plan.required or self.usage.takes_every_key

    def _is_named(self, path: FieldPath) -> bool:
        return bool(self.fields.spellings(path)) or self.fields.is_whole(path)

    def _wider_types(self) -> ColumnTypes:
        """Return the columns that this file adds to the plan, or whose types it widens."""
        read_plan, wider = self.read_plan, {}
        named = {name.casefold() for name in read_plan.names}
        for name, dtype in self.types.items():
            known = read_plan.seen.get(name)
            if name in self.all_null:
                continue
            if name in read_plan.options.lists:
                dtype = pa.large_list(ARROW_TYPES["string"])
            if name in read_plan.types and not pa.types.is_null(leaf_type(dtype)):
                dtype = with_leaf_type(dtype, ARROW_TYPES[read_plan.types[name]])
            if known is None:
                if self.fields.has_user_function or name.casefold() in named:
                    wider[name] = dtype
            elif self._is_strict(name) and (common := self._widen(known, dtype, (name,))) != known:
                wider[name] = common
        return wider

    def _widen(self, known: pa.DataType, dtype: pa.DataType, path: FieldPath) -> pa.DataType:
        """Return the plan's `known` type, widened to hold a file's `dtype` where the module's rules allow."""
        if known == dtype or pa.types.is_null(dtype) or not self.usage.is_read(path):
            return known
        if pa.types.is_null(known):
            return dtype
        if is_list(known) and is_list(dtype):
            return pa.large_list(self._widen(known.value_type, dtype.value_type, path))
        if pa.types.is_struct(known) and pa.types.is_struct(dtype):
            fields, names = {field.name: field.type for field in known}, _match_names(dtype.names, known.names)
            for field in dtype:
                name = names[field.name]
                if name in fields or self.usage.is_read((*path, name)):
                    fields[name] = self._widen(fields.get(name, pa.null()), field.type, (*path, name))
            return pa.struct(fields)
        if (known, dtype) == (BINARY, STRING) and self._is_named(path):
            return STRING
        return _wider_number(known, dtype) or known

    def _conform(self, column: pa.Array, dtype: pa.DataType, path: FieldPath) -> Converted:
        """Convert a column to the plan's type, and return it with its row errors."""
        if column.type == dtype:
            return column, []
        if not self.usage.is_read(path) or pa.types.is_null(column.type):
            return pa.nulls(len(column), dtype), []
        if is_list(column.type) and is_list(dtype):
            offsets, items = items_of(column)
            items, row_errors = self._conform(items, dtype.value_type, path)
            return list_array(offsets, items, valid_of(column)), [
                row_error.for_lists(offsets) for row_error in row_errors
            ]
        if pa.types.is_struct(column.type) and pa.types.is_struct(dtype):
            found = dict(zip(_match_names(column.type.names, dtype.names).values(), column.flatten(), strict=True))
            children, row_errors = [], []
            for field in dtype:
                child, cast_errors = self._conform(
                    found.get(field.name, pa.nulls(len(column))), field.type, (*path, field.name)
                )
                children.append(child)
                row_errors += [row_error.with_subject(field.name) for row_error in cast_errors]
            return pa.StructArray.from_arrays(children, dtype.names, mask=column.is_null()), row_errors
        return self._conform_values(column, dtype, path)

    def _conform_values(self, column: pa.Array, dtype: pa.DataType, path: FieldPath) -> Converted:
        """Convert a column of scalars to the plan's type where that is allowed, and refuse unrelated types."""
        common, stored = unify_types(dtype, column.type), column.type
        if common is None and family_of(stored) != family_of(dtype) and self.fields.is_used(path):
            conflict = describe_type_conflict(path, describe_type(stored), describe_type(dtype))
            raise InputError(f"{self.file.path}: {conflict}")
        if (stored, dtype) == (BINARY, STRING) and self._is_named(path):
            return convert(column, "string")
        if common != dtype or not pa.types.is_floating(dtype):
            return promote(column, dtype), []
        converted, row_errors = cast_exactly(column, dtype)
        if row_errors and not self._is_named(path):
            return column, []  # Do not reject rows for values that the spec may never read.
        return converted, [
            row_error.with_advice("the files differ in this type; `types` can declare one") for row_error in row_errors
        ]


def _match_names(names: Collection[str], known: Collection[str]) -> dict[str, str]:
    """Map each name to itself or, if it is unknown, to an unmatched known name in another letter case."""
    free = {name.casefold(): name for name in known if name not in names}
    return {name: name if name in known else free.pop(name.casefold(), name) for name in names}


def _wider_number(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """Return the common type of an integer type and another integer or float type, or None if there is none."""
    integers = [dtype for dtype in (first, second) if pa.types.is_integer(dtype)]
    floats = [dtype for dtype in (first, second) if pa.types.is_floating(dtype)]
    if not integers or len(integers) + len(floats) < 2:
        return None
    if pa.uint64() in integers and any(map(pa.types.is_signed_integer, integers)):
        return None
    return unify_types(first, second)
