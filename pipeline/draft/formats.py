"""The format of a file and its options, from its name and its head."""

import json
import posixpath
import re
import struct
from collections import Counter

from recordmill.pipeline.draft.tables import best_table, table_options
from recordmill.pipeline.draft.writing import Entry
from recordmill.schemas.errors import InputError
from recordmill.transforms.kernels.crc import crc32c
from recordmill.transforms.kernels.spans import as_bytes
from recordmill.transforms.read.formats.text_file import TextFile, open_text
from recordmill.transforms.read.reader import ReadPlan
from recordmill.transforms.storage.streams import compression_of, open_input

_SUFFIXES = {
    "csv": ".csv .psv",
    "tsv": ".tsv .tab",
    "jsonl": ".jsonl .ndjson",
    "json": ".json",
    "pickle": ".pkl .pickle .p",
    "parquet": ".parquet .pq",
    "npz": ".npz",
    "conll": ".conll .iob .bio",
    "conllu": ".conllu",
    "fasta": ".fasta .fa .faa .fna .ffn",
    "tfrecord": ".tfrecord .tfrecords .tfrec",
}
BINARY_FORMATS = ("pickle", "parquet", "npz", "tfrecord", "files")
_JSON_BYTES = 32 << 20


def suffix_of(path: str) -> str:
    """The suffix before any that names a compression or numbers a shard."""
    path = posixpath.splitext(path)[0] if compression_of(path) else path
    return posixpath.splitext(re.sub(r"-\d+-of-\d+$", "", path))[1].lower()


def named_format(path: str) -> str | None:
    return next((name for name, suffixes in _SUFFIXES.items() if suffix_of(path) in suffixes.split()), None)


def binary_format(path: str) -> str | None:
    """The format of a file that is not text."""
    if (named := named_format(path)) in BINARY_FORMATS:
        return named
    with open_input(path) as stream:
        head = stream.read(256)
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if head.startswith(b"PK\x03\x04") and b".npy" in head:
        return "npz"
    if re.match(rb"\x80[\x02-\x05]", head):
        return "pickle"
    crc = crc32c(as_bytes(head[:8]), 0)
    return "tfrecord" if head[8:12] == struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32) else None


def text_options(path: str, stated: str | None, read_plan: ReadPlan) -> tuple[list[Entry], list[str]]:
    """The source's entries from `format` on, and notes. A format that is `stated` is not questioned."""
    with open_text(path, 0, read_plan) as text:
        head = text.head[text.start :].decode(errors="replace")
        if "\0" in head[:1000] and not stated:
            raise InputError(f"{path} is neither text nor in a format that recordmill knows; --format can name one")
        lines = re.split(r"\r*\n|\r", head)[: None if text.complete else -1][:2000]
        kind = stated or named_format(path)
        if not stated and kind in (None, "json", "jsonl"):
            kind = _json_format(head, lines) or kind or _stanza_format(lines)
        if kind == "json":
            return _json_options(text)
        if kind == "conll":
            widths = Counter(map(_conll_width, filter(str.strip, lines)))
            return [Entry("format", kind), _conll_columns(max(widths, key=widths.__getitem__, default=1))], []
        if kind in (None, "csv", "tsv"):
            table = best_table(text)
            if kind or table.convincing:
                return table_options(table, expect_header=kind is not None)
    return [Entry("format", kind or "lines")], []


def _json_format(head: str, lines: list[str]) -> str | None:
    if re.match(r"\s*\[\s*\{", head):
        return "json"
    if not re.match(r'\s*\{\s*["}]', head):
        return None
    filled = [line for line in lines if line.strip()]
    try:
        first = json.loads(filled[0])
    except (IndexError, ValueError, RecursionError):
        return "jsonl" if filled[1:] and filled[1].startswith("{") else "json"
    return "json" if len(filled) == 1 and _arrays(first) else "jsonl"


def _arrays(document: object) -> dict[str, int]:
    """The keys that hold arrays of objects, with their lengths."""
    items = document.items() if isinstance(document, dict) else ()
    return {key: len(rows) for key, rows in items if isinstance(rows, list) and rows and isinstance(rows[0], dict)}


def _json_options(text: TextFile) -> tuple[list[Entry], list[str]]:
    entries = [Entry("format", "json")]
    if not text.head[text.start :].lstrip().startswith(b"{"):
        return entries, []
    content = (text.head[text.start :] + text.stream.read(_JSON_BYTES)).decode(errors="replace")
    try:
        arrays = _arrays(json.loads(content))
    except (ValueError, RecursionError):
        # Too large to parse here. The longest stretch before the next array is likely that of the rows.
        found = list(re.finditer(r'"([^"\\]+)"\s*:\s*\[\s*\{', content))
        once = Counter(match[1] for match in found)
        starts = {match[1]: match.start() for match in found if once[match[1]] == 1}
        arrays = {key: end - starts[key] for key, end in zip(starts, [*starts.values(), len(content)][1:], strict=True)}
    if not arrays:
        raise InputError(f"{text.path} holds a JSON object, but no array of objects that could be the rows")
    at = max(arrays, key=arrays.__getitem__)
    others = ", ".join(key for key in list(arrays)[:10] if key != at)
    return [*entries, Entry("at", at, f"there are also: {others}" if others else "")], []


def _stanza_format(lines: list[str]) -> str | None:
    filled = [line for line in lines if line.strip()]
    if filled[1:] and filled[0].startswith(">"):
        sequences = [line for line in filled if not line.startswith(">")]
        if sequences and all(re.fullmatch(r"[A-Za-z*.-]+\s*", line) for line in sequences):
            return "fasta"
    tokens = [line for line in filled if not line.startswith(("# ", "-DOCSTART-"))]
    widths = Counter(map(_conll_width, tokens))
    if widths and widths[10] == len(tokens) and all(line[0].isdigit() and "\t" in line for line in tokens):
        return "conllu"
    width, count = max(widths.items(), key=lambda item: item[1], default=(0, 0))
    words = all(len(line.split()) == width for line in tokens[:20])
    sentences = len(re.split(r"\n\s*\n", "\n".join(lines).strip()))
    return "conll" if words and width > 1 and count >= 0.98 * len(tokens) and 1 < sentences <= count / 2 else None


def _conll_width(line: str) -> int:
    return len([field for field in line.strip(" \t").split("\t" if "\t" in line.strip() else " ") if field])


def _conll_columns(width: int) -> Entry:
    middle = [f"column_{number}" for number in range(2, width)]
    return Entry("columns", ["token", *middle, "tag"][:width], "the file does not name its columns; rename them here")
