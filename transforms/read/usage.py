"""Which columns and nested fields the spec uses. Only a fault in one of those costs a row."""

import re
from functools import cached_property

from recordmill.transforms.read.reader import Reading

_FIELD = re.compile(r"""\.\s*(\w+)|"((?:[^"]|"")*)"|'((?:[^']|'')*)'""")


class Usage:
    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.opaque = reading.opaque

    def column(self, name: str) -> bool:
        reading = self.reading
        return (
            name in reading.required or name in reading.types or (not reading.seen and name.casefold() in self._names)
        )

    def field(self, name: str) -> bool:
        """Whether some expression may name the field, as in `a.name` or `a['name']`."""
        return name.casefold() in self._fields

    @cached_property
    def _names(self) -> set[str]:
        return {name.casefold() for name in self.reading.names}

    @cached_property
    def _fields(self) -> set[str]:
        return {
            word + double.replace('""', '"') + single.replace("''", "'")
            for text in self._names
            for word, double, single in _FIELD.findall(text)
        }
