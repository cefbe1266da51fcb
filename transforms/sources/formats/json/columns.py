"""Conversion of the values of one JSON key into an Arrow column.

The head of the input fixes the column's family (number, string, array and so on), and a value of another family is a
row error. If the head had no value, or only integers, or fewer fields, the column comes out wider than planned, and the
caller must handle that.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import excerpt
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels import json_scanner as json
from recordmill.transforms.kernels.arrays import (
    RAW_JSON,
    STRING,
    Indices,
    Mask,
    is_list,
    list_array,
    numbers_of,
)
from recordmill.transforms.kernels.json_scanner import Children, Values, scan
from recordmill.transforms.rows.cells.convert import Converted
from recordmill.transforms.rows.cells.numbers import parse_numbers
from recordmill.transforms.rows.raw_json import normalize_json
from recordmill.transforms.rows.row_errors import row_errors_at
from recordmill.transforms.sources.batches import matches_spelling
from recordmill.transforms.sources.fields import FieldPath
from recordmill.transforms.sources.formats.json.keys import (
    ANY_DEPTH,
    TooManyKeys,
    common_and_rare_keys,
    find_keys,
    merge_spellings,
)
from recordmill.transforms.sources.usage import Usage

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
_MAX_TYPE_DEPTH = 32
"""Values nested deeper than this stay JSON text, since Arrow cannot serialize much deeper types."""


@dataclass(frozen=True)
class Decoder:
    """A converter for the values of one key."""

    usage: Usage
    path: FieldPath
    base_type: pa.DataType | None = None
    """The type that the head of the input had."""
    declared: str | None = None
    """The type under the source's `types`."""
    named: bool = True
    """Whether the spec names the key. If not, values of mixed families become JSON text instead of errors."""
    depth: int = 0
    in_array: bool = False
    """Whether the values are the items of arrays."""

    def decode(self, values: Values) -> Converted:
        """Return the values as a column, and their row errors."""
        if spellings := self.usage.read_plan.options.missing:
            values = _null_missing(values, spellings)
        counts = np.bincount(values.kinds, minlength=json.OBJECT + 1)
        found = {name: counts[_KINDS[name]].sum() for name in (_DECLARED if self.declared else _UNDECLARED)}
        planned = self._planned_family()
        if self.depth > _MAX_TYPE_DEPTH:
            return self._texts(values)
        if self.usage.fields.is_text(self.path):
            return self._normalized_texts(values)
        if not (planned or counts[json.NULL] < len(values)):
            return pa.nulls(len(values)), []
        family = planned or (
            self._first_family(values) if self.usage.read_plan.seen else self._most_common_family(values, found)
        )
        if not self.named and self._needs_text(family, planned, found):
            return self._normalized_texts(values) if self.usage.fields.may_be_text(self.path) else self._texts(values)
        # pandas writes NaN for a missing value, so that is what it means outside a column of floats.
        floats = family == _NUMBER or (family == _SINGLE and self.declared in ("float32", "float64"))
        kinds = _KINDS[family] + [json.NAN] * floats
        row_errors = []
        if counts[kinds].sum() + counts[json.NULL] < len(values):
            original, fits = values, _is_of_kinds(values, kinds)
            mismatches = np.flatnonzero(~fits & ~_is_of_kinds(values, [json.NULL, json.NAN]))
            advice = "" if family in _DECLARED else "; `types` can convert single values"
            advice = advice if self.named else "; `format: lines` gives SQL the JSON text, which may hold any kinds"
            row_errors = row_errors_at(
                mismatches,
                Reason.WRONG_TYPE,
                lambda row: f"expected {family}, found {_describe_value(original, row)}{advice}",
            )
            values = values.only(fits)
        column, more = self._decode_as(family, values, bool(counts[json.FLOAT] + counts[json.NAN]))
        if pa.types.is_null(column.type) and row_errors and self.usage.read_plan.seen:
            return self.decode(original.only(original.kinds != json.OBJECT))  # Empty objects do not fix the family.
        return column, row_errors + more

    def _most_common_family(self, values: Values, found: dict[str, int]) -> str:
        """Return the most common family. A tie goes to the one that occurs first."""
        highest = max(found.values())
        if not highest:
            return _SINGLE if self.declared else _NUMBER
        tied = [family for family, count in found.items() if count == highest]
        return min(tied, key=lambda family: _is_of_kinds(values, _KINDS[family]).argmax())

    def _first_family(self, values: Values) -> str:
        """Return the family of the first value. Unlike the most common one, it does not depend on the batches."""
        if self.declared:
            # Skip objects: they cannot be converted to the declared type, and would stop the build.
            usable = values.kinds[~_is_of_kinds(values, [json.NULL, json.OBJECT])]
            return _ARRAY if len(usable) and usable[0] == json.ARRAY else _SINGLE
        kind = values.kinds[(values.kinds != json.NULL).argmax()]
        return next((family for family in _UNDECLARED if kind in _KINDS[family]), _NUMBER)

    def _needs_text(self, family: str, planned: str | None, found: dict[str, int]) -> bool:
        """Return whether a key that the spec does not name is kept as JSON text."""
        may_be_text = self.usage.fields.may_be_text(self.path)
        if self.usage.fields.is_whole(self.path) and not may_be_text:
            return False
        if planned == _TEXT:
            return True
        mixed = any(count and other != family for other, count in found.items())
        return mixed and (may_be_text or not self.usage.read_plan.seen or self.usage.is_late(self.path))

    def _planned_family(self) -> str | None:
        kind = self.base_type
        if kind is None or pa.types.is_null(kind):
            return None
        if pa.types.is_nested(kind):
            return _ARRAY if is_list(kind) else _OBJECT
        if self.declared:
            return _SINGLE
        return _TEXT if kind == STRING else _BOOLEAN if pa.types.is_boolean(kind) else _NUMBER

    def _decode_as(self, family: str, values: Values, fractional: bool) -> Converted:
        """Convert values that are all of one family, or null. `fractional` says whether any is a float."""
        if family == _ARRAY:
            children = scan(values.spans, json.OPEN_ARRAY, ANY_DEPTH)
            base_type = self.base_type.value_type if self.base_type is not None and is_list(self.base_type) else None
            declared = "string" if self.in_array and self.usage.fields.has_tuples(self.path) else self.declared
            decoder = replace(self, base_type=base_type, declared=declared, depth=self.depth + 1, in_array=True)
            items, row_errors = decoder.decode(children.values)
            return list_array(children.offsets, items, _valid(values)), [
                f.for_lists(children.offsets) for f in row_errors
            ]
        if family == _OBJECT:
            try:
                return self._structs(values)
            except TooManyKeys as error:
                if not (error.path or self.named or self.usage.fields.is_whole(self.path)):
                    return self._texts(values)
                error.path = error.path or self.path
                raise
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
        return column, row_errors_at(
            bad, Reason.BAD_ENCODING, "a \\u escape is half of a surrogate pair, and no character"
        )

    def _normalized_texts(self, values: Values) -> Converted:
        """Return JSON texts with normalized whitespace, so that copies of a chat compare equal."""
        (column, row_errors), is_nested = self._texts(values), values.kinds >= json.ARRAY
        if is_nested.any():
            distinct = column.filter(is_nested).dictionary_encode()
            texts = pa.array(map(normalize_json, distinct.dictionary.to_pylist()), STRING)
            column = pc.replace_with_mask(column, is_nested, texts.take(distinct.indices))
        return column, row_errors

    def _numbers(self, values: Values, fractional: bool) -> Converted:
        """Convert numbers to int64, or to float64 if there are floats. An integer that loses digits is a row error."""
        if not (fractional or self.base_type == pa.float64()):
            column, row_errors = parse_numbers(values.spans, "int64")
        else:
            column, row_errors = parse_numbers(values.spans, "float64")
            numbers, spans = numbers_of(column, np.float64), values.spans
            large = np.flatnonzero((values.kinds == json.INTEGER) & (np.abs(numbers) >= 2**53))
            exact = parse_numbers(spans[large], "int64")[0].fill_null(0).to_numpy()
            with np.errstate(invalid="ignore"):
                changed = large[(exact != numbers[large].astype(np.int64)) | (numbers[large] >= 2**63)]
            advice = "would lose digits in a column of floats; declare its type in `types`"
            row_errors += row_errors_at(
                changed, Reason.OUT_OF_RANGE, lambda row: f"{excerpt(spans.item(row))} {advice}"
            )
        is_open = self.base_type is None or pa.types.is_null(self.base_type)
        is_open = is_open or self.usage.fields.may_be_text(self.path)
        is_open = is_open or (self.base_type == pa.int64() and self.usage.is_late(self.path))
        return self._texts(values) if row_errors and not self.named and is_open else (column, row_errors)

    def _declared_numbers(self, values: Values, kind: str) -> Converted:
        decimal = self.usage.read_plan.options.decimal
        if decimal == ".":
            return parse_numbers(values.texts(), kind)
        quoted = _is_of_kinds(values, _KINDS[_TEXT])
        numbers, row_errors = parse_numbers(values.only(~quoted).spans, kind)
        strings, more = parse_numbers(values.only(quoted).texts(), kind, decimal)
        return pc.coalesce(numbers, strings), row_errors + more

    def _structs(self, values: Values) -> Converted:
        """Convert objects to a struct column, decoding each field in turn."""
        usage, children = self.usage, scan(values.spans, json.OPEN_OBJECT, ANY_DEPTH)
        base_types = (
            {f.name: f.type for f in self.base_type} if self.base_type and pa.types.is_struct(self.base_type) else {}
        )
        names, table = self._find_fields(children, list(base_types))
        names, table = merge_spellings(
            children, names, table, base_types, lambda key: usage.fields.ignores_case((*self.path, key))
        )
        self._fill_named_fields(names, table, len(children.keys))
        is_written = usage.fields.is_written(self.path)
        if not (names or is_written):
            return pa.nulls(len(values)), []
        fields, row_errors = {}, []
        for name, rows in zip(names, table, strict=True):
            path = (*self.path, name)
            if is_written and name == RAW_JSON:
                continue
            if name in base_types and not usage.is_read(path):
                fields[name] = pa.nulls(len(values), base_types[name])
                continue
            decoder = Decoder(usage, path, base_types.get(name), named=usage.is_named(path), depth=self.depth + 1)
            fields[name], found = decoder.decode(children.padded[rows])
            row_errors += [
                row_error.with_subject(name)
                for row_error in found
                if decoder.named or usage.has_user_function or usage.fields.is_whole(path)
            ]
        if is_written:
            fields[RAW_JSON] = self._texts(values)[0]
        is_null = pa.array(values.kinds == json.NULL)
        return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=is_null), row_errors

    def _fill_named_fields(self, names: list[str], table: Indices, absent: int) -> None:
        """Where an object has a named field only in another letter case, copy its value to the field that SQL reads."""
        fields, variants = self.usage.read_plan.fields, dict[str, list[int]]()
        for index, name in enumerate(names):
            variants.setdefault(name.casefold(), []).append(index)
        for folded, indices in variants.items():
            if len(indices) > 1 and fields is not None and (spellings := fields.spellings((*self.path, folded))):
                preferred = next((index for index in indices if names[index] in spellings), indices[0])
                table[preferred] = np.where(table[preferred] == absent, table[indices].min(axis=0), table[preferred])

    def _find_fields(self, children: Children, known: list[str]) -> tuple[list[str], Indices]:
        """Return the keys that become fields, and for each the index of its value in every object."""
        usage = self.usage
        if not usage.read_plan.seen:
            common, rare = common_and_rare_keys(children)
            return find_keys(children, list(dict.fromkeys([*common, *filter(usage.mentions_field, rare)])), None)[:2]
        if usage.takes_every_key or usage.fields.is_whole(self.path):
            return find_keys(children, known, lambda _: True)[:2]
        names, table, _ = find_keys(children, known, lambda key: usage.is_named((*self.path, key)))
        if names or not self.named:
            return names, table
        # A struct needs at least one field, even if the spec only tests it for null.
        return find_keys(children, common_and_rare_keys(children)[0][:1], None)[:2]


def _null_missing(values: Values, spellings: list[str]) -> Values:
    """Replace the scalars that `missing` lists with null, so that they do not count as another family."""
    singles = values.only(values.kinds < json.ARRAY)
    singles = singles.only(~np.isin(np.arange(len(values)), singles.texts().not_utf8()))
    return values.only(~matches_spelling(singles.texts().to_array(STRING, _valid(singles)), spellings))


def _is_of_kinds(values: Values, kinds: list[int]) -> Mask:
    return np.isin(np.arange(json.OBJECT + 1), kinds)[values.kinds]


def _valid(values: Values) -> Mask | None:
    return None if values.kinds.all() else values.kinds != json.NULL


def _describe_value(values: Values, row: int) -> str:
    kind, text = values.kinds[row], excerpt(values.spans.item(row))
    return f"the string {text}" if kind in _KINDS[_TEXT] else text[1:].removesuffix(text[0])
