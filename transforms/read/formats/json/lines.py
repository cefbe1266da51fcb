"""The `jsonl` format holds one JSON object a line."""

import re

from recordmill.schemas.errors import InputError
from recordmill.transforms.read.formats.delimited.rows import scan_records
from recordmill.transforms.read.formats.json.rows import json_rows
from recordmill.transforms.read.formats.line_reader import Layout, LineReader
from recordmill.transforms.read.formats.text_file import Block, TextFile
from recordmill.transforms.read.reader import Rows

_ARRAY = re.compile(rb"\s*\[\s*\{")
_BAD_FIRST_LINE = re.compile(rb"\s*\[[^\r\n]*\]\s*[\r\n]\s*\{")
_SPREAD_OBJECT = re.compile(rb'\s*\{[ \t]*[\r\n]\s*"')


class JsonLinesReader(LineReader):
    varying = True

    def layout(self, text: TextFile) -> Layout | None:
        if _ARRAY.match(text.head, text.start) and not _BAD_FIRST_LINE.match(text.head, text.start):
            raise InputError(f"{text.path} holds a JSON array, not one object a line; use `format: json`")
        if _SPREAD_OBJECT.match(text.head, text.start):
            raise InputError(
                f"{text.path} holds a JSON object that spans lines, but `jsonl` takes one a line; "
                "if the rows are an array under one of its keys, use `format: json` and `at`"
            )
        return super().layout(text)

    def parse(self, block: Block, layout: Layout) -> Rows:
        records = scan_records(block.data, layout.dialect)
        return json_rows(records.texts, block.positions(records.lines), self.read_plan)
