"""An analysis is the one way to look at all the data. It gives an artifact, which steps of later passes use."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import pyarrow as pa

from recordmill.transforms.dataset.versions import WORK
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.shuffle.spill import deserialise, write_table
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.storage import storage


@dataclass(frozen=True)
class Observation:
    """A step shows some columns to an analysis, as they are when the rows reach the step."""

    analysis: str
    columns: tuple[ColumnUse, ...]
    settings: Any = None
    """Whatever else the analysis must know about this step."""
    artifacts: tuple[str, ...] = ()
    """The earlier analyses whose artifacts `Analysis.select` needs."""


class Partial(Protocol):
    """A partial result holds what one worker has found so far."""

    @property
    def is_large(self) -> bool:
        """Return whether it should be handed on now, and not at the end of the bundle."""

    def table(self) -> pa.Table:
        """Return it as a table with a `KEY` column. Rows with equal keys meet in one call of `reduce`."""


class Analysis:
    """An analysis runs as `partial` on the workers, `reduce` on each bucket of an exchange, and `finish` once.

    Its artifact must not depend on how the rows were cut into batches, nor on the order in which results arrive.
    """

    gives_ids: ClassVar[bool] = False
    """Whether steps use the artifact to make ids."""
    skips_ids: ClassVar[bool] = False
    """Whether it goes without the steps that make or read ids, as far as its own columns do not need them."""
    fits_values: ClassVar[bool] = False
    """Whether the artifact is a step's `FittedValues`, which only change that step's column."""
    picks_rows: ClassVar[bool] = False
    """Whether the artifact decides which rows stay, so that it must see just those that reach its step in the end."""
    activity: ClassVar[str] = "Looking at the data"
    """What the progress display calls it."""

    def __init__(self, name: str, splits: tuple[int, ...] | None = None) -> None:
        self.name = name
        self.splits = splits
        """The splits whose rows it sees, or None for all of them."""

    def select(self, batch: Batch, artifacts: Mapping[str, Any]) -> Batch:
        """Return what `partial` is to see of a batch of the observed columns."""
        return batch

    def partial(self, batch: Batch, observation: Observation, earlier: Any) -> Partial | None:
        """Add a batch of the observed columns to the `earlier` partial result, which is None at first."""
        raise NotImplementedError

    def of_part(self, table: pa.Table, rank: int) -> pa.Table:
        """Prepare a partial result of an incremental build, in which rows' places are in order only within a part.

        `rank` is the place of the table's part among the others.
        """
        return table

    def reduce(self, tables: Iterable[pa.Table]) -> pa.Table:
        """Combine the partial results of one bucket."""
        raise NotImplementedError

    def finish(self, parts: Iterable[pa.Table]) -> Any:
        """Return the artifact from the results of `reduce`. There may be none, as when a spec is being checked."""
        raise NotImplementedError

    def save(self, artifact: Any, folder: str) -> Any:
        """Write the artifact into a version's folder, and return what the manifest says about it."""
        raise NotImplementedError

    def loader(self) -> Callable[[str], Any]:
        """Return a small function that reads the artifact back from such a folder."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any] | None:
        """Return what must be alike for another dataset's artifact to stand in, or None if none can."""
        return None

    def continuing(self, dataset: str) -> "Analysis":
        """Return the analysis with whatever it takes over from the dataset's earlier versions."""
        return self

    def extras(self) -> list[str]:
        """Return the optional dependencies that the workers need for it."""
        return []

    @property
    def is_refitted(self) -> bool:
        """Return whether new data can change what the artifact does to old rows."""
        return True


class TableAnalysis(Analysis):
    """The artifact of such an analysis is a table that only the build needs, and that is not published."""

    def __init__(self, name: str, file_name: str) -> None:
        super().__init__(name)
        self._path = storage.join(WORK, f"{file_name}.arrows")

    def save(self, artifact: pa.Table, folder: str) -> None:
        with storage.open_write(storage.join(folder, self._path)) as file:
            write_table(artifact, file)

    def loader(self) -> Callable[[str], pa.Table]:
        return functools.partial(_load_table, self._path)


def _load_table(path: str, folder: str) -> pa.Table:
    return deserialise(storage.read_bytes(storage.join(folder, path)))
