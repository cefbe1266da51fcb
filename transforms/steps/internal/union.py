"""The step that ends each of several `sources`, after which all their rows have one schema."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import SpecError, unknown
from recordmill.schemas.named_sources import SOURCE_COLUMN
from recordmill.transforms.accounting.counts import UNITE
from recordmill.transforms.accounting.rejects import wrap_originals
from recordmill.transforms.kernels.arrays import RAW_JSON, STRING, is_list
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import describe_type
from recordmill.transforms.rows.raw_json import attach_raw_json, has_raw_json, restore_raw_json
from recordmill.transforms.rows.shared import is_shared
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.steps.base.column import Origin
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import RowStep

SourceType = tuple[str, pa.DataType]
"""The name of a source, and the type that a column has in it."""


@dataclass(frozen=True)
class CommonColumns:
    """The schema that all sources must share."""

    wanted: tuple[ColumnUse, ...] = ()
    """A use for each column that is read later, by the name that it is to have."""
    required: frozenset[str] = frozenset()
    """The columns that every source must have. Any other is null in a source that lacks it."""
    types: Mapping[str, SourceType] = field(default_factory=dict)
    """For each column whose type the plan knows: a source that has it, and the type that holds those of all."""
    fan_outs: int = 0
    """The most fan-outs that the steps of any source make."""


class AlignSource(RowStep[CommonColumns]):
    """Add `_source`, and give the columns that later steps read the same names and types in every source."""

    def __init__(self, source: str, common: CommonColumns | None = None) -> None:
        self.options, self.at, self.stage = common or CommonColumns(), ("sources", source), UNITE
        self.source = source

    def bind(self, scope: Scope) -> None:
        scope.write(SOURCE_COLUMN, Origin.COMPUTED)

    def apply(self, batch: Batch, context: StepContext) -> Iterator[Batch]:
        wanted = [use for use in self.options.wanted if context.keep is None or use.text in context.keep]
        own_names = {use.text: use.resolve(batch.columns)[0] for use in wanted}
        to_cast = [own for name, own in own_names.items() if self._needs_cast(batch, name, own)]
        for piece in batch.unshare_in_slices(to_cast):
            columns = {name: self._common_column(piece, name, own) for name, own in own_names.items()}
            columns[SOURCE_COLUMN] = pa.repeat(pa.scalar(self.source, STRING), len(piece))
            common = self._wrap_originals(piece).drop(own_names.values()).with_columns(columns)
            padding = (np.zeros(len(piece), np.int64),) * (self.options.fan_outs - len(piece.child_indices))
            yield replace(common, child_indices=piece.child_indices + padding).select(context.keep)

    def _needs_cast(self, batch: Batch, name: str, own_name: str) -> bool:
        column = batch.columns.get(own_name)
        if column is None or name not in self.options.types:
            return False
        return bool((column.dictionary if is_shared(column) else column).type != self.options.types[name][1])

    def _common_column(self, batch: Batch, name: str, own_name: str) -> pa.Array:
        """Return the column that this source calls `own_name`, in the type that all sources share."""
        if own_name not in batch.columns:
            if name in self.options.required:
                raise SpecError(
                    f"{unknown('column', name, batch.columns)}\nEvery source must have it: make it in this source's "
                    f"`steps`, if only as `derive: {{{name}: 'NULL'}}`"
                )
            return pa.nulls(len(batch), self.options.types[name][1] if name in self.options.types else pa.null())
        column = batch.columns[own_name]
        if not self._needs_cast(batch, name, own_name):
            return column
        kind = common_type(name, self.options.types[name], (self.source, column.type))
        if has_raw_json(kind) and _needs_text(column.type, kind):
            return pa.array(attach_raw_json(restore_raw_json(column.to_pylist()), kind), kind)
        try:
            return column.cast(kind, safe=not pa.types.is_floating(kind))
        except pa.ArrowInvalid as error:
            raise SpecError(f"{name!r} does not fit {describe_type(kind)}, as other sources need: {error}") from None

    def _wrap_originals(self, batch: Batch) -> Batch:
        """Give the rows' original values, which rejects show, one type in all sources."""
        if batch.originals is not None:
            return replace(batch, originals=wrap_originals(batch.originals, self.source))
        if not batch.columns:
            return batch
        rows = pa.StructArray.from_arrays(list(batch.columns.values()), list(batch.columns))
        return replace(batch, originals=wrap_originals(rows, self.source), original_index=np.arange(len(batch)))


class AddSourceName(RowStep[None]):
    """The replacement for `AlignSource` in serving. It adds `_source`, and nulls for the `lacking` columns.

    After a user function, which may have made any of those columns, it adds only the ones that are still absent.
    """

    def __init__(self, source: str, lacking: Mapping[str, pa.DataType], *, after_function: bool) -> None:
        self.options, self.at, self.stage = None, ("sources", source), UNITE
        self._values = {name: pa.scalar(None, kind) for name, kind in lacking.items()}
        self._values[SOURCE_COLUMN] = pa.scalar(source, STRING)
        self._may_exist = lacking.keys() - {SOURCE_COLUMN} if after_function else set()

    def bind(self, scope: Scope) -> None:
        for name in self._values:
            parents = [scope.read(name)] if name in self._may_exist else []
            scope.write(name, Origin.COMPUTED, *parents)

    def apply(self, batch: Batch, context: StepContext) -> Iterator[Batch]:
        made = self._may_exist.intersection(batch.columns)
        yield batch.with_columns(
            {name: pa.repeat(value, len(batch)) for name, value in self._values.items() if name not in made}
        )


def common_type(name: str, first: SourceType, second: SourceType) -> pa.DataType:
    """Return the type that holds a column of two sources. Only widths, and the fields of objects, may differ."""

    def merge(path: str, ours: pa.DataType, theirs: pa.DataType) -> pa.DataType:
        if ours == theirs or pa.types.is_null(theirs):
            return ours
        if pa.types.is_null(ours):
            return theirs
        if is_list(ours) and is_list(theirs):
            return pa.large_list(merge(f"{path}[]", ours.value_type, theirs.value_type))
        if pa.types.is_struct(ours) and pa.types.is_struct(theirs):
            fields = {each.name: each.type for each in ours}
            for each in theirs:
                if RAW_JSON in (*ours.names, *theirs.names) and STRING in (fields.get(each.name), each.type):
                    fields[each.name] = STRING  # A message's fields are text unless a step names them.
                    continue
                fields[each.name] = merge(f"{path}.{each.name}", fields.get(each.name, pa.null()), each.type)
            return pa.struct(fields.items())
        if (widest := _widest_of_family(ours)) == _widest_of_family(theirs):
            return widest
        raise SpecError(
            f"the column {path!r} is {describe_type(ours)} in the source {first[0]}, but {describe_type(theirs)} in "
            f"{second[0]}; give it one type, under a source's `types` or with a `derive` in its `steps`",
            ("sources", second[0]),
        )

    return merge(name, first[1], second[1])


def _needs_text(own: pa.DataType, common: pa.DataType) -> bool:
    """Return whether a field that has a type of its own must become JSON text."""
    if is_list(own) and is_list(common):
        return _needs_text(own.value_type, common.value_type)
    if pa.types.is_struct(own) and pa.types.is_struct(common):
        return any(_needs_text(each.type, common.field(each.name).type) for each in own)
    return bool(common == STRING and own not in (STRING, pa.null()))


def _widest_of_family(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_integer(kind):
        return pa.int64()
    if pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and kind.scale > 0):  # SQL's 0.5 is a decimal.
        return pa.float64()
    return pa.timestamp("us") if pa.types.is_timestamp(kind) else kind
