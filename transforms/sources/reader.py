"""The interface of a source format: a `Reader` takes a `ReadPlan` and byte ranges, and yields `Rows`.

A new format is a `Reader` in `formats/`, its model in `schemas/sources.py`, and a line in `registry.py`.
"""

import json
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import pyarrow as pa

from recordmill.schemas.errors import InputError, Location, unknown
from recordmill.schemas.output import Limits
from recordmill.transforms.accounting.counts import READ, Stage
from recordmill.transforms.kernels.arrays import Indices, Mask
from recordmill.transforms.rows.cells.convert import Cells
from recordmill.transforms.rows.row_errors import RowError
from recordmill.transforms.runtime.extras import require_extra
from recordmill.transforms.sources.fields import FieldPath, FieldUse
from recordmill.transforms.sources.input_files import ByteRange, InputFile, folder_clash_message, folder_values

BLOCK_BYTES = 4 << 20
"""The approximate amount of input in one batch."""
_MAX_SIZE_FACTOR = 8
FILE_COLUMN = "_file"

ColumnTypes = dict[str, pa.DataType | None]
"""A source's column names and types. A type is None if it is unknown until the data is read."""


@dataclass(frozen=True)
class ReadPlan:
    """The options, columns and types with which one source is read. The planner fills it in."""

    options: Any
    """The source's model from the spec."""
    at: Location = ("source",)
    """The source's location in the spec."""
    limits: Limits = field(default_factory=Limits)
    names: frozenset[str] = frozenset()
    """Every name in the spec that may be a column. Headers are matched against these, ignoring letter case."""
    required: frozenset[str] = frozenset()
    """The stored columns that the spec uses."""
    expected: frozenset[str] = frozenset()
    """The required columns that every file must have, since the spec does not allow for their absence."""
    expected_fields: frozenset[FieldPath] = frozenset()
    """The nested fields that every file must have."""
    not_null: frozenset[str] = frozenset()
    """The columns in which a missing value rejects its row."""
    may_be_empty: bool = False
    """Whether a source without rows is usual, so that it is not refused for lacking a column."""
    cast: frozenset[str] = frozenset()
    """With `decimal: ","`: the columns without a declared type that SQL casts to numbers."""
    unseen_optional: frozenset[str] = frozenset()
    """The columns that the spec uses only if they exist, and that have not been seen so far."""
    columns: frozenset[str] | None = None
    """The columns to produce, or None for all. A reader may produce more."""
    types: Mapping[str, str] = field(default_factory=dict)
    """The declared types, plus the type of each feature that takes a text column unchanged."""
    seen: ColumnTypes = field(default_factory=dict)
    """The columns and types that peeking and widening found. Empty while peeking, or if nothing is known."""
    fields: FieldUse | None = None
    """The columns and fields in which batches must have the types in `seen`, or None for no such check."""
    uuids: frozenset[FieldPath] = frozenset()
    """The columns and fields that the first file stores as UUIDs."""
    depths: dict[str, int] = field(default_factory=dict)
    """The number of list levels of each column for which the spec implies one."""
    has_user_function: bool = False
    """Whether a `python` step may read columns that the spec does not name."""
    fingerprint_columns: frozenset[str] = frozenset()
    """The typed columns that decide splits. A hidden column gets the fingerprints of their untyped values."""
    only_declared: frozenset[str] = frozenset()
    """The columns that the spec names under `types` and nowhere else."""
    virtual_columns: frozenset[str] = frozenset()
    """The virtual columns that the spec uses, such as `_path`."""
    stage: Stage = READ
    """The stage at which the rows are counted."""
    only_positions: Indices | None = field(default=None, compare=False)
    """The sorted positions of the only rows wanted, or None for all. `count_and_type` drops any that a reader adds."""

    @property
    def size_factor(self) -> int:
        """The factor by which blocks and tasks grow for a wide source, since each column has a fixed cost per batch."""
        return min(max(math.isqrt(len(self.seen) // 4), 1), _MAX_SIZE_FACTOR)

    def wanted_rows(self, position: Indices) -> Mask:
        """Return which of some rows are among `only_positions`, which must be set."""
        wanted = self.only_positions
        assert wanted is not None
        return wanted.searchsorted(position, "right") > wanted.searchsorted(position)

    def select_columns(self, live: Container[str] | None, *, checks: bool) -> "ReadPlan":
        """Return a plan that produces only some columns.

        Args:
            live: The columns that are used later, or None for all.
            checks: Whether to keep the typed columns too, since converting them may reject a row.
        """
        if live is None or not self.seen:
            return replace(self, columns=None)
        needed = {name for name in (*self.required, *self.virtual_columns, FILE_COLUMN) if name in live}
        checked = self.types.keys() & (self.required | self.virtual_columns) if checks else set()
        return replace(self, columns=frozenset(needed | checked))


@dataclass(frozen=True)
class FileCheck:
    """One batch's result for a check that only a whole file can decide. One pass outweighs any number of failures."""

    file: int
    topic: str
    """The check's name."""
    message: str | None = None
    """Why the file fails, or None if the batch proves that it passes."""
    needs_whole_file: bool = False
    """Whether to ignore the result when only the first rows are read."""


@dataclass(frozen=True)
class Rows:
    """A reader's output: parsed rows, bad ones included, before `types`, `lists` and `missing` are applied."""

    columns: dict[str, Cells]
    position: Indices
    """`position_of(file, line)` for each row, ascending."""
    row_errors: Sequence[RowError] = ()
    """The row errors. Their rows are rejected."""
    originals: pa.Array | None = None
    """The original records for the reject file, as in `Batch`. If None, the columns serve, if all are Arrow arrays."""
    original_index: Indices | None = None
    """Each row's index into `originals`."""
    untyped: Mapping[str, pa.Array] = field(default_factory=dict)
    """For a reader that applies types itself: the plan's `fingerprint_columns` without their declared types."""
    skipped: Mask | None = None
    """The rows that are not data, such as a repeated header. They are counted as filtered."""
    checks: Sequence[FileCheck] = ()
    present: Mapping[str, Mask] = field(default_factory=dict)
    """For a schemaless reader: which rows have each of the plan's `expected` columns."""
    type_families: Sequence[tuple[str, str]] = ()
    """For columns whose type may differ between files: the result of `type_families`."""


class Reader:
    """The base class of source formats.

    A format implements `read_range`, or `read` to put several small files into one batch. To let workers share a large
    file, it also implements `is_splittable`, and `prescan` and `resolve_ranges` if rows cannot start at any byte. The
    rows must not depend on how a file is split. Text formats inherit all that from `LineReader`.
    """

    untyped: ClassVar[bool] = False
    """Whether the cells are text without a type of their own."""
    schemaless: ClassVar[bool] = False
    """Whether each row has its own keys, as in JSON. A required column that a row lacks is then null."""
    ignores_case: ClassVar[bool] = False
    """Whether a `required` column also matches a key in another letter case."""
    has_headers: ClassVar[bool] = False
    """Whether each file names its own columns, so that later files are peeked for those that the first lacks."""
    is_compact: ClassVar[bool] = False
    """Whether rows take several times more room in memory than in the file, as with a compressed file."""
    extra: ClassVar[str | None] = None
    """The extra that has the format's library. Import that in functions, since serving uses the class without it."""

    def __init__(self, read_plan: ReadPlan, block_bytes: int | None = None) -> None:
        if self.extra:
            require_extra(self.extra, f"format: {read_plan.options.format}")
        self.read_plan = read_plan
        self.options = read_plan.options
        self.block_bytes = block_bytes or BLOCK_BYTES * read_plan.size_factor

    def read(self, byte_ranges: Sequence[ByteRange]) -> Iterator[Rows]:
        """Yield the rows of consecutive byte ranges, in batches of about `block_bytes`.

        Raise `InputError` for a file that cannot be read. Report a bad row as a row error instead.
        """
        for byte_range in byte_ranges:
            yield from self.read_range(byte_range)

    def read_range(self, byte_range: ByteRange) -> Iterator[Rows]:
        """Yield the rows of one byte range, which is a whole file unless `is_splittable`."""
        raise NotImplementedError

    def peek(self, file: InputFile) -> Rows | ColumnTypes | None:
        """Return a file's first rows with all their columns, or only the column types. Do not scan the whole file.

        An empty dict means that the columns are unknown. None means that the file is empty, so the next one is tried.
        """
        return next(iter(self.read([ByteRange(file)])), None)

    def uuids(self, files: Sequence[InputFile]) -> frozenset[FieldPath]:
        """Return the columns and fields that are stored as UUIDs."""
        return frozenset()

    def is_splittable(self, file: InputFile) -> bool:
        """Return whether the file can be read as several byte ranges."""
        return False

    def supports_stripes(self, file: InputFile) -> bool:
        """Return whether `read` honours `ByteRange.stripes` for this file."""
        return False

    def prescan(self, byte_range: ByteRange) -> Any:
        """Return what `resolve_ranges` needs to know about one byte range. Ranges are pre-scanned in parallel."""
        return None

    def resolve_ranges(self, prescans: Sequence[tuple[ByteRange, Any]]) -> Iterable[ByteRange]:
        """Return the byte ranges to read, given one file's evenly cut ranges in order, each with its pre-scan."""
        return [byte_range for byte_range, _ in prescans]

    def wants(self, name: str) -> bool:
        """Return whether a column must be produced."""
        return self.read_plan.columns is None or name in self.read_plan.columns

    def is_used(self, name: str) -> bool:
        """Return whether the spec may use a column, in this pass or another."""
        return name in self.read_plan.required or self.read_plan.has_user_function or not self.read_plan.seen

    def check_columns(self, file: InputFile, names: Iterable[str]) -> None:
        """Raise `InputError` if a file with the columns `names` does not fit the plan.

        It may lack a required column only if that is not `expected`, is not there in another letter case, and some
        other required column is there.
        """
        names, required = list(names), self.read_plan.required
        folded = {name.casefold() for name in names}
        for name in sorted(required.difference(names)):
            may_lack = not required.isdisjoint(names) and name.casefold() not in folded
            if may_lack and name not in self.read_plan.expected:
                continue
            if name in folder_values(file.name):
                raise InputError(f"{file.path}: {folder_clash_message(name, file)}")
            advice = f"; if it is meant to be missing there, {coalesce_advice(name)}" if may_lack else ""
            found = unknown("column", name, names)
            raise InputError(f"{file.path}: a column that the spec needs is missing: {found}{advice}")

    def absent_columns(self, names: Iterable[str], count: int) -> dict[str, pa.Array]:
        """Return `count` nulls for each required column that is not among a file's `names`."""
        seen, lists = self.read_plan.seen, self.options.lists
        return {
            name: pa.nulls(count, None if name in lists else seen.get(name))
            for name in sorted(self.read_plan.required.difference(names))
            if self.wants(name)
        }


def coalesce_advice(name: str) -> str:
    """Return the advice on the step that lets a file lack a column."""
    if name.isidentifier():
        return f"start the steps with `derive: {{{name}: coalesce({name})}}`"
    key, sql = json.dumps(name, ensure_ascii=False), '"' + name.replace('"', '""') + '"'
    return f"start the steps with `derive: {{{key}: {json.dumps(f'coalesce({sql})', ensure_ascii=False)}}}`"
