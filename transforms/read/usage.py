"""`Usage` tells which columns and nested fields the spec uses. Only a fault in one of those costs a row."""

import re
from functools import cached_property

from recordmill.transforms.read.reader import ReadPlan

_FIELD = re.compile(r"""\.\s*(\w+)|"((?:[^"]|"")*)"|'((?:[^']|'')*)'""")


class Usage:
    def __init__(self, read_plan: ReadPlan) -> None:
        self.read_plan = read_plan
        self.opaque = read_plan.opaque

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
