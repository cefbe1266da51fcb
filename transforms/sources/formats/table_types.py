"""Files that state their types may differ in them. Here each is brought to the types that the plan has settled.

A column or field that a file lacks is null, and one that it spells in another letter case is the same. Integers are
widened for all files, and bytes beside text become text. Other related types stay each file's own, since a common one
would change digits or hashes. Unrelated ones are refused.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import InputError
from recordmill.transforms.accounting.misreadings import unrelated_types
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
from recordmill.transforms.rows.cells.convert import ARROW_TYPES, Converted, convert, describe_type
from recordmill.transforms.rows.cells.exact import cast_exactly
from recordmill.transforms.rows.faults import Fault
from recordmill.transforms.sources.fields import FieldPath, FieldUse
from recordmill.transforms.sources.formats.tables import at_least, floor_of, row_positions
from recordmill.transforms.sources.own_types import family_of, own_types
from recordmill.transforms.sources.parts import InputFile
from recordmill.transforms.sources.reader import ColumnTypes, ReadPlan, Rows
from recordmill.transforms.sources.usage import Usage
from recordmill.transforms.sources.widening import Widened, is_foreseen, types_changed


class FileTypes:
    """This relates the columns of one file to those of the plan."""

    def __init__(
        self, file: InputFile, types: Mapping[str, pa.DataType], read_plan: ReadPlan, is_blank: Callable[[str], bool]
    ) -> None:
        """`is_blank` tells whether a column has no value in the file. Its type is then only the writer's default."""
        self.file, self.read_plan, self.usage = file, read_plan, Usage(read_plan)
        self.fields = read_plan.fields or FieldUse()
        self.names = _matched(types, read_plan.seen)
        """The plan's name for each of the file's columns."""
        self.types = {self.names[name]: kind for name, kind in types.items()}
        self.blank = {
            known_as
            for name, known_as in self.names.items()
            if read_plan.seen.get(known_as) not in (None, pa.null(), types[name]) and is_blank(name)
        }

    def check(self) -> None:
        """Raise `TypesChanged` if the file needs wider types than the plan has."""
        wanted = self.read_plan.columns
        wider = {
            name: kind
            for name, kind in self._wider_types().items()
            if self._is_strict(name)
            and (wanted is None or name in wanted)
            and not is_foreseen(name, kind, self.read_plan)
        }
        if wider:
            raise types_changed(self.read_plan, wider, position_of(self.file.index, 1))

    def widened(self, rows: int) -> Widened:
        return Widened(self._wider_types(), rows, self.file.size)

    def rows(self, found: Mapping[str, pa.Array], before: int, count: int, absent: Collection[str] = ()) -> Rows:
        """Return the file's columns, and nulls for the `absent` ones, as the rows that follow `before` others."""
        read_plan = self.read_plan
        original = {self.names[name]: column for name, column in found.items()}
        columns, faults = {}, list[Fault]()
        for name, column in (original | dict.fromkeys(absent, pa.nulls(count))).items():
            settled = None if name in read_plan.options.lists else read_plan.seen.get(name)
            if settled is not None and pa.types.is_null(leaf_type(column.type)) and name in read_plan.types:
                columns[name] = at_least(column, settled)
            elif settled is not None and self._is_strict(name) and name not in read_plan.types:
                values = pa.nulls(count) if name in self.blank else column
                columns[name], misfits = self._conform(values, settled, (name,))
                faults += [fault.about(name) for fault in misfits]
            else:
                columns[name] = at_least(column, floor_of(read_plan, name))
        loose = {name: column for name, column in original.items() if name in self.fields.loose}
        position = row_positions(self.file, before, count)
        rows = Rows(dict(columns), position, faults, own_types=own_types(loose, read_plan))
        if not faults:
            return rows
        # A reject shows the value that could not be kept.
        shown = pa.StructArray.from_arrays(
            [original.get(name, column) for name, column in columns.items()], list(columns)
        )
        return replace(rows, originals=shown, origin=np.arange(count))

    def _is_strict(self, name: str) -> bool:
        read_plan = self.read_plan
        if read_plan.fields is None or not read_plan.seen or name in self.fields.loose:
            return False
        return name in read_plan.required or self.usage.takes_every_key

    def _is_named(self, path: FieldPath) -> bool:
        return bool(self.fields.spellings(path)) or self.fields.is_whole(path)

    def _wider_types(self) -> ColumnTypes:
        read_plan, wider = self.read_plan, {}
        named = {name.casefold() for name in read_plan.names}
        for name, kind in self.types.items():
            known = read_plan.seen.get(name)
            if name in self.blank:
                continue
            if name in read_plan.options.lists:
                kind = pa.large_list(ARROW_TYPES["string"])
            if name in read_plan.types and not pa.types.is_null(leaf_type(kind)):
                kind = with_leaf_type(kind, ARROW_TYPES[read_plan.types[name]])
            if known is None:
                if self.fields.opaque or name.casefold() in named:
                    wider[name] = kind
            elif self._is_strict(name) and (common := self._common(known, kind, (name,))) != known:
                wider[name] = common
        return wider

    def _common(self, known: pa.DataType, kind: pa.DataType, path: FieldPath) -> pa.DataType:
        if known == kind or pa.types.is_null(kind) or not self.usage.is_read(path):
            return known
        if pa.types.is_null(known):
            return kind
        if is_list(known) and is_list(kind):
            return pa.large_list(self._common(known.value_type, kind.value_type, path))
        if pa.types.is_struct(known) and pa.types.is_struct(kind):
            fields, names = {field.name: field.type for field in known}, _matched(kind.names, known.names)
            for field in kind:
                name = names[field.name]
                if name in fields or self.usage.is_read((*path, name)):
                    fields[name] = self._common(fields.get(name, pa.null()), field.type, (*path, name))
            return pa.struct(fields)
        if (known, kind) == (BINARY, STRING) and self._is_named(path):
            return STRING
        return _wider_number(known, kind) or known

    def _conform(self, column: pa.Array, kind: pa.DataType, path: FieldPath) -> Converted:
        if column.type == kind:
            return column, []
        if not self.usage.is_read(path) or pa.types.is_null(column.type):
            return pa.nulls(len(column), kind), []
        if is_list(column.type) and is_list(kind):
            offsets, items = items_of(column)
            items, faults = self._conform(items, kind.value_type, path)
            return list_array(offsets, items, valid_of(column)), [fault.of_lists(offsets) for fault in faults]
        if pa.types.is_struct(column.type) and pa.types.is_struct(kind):
            found = dict(zip(_matched(column.type.names, kind.names).values(), column.flatten(), strict=True))
            children, faults = [], []
            for field in kind:
                child, misfits = self._conform(
                    found.get(field.name, pa.nulls(len(column))), field.type, (*path, field.name)
                )
                children.append(child)
                faults += [fault.about(field.name) for fault in misfits]
            return pa.StructArray.from_arrays(children, kind.names, mask=column.is_null()), faults
        return self._conform_values(column, kind, path)

    def _conform_values(self, column: pa.Array, kind: pa.DataType, path: FieldPath) -> Converted:
        common, own = _unified(kind, column.type), column.type
        if common is None and family_of(own) != family_of(kind) and self.fields.is_used(path):
            raise InputError(f"{self.file.path}: {unrelated_types(path, describe_type(own), describe_type(kind))}")
        if (own, kind) == (BINARY, STRING) and self._is_named(path):
            return convert(column, "string")
        if common != kind or not pa.types.is_floating(kind):
            return at_least(column, kind), []
        converted, faults = cast_exactly(column, kind)
        if faults and not self._is_named(path):
            return column, []  # No row is lost over values that the spec may never look at.
        return converted, [fault.advising("the files differ in this type; `types` can declare one") for fault in faults]


def _matched(names: Collection[str], known: Collection[str]) -> dict[str, str]:
    """Map each name to itself, or to the known one that differs from it only in letter case and is not there too."""
    free = {name.casefold(): name for name in known if name not in names}
    return {name: name if name in known else free.pop(name.casefold(), name) for name in names}


def _wider_number(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """Return the type that holds both integers and other integers or floats, if these are such and there is one."""
    integers = [kind for kind in (first, second) if pa.types.is_integer(kind)]
    floats = [kind for kind in (first, second) if pa.types.is_floating(kind)]
    if not integers or len(integers) + len(floats) < 2:
        return None
    if pa.uint64() in integers and any(map(pa.types.is_signed_integer, integers)):
        return None
    return _unified(first, second)


def _unified(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    try:
        schemas = [pa.schema([("column", kind)]) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None
