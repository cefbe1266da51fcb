"""A source format implements `Reader`. A new one is a file in `formats/`, its model, and a line in `registry`."""

import json
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import pyarrow as pa

from recordmill.schemas.errors import InputError, Location, unknown
from recordmill.schemas.output import Limits
from recordmill.transforms.accounting.stages import READ, Stage
from recordmill.transforms.kernels.arrays import Indices, Mask
from recordmill.transforms.rows.cells.convert import Cells
from recordmill.transforms.rows.faults import Fault
from recordmill.transforms.sources.doubts import Doubt
from recordmill.transforms.sources.fields import FieldPath, FieldUse
from recordmill.transforms.sources.parts import InputFile, Part, clashing_folder, folder_values

BLOCK_BYTES = 4 << 20
"""About how much input makes one batch."""
_MOST_ENLARGEMENT = 8
FILE_COLUMN = "_file"

ColumnTypes = dict[str, pa.DataType | None]
"""The columns of a source. A type is None where only reading the data would tell."""


@dataclass(frozen=True)
class ReadPlan:
    """A read plan says how one source is read."""

    options: Any
    """The source's model from the spec."""
    at: Location = ("source",)
    limits: Limits = field(default_factory=Limits)
    names: frozenset[str] = frozenset()
    """Every name that the spec may mean as a column. A header is matched against these, whatever its letter case."""
    required: frozenset[str] = frozenset()
    """The columns that the spec uses, as settled by the first file."""
    expected: frozenset[str] = frozenset()
    """Those that the spec does not declare as missing at times. No whole file may lack one."""
    expected_fields: frozenset[FieldPath] = frozenset()
    """The nested fields that no whole file may lack."""
    cast: frozenset[str] = frozenset()
    """The columns without a declared type that SQL casts to numbers, where `decimal` is a comma."""
    awaited: frozenset[str] = frozenset()
    """The columns that the spec uses if the source has them, and that it has not shown yet."""
    columns: frozenset[str] | None = None
    """The columns to produce, or None for all. A reader may produce more."""
    types: Mapping[str, str] = field(default_factory=dict)
    """The declared types, and those of the features that take a text column unchanged."""
    seen: ColumnTypes = field(default_factory=dict)
    """What `peek` found, for formats whose batches might otherwise differ in type."""
    fields: FieldUse | None = None
    """Where batches must have the types in `seen`. None if that is not checked."""
    uuids: frozenset[FieldPath] = frozenset()
    """The columns and fields that the first file stores as UUIDs."""
    depths: dict[str, int] = field(default_factory=dict)
    """How many levels of lists the spec takes a column to have, where it says."""
    opaque: bool = False
    """Whether a step may read columns that the spec does not name."""
    as_read: frozenset[str] = frozenset()
    """The typed columns that decide splits. Each gets a note of its values from before it had its type."""
    only_declared: frozenset[str] = frozenset()
    """The columns that the spec names under `types` and nowhere else."""
    from_places: frozenset[str] = frozenset()
    """The columns that the spec names and that come from where a row lies, since the files lack them."""
    stage: Stage = READ

    @property
    def enlargement(self) -> int:
        """Return how many times larger blocks and tasks are made, since each column of a batch has a fixed cost."""
        return min(max(math.isqrt(len(self.seen) // 4), 1), _MOST_ENLARGEMENT)

    def producing(self, live: Container[str] | None, *, checks: bool) -> "ReadPlan":
        """Return the plan that gives only the `live` columns and, with `checks`, the typed ones that may reject a row.

        None stands for every column.
        """
        if live is None or not self.seen:
            return replace(self, columns=None)
        needed = {name for name in (*self.required, *self.from_places, FILE_COLUMN) if name in live}
        checked = self.types.keys() & (self.required | self.from_places) if checks else set()
        return replace(self, columns=frozenset(needed | checked))


@dataclass(frozen=True)
class Rows:
    """A format finds these rows, bad ones included. `source.py` applies `types`, `lists` and the rejects."""

    columns: dict[str, Cells]
    position: Indices
    """`position_of(file, line)` for each row, ascending."""
    faults: Sequence[Fault] = ()
    originals: pa.Array | None = None
    """As in `Batch`. Left out, the columns are the original row, and must be Arrow arrays."""
    origin: Indices | None = None
    untyped: Mapping[str, pa.Array] = field(default_factory=dict)
    """For a reader that applies types itself: the `as_read` columns as they would be without theirs."""
    skipped: Mask | None = None
    """The rows that are no data, such as a repeated header. They are counted as filtered."""
    doubts: Sequence[Doubt] = ()
    present: Mapping[str, Mask] = field(default_factory=dict)
    """Where rows may lack columns: which rows have each of the `expected` ones."""
    own_types: Sequence[tuple[str, str]] = ()
    """For a reader whose files may differ in type unforeseen: what `own_types` says of these rows."""


class Reader:
    """Reads the files of one format. The rows must not depend on how the files were divided into parts."""

    untyped: ClassVar[bool] = False
    """Whether the cells are text without a type of their own."""
    varying: ClassVar[bool] = False
    """Whether rows may lack columns. Then a required column that a row lacks is null."""
    ignores_case: ClassVar[bool] = False
    """Whether `peek` gives a `required` column that the rows have only in another letter case."""
    has_headers: ClassVar[bool] = False
    """Whether each file names its own columns, unless the source has `columns`, and only `peek` tells them."""

    def __init__(self, read_plan: ReadPlan, block_bytes: int | None = None) -> None:
        self.read_plan = read_plan
        self.options = read_plan.options
        self.block_bytes = block_bytes or BLOCK_BYTES * read_plan.enlargement

    def read(self, parts: Sequence[Part]) -> Iterator[Rows]:
        """Yield the rows of consecutive parts, in bounded batches. A file that cannot be read raises `InputError`."""
        for part in parts:
            yield from self.read_part(part)

    def read_part(self, part: Part) -> Iterator[Rows]:
        raise NotImplementedError

    def peek(self, file: InputFile) -> Rows | ColumnTypes | None:
        """Return the first rows with all their columns, or what is known without them. It must not scan the file.

        An empty dict says that nothing is known, and None that the file is empty and the next one should be tried.
        """
        return next(iter(self.read([Part(file)])), None)

    def uuids(self, files: Sequence[InputFile]) -> frozenset[FieldPath]:
        """Return the columns and fields that are stored as UUIDs."""
        return frozenset()

    def divisible(self, file: InputFile) -> bool:
        """Return whether `settle` can turn byte ranges of this file into parts."""
        return False

    def takes_stripes(self, file: InputFile) -> bool:
        """Return whether `read` heeds the `stripes` of a part that is this whole file."""
        return False

    def survey(self, part: Part) -> Any:
        """Return what `settle` needs to know about one byte range. Ranges are surveyed in parallel."""
        return None

    def settle(self, surveys: Sequence[tuple[Part, Any]]) -> Iterable[Part]:
        """Turn the byte ranges of one file, in order, into the parts to read."""
        return [part for part, _ in surveys]

    def wants(self, name: str) -> bool:
        return self.read_plan.columns is None or name in self.read_plan.columns

    def check_columns(self, file: InputFile, names: Iterable[str]) -> None:
        """Stop if a file lacks an expected column, has one in another letter case, or has none that is required."""
        names, required = list(names), self.read_plan.required
        folded = {name.casefold() for name in names}
        for name in sorted(required.difference(names)):
            may_lack = not required.isdisjoint(names) and name.casefold() not in folded
            if may_lack and name not in self.read_plan.expected:
                continue
            if name in folder_values(file.name):
                raise InputError(f"{file.path}: {clashing_folder(name, file)}")
            advice = f"; if it is meant to be missing there, {coalescing(name)}" if may_lack else ""
            found = unknown("column", name, names)
            raise InputError(f"{file.path}: a column that the spec needs is missing: {found}{advice}")

    def absent_columns(self, names: Iterable[str], count: int) -> dict[str, pa.Array]:
        """Return missing values for each required column that is not among a file's `names`."""
        seen, lists = self.read_plan.seen, self.options.lists
        return {
            name: pa.nulls(count, None if name in lists else seen.get(name))
            for name in sorted(self.read_plan.required.difference(names))
            if self.wants(name)
        }


def coalescing(name: str) -> str:
    """Give the step that lets a file lack a column."""
    if name.isidentifier():
        return f"start the steps with `derive: {{{name}: coalesce({name})}}`"
    key, sql = json.dumps(name, ensure_ascii=False), '"' + name.replace('"', '""') + '"'
    return f"start the steps with `derive: {{{key}: {json.dumps(f'coalesce({sql})', ensure_ascii=False)}}}`"
