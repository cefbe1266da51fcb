"""JSON objects become rows here, for both `jsonl` and `json`."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import InputError, excerpt
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import BINARY, STRING, Indices, number_array, text_array
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.read.formats.json import scanner as json
from recordmill.transforms.read.formats.json.columns import Decoder, hash_members, keys_of
from recordmill.transforms.read.formats.json.scanner import Children, scan
from recordmill.transforms.read.formats.text_file import check_texts
from recordmill.transforms.read.reader import FILE_COLUMN, ReadPlan, Rows
from recordmill.transforms.read.usage import Usage
from recordmill.transforms.rows.cells.convert import Cells
from recordmill.transforms.rows.faults import Fault, faults_at

_OTHER_KEYS = "_other_keys"
"""Where a row's split follows from all its content, this column is a hash of the keys that have none of their own."""
_PROBLEMS = {
    json.NO_VALUE: "expected a value",
    json.NO_KEY: "expected a key in double quotes",
    json.NO_COLON: "expected a colon",
    json.NO_COMMA: "expected a comma or a closing bracket",
    json.CONTROL: "a control character in a string must be escaped",
    json.BAD_ESCAPE: "a backslash starts no valid escape",
    json.TRAILING: "more text follows the value",
}


def too_deep(read_plan: ReadPlan) -> str:
    limit = read_plan.limits.max_nesting
    return f"the JSON is nested deeper than the limit of {limit}; raise limits.max_nesting if that is meant"


def json_rows(texts: Spans, position: Indices, read_plan: ReadPlan) -> Rows:
    """Return a row for each text. The texts lie one after another."""
    faults = check_texts(texts, position, read_plan)
    ends = texts.ends.copy()
    for fault in faults:
        ends[fault.rows] = texts.starts[fault.rows]
    children = scan(Spans(texts.data, texts.starts, ends), json.OPEN_OBJECT, read_plan.limits.max_nesting)
    for row in np.flatnonzero(children.status == json.TOO_DEEP)[:1]:
        raise InputError(too_deep(read_plan), int(position[row]))
    faults += _syntax_faults(texts, children)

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


def _syntax_faults(texts: Spans, children: Children) -> list[Fault]:
    def broken(row: int) -> str:
        text, at = texts.item(row), children.stops[row] - texts.starts[row]
        if at >= len(text):
            return "the JSON ends too early; a quote or bracket is not closed"
        column = len(text[:at].decode(errors="replace")) + 1
        return f"the JSON is broken at character {column}, {excerpt(text[at:], 24)}: {_PROBLEMS[children.status[row]]}"

    def no_object(row: int) -> str:
        return f"a row must be a JSON object, but this is {excerpt(texts.item(row))}"

    return [
        *faults_at(np.flatnonzero(children.status > json.OTHER_KIND), Reason.BAD_JSON, broken),
        *faults_at(np.flatnonzero(children.status == json.OTHER_KIND), Reason.BAD_JSON, no_object),
    ]
