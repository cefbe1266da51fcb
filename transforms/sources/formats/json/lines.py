"""The `jsonl` format: one JSON object a line or, with `columns`, one array."""

import re
from collections.abc import Iterator, Sequence
from typing import cast

from recordmill.schemas.errors import InputError
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.sources.formats.delimited.records import scan_records
from recordmill.transforms.sources.formats.json.rows import Texts, json_rows, widen_json
from recordmill.transforms.sources.formats.line_reader import Layout, LineReader
from recordmill.transforms.sources.formats.text_file import Block, TextFile
from recordmill.transforms.sources.input_files import ByteRange, InputFile
from recordmill.transforms.sources.reader import ReadPlan, Rows
from recordmill.transforms.sources.widening import WideningResult

_ARRAY = re.compile(rb"\s*\[\s*\{")
_ARRAY_OF_ARRAYS = re.compile(rb"\s*\[[ \t]*[\r\n]\s*\[")
_FIRST_OF_MANY = re.compile(rb"\s*\[[^\r\n]*\]\s*[\r\n]\s*[{\[]")
_SPREAD_OBJECT = re.compile(rb'\s*\{[ \t]*[\r\n]\s*"')


class JsonLinesReader(LineReader):
    """The reader of `jsonl`."""

    schemaless = True
    ignores_case = True

    def layout(self, text: TextFile) -> Layout | None:
        """Return the layout, after refusing a file that is really one JSON value spread over many lines."""
        opens_array = _ARRAY_OF_ARRAYS if self.options.columns else _ARRAY
        if opens_array.match(text.head, text.start) and not _FIRST_OF_MANY.match(text.head, text.start):
            raise InputError(f"{text.path} holds a JSON array, not one row a line; use `format: json`")
        if _SPREAD_OBJECT.match(text.head, text.start):
            raise InputError(
                f"{text.path} holds a JSON object that spans lines, but `jsonl` takes one a line; "
                "if the rows are an array under one of its keys, use `format: json` and `at`"
            )
        return super().layout(text)

    def read(self, byte_ranges: Sequence[ByteRange]) -> Iterator[Rows]:
        return json_rows(self._texts(byte_ranges), self.read_plan)

    def widen(self, file: InputFile, read_plan: ReadPlan) -> Iterator[WideningResult]:
        return widen_json(self._texts([ByteRange(file)]), read_plan)

    def parse(self, block: Block, layout: Layout) -> Rows:
        """Return the unparsed lines as one column, which `read` and `widen` then parse."""
        records = scan_records(block.data, layout.dialect)
        return Rows({"line": records.texts}, block.positions(records.lines))

    def _texts(self, byte_ranges: Sequence[ByteRange]) -> Iterator[Texts]:
        for lines in super().read(byte_ranges):
            rows = slice(None) if self.read_plan.only_positions is None else self.read_plan.wanted_rows(lines.position)
            yield cast(Spans, lines.columns["line"])[rows], lines.position[rows]
