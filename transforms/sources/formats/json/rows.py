"""Conversion of JSON objects into rows, for both `jsonl` and `json`."""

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
from recordmill.transforms.kernels.json_scanner import Children
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.rows.cells.convert import ARROW_TYPES
from recordmill.transforms.sources.file_checks import check_expected_fields
from recordmill.transforms.sources.formats.json.columns import Decoder
from recordmill.transforms.sources.formats.json.keys import (
    MAX_CELLS,
    MAX_KEYS,
    TooManyKeys,
    common_and_rare_keys,
    fill_from_other_case,
    find_keys,
    hash_entries,
)
from recordmill.transforms.sources.formats.json.objects import parse_entries
from recordmill.transforms.sources.reader import FILE_COLUMN, ColumnTypes, ReadPlan, Rows
from recordmill.transforms.sources.usage import Usage
from recordmill.transforms.sources.widening import WideningResult, has_declared_type, types_changed_error

Texts = tuple[Spans, Indices]
"""The JSON texts of consecutive rows, and their positions."""

_OTHER_KEYS = "_other_keys"
"""A column with a hash of the keys that have no column, for when the whole row decides the split."""


def json_rows(blocks: Iterable[Texts], read_plan: ReadPlan) -> Iterator[Rows]:
    """Yield a row for each text. Raise `TypesChanged` at the first batch that does not fit the plan's types."""
    step = _rows_per_batch(read_plan)
    for texts, position in blocks:
        for start in range(0, max(len(texts), 1), step):
            rows = _parse_rows(texts[start : start + step], position[start : start + step], read_plan)
            if read_plan.fields and read_plan.seen:
                wider = _changed_types(rows, read_plan)
                if wider := {
                    name: dtype for name, dtype in wider.items() if not has_declared_type(name, dtype, read_plan)
                }:
                    raise types_changed_error(read_plan, wider, int(position[start]))
            yield replace(rows, checks=list(check_expected_fields(rows, read_plan)))


def widen_json(blocks: Iterable[Texts], read_plan: ReadPlan) -> Iterator[WideningResult]:
    """Yield the types that each block widens, starting from those in the plan."""
    step = _rows_per_batch(read_plan)
    for texts, position in blocks:
        start, added = 0, ColumnTypes()
        while start < len(texts):
            rows = _parse_rows(texts[start : start + step], position[start : start + step], read_plan, hashed=False)
            if changed := _changed_types(rows, read_plan):
                # Parse these rows again, since they may have more new keys than fitted.
                added, read_plan = added | changed, replace(read_plan, seen=read_plan.seen | changed)
                step = _rows_per_batch(read_plan)
            else:
                start += step
        yield WideningResult(added, len(texts), int((texts.ends - texts.starts).sum()))


def _rows_per_batch(read_plan: ReadPlan) -> int:
    dtypes = [
        dtype for name, dtype in read_plan.seen.items() if read_plan.has_user_function or name in read_plan.required
    ]
    return MAX_CELLS // max(sum(map(count_leaves, dtypes)), 1) + 1


def _parse_rows(texts: Spans, position: Indices, read_plan: ReadPlan, *, hashed: bool = True) -> Rows:
    """Parse texts into rows. Without `hashed`, skip the hash of the other keys."""
    children, row_errors = parse_entries(texts, position, read_plan)
    usage = Usage(read_plan)
    columns, untyped = {}, {}
    try:
        names, table, which = _find_columns(children, usage)
        for name, rows in zip(names, table, strict=True):
            base_type, declared = read_plan.seen.get(name), read_plan.types.get(name)
            if name in read_plan.options.lists:
                base_type, declared = base_type and STRING, "string"
            decoder = Decoder(usage, (name,), base_type, declared, usage.uses_column(name))
            columns[name], found = decoder.decode(children.padded[rows])
            row_errors += [
                row_error.with_subject(name) for row_error in found if decoder.named or usage.has_user_function
            ]
            if declared == "float32" and name in read_plan.fingerprint_columns:
                untyped[name] = replace(decoder, declared="float64").decode(children.padded[rows])[0]
    except TooManyKeys as error:
        objects = f"the objects in {'.'.join(error.path)}" if error.path else "the rows"
        raise InputError(
            f"by the rows from here on, {objects} have more than {MAX_KEYS:,} different keys, which is the limit for "
            "objects that a step takes whole; name the fields that are needed, or read the text with `format: lines`",
            int(position[0]),
        ) from None
    if hashed and read_plan.columns is None and read_plan.seen and not usage.has_user_function:
        # Declaring a key's type must not move rows between splits, so such a key is hashed with the others.
        declared_only = [index for index, name in enumerate(names) if name in read_plan.only_declared]
        untyped |= {names[index]: pa.nulls(len(texts)) for index in declared_only}
        hashes = hash_entries(children, (which < 0) | np.isin(which, declared_only))
        columns[_OTHER_KEYS] = number_array(hashes, hashes != 0)
    bounds = np.stack([texts.starts, texts.ends], axis=1).ravel()
    originals = text_array(bounds, texts.data, BINARY) if len(texts) else pa.array([], BINARY)
    present = {
        name: rows < len(children.keys) for name, rows in zip(names, table, strict=True) if name in read_plan.expected
    }
    return Rows(dict(columns), position, row_errors, originals, np.arange(0, len(bounds), 2), untyped, present=present)


def _find_columns(children: Children, usage: Usage) -> tuple[list[str], Indices, Indices]:
    """Return the keys that become columns, in the head's order, and the result of `Children.lookup` for them."""
    read_plan = usage.read_plan
    if read_plan.columns is not None:
        names = [*(name for name in read_plan.seen if name in read_plan.columns), *sorted(read_plan.columns)]
    elif read_plan.seen:
        names = [name for name in read_plan.seen if usage.has_user_function or usage.uses_column(name)]
    else:
        common, rare = common_and_rare_keys(children)
        names = [*common, *filter(usage.uses_column, rare), *sorted(read_plan.required)]
    names = [name for name in dict.fromkeys(names) if name != FILE_COLUMN]
    takes_every_key = read_plan.seen and read_plan.columns is None and usage.takes_every_key
    unseen_optional = read_plan.unseen_optional.__contains__ if read_plan.unseen_optional else None
    names, table, which = find_keys(children, names, FILE_COLUMN.__ne__ if takes_every_key else unseen_optional)
    fill_from_other_case(children, names, table, which, read_plan.required)
    return names, table, which


def _changed_types(rows: Rows, read_plan: ReadPlan) -> ColumnTypes:
    """Return the columns whose types differ from the plan's, after their declared types are applied."""
    changed: ColumnTypes = {}
    for name, column in rows.columns.items():
        assert isinstance(column, pa.Array)
        dtype, known = column.type, read_plan.seen.get(name)
        if name == _OTHER_KEYS or name in read_plan.options.lists:
            continue
        if name in read_plan.types and not pa.types.is_null(leaf_type(dtype)):
            dtype = with_leaf_type(dtype, ARROW_TYPES[read_plan.types[name]])
        if dtype != known:
            changed[name] = dtype
    return changed
