"""`FieldUse` says how far into a source's columns the spec looks. Only there must all batches agree on the types."""

from dataclasses import dataclass
from functools import cached_property

FieldPath = tuple[str, ...]
"""A column's name, and then those of the fields below it. Lists add nothing to a path."""


@dataclass(frozen=True)
class FieldUse:
    named: frozenset[FieldPath] = frozenset()
    """The columns and fields that the spec reads, the fields as it spells them."""
    whole: frozenset[FieldPath] = frozenset()
    """Those of which every field counts, as in `dedupe` or `to_json`."""
    loose: frozenset[str] = frozenset()
    """The columns that go straight from their batch into features, and so may have another type in each file."""
    opaque: bool = False
    """Whether a step may read anything."""
    typed_by_head: frozenset[FieldPath] = frozenset()
    """The columns and fields that have a value in the head. Such a step may rely on their kinds."""
    written: frozenset[FieldPath] = frozenset()
    """Those whose objects are needed as they were written, as a chat's messages are. They are used whole too."""

    def is_written(self, path: FieldPath) -> bool:
        """Return whether the objects at a path carry their JSON text. SQL may take those below them apart too."""
        path = _folded(path)
        ends = [len(path)] if self.opaque else range(1, len(path) + 1)
        return any(path[:end] in self._written for end in ends)

    def is_text(self, path: FieldPath) -> bool:
        """Return whether a field is read as text, whatever it holds, since its object's JSON text has its value."""
        return len(path) > 1 and not self.opaque and self.is_written(path[:-1]) and not self.spellings(path)

    def may_be_text(self, path: FieldPath) -> bool:
        """Return whether a field lies within a field of a written object, and so is text if it has several kinds."""
        return any(_folded(path[:end]) in self._written for end in range(1, len(path) - 1))

    def is_whole(self, path: FieldPath) -> bool:
        """Return whether the path is used whole, or lies below one that is."""
        path = _folded(path)
        return any(path[:end] in self._whole for end in range(1, len(path) + 1))

    def is_used(self, path: FieldPath) -> bool:
        return self.opaque or self.is_whole(path) or bool(self.spellings(path))

    def ignores_case(self, path: FieldPath) -> bool:
        """Return whether a field is reached only by its name, which SQL matches in any letter case."""
        return bool(self.spellings(path)) and not (self.opaque or self.is_whole(path[:-1]))

    def spellings(self, path: FieldPath) -> set[str]:
        """Return how the spec spells the last name of a path. SQL matches a field in any letter case."""
        return self._spellings.get(_folded(path), set())

    @cached_property
    def _whole(self) -> set[FieldPath]:
        return set(map(_folded, self.whole))

    @cached_property
    def _written(self) -> set[FieldPath]:
        return set(map(_folded, self.written))

    @cached_property
    def _spellings(self) -> dict[FieldPath, set[str]]:
        spellings: dict[FieldPath, set[str]] = {}
        for path in self.named:
            for end, name in enumerate(path, 1):
                spellings.setdefault(_folded(path[:end]), set()).add(name)
        return spellings


def _folded(path: FieldPath) -> FieldPath:
    return (path[0], *(name.casefold() for name in path[1:]))
