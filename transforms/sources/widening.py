"""The types that the head of a source showed are widened here, by reading on.

Most sources never need it. The planner reads on while the head leaves a used column or field without a type. A reader
that later meets rows which do not fit raises `TypesChanged`, and the launcher then plans again from all the input.
Widening goes through the input in source order, so the types do not depend on how a build divides it.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import pyarrow as pa

from recordmill.schemas.errors import SpecError, TypesChanged
from recordmill.transforms.kernels.arrays import is_list, leaf_type, with_leaf_type
from recordmill.transforms.rows.cells.convert import ARROW_TYPES, describe_type
from recordmill.transforms.sources.fields import FieldPath, FieldUse
from recordmill.transforms.sources.parts import InputFile
from recordmill.transforms.sources.reader import ColumnTypes, ReadPlan

_PATIENCE = 64 << 20
"""How many bytes are searched for a first value where the build can start without one."""
_OVERSHOOT = 16 << 20
"""A build with a limit reads whole batches, and so up to this many bytes too many."""


@dataclass(frozen=True)
class Reach:
    """How much of a source is read for its types, beyond its head."""

    size: float = 0
    """This many bytes of each split's files are read in any case."""
    sample: bool = False
    """Whether only a sample will be run, so that no column is worth a long search."""
    files: frozenset[str] = frozenset()
    """The paths of files that are read whole in any case, since they widened the types of an earlier build."""
    widened_by: set[str] | None = None
    """If given, the path of each file that is read whole and widens a type is added to it."""


HEAD, EVERYTHING = Reach(), Reach(math.inf)


@dataclass(frozen=True)
class Widened:
    """What a stretch of input showed."""

    types: ColumnTypes
    """The columns that are new or have a wider type."""
    rows: int
    size: int


@runtime_checkable
class Widening(Protocol):
    """This is a reader whose types may be widened."""

    def widen(self, file: InputFile, read_plan: ReadPlan) -> Iterator[Widened]:
        """Go through a file, starting from the types that `read_plan` has seen."""


def widened_types(
    reader: Widening,
    read_plan: ReadPlan,
    files: Sequence[InputFile],
    absent: Sequence[str],
    reach: Reach,
    limit: int | None,
) -> ColumnTypes:
    """Return the columns that are new or wider. `absent` are needed ones that the head lacks; `limit` counts rows."""
    changed: ColumnTypes = {}
    sizes, rows, past_limit = Counter[int](), 0, 0

    def has_enough(split: int) -> bool:
        if sizes[split] < reach.size and past_limit < _OVERSHOOT:
            return False
        found = {name.casefold() for name in changed}
        if any(name.casefold() not in found for name in absent):
            return False
        return sizes.total() >= _bytes_worth_searching(read_plan, reach.sample or limit is not None)

    settled: set[int] = set()
    for file in files:
        is_named = file.path in reach.files
        if not is_named and (file.split in settled or has_enough(file.split)):
            settled.add(file.split)
            continue
        for found in reader.widen(file, read_plan):
            changed |= found.types
            read_plan = replace(read_plan, seen=read_plan.seen | found.types)
            sizes[file.split] += found.size
            past_limit += found.size if limit is not None and rows >= limit else 0
            rows += found.rows
            if found.types and reach.widened_by is not None and (is_named or reach.size == math.inf):
                reach.widened_by.add(file.path)
            if not is_named and has_enough(file.split):
                break
    return changed


def _bytes_worth_searching(read_plan: ReadPlan, is_sample: bool) -> float:
    """Return how far to look for the types that are still unknown."""
    fields, most = read_plan.fields or FieldUse(), 0.0
    for path in fields.named:
        name, kind = path[0], _type_at(read_plan.seen, path)
        if kind is None:
            return math.inf  # The spec cannot run without it.
        if not pa.types.is_null(leaf_type(kind)):
            continue
        if name in fields.loose and not read_plan.depths.get(name):
            continue  # A feature of single values takes a column without any.
        # With a declared type, only whether it holds lists is unknown.
        can_start = is_sample or name in read_plan.types or name in fields.loose
        most = max(most, _PATIENCE if can_start else math.inf)
    return most


def _type_at(seen: ColumnTypes, path: FieldPath) -> pa.DataType | None:
    """Return the type of a field, or None if it is not known to exist. What has no fields stands for itself."""
    kind = seen[path[0]]
    for name in path[1:]:
        if kind is None or pa.types.is_null(leaf_type(kind)):
            return None
        if pa.types.is_struct(leaf_type(kind)):
            kind = next((field.type for field in leaf_type(kind) if field.name.casefold() == name.casefold()), None)
    return kind


def with_one_spelling(kind: pa.DataType, path: FieldPath, fields: FieldUse) -> pa.DataType:
    """Leave out the named fields that repeat an earlier one in another letter case.

    The JSON reader then takes both as one, or widens the type again at an object that has both.
    """
    if is_list(kind):
        return pa.large_list(with_one_spelling(kind.value_type, path, fields))
    if not pa.types.is_struct(kind) or not fields.spellings(path):
        return kind
    firsts: dict[str, pa.Field] = {}
    children = []
    for field in kind:
        first, below = firsts.setdefault(field.name.casefold(), field), (*path, field.name)
        if first.name == field.name or first.type != field.type or not fields.ignores_case(below):
            children.append((field.name, with_one_spelling(field.type, below, fields)))
    return pa.struct(children)


def with_meant_fields_first(kind: pa.DataType, path: FieldPath, fields: FieldUse) -> pa.DataType:
    """Order the fields whose names differ only in letter case. SQL takes the first, so it must be the one meant."""
    if is_list(kind):
        return pa.large_list(with_meant_fields_first(kind.value_type, path, fields))
    if not pa.types.is_struct(kind) or not fields.spellings(path):
        return kind
    children = [(field.name, with_meant_fields_first(field.type, (*path, field.name), fields)) for field in kind]
    for folded, count in Counter(name.casefold() for name in kind.names).items():
        if count == 1 or not (spellings := fields.spellings((*path, folded))):
            continue
        twins = [name for name in kind.names if name.casefold() == folded]
        if len(spellings) > 1 or not spellings.issubset(twins):
            raise SpecError(
                f"{'.'.join(path)} has the fields {twins[0]!r} and {twins[1]!r}, which SQL cannot tell apart; "
                f"name only one of them, in its own letter case, or use to_json({path[-1]}) ->> '{twins[1]}'"
            )
        meant = next(child for child in children if child[0] in spellings)
        children.remove(meant)
        children.insert(kind.names.index(twins[0]), meant)
    return pa.struct(children)


def is_foreseen(name: str, kind: pa.DataType, read_plan: ReadPlan) -> bool:
    """Return whether batches without a value in a column have this type too, once it is given its declared one."""
    known, declared = read_plan.seen.get(name), read_plan.types.get(name)
    return known is not None and declared is not None and with_leaf_type(known, ARROW_TYPES[declared]) == kind


def types_changed(read_plan: ReadPlan, changed: ColumnTypes, position: int) -> TypesChanged:
    """Return the error for rows that need wider types. Only a job without a launcher shows its message."""
    name, kind = next(iter(changed.items()))
    before = read_plan.seen.get(name) or pa.null()
    advice = "put a row or a file that shows this first in the input, or let `recordmill build` wait for the job"
    if kind is not None and not pa.types.is_struct(leaf_type(kind)) and name not in read_plan.types:
        declared = "float64" if pa.types.is_floating(leaf_type(kind)) else "TYPE"
        advice = f"declare it, as in `types: {{{name}: {declared}}}`, or {advice}"
    return TypesChanged(f"in the rows from here on, {_difference(name, before, kind)}; {advice}", position)


def _difference(name: str, before: pa.DataType, after: pa.DataType) -> str:
    if is_list(before) and is_list(after):
        return _difference(name, before.value_type, after.value_type)
    if pa.types.is_struct(before) and pa.types.is_struct(after):
        known = {field.name: field.type for field in before}
        for field in after:
            if known.get(field.name) != field.type:
                return _difference(f"{name}.{field.name}", known.get(field.name, pa.null()), field.type)
    had = "no value" if pa.types.is_null(before) else describe_type(before)
    return f"{name} needs the type {describe_type(after)}, but the head of the input showed {had}"
