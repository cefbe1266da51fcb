"""Resolution of the spec's column references against the head of a source's first files."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from recordmill.schemas.errors import InputError, Location, SpecError, unknown
from recordmill.schemas.ranges import range_as_name
from recordmill.transforms.sources.batches import reader_for, virtual_column_types
from recordmill.transforms.sources.input_files import InputFile
from recordmill.transforms.sources.peeking import peek_columns, peek_later_columns
from recordmill.transforms.sources.reader import FILE_COLUMN, ColumnTypes, ReadPlan
from recordmill.transforms.sources.virtual_columns import available_virtual_columns, file_outside_folders


@dataclass(frozen=True)
class ColumnUse:
    """A column reference or SQL expression in the spec.

    It means the column named `text` if there is one. Otherwise it is an expression that reads the columns `refs`.
    """

    text: str
    refs: tuple[str, ...]
    at: Location
    """Its location in the spec."""
    sql: bool = False
    """Whether `refs` match in any letter case."""
    cast: tuple[str, ...] = ()
    """The `refs` that SQL casts to a number."""

    @classmethod
    def column(cls, name: str, *at: str | int) -> "ColumnUse":
        """Return a reference to exactly one column, at the location `at`."""
        return cls(name, (name,), at)

    @property
    def names(self) -> set[str]:
        return {self.text, *self.refs}

    @property
    def is_optional(self) -> bool:
        """Whether the spec works without the column."""
        return not (self.refs or self.sql)

    def resolve(self, available: Collection[str]) -> list[str]:
        """Return the columns that are read, spelled as in `available`. Unknown ones keep the spec's spelling."""
        if self.text in available:
            return [self.text]
        if all(ref in available for ref in self.refs):
            return list(self.refs)
        folded = {name.casefold(): name for name in available} if self.sql else {}
        return [ref if ref in available else folded.get(ref.casefold(), ref) for ref in self.refs]

    def check(self, available: Collection[str]) -> None:
        """Raise `SpecError` if a column that is read is not `available`."""
        for name in self.resolve(available):
            if name not in available:
                if column := next((each for each in available if each.startswith(f"{name}..")), None):
                    raise SpecError(f"{column} is read as a range; {range_as_name(column)}", self.at)
                raise SpecError(unknown("column", name, available), self.at)


def resolve_columns(
    read_plan: ReadPlan, files: Sequence[InputFile], sure: Sequence[ColumnUse], possible: Sequence[ColumnUse]
) -> ReadPlan:
    """Return the read plan with the source's columns filled in, and which of them the spec needs.

    Args:
        read_plan: The plan so far. Types in its `seen` override those of the head.
        files: The source's files.
        sure: References that only this source can satisfy.
        possible: References that a step or another source may satisfy instead.
    """
    options, reader = read_plan.options, reader_for(read_plan)
    declared = _declared_columns(read_plan)
    mandatory, uses = [*declared, *sure], [*declared, *sure, *possible]
    plain = {use.text for use in uses if not use.sql}
    # A header matches each spelling in `names`, so SQL's own would give it a copy that lacks the declared conversion.
    converted = {use.text.casefold() for use in declared}
    names = plain | {use.text for use in uses if use.text.casefold() not in converted} | _resolve_all(uses, plain)
    read_plan = replace(read_plan, names=frozenset(names - {FILE_COLUMN}))

    seen, complete = peek_columns(read_plan, files)
    if reader.ignores_case and (respelled := _names_in_other_case(mandatory, seen)):
        seen, complete = peek_columns(replace(read_plan, required=respelled), files)
    virtual = available_virtual_columns(files)
    if seen and reader.has_headers and not getattr(options, "columns", None):
        known = virtual | seen
        seen = seen | peek_later_columns(read_plan, files, _resolve_all(mandatory, known) - known.keys())
    read_plan = replace(read_plan, virtual_columns=_used_virtual_columns(uses, mandatory, virtual, seen, files))
    if not seen:
        return read_plan

    seen = seen | virtual_column_types(read_plan)
    if reader.schemaless:
        # A key may first appear after the head, unless it looks like a typo for a key that the spec does not use.
        unused = seen.keys() - names
        later = [name for use in sure if not complete for name in use.resolve(seen)]
        absent = [name for name in later if name not in seen and not difflib.get_close_matches(name, unused, 1, 0.8)]
        seen = dict.fromkeys([*options.types, *absent], pa.null()) | seen
    for use in declared:
        use.check(seen)
    stored = (_resolve_all(uses, seen) & seen.keys()) - read_plan.virtual_columns
    value_uses = [*(use for use in declared if use.at[-2] == "lists"), *sure, *possible]
    return replace(
        read_plan,
        seen=seen,
        required=frozenset(stored - {FILE_COLUMN}),
        unseen_optional=frozenset(use.text for use in uses if use.is_optional and use.text not in seen),
        only_declared=frozenset(options.types.keys() - _resolve_all(value_uses, seen)),
        expected=frozenset(stored & virtual.keys()),  # A folder name never fills in for a column that a file lacks.
    )


def _resolve_all(uses: Sequence[ColumnUse], available: Collection[str]) -> set[str]:
    return {name for use in uses for name in use.resolve(available)}


def _declared_columns(read_plan: ReadPlan) -> list[ColumnUse]:
    """Return the columns that the source's own options name, such as the keys of `types`."""
    return [
        ColumnUse.column(name, *read_plan.at, key, name)
        for key, names in read_plan.options.columns_by_option.items()
        for name in names
    ]


def _used_virtual_columns(
    uses: Sequence[ColumnUse],
    mandatory: Sequence[ColumnUse],
    virtual: ColumnTypes,
    seen: ColumnTypes,
    files: Sequence[InputFile],
) -> frozenset[str]:
    """Return the virtual columns that the spec uses, that no stored column hides, and that every file has."""
    available = {name: dtype for name, dtype in virtual.items() if name not in seen} | seen
    used = _resolve_all(uses, available) & (virtual.keys() - seen.keys())
    for name in sorted(used):
        if outside := file_outside_folders(name, files):
            if name in _resolve_all(mandatory, available):
                where = f"the column {name!r} comes from folders named {name}=VALUE"
                raise InputError(f"{outside.name}: {where}, and it is in none")
            used.remove(name)  # A later step may make it.
    return frozenset(used)


def _names_in_other_case(uses: Sequence[ColumnUse], seen: Collection[str]) -> frozenset[str]:
    """Return the names in the spec that the source has only in another letter case."""
    folded = {name.casefold() for name in seen}
    return frozenset(name for name in _resolve_all(uses, seen) if name not in seen and name.casefold() in folded)
