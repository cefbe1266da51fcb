"""With `documents: blank_line`, the `lines` format gives a row for each run of lines, as their list."""

from recordmill.transforms.rows.cells.convert import Cells, TextLists
from recordmill.transforms.sources.formats.delimited.rows import scan_records
from recordmill.transforms.sources.formats.line_reader import Layout
from recordmill.transforms.sources.formats.stanzas import BLANK_LINE, StanzaReader, runs_of
from recordmill.transforms.sources.formats.text_file import Block, check_texts
from recordmill.transforms.sources.reader import Rows


class DocumentsReader(StanzaReader):
    cut = BLANK_LINE

    def parse(self, block: Block, layout: Layout) -> Rows:
        records = scan_records(block.data, layout.dialect)
        lines, places, offsets = records.texts, block.positions(records.lines), runs_of(records.lines)
        faults = [fault.of_lists(offsets) for fault in check_texts(lines, places, self.read_plan)]
        columns: dict[str, Cells] = {(self.options.columns or ["text"])[0]: TextLists(offsets, lines)}
        return self.stanza_rows(lines, offsets[:-1], offsets[1:] - 1, places[offsets[:-1]], columns, faults)
