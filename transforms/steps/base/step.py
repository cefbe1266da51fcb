"""A step describes itself, so that the planner needs to name no step's class.

A new step is a `Step` in a file of its own, its model in the spec, and a line in `registry`.
"""

import copy
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar, Self

import pyarrow as pa

from recordmill.schemas.errors import Location
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.stages import Stage, StageKind
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.sources.parts import InputFile
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.sources.tasks import ReadTasks
from recordmill.transforms.steps.base.analysis import Analysis, Observation, Partial
from recordmill.transforms.steps.base.column import KnownColumns, Lineage
from recordmill.transforms.steps.base.fields import FieldTrace


class RowEffect(Enum):
    """This is what a step does to the number of rows, apart from those that it rejects."""

    SAME = auto()
    FEWER = auto()
    MORE = auto()
    """A row may give any number of children, or none."""
    MERGED = auto()


@dataclass(frozen=True)
class Branch:
    """A branch is a source: how it is read, its files, and the steps that its rows go through."""

    read_plan: ReadPlan
    files: tuple[InputFile, ...] = ()
    tasks: ReadTasks = field(default_factory=ReadTasks)
    steps: tuple["Step", ...] = ()
    members: tuple["Branch", ...] = ()
    """For a spec with `sources`, a branch for each. `read_plan` then only tells which columns they all give."""

    @property
    def readers(self) -> tuple["Branch", ...]:
        """Return the branches that read the files, by `InputFile.source`."""
        return self.members or (self,)

    @property
    def member_steps(self) -> list["Step"]:
        return [step for member in self.members for step in member.steps]


@dataclass(frozen=True)
class SecondSource:
    """A step asks for a source of its own. Later steps know that source's columns with `prefix` before their names."""

    read_plan: ReadPlan
    reads: tuple[ColumnUse, ...]
    prefix: str


@dataclass(frozen=True)
class IdsOf:
    """A column holds the ids of another column's values."""

    column: str
    vocabulary: str
    whole: bool
    """Whether each value is one token."""


@dataclass
class Context:
    """A context holds what a step may use and change while it runs. Each bundle has its own."""

    counter: RowCounter
    artifacts: Mapping[str, Any] = field(default_factory=dict)
    """The results of earlier passes, by the name of their analysis."""
    analyses: Mapping[str, Analysis] = field(default_factory=dict)
    """The analyses of this pass. The last pass has none."""
    partials: dict[str, Partial | None] = field(default_factory=dict)
    state: dict[Stage, Any] = field(default_factory=dict)
    """What each step keeps between batches. For a branch that is not exchanged, it is the result of `gather`."""
    has_statistics: bool = True
    """Whether the statistics will read the records' notes."""

    @property
    def makes_records(self) -> bool:
        return not self.analyses


class Step:
    """A step turns a batch into batches. It must take a batch without rows, which is how a spec is checked.

    A step never changes once it is made. The planner asks for changed copies, and running keeps its state in the
    context. Making one touches no file.
    """

    # What the step does to columns.
    reads: tuple[ColumnUse, ...] = ()
    writes: tuple[str, ...] = ()
    """The columns that it makes, or replaces."""
    reshapes: tuple[str, ...] = ()
    """The columns whose lists it takes apart."""
    adds: tuple[str, ...] | None = ()
    """The columns that it takes from its branch, or None if only the data can tell."""
    opaque: ClassVar[bool] = False
    """Whether it may read and write any column."""
    fitted_column: str | None = None
    """For a fitted step, the column that it makes its own from."""
    reads_spelling: bool = False
    """Whether it takes text as it is spelled, so that 4 and 4.0 differ."""
    typed: bool = True
    """Whether a batch without rows shows the types of what it writes."""
    draws: ClassVar[bool] = False
    """Whether what it writes is drawn anew for each row's place, so that it cannot be served."""
    statistics_notes: tuple[str, ...] = ()
    """The notes that it leaves for the statistics, which a later fan-out would repeat."""

    # What it does to rows.
    effect: RowEffect = RowEffect.SAME
    overlaps: bool = False
    """For a step that merges rows, whether one row may go into several."""
    is_always_run: ClassVar[bool] = False
    """Whether later analyses must see its effect on the rows, even if that needs ids."""
    needs_splits: bool = False
    """Whether the rows must have their splits when they reach it."""
    key: tuple[str, ...] = ()
    """The columns on which it compares rows. It asks only whether their values are equal."""
    assigns_splits: ClassVar[bool] = False
    reads_whole_row: bool = False
    needs_split_key: bool = False
    """Whether rows that differ in the source may share what it adds, so that a split by row would leak."""

    # What it needs besides its batch.
    artifacts: tuple[str, ...] = ()
    """The analyses whose artifacts it uses."""
    reports_misses: bool = False
    """Whether its results hold for artifacts that have only grown, unless it reports a miss to a `Watch`."""
    observations: tuple[Observation, ...] = ()
    """What it shows to analyses. The planner adds the steps that do the showing, which have `observes` set."""
    observes: ClassVar[bool] = False
    analyses: tuple[Analysis, ...] = ()
    """The analyses that belong to this step alone."""
    second_source: SecondSource | None = None
    looks_up: SecondSource | None = None
    """A second source of which no column reaches later steps."""
    extras: tuple[str, ...] = ()
    """The optional dependencies that it needs."""
    code: bytes | None = None
    """The content of a file that the version must keep, so that the step can be applied again."""

    # How it is run.
    exchanges: bool = False
    """Whether rows must meet rows of other batches. Then `send` and `merge` stand in for `apply`."""
    lines_up: bool = False
    """Whether what it sends is lined up as a stream, for `relay`. It then gives its rows in a new source order."""
    works_with_neighbours: ClassVar[bool] = False
    """Whether it is quicker beside steps like it."""
    takes_shared: ClassVar[bool] = False
    """Whether it can read shared columns. Otherwise those that it reads are unshared for it."""
    spread_rows: int | None = None
    """For a step that is slow for each row: deal its input out to the workers in pieces of this many rows."""
    preview_rows: int | None = None
    """For such a step, the most rows that a preview gives it."""

    # What the planner sets on its copies.
    keep: Container[str] | None = None
    """The columns that later steps need, or None for all."""
    is_first: bool = False
    """Whether it gets the columns as the source gives them, among which some may be needed by no step."""
    branch: Branch | None = None
    fan_out_follows: bool = False
    is_provisional: bool = False
    """Whether it works from a draft's size. It then rejects no row, since the fault may be the draft's."""
    split_columns: tuple[str, ...] = ()
    """For an opaque step, the columns that have decided the splits before it."""
    error_if_rows_added: str | None = None
    """The message with which the build stops if the step makes several rows of one."""

    def __init__(self, options: Any, at: Location, spec: Spec) -> None:
        self.options, self.at = options, at
        if at[0] == "sources":
            self.stage = Stage(StageKind.STEP, f"sources.{at[1]}.steps[{at[3]}] {at[4]}", str(at[1]))
        else:
            self.stage = Stage(StageKind.STEP, f"steps[{at[1]}] {at[2]}" if at[0] == "steps" else str(at[0]))

    def preceded_by(self, spec: Spec) -> list["Step"]:
        """Return the steps that prepare hidden columns for this one."""
        return []

    def replaced(self, **changes: Any) -> Self:
        """Return a copy in which some attributes have other values."""
        step = copy.copy(self)
        vars(step).update(changes)
        return step

    def prepared(self) -> Self:
        """Return the step after it has read or checked the files that the spec names for it."""
        return self

    def with_branch(self, branch: Branch) -> Self:
        """Return the step with its second source settled."""
        return self.replaced(branch=branch)

    def keeping(self, live: Container[str] | None, *, checks: bool) -> Self:
        """Return the step for a pass that needs only the `live` columns after it. See `ReadPlan.producing`."""
        return self.replaced(keep=live)

    def traced(self, columns: KnownColumns) -> Self:
        """Update what is known about the columns, or refuse what the spec asks of them. Return the step to run."""
        columns.update(dict.fromkeys(self.writes, Lineage(derived=True)))
        return self

    def trace_fields(self, trace: FieldTrace) -> None:
        """Tell which parts of a source's objects the step reads. Unless it only takes lists apart, that is all."""
        for use in self.reads:
            read = trace.read(use)
            if use.text not in self.reshapes:
                trace.use_whole(*read.values())
        trace.write(self.writes)

    def depths_before(self, depths: dict[str, int]) -> dict[str, int]:
        """Given how many levels of lists some columns have after the step, return those that are sure before it."""
        return {} if self.opaque else {name: depth for name, depth in depths.items() if name not in self.writes}

    def followed_by(self, later: Sequence["Step"]) -> Self:
        """Return the step as it is run just before some `later` ones, of whose work it may do a part."""
        return self

    def writing(self, wanted: Collection[str]) -> Self:
        """Return the step as it is if only the `wanted` columns are used after it. It may then read fewer."""
        return self

    def for_serving(self, code_path: str | None) -> "Step | None":
        """Return the step as it is applied to new rows, or None if it only chooses rows or joins them.

        `code_path` is where the version keeps the step's `code`.
        """
        return self if self.effect is RowEffect.SAME or self.writes else None

    def copies(self, known: Collection[str]) -> str | None:
        """Return the column that the step writes again under another name, if that is all that it does."""
        return None

    def ids_of(self) -> IdsOf | None:
        """Return what the step writes the ids of, if it does."""
        return None

    def stand_in(self) -> "Step | None":
        """Return a step that needs no artifact, and writes values that are equal where this step's would be."""
        return None

    def describe(self) -> str:
        """Say how the step makes its columns, so that two builds can tell whether they make a split key alike."""
        kind = self.at[4 if self.stage.source else 2]
        return f"{kind} {', '.join(use.text for use in self.reads)}"

    def apply(self, batch: Batch, context: Context) -> Iterable[Batch]:
        """Give the resulting rows in bounded batches. Every row lost or gained is told to `context.counter`."""
        raise NotImplementedError

    def send(self, batch: Batch, context: Context) -> Iterator[tuple[str, pa.Table]]:
        """Yield the batch for the exchange, as a side and a table with a `KEY` column."""
        raise NotImplementedError

    def relay(self, table: pa.Table) -> Iterator[tuple[str, pa.Table]]:
        """Yield rows that `exchange.stream` has lined up, for the step's own exchange."""
        raise NotImplementedError

    def merge(self, bucket: Bucket, context: Context) -> Iterator[Batch]:
        """Yield the rows that come of one bucket of the exchange."""
        raise NotImplementedError

    def send_branch(self, batch: Batch) -> tuple[str, pa.Table]:
        """Return a batch of the step's branch as `send` would."""
        raise NotImplementedError

    def gather(self, tables: Iterable[pa.Table]) -> Any:
        """Turn all the tables of `send_branch` into what `apply` looks for in `context.state`."""
        raise NotImplementedError
