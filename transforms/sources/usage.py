"""`Usage` tells which columns and nested fields the spec uses. Only a fault in one of those costs a row."""

import re
from functools import cached_property

from recordmill.transforms.sources.fields import FieldPath
from recordmill.transforms.sources.reader import ReadPlan

_FIELD = re.compile(r"""\.\s*(\w+)|"((?:[^"]|"")*)"|'((?:[^']|'')*)'""")


class Usage:
    def __init__(self, read_plan: ReadPlan) -> None:
        self.read_plan = read_plan
        self.opaque = read_plan.opaque
        self.takes_every_key = read_plan.opaque and (read_plan.fields is None or read_plan.fields.opaque)

    def column(self, name: str) -> bool:
        read_plan = self.read_plan
        return (
            name in read_plan.required
            or name in read_plan.types
            or (not read_plan.seen and name.casefold() in self._names)
        )

    def field(self, name: str) -> bool:
        """Return whether some expression may name the field, as in `a.name` or `a['name']`."""
        return name.casefold() in self._fields

    def is_named(self, path: FieldPath) -> bool:
        fields = self.read_plan.fields
        return self.field(path[-1]) or (fields is not None and bool(fields.spellings(path)))

    def is_whole(self, path: FieldPath) -> bool:
        """Return whether a step compares, hashes or converts the object at `path`, or one around it."""
        return self.read_plan.fields is not None and self.read_plan.fields.is_whole(path)

    def is_written(self, path: FieldPath) -> bool:
        return self.read_plan.fields is not None and self.read_plan.fields.is_written(path)

    def is_text(self, path: FieldPath) -> bool:
        return self.read_plan.fields is not None and self.read_plan.fields.is_text(path)

    def may_be_text(self, path: FieldPath) -> bool:
        return self.read_plan.fields is not None and self.read_plan.fields.may_be_text(path)

    def is_read(self, path: FieldPath) -> bool:
        """Return whether the values of a field can change a record, if only by the hash of its whole row."""
        fields = self.read_plan.fields
        return fields is None or self.read_plan.columns is None or fields.is_used(path) or self.field(path[-1])

    def ignores_case(self, path: FieldPath) -> bool:
        return self.read_plan.fields is not None and self.read_plan.fields.ignores_case(path)

    def is_late(self, path: FieldPath) -> bool:
        """Return whether a step that may read anything gets a column or field to which the head gave no type."""
        fields = self.read_plan.fields
        return fields is not None and fields.opaque and path not in fields.typed_by_head

    @cached_property
    def _names(self) -> set[str]:
        return {name.casefold() for name in self.read_plan.names}

    @cached_property
    def _fields(self) -> set[str]:
        return {
            word + double.replace('""', '"') + single.replace("''", "'")
            for text in self._names
            for word, double, single in _FIELD.findall(text)
        }
