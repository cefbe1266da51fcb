"""JSON objects become rows here, for both `jsonl` and `json`."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import BINARY, STRING, Indices, number_array, text_array
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.read.formats.json.columns import Decoder, hash_members, keys_of
from recordmill.transforms.read.formats.json.objects import members_of
from recordmill.transforms.read.formats.json.scanner import Children
from recordmill.transforms.read.reader import FILE_COLUMN, ReadPlan, Rows
from recordmill.transforms.read.usage import Usage
from recordmill.transforms.rows.cells.convert import Cells

_OTHER_KEYS = "_other_keys"
"""Where a row's split follows from all its content, this column is a hash of the keys that have none of their own."""


def json_rows(texts: Spans, position: Indices, read_plan: ReadPlan) -> Rows:
    """Return a row for each text. The texts lie one after another."""
    children, faults = members_of(texts, position, read_plan)
    usage = Usage(read_plan)
    names = _names(children, usage)
    table, which = children.members([name.encode() for name in names])
    columns: dict[str, Cells] = {}
    untyped = {}
    for name, rows in zip(names, table, strict=True):
        floor, declared = read_plan.seen.get(name), read_plan.types.get(name)
        if name in read_plan.options.lists:
            floor, declared = floor and STRING, "string"
        decoder = Decoder(usage, floor, declared, usage.column(name))
        columns[name], found = decoder.decode(children.padded[rows])
        faults += [fault.about(name) for fault in found if decoder.named or usage.opaque]
        if declared == "float32" and name in read_plan.as_read:
            untyped[name] = replace(decoder, declared="float64").decode(children.padded[rows])[0]
    if read_plan.columns is None and read_plan.seen and not usage.opaque:
        # A key that has a column only because its type is declared must count as it would without that.
        declared_only = [index for index, name in enumerate(names) if name in read_plan.only_declared]
        untyped |= {names[index]: pa.nulls(len(texts)) for index in declared_only}
        hashes = hash_members(children, (which < 0) | np.isin(which, declared_only))
        columns[_OTHER_KEYS] = number_array(hashes, hashes != 0)
    bounds = np.stack([texts.starts, texts.ends], axis=1).ravel()
    originals = text_array(bounds, texts.data, BINARY) if len(texts) else pa.array([], BINARY)
    return Rows(columns, position, faults, originals, np.arange(0, len(bounds), 2), untyped)


def _names(children: Children, usage: Usage) -> list[str]:
    """Return the keys that become columns, in the order of the first rows."""
    read_plan = usage.read_plan
    if read_plan.columns is not None:
        names = [*(name for name in read_plan.seen if name in read_plan.columns), *sorted(read_plan.columns)]
    elif read_plan.seen and not usage.opaque:
        names = [name for name in read_plan.seen if usage.column(name)]
    else:
        common, rare = keys_of(children)
        names = [*read_plan.seen, *common, *filter(usage.column, rare)]
    return [name for name in dict.fromkeys(names) if name != FILE_COLUMN]
