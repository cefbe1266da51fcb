"""What a step implements. A new step is a `Step` in a file of its own, its model, and a line in `registry`."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pyarrow as pa

from recordmill.schemas.errors import Location
from recordmill.schemas.manifest import IdSource
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.exchange.buckets import Bucket
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.text.counting import TokenCounts
from recordmill.transforms.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Lineage:
    """What is known about a column from the spec alone."""

    untyped: bool = False
    """Text from a source, with no declared type."""
    derived: bool = False
    vocabulary: str | None = None
    ids: IdSource | None = None
    image: bool = False
    exploded: bool = False


@dataclass
class Context:
    """What a step may use while it runs."""

    counter: RowCounter
    vocabularies: Mapping[str, Vocabulary] = field(default_factory=dict)
    broadcast: dict[str, Any] = field(default_factory=dict)
    """By label: the index of a join's small source, or what a step's survey found."""
    counts: TokenCounts | None = None


class Step:
    """A step that needs only one batch at a time. It must take an empty batch, which is how a spec is checked."""

    opaque: ClassVar[bool] = False
    """Whether it may read and write any column."""
    only_rejects: ClassVar[bool] = False
    """Whether it leaves the rows as they are, apart from those that it rejects."""
    fans_out: ClassVar[bool] = False
    spread_rows: int | None = None
    """For a step that is slow for each row: deal its input out to the workers in pieces of this many rows."""

    def __init__(self, options: Any, at: Location, spec: Spec) -> None:
        self.options, self.at = options, at
        self.label = f"steps[{at[1]}] {at[2]}" if at[0] == "steps" else str(at[0])
        self.wants: list[ColumnUse] = []
        self.writes: list[str] = []
        """The columns that it adds or gives other values."""
        self.vocabularies: list[str] = []
        """The vocabularies that it uses."""
        self.typed = True
        """Whether an empty batch shows the types of what it writes."""
        self.keep: frozenset[str] | None = None
        """The columns that later steps need, or None for all."""
        self.surveys = False
        """Whether it needs the least of what `survey` finds in all the batches. It must have `spread_rows`."""

    def apply(self, batch: Batch, context: Context) -> Iterable[Batch]:
        """The resulting rows, in bounded batches. Rows are dropped only through `context.ledger`."""
        raise NotImplementedError

    def trace(self, columns: dict[str, Lineage]) -> None:
        """Update what is known about the columns, or refuse what the spec asks of them."""
        columns.update(dict.fromkeys(self.writes, Lineage(derived=True)))

    def survey(self, batch: Batch) -> list[Any]:
        return []

    def without_ids(self, names: set[str]) -> "Step":
        """A copy for the pass that counts tokens, where the columns `names` do not hold the ids that they will."""
        return copy.copy(self)

    def extras(self) -> list[str]:
        """The optional dependencies that the step needs."""
        return []

    @property
    def exchanges(self) -> bool:
        """Whether rows must meet rows of other batches. Then `send` and `merge` stand in for `apply`."""
        return False

    def send(self, batch: Batch, context: Context) -> Iterator[tuple[str, pa.Table]]:
        """The batch as (side, table with a `KEY` column)."""
        raise NotImplementedError

    def merge(self, bucket: Bucket, context: Context) -> Iterator[Batch]:
        raise NotImplementedError
