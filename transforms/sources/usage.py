"""Which columns and nested fields the spec uses. A bad value rejects its row only if it is in one of them."""

import re
from functools import cached_property

from recordmill.transforms.sources.fields import FieldPath, FieldUse
from recordmill.transforms.sources.reader import ReadPlan

_FIELD = re.compile(r"""\.\s*(\w+)|"((?:[^"]|"")*)"|'((?:[^']|'')*)'""")


class Usage:
    """A read plan's answers to whether the spec uses a column or a nested field."""

    def __init__(self, read_plan: ReadPlan) -> None:
        self.read_plan = read_plan
        self.fields = read_plan.fields or FieldUse()
        self.has_user_function = read_plan.has_user_function
        self.takes_every_key = read_plan.has_user_function and (
            read_plan.fields is None or read_plan.fields.has_user_function
        )
        """Whether every key becomes a column or a field, because a `python` step may read it."""

    def uses_column(self, name: str) -> bool:
        """Return whether the spec uses a column. While the columns are unknown, any name in the spec counts."""
        read_plan = self.read_plan
        return (
            name in read_plan.required
            or name in read_plan.types
            or (not read_plan.seen and name.casefold() in self._names)
        )

    def mentions_field(self, name: str) -> bool:
        """Return whether the text of some expression may name a field, as in `a.name` or `a['name']`."""
        return name.casefold() in self._mentioned_fields

    def is_named(self, path: FieldPath) -> bool:
        """Return whether the spec names, or may name, a nested field."""
        return self.mentions_field(path[-1]) or bool(self.fields.spellings(path))

    def is_read(self, path: FieldPath) -> bool:
        """Return whether a field's values can affect the output, if only through a hash of the whole row."""
        if self.read_plan.fields is None or self.read_plan.columns is None:
            return True
        return self.fields.is_used(path) or self.mentions_field(path[-1])

    def is_late(self, path: FieldPath) -> bool:
        """Return whether a `python` step gets a column or field that had no value in the head of the input."""
        return self.fields.has_user_function and path not in self.fields.typed_by_head

    @cached_property
    def _names(self) -> set[str]:
        return {name.casefold() for name in self.read_plan.names}

    @cached_property
    def _mentioned_fields(self) -> set[str]:
        return {
            word + double.replace('""', '"') + single.replace("''", "'")
            for text in self._names
            for word, double, single in _FIELD.findall(text)
        }
