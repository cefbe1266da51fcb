"""Options that suit the head of the first delimited file must not cost another file its first rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from recordmill.pipeline.draft.extent import spread
from recordmill.pipeline.draft.sampling import most_files
from recordmill.pipeline.draft.tables import Table, reread, table_options
from recordmill.pipeline.draft.writing import settings
from recordmill.schemas.errors import InputError
from recordmill.transforms.sources.formats.text_file import open_text
from recordmill.transforms.sources.parts import InputFile
from recordmill.transforms.sources.reader import ReadPlan


def compare_heads(options: Mapping[str, Any], files: Sequence[InputFile], read_plan: ReadPlan) -> None:
    """Refuse a file in which `skip_rows`, or taking a line for the header, could skip data."""
    count = options.get("skip_rows", 0) + ("columns" not in options)
    if options["format"] not in ("csv", "tsv") or not count or not files[1:]:
        return
    first: tuple[InputFile, list[bytes], set[str]] | None = None
    for file in spread([file for file in files if file.size], most_files(files)):
        with open_text(file.path, 0, read_plan) as text:
            lines = text.head[text.start :].split(bytes([text.newline]), count)[:count]
            if (first and lines == first[1]) or not (table := reread(text, options)).rows:
                continue
        first = first or (file, lines, _names(table))
        if "skip_rows" in options:
            theirs = settings(table_options(table, expect_header=True)[0])
            is_alike = all(theirs.get(key) == options.get(key) for key in ("skip_rows", "columns"))
        else:
            is_alike = bool(first[2] & _names(table))
        if not is_alike and file is not first[0]:
            raise InputError(
                f"{file.name} does not start as {first[0].name} does, so one source would lose rows of it. Draft from "
                "each kind of file apart, and list the results under `sources`"
            )


def _names(table: Table) -> set[str]:
    return {cell.strip().casefold() for cell in table.rows[0]} - {""}
