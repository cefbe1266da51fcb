"""`encode` and `decode`: lines of text to lines of ids and back.

All the lines that have arrived are converted as one batch, so a pipe gets an answer to each line at once.
"""

from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.loaders.tokenizer import FeatureIds
from recordmill.schemas.base import format_size
from recordmill.schemas.errors import InputError, SpecError, printable
from recordmill.schemas.output import Limits
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import (
    BINARY,
    STRING,
    Indices,
    is_list,
    joined_bytes,
    list_array,
    numbers_of,
    offsets_from,
    parents_of,
    take,
)
from recordmill.transforms.kernels.spans import Spans, as_bytes
from recordmill.transforms.rows.cells.convert import Converted, convert
from recordmill.transforms.rows.cells.numbers import parse_numbers
from recordmill.transforms.rows.row_errors import row_errors_at
from recordmill.transforms.text.splitters import split_texts
from recordmill.transforms.text.vocabulary import Vocabulary

_BLOCK_BYTES = 1 << 20
_PAIR = r"^(?P<first>[^\t]*)\t?(?P<second>.*)$"
_BRACKETS_AND_COMMAS = bytes.maketrans(b"[],", b"   ")


def encode_lines(ids: FeatureIds, source: BinaryIO, target: BinaryIO) -> None:
    """Write one line of ids for each line of text. The two texts of a pair are separated by a tab."""
    if ids.text.chat or ids.text.every:
        raise SpecError("a line can hold neither a chat nor several windows; `Dataset.tokenizer` encodes those")
    ids.check_repeatable()
    takes_lists = ids.preparation.takes_lists if ids.preparation else ids.takes_tokens

    def tokens_of(texts: pa.Array) -> pa.Array:
        offsets, tokens = split_texts(texts, "whitespace")
        return list_array(offsets, tokens.to_array())

    def encode(texts: pa.Array) -> Converted:
        sides = pc.extract_regex(texts, _PAIR).flatten() if ids.is_pair else [texts]
        encoded = ids.encode(list(map(tokens_of, sides) if takes_lists else sides))
        if is_list(encoded.ids.type):
            return _join_lists(encoded.ids.cast(pa.large_list(STRING)), " "), encoded.row_errors
        return encoded.ids.cast(STRING).fill_null(""), encoded.row_errors

    _convert_lines(encode, read_line_blocks(source), target)


def decode_lines(vocabulary: Vocabulary, source: BinaryIO, target: BinaryIO, *, whole: bool = False) -> None:
    """Write one line of text for each line of ids.

    Ids are separated by spaces or commas, and may be in brackets, as Python and NumPy print them. `whole` is for
    records that hold several texts: it decodes all of them, with their special tokens.
    """

    def decode(texts: pa.Array) -> Converted:
        offsets, words = split_texts(texts, "whitespace")
        parsed, row_errors = parse_numbers(words, "int64")
        ids = numbers_of(parsed.fill_null(vocabulary.id_count), np.int64)
        outside = ids >= vocabulary.id_count
        row_errors += row_errors_at(
            np.flatnonzero(outside),
            Reason.OUT_OF_RANGE,
            lambda at: f"{words.item(at).decode()} is not an id of the vocabulary, which has {len(vocabulary)} tokens",
        )
        texts = _decode_lists(vocabulary, offsets, np.where(outside, -1, ids), whole)
        return pc.replace_substring(texts, "\n", "\\n"), [row_error.for_lists(offsets) for row_error in row_errors]

    _convert_lines(decode, (block.translate(_BRACKETS_AND_COMMAS) for block in read_line_blocks(source)), target)


def _decode_lists(vocabulary: Vocabulary, offsets: Indices, ids: Indices, whole: bool) -> pa.Array:
    """Decode each list of ids, as `Vocabulary.decode` does. Simple vocabularies are decoded without a loop."""
    if vocabulary.model or vocabulary.options.buckets or whole:
        return pa.array([vocabulary.decode(row.tolist(), whole=whole) for row in np.split(ids, offsets[1:-1])], STRING)
    start, end, pad = (vocabulary.special.get(role, -1) for role in ("start", "end", "pad"))
    offsets, ids = offsets_from(ids >= 0)[offsets], ids[ids >= 0]
    firsts = offsets[parents_of(offsets)]
    opening = (ids == start) & (firsts == np.arange(len(ids)))
    ends = offsets_from((ids == end) & ~opening)
    keep = (ends[1:] == ends[firsts]) & (ids != start) & (ids != pad)
    tokens = list_array(offsets_from(keep)[offsets], take(vocabulary.tokens, ids[keep]))
    return _join_lists(tokens, "" if vocabulary.options.tokenizer in ("characters", "jieba") else " ")


def _join_lists(lists: pa.Array, separator: str) -> pa.Array:
    return pc.binary_join(lists, pa.scalar(separator, STRING))


def _convert_lines(change: Callable[[pa.Array], Converted], blocks: Iterator[bytes], target: BinaryIO) -> None:
    """Convert lines up to the first bad one, and then raise. Line N of the output always matches input line N."""
    done = 0
    for block in blocks:
        data = as_bytes(block)
        ends = np.flatnonzero(data == ord("\n"))
        texts, row_errors = convert(Spans(data, np.append(0, ends[:-1] + 1), ends).to_array(BINARY), "string")
        results, found = change(texts.fill_null("") if row_errors else texts)
        row_error = min(row_errors + found, key=lambda row_error: row_error.rows[0], default=None)
        good = row_error.rows[0] if row_error else len(results)
        target.write(printable(joined_bytes(results[:good], "\n").decode()).encode())
        target.flush()
        if row_error:
            raise InputError(f"stdin, line {done + good + 1}: {row_error.describe(good)}")
        done += good


def read_line_blocks(source: Any) -> Iterator[bytes]:
    """Yield blocks of whole lines as they arrive, with LF line ends and without a byte order mark."""
    pending, bom, limit = bytearray(), b"\xef\xbb\xbf", Limits.model_fields["max_line_size"].default
    while arrived := source.read1(_BLOCK_BYTES) or (pending and b"\n"):
        whole, newline, rest = arrived.rpartition(b"\n")
        if newline:
            yield b"".join([pending, whole, newline]).removeprefix(bom).replace(b"\r\n", b"\n")
            pending, bom = bytearray(), b""
        pending += rest
        if len(pending) > limit:
            raise InputError(f"stdin has a line of more than {format_size(limit)}")
