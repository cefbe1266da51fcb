"""Where each file keeps its own type for a column, the types are noted batch by batch and compared after the pass."""

from collections.abc import Iterator, Mapping

import pyarrow as pa

from recordmill.transforms.accounting.stages import READ
from recordmill.transforms.kernels.arrays import is_list, is_text
from recordmill.transforms.rows.cells.convert import describe_type
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.sources.usage import Usage


def own_types(columns: Mapping[str, pa.Array], read_plan: ReadPlan) -> list[tuple[str, str]]:
    """Return a name and a family of types for each used column or field that has values and no declared type."""
    usage, source = Usage(read_plan), "" if read_plan.stage == READ else f"{read_plan.stage.name}: "
    return [
        found
        for name, column in columns.items()
        if (usage.opaque or usage.column(name)) and name not in read_plan.types and column.null_count < len(column)
        for found in _leaves(source + name, column.type, "", usage)
    ]


def _leaves(name: str, kind: pa.DataType, lists: str, usage: Usage) -> Iterator[tuple[str, str]]:
    if is_list(kind):
        yield from _leaves(name, kind.value_type, f"{lists}lists of ", usage)
    elif pa.types.is_struct(kind):
        yield name, f"{lists}objects"
        for field in kind:
            if usage.opaque or usage.field(field.name):
                yield from _leaves(f"{name}.{field.name}", field.type, "", usage)
    elif not pa.types.is_null(kind):
        yield name, lists + family_of(kind)


def family_of(kind: pa.DataType) -> str:
    """Name the related types, whose values compare alike, that a type belongs to."""
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "numbers"
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return "timestamps"
    return "text" if is_text(kind) else describe_type(kind)
