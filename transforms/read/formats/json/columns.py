"""This module turns the values of one JSON key into a column.

The first rows settle the column's kind, and a value of another kind is a fault.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import excerpt
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import (
    BINARY,
    STRING,
    Indices,
    Mask,
    is_list,
    list_array,
    numbers_of,
    ranges,
    sums_of,
)
from recordmill.transforms.kernels.hashing import combine, hash_spans
from recordmill.transforms.read.formats.json import scanner as json
from recordmill.transforms.read.formats.json.scanner import Children, Values, scan
from recordmill.transforms.read.usage import Usage
from recordmill.transforms.rows.cells.convert import Converted
from recordmill.transforms.rows.cells.numbers import parse_numbers
from recordmill.transforms.rows.faults import faults_at

_BOOLEAN, _NUMBER, _TEXT, _ARRAY, _OBJECT = "true or false", "a number", "a string", "an array", "an object"
_SINGLE = "a single value"
_KINDS = {
    _BOOLEAN: [json.BOOLEAN],
    _NUMBER: [json.INTEGER, json.FLOAT],
    _TEXT: [json.TEXT, json.ESCAPED],
    _SINGLE: [json.BOOLEAN, json.INTEGER, json.FLOAT, json.TEXT, json.ESCAPED],
    _ARRAY: [json.ARRAY],
    _OBJECT: [json.OBJECT],
}
_UNDECLARED, _DECLARED = (_TEXT, _NUMBER, _BOOLEAN, _ARRAY, _OBJECT), (_SINGLE, _ARRAY, _OBJECT)
_ANY_DEPTH = 256
_DEEPEST_TYPE = 32
"""Values below this level are JSON text. Arrow cannot write types much deeper."""


@dataclass(frozen=True)
class Decoder:
    """A decoder reads the values of one key."""

    usage: Usage
    floor: pa.DataType | None = None
    """The type that the first rows showed."""
    declared: str | None = None
    named: bool = True
    """Whether the spec names the key. If not, and its values are of several kinds, they are given as JSON text."""
    depth: int = 0

    def decode(self, values: Values) -> Converted:
        counts = np.bincount(values.kinds, minlength=json.OBJECT + 1)
        found = {name: counts[_KINDS[name]].sum() for name in (_DECLARED if self.declared else _UNDECLARED)}
        settled = self._settled_family()
        mixed = settled == _TEXT or (not settled and np.count_nonzero(list(found.values())) > 1)
        if (mixed and not self.named) or self.depth > _DEEPEST_TYPE:
            return self._texts(values)
        if not (settled or counts[json.NULL] < len(values)):
            return pa.nulls(len(values)), []
        family = settled or self._commonest(values, found)
        # Python writes NaN for what pandas holds as missing, so that is its meaning in all but a column of floats.
        floats = family == _NUMBER or (family == _SINGLE and self.declared in ("float32", "float64"))
        kinds = _KINDS[family] + [json.NAN] * floats
        faults = []
        if counts[kinds].sum() + counts[json.NULL] < len(values):
            original, fits = values, _is_of_kinds(values, kinds)
            misfits = np.flatnonzero(~fits & ~_is_of_kinds(values, [json.NULL, json.NAN]))
            advice = "" if family in _DECLARED else "; `types` can convert single values"
            faults = faults_at(
                misfits, Reason.WRONG_TYPE, lambda row: f"expected {family}, found {_shown(original, row)}{advice}"
            )
            values = values.only(fits)
        column, more = self._decode_as(family, values, bool(counts[json.FLOAT] + counts[json.NAN]))
        return column, faults + more

    def _commonest(self, values: Values, found: dict[str, int]) -> str:
        """Return the family that most of the values belong to. A tie goes to the one that comes first in the rows."""
        if self.declared and self.usage.read_plan.seen:
            del found[_OBJECT]  # It could not become the declared type, and so would stop the build.
        most = max(found.values())
        if not most:
            return _SINGLE if self.declared else _NUMBER
        tied = [family for family, count in found.items() if count == most]
        return min(tied, key=lambda family: _is_of_kinds(values, _KINDS[family]).argmax())

    def _settled_family(self) -> str | None:
        kind = self.floor
        if kind is None or pa.types.is_null(kind):
            return None
        if pa.types.is_nested(kind):
            return _ARRAY if is_list(kind) else _OBJECT
        if self.declared:
            return _SINGLE
        return _TEXT if kind == STRING else _BOOLEAN if pa.types.is_boolean(kind) else _NUMBER

    def _decode_as(self, family: str, values: Values, fractional: bool) -> Converted:
        if family == _ARRAY:
            children = scan(values.spans, json.OPEN_ARRAY, _ANY_DEPTH)
            floor = self.floor.value_type if self.floor is not None and is_list(self.floor) else None
            items, faults = replace(self, floor=floor, depth=self.depth + 1).decode(children.values)
            return list_array(children.offsets, items, _valid(values)), [f.of_lists(children.offsets) for f in faults]
        if family == _OBJECT:
            return self._structs(values)
        if family == _BOOLEAN:
            return pa.array(values.spans.data[values.spans.starts] == ord("t"), mask=values.kinds == json.NULL), []
        if family == _NUMBER:
            return self._numbers(values, fractional)
        if self.declared in (None, "string", "timestamp"):
            return self._texts(values)
        return self._declared_numbers(values, str(self.declared))

    def _texts(self, values: Values) -> Converted:
        texts = values.texts()
        if texts is values.spans or not len(bad := texts.not_utf8()):
            return texts.to_array(STRING, _valid(values)), []
        column, _ = self._texts(values.only(~np.isin(np.arange(len(values)), bad)))
        return column, faults_at(bad, Reason.BAD_ENCODING, "a \\u escape is half of a surrogate pair, and no character")

    def _numbers(self, values: Values, fractional: bool) -> Converted:
        if not (fractional or self.floor == pa.float64()):
            column, faults = parse_numbers(values.spans, "int64")
        else:
            column, faults = parse_numbers(values.spans, "float64")
            numbers, spans = numbers_of(column, np.float64), values.spans
            large = np.flatnonzero((values.kinds == json.INTEGER) & (np.abs(numbers) >= 2**53))
            exact = parse_numbers(spans[large], "int64")[0].fill_null(0).to_numpy()
            with np.errstate(invalid="ignore"):
                changed = large[(exact != numbers[large].astype(np.int64)) | (numbers[large] >= 2**63)]
            advice = "would lose digits in a column of floats; declare its type in `types`"
            faults += faults_at(changed, Reason.OUT_OF_RANGE, lambda row: f"{excerpt(spans.item(row))} {advice}")
        return self._texts(values) if faults and not self.named and self.floor is None else (column, faults)

    def _declared_numbers(self, values: Values, kind: str) -> Converted:
        decimal = self.usage.read_plan.options.decimal
        if decimal == ".":
            return parse_numbers(values.texts(), kind)
        quoted = _is_of_kinds(values, _KINDS[_TEXT])
        numbers, faults = parse_numbers(values.only(~quoted).spans, kind)
        strings, more = parse_numbers(values.only(quoted).texts(), kind, decimal)
        return pc.coalesce(numbers, strings), faults + more

    def _structs(self, values: Values) -> Converted:
        usage, children = self.usage, scan(values.spans, json.OPEN_OBJECT, _ANY_DEPTH)
        floors = {f.name: f.type for f in self.floor} if self.floor and pa.types.is_struct(self.floor) else {}
        common, rare = keys_of(children)
        explore = usage.opaque or not usage.read_plan.seen
        names = [*floors, *(name for name in common if explore or usage.field(name)), *filter(usage.field, rare)]
        if not (names := list(dict.fromkeys(names))):
            return pa.nulls(len(values)), []
        fields, faults = [], []
        for name, rows in zip(names, children.members([name.encode() for name in names])[0], strict=True):
            decoder = Decoder(usage, floors.get(name), named=usage.field(name), depth=self.depth + 1)
            field, found = decoder.decode(children.padded[rows])
            fields.append(field)
            faults += [fault.about(name) for fault in found if decoder.named or usage.opaque]
        return pa.StructArray.from_arrays(fields, names, mask=pa.array(values.kinds == json.NULL)), faults


def keys_of(children: Children) -> tuple[list[str], list[str]]:
    """Return the common keys of some objects, and the rest. Where keys are data, a column for each would not fit."""
    tally = pc.value_counts(children.keys.to_array(BINARY))
    keys = [key.decode(errors="replace") for key in tally.field("values").to_pylist()]
    room = 64 + 8 * len(children.keys) // max(len(children.status), 1)
    order = np.argsort(-tally.field("counts").to_numpy(), kind="stable")
    return [keys[index] for index in np.sort(order[:room])], [keys[index] for index in order[room:]]


def hash_members(children: Children, keep: Mask | bool = True) -> Indices:
    """Return a hash of each object's members. It ignores their order, spacing and escapes, and null members."""
    values = children.values.only(np.broadcast_to(keep, len(children.keys)))
    return sums_of(combine(hash_spans(children.keys), _hash(values)) * (values.kinds != json.NULL), children.offsets)


def _hash(values: Values) -> Indices:
    hashes = hash_spans(values.only(values.kinds < json.ARRAY).texts())
    if len(rows := np.flatnonzero(values.kinds == json.OBJECT)):
        hashes[rows] = hash_members(scan(values.spans[rows], json.OPEN_OBJECT, _ANY_DEPTH))
    if len(rows := np.flatnonzero(values.kinds == json.ARRAY)):
        children = scan(values.spans[rows], json.OPEN_ARRAY, _ANY_DEPTH)
        places = ranges(np.zeros_like(rows), np.diff(children.offsets))
        hashes[rows] = sums_of(combine(places, _hash(children.values)), children.offsets)
    return hashes


def _is_of_kinds(values: Values, kinds: list[int]) -> Mask:
    return np.isin(np.arange(json.OBJECT + 1), kinds)[values.kinds]


def _valid(values: Values) -> Mask | None:
    return None if values.kinds.all() else values.kinds != json.NULL


def _shown(values: Values, row: int) -> str:
    kind, text = values.kinds[row], excerpt(values.spans.item(row))
    return f"the string {text}" if kind in _KINDS[_TEXT] else text[1:].removesuffix(text[0])
