"""The columns that the spec uses of a source are settled before the build, from the head of its first files."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from recordmill.schemas.errors import InputError, Location, SpecError, unknown
from recordmill.schemas.ranges import range_as_name
from recordmill.transforms.sources.parts import InputFile
from recordmill.transforms.sources.peeking import peek_columns, peek_later_columns
from recordmill.transforms.sources.places import file_outside_folders, offered_columns
from recordmill.transforms.sources.reader import FILE_COLUMN, ReadPlan
from recordmill.transforms.sources.source import reader_for, typed_places


@dataclass(frozen=True)
class ColumnUse:
    """The spec reads the column named `text` if there is one, or else the columns `refs`."""

    text: str
    refs: tuple[str, ...]
    at: Location
    sql: bool = False
    """Whether `refs` match in any letter case."""
    cast: tuple[str, ...] = ()
    """The `refs` that SQL casts to a number."""

    @classmethod
    def column(cls, name: str, *at: str | int) -> "ColumnUse":
        return cls(name, (name,), at)

    @property
    def names(self) -> set[str]:
        return {self.text, *self.refs}

    @property
    def is_optional(self) -> bool:
        """Return whether the spec does without the column if there is none."""
        return not (self.refs or self.sql)

    def resolve(self, available: Collection[str]) -> list[str]:
        """Return the columns meant, as `available` spells them. Those that it lacks are spelled as in the spec."""
        if self.text in available:
            return [self.text]
        if all(ref in available for ref in self.refs):
            return list(self.refs)
        folded = {name.casefold(): name for name in available} if self.sql else {}
        return [ref if ref in available else folded.get(ref.casefold(), ref) for ref in self.refs]

    def check(self, available: Collection[str]) -> None:
        for name in self.resolve(available):
            if name not in available:
                for column in (each for each in available if each.startswith(f"{name}..")):
                    raise SpecError(f"{column} is read as a range; {range_as_name(column)}", self.at)
                raise SpecError(unknown("column", name, available), self.at)


def settle_columns(
    read_plan: ReadPlan, files: Sequence[InputFile], sure: Sequence[ColumnUse], possible: Sequence[ColumnUse]
) -> ReadPlan:
    """Fill in a plan's columns. `sure` uses must be met by this source; `possible` ones may be by a step."""
    options = read_plan.options
    keyed = {key: getattr(options, key, ()) for key in ("types", "lists", "decode", "repeated")}
    keyed |= {"date_format": options.date_format} if isinstance(options.date_format, dict) else {}
    declared = [ColumnUse.column(name, *read_plan.at, key, name) for key, names in keyed.items() for name in names]
    uses = [*declared, *sure, *possible]
    plain = {use.text for use in uses if not use.sql}
    names = plain | {name for use in uses for name in (use.text, *use.resolve(plain))}
    read_plan = replace(read_plan, names=frozenset(names - {FILE_COLUMN}))
    seen, complete = peek_columns(read_plan, files)
    if reader_for(read_plan).ignores_case and (respelled := _in_another_case([*declared, *sure], seen)):
        seen, complete = peek_columns(replace(read_plan, required=respelled), files)
    places = offered_columns(files)
    if seen and reader_for(read_plan).has_headers and not options.columns:
        known = places | seen
        lacking = [name for use in (*declared, *sure) for name in use.resolve(known) if name not in known]
        seen = seen | peek_later_columns(read_plan, files, lacking)
    offered = {name: kind for name, kind in places.items() if name not in seen}
    available = offered | seen
    from_places = {name for use in uses for name in use.resolve(available) if name in offered}
    certain = {name for use in (*declared, *sure) for name in use.resolve(available)}
    for name in sorted(from_places):
        if outside := file_outside_folders(name, files):
            if name in certain:
                where = f"the column {name!r} comes from folders named {name}=VALUE"
                raise InputError(f"{outside.name}: {where}, and it is in none")
            from_places.remove(name)  # A later step may make it.
    read_plan = replace(read_plan, from_places=frozenset(from_places))
    if not seen:
        return read_plan
    seen = seen | typed_places(read_plan)
    if reader_for(read_plan).varying:
        # A key may first appear further on, unless it looks like a slip for one that the spec does not use.
        unused = seen.keys() - names
        later = [name for use in sure if not complete for name in use.resolve(seen)]
        absent = [name for name in later if name not in seen and not difflib.get_close_matches(name, unused, 1, 0.8)]
        seen = dict.fromkeys([*options.types, *absent], pa.null()) | seen
    for use in declared:
        use.check(seen)
    required = {name for use in uses for name in use.resolve(seen) if name in seen}
    others = [*(use for use in declared if use.at[-2] == "lists"), *sure, *possible]
    only_declared = options.types.keys() - {name for use in others for name in use.resolve(seen)}
    return replace(
        read_plan,
        seen=seen,
        required=frozenset(required - from_places - {FILE_COLUMN}),
        awaited=frozenset(use.text for use in uses if use.is_optional and use.text not in seen),
        only_declared=frozenset(only_declared),
        expected=frozenset((required & places.keys()) - from_places),  # A folder never fills in for a file.
    )


def _in_another_case(uses: Sequence[ColumnUse], seen: Collection[str]) -> frozenset[str]:
    """Return the names in the spec that the source has only in another letter case."""
    folded = {name.casefold() for name in seen}
    return frozenset(
        name for use in uses for name in use.resolve(seen) if name not in seen and name.casefold() in folded
    )
