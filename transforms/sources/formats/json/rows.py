"""JSON objects become rows here, for both `jsonl` and `json`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import InputError
from recordmill.transforms.kernels.arrays import (
    BINARY,
    STRING,
    Indices,
    count_leaves,
    leaf_type,
    number_array,
    text_array,
    with_leaf_type,
)
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.rows.cells.convert import ARROW_TYPES
from recordmill.transforms.sources.absence import doubt_json_fields
from recordmill.transforms.sources.formats.json.columns import Decoder
from recordmill.transforms.sources.formats.json.keys import (
    MOST_CELLS,
    MOST_KEYS,
    TooManyKeys,
    find_members,
    hash_members,
    keys_of,
    take_other_spellings,
)
from recordmill.transforms.sources.formats.json.objects import members_of
from recordmill.transforms.sources.formats.json.scanner import Children
from recordmill.transforms.sources.reader import FILE_COLUMN, ColumnTypes, ReadPlan, Rows
from recordmill.transforms.sources.usage import Usage
from recordmill.transforms.sources.widening import Widened, is_foreseen, types_changed

Texts = tuple[Spans, Indices]
"""The texts of some rows, which lie one after another, and their positions."""

_OTHER_KEYS = "_other_keys"
"""Where a row's split follows from all its content, this column is a hash of the keys that have none of their own."""


def json_rows(blocks: Iterable[Texts], read_plan: ReadPlan) -> Iterator[Rows]:
    """Yield a row for each text. Raise `TypesChanged` at the first batch that does not fit the plan's types."""
    step = _rows_at_once(read_plan)
    for texts, position in blocks:
        for start in range(0, max(len(texts), 1), step):
            rows = _rows(texts[start : start + step], position[start : start + step], read_plan)
            if read_plan.fields and read_plan.seen:
                wider = _changed_types(rows, read_plan)
                if wider := {name: kind for name, kind in wider.items() if not is_foreseen(name, kind, read_plan)}:
                    raise types_changed(read_plan, wider, int(position[start]))
            yield replace(rows, doubts=list(doubt_json_fields(rows, read_plan)))


def widen_json(blocks: Iterable[Texts], read_plan: ReadPlan) -> Iterator[Widened]:
    """Yield what each block adds to the types, starting from those that the plan has seen."""
    step = _rows_at_once(read_plan)
    for texts, position in blocks:
        start, added = 0, ColumnTypes()
        while start < len(texts):
            rows = _rows(texts[start : start + step], position[start : start + step], read_plan, hashed=False)
            if changed := _changed_types(rows, read_plan):
                # These rows are read again, since they may have had more new keys than there was room for.
                added, read_plan = added | changed, replace(read_plan, seen=read_plan.seen | changed)
                step = _rows_at_once(read_plan)
            else:
                start += step
        yield Widened(added, len(texts), int((texts.ends - texts.starts).sum()))


def _rows_at_once(read_plan: ReadPlan) -> int:
    kinds = [kind for name, kind in read_plan.seen.items() if read_plan.opaque or name in read_plan.required]
    return MOST_CELLS // max(sum(map(count_leaves, kinds)), 1) + 1


def _rows(texts: Spans, position: Indices, read_plan: ReadPlan, *, hashed: bool = True) -> Rows:
    children, faults = members_of(texts, position, read_plan)
    usage = Usage(read_plan)
    columns, untyped = {}, {}
    try:
        names, table, which = _find_columns(children, usage)
        for name, rows in zip(names, table, strict=True):
            floor, declared = read_plan.seen.get(name), read_plan.types.get(name)
            if name in read_plan.options.lists:
                floor, declared = floor and STRING, "string"
            decoder = Decoder(usage, (name,), floor, declared, usage.column(name))
            columns[name], found = decoder.decode(children.padded[rows])
            faults += [fault.about(name) for fault in found if decoder.named or usage.opaque]
            if declared == "float32" and name in read_plan.as_read:
                untyped[name] = replace(decoder, declared="float64").decode(children.padded[rows])[0]
    except TooManyKeys as error:
        objects = f"the objects in {'.'.join(error.path)}" if error.path else "the rows"
        raise InputError(
            f"by the rows from here on, {objects} have more than {MOST_KEYS:,} different keys, which is the limit for "
            "objects that a step takes whole; name the fields that are needed, or read the text with `format: lines`",
            int(position[0]),
        ) from None
    if hashed and read_plan.columns is None and read_plan.seen and not usage.opaque:
        # A key that has a column only because its type is declared must count as it would without that.
        declared_only = [index for index, name in enumerate(names) if name in read_plan.only_declared]
        untyped |= {names[index]: pa.nulls(len(texts)) for index in declared_only}
        hashes = hash_members(children, (which < 0) | np.isin(which, declared_only))
        columns[_OTHER_KEYS] = number_array(hashes, hashes != 0)
    bounds = np.stack([texts.starts, texts.ends], axis=1).ravel()
    originals = text_array(bounds, texts.data, BINARY) if len(texts) else pa.array([], BINARY)
    present = {
        name: rows < len(children.keys) for name, rows in zip(names, table, strict=True) if name in read_plan.expected
    }
    return Rows(dict(columns), position, faults, originals, np.arange(0, len(bounds), 2), untyped, present=present)


def _find_columns(children: Children, usage: Usage) -> tuple[list[str], Indices, Indices]:
    """Return the keys that become columns, in the order of the first rows, and where `Children.members` finds them."""
    read_plan = usage.read_plan
    if read_plan.columns is not None:
        names = [*(name for name in read_plan.seen if name in read_plan.columns), *sorted(read_plan.columns)]
    elif read_plan.seen:
        names = [name for name in read_plan.seen if usage.opaque or usage.column(name)]
    else:
        common, rare = keys_of(children)
        names = [*common, *filter(usage.column, rare), *sorted(read_plan.required)]
    names = [name for name in dict.fromkeys(names) if name != FILE_COLUMN]
    takes_every_key = read_plan.seen and read_plan.columns is None and usage.takes_every_key
    awaited = read_plan.awaited.__contains__ if read_plan.awaited else None
    names, table, which = find_members(children, names, FILE_COLUMN.__ne__ if takes_every_key else awaited)
    take_other_spellings(children, names, table, which, read_plan.required)
    return names, table, which


def _changed_types(rows: Rows, read_plan: ReadPlan) -> ColumnTypes:
    changed: ColumnTypes = {}
    for name, column in rows.columns.items():
        assert isinstance(column, pa.Array)
        kind, known = column.type, read_plan.seen.get(name)
        if name == _OTHER_KEYS or name in read_plan.options.lists:
            continue
        if name in read_plan.types and not pa.types.is_null(leaf_type(kind)):
            kind = with_leaf_type(kind, ARROW_TYPES[read_plan.types[name]])
        if kind != known:
            changed[name] = kind
    return changed
