"""A column's history is followed back through the steps here, from what the steps say about themselves."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from recordmill.transforms.steps.base.step import RowEffect, Step


@dataclass(frozen=True)
class Column:
    """This is the column of a name as it is before the step at `index`."""

    name: str
    index: int


class History:
    def __init__(self, steps: Sequence[Step], source_columns: Collection[str]) -> None:
        self.steps = steps
        # A plain name in SQL is a column even where the source's columns are not known.
        self._names = {*source_columns, *(name for step in steps for name in (*step.writes, *(step.adds or ())))}
        if not source_columns or any(step.opaque for step in steps):
            self._names.update(name for step in steps for use in step.reads for name in use.refs)

    def last_change(self, column: Column) -> int | None:
        """Return the index of the last step that wrote or reshaped a column, if one did."""
        for index in reversed(range(column.index)):
            if column.name in self.steps[index].writes or column.name in self.steps[index].reshapes:
                return index
        return None

    def through_copies(self, column: Column) -> Column:
        """Return the column that another is a copy of, perhaps over several steps, or else itself."""
        while (index := self.last_change(column)) is not None and (name := self.steps[index].copies(self._names)):
            column = Column(name, index)
        return column

    def ids_step(self, column: Column) -> int | None:
        """Return the index of the step whose ids a column holds, just as that step wrote them."""
        column = self.through_copies(column)
        index = self.last_change(column)
        if index is None or not self.steps[index].ids_of():
            return None
        return index if column.name == self.steps[index].writes[0] else None  # Masks and labels come after the ids.

    def origin(self, column: Column) -> tuple[str, int | None]:
        """Return something that is equal for a column, its copies and its ids."""
        while (index := self.ids_step(column)) is not None and (ids := self.steps[index].ids_of()):
            column = Column(ids.column, index)
        column = self.through_copies(column)
        return column.name, self.last_change(column)

    def stays_until(self, column: Column) -> int:
        """Return the index of the first later step that may change a column, or the number of steps."""
        for index, step in enumerate(self.steps[column.index :], column.index):
            is_gathered = step.effect is RowEffect.MERGED and column.name not in step.key
            if step.opaque or is_gathered or column.name in step.writes or column.name in step.reshapes:
                return index
        return len(self.steps)

    def makers(self, column: Column, since: int = 0) -> tuple[list[Step], set[str]]:
        """Return the steps that a column's values come from, in order, and the columns that those start from."""
        makers, wanted = [], {column.name}
        for step in reversed(self.steps[since : column.index]):
            if not wanted.isdisjoint(step.writes):
                wanted.difference_update(step.writes)
                wanted.update(name for use in step.reads for name in use.resolve(self._names))
                makers.append(step)
            elif not wanted.isdisjoint(step.reshapes):
                makers.append(step)
        return makers[::-1], wanted
