"""A source's columns are followed through the steps, to tell which fields are named and which objects used whole."""

from collections.abc import Sequence

import pyarrow as pa

from recordmill.transforms.kernels.arrays import leaf_type
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.sources.fields import FieldPath
from recordmill.transforms.sources.reader import ColumnTypes

Paths = frozenset[FieldPath]
"""The parts of the source that a value may be."""
NO_PATHS: Paths = frozenset()
_WITHIN = "\0within"
"""Stands before a path that a value is not, but holds somewhere."""


class FieldTrace:
    """Each step adds to this in `Step.trace_fields`. The steps know the source's columns with a `prefix`."""

    def __init__(self, seen: ColumnTypes, prefix: str) -> None:
        self.columns: dict[str, Paths] = {prefix + name: frozenset([(name,)]) for name in seen}
        self.flat = {name for name, kind in seen.items() if not _may_hold_objects(kind)}
        self.named: set[FieldPath] = set()
        self.whole: set[FieldPath] = set()
        self.written: set[FieldPath] = set()

    def read(self, use: ColumnUse) -> dict[str, Paths]:
        """Note that some columns are read, and return what each of them may be."""
        read = {name: self.columns.get(name, NO_PATHS) for name in use.resolve(self.columns)}
        self.named.update(*map(_own, read.values()))
        return read

    def below(self, paths: Paths, fields: Sequence[str]) -> Paths:
        """Note that a field of these objects is read, or one further down, and return it."""
        below = frozenset((*path, *fields) for path in _own(paths))
        self.named.update(below)
        return below | (paths - _own(paths))

    def use_whole(self, *values: Paths) -> None:
        self.whole.update(*map(_own, values))

    def use_as_written(self, *values: Paths) -> None:
        """Note that the objects in some values must keep their types, nulls and order of keys."""
        self.written.update(path[path[0] == _WITHIN :] for paths in values for path in paths)

    def gathered(self, *values: Paths) -> Paths:
        """Return a list or an object that is made of some values, in a way that is not followed."""
        self.use_whole(*values)
        return frozenset(path if path[0] == _WITHIN else (_WITHIN, *path) for paths in values for path in paths)

    def write(self, names: Sequence[str], paths: Paths = NO_PATHS) -> None:
        self.columns.update(dict.fromkeys(names, paths))


def _own(paths: Paths) -> Paths:
    return frozenset(path for path in paths if path[0] != _WITHIN)


def _may_hold_objects(kind: pa.DataType | None) -> bool:
    return kind is None or pa.types.is_struct(leaf_type(kind)) or pa.types.is_null(leaf_type(kind))
