"""The `conll` and `conllu` formats: a line for each token, and a blank line after each sentence."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import pyarrow.compute as pc

from recordmill.schemas.errors import excerpt
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import BINARY, Indices, Mask, empty, mask_of, offsets_from, sums_of
from recordmill.transforms.kernels.intrinsics import load8
from recordmill.transforms.kernels.jit import Bytes, OutInts, Strided, kernel
from recordmill.transforms.kernels.spans import Spans, count_byte, find
from recordmill.transforms.rows.cells.convert import TextLists
from recordmill.transforms.rows.row_errors import row_errors_at
from recordmill.transforms.sources.formats.delimited.records import scan_records
from recordmill.transforms.sources.formats.line_reader import Layout
from recordmill.transforms.sources.formats.multiline_reader import BLANK_LINE, MultilineReader, consecutive_runs
from recordmill.transforms.sources.formats.text_file import Block, check_texts
from recordmill.transforms.sources.reader import Rows

_TAB, _SPACE = b"\t "


class ConllReader(MultilineReader):
    """A reader with a row for each sentence, and a list column for each field of its tokens."""

    record_start = BLANK_LINE
    tabs_only: ClassVar[bool] = False

    @property
    def names(self) -> Sequence[str]:
        return self.options.columns

    def non_token_lines(self, lines: Spans, sentences: Indices) -> Mask:
        """Return a mask of the comments: the lines that start with `# ` before a sentence's first token.

        Such a line is instead the token `#` if it has a token's number of fields, split like the sentence's last line.
        """
        marked = _match_lines(lines, lines.data[lines.starts] == ord("#"), "^# ")
        if not marked.any():
            return marked
        lengths, others = np.diff(sentences), len(self.names) - 1
        tabbed = np.repeat(_match_lines(lines[sentences[1:] - 1], lengths > 0, r"\S *\t+ *\S"), lengths)
        marked &= ~_match_lines(lines, marked & tabbed, rf"^# +(\t+[^\t]+){{{others}}}\s*$")
        marked &= ~_match_lines(lines, marked & ~tabbed, rf"^#( +[^ \t]+){{{others}}}\s*$")
        tokens = offsets_from(~marked)
        return marked & (tokens[:-1] == np.repeat(tokens[sentences[:-1]], lengths))

    def parse(self, block: Block, layout: Layout) -> Rows:
        records = scan_records(block.data, layout.dialect)
        kept = ~_match_lines(records.texts, block.data[records.texts.starts] == ord("-"), r"^-DOCSTART-(\s|$)")
        lines, numbers = records.texts[kept], records.lines[kept]
        sentences = consecutive_runs(numbers)
        is_token = ~self.non_token_lines(lines, sentences)
        lengths = sums_of(is_token, sentences)
        if not lengths.all():  # Drop the groups that hold only comments.
            kept = np.repeat(lengths > 0, np.diff(sentences))
            lines, numbers, is_token = lines[kept], numbers[kept], is_token[kept]
            sentences = offsets_from(np.diff(sentences)[lengths > 0])

        max_fields = len(lines) + count_byte(block.data, _TAB) + count_byte(block.data, _SPACE)
        offsets, starts, ends = empty(len(lines) + 1), empty(max_fields), empty(max_fields)
        _split_fields(block.data, lines.starts, lines.ends, self.tabs_only, offsets, starts, ends)
        widths, width = np.diff(offsets), len(self.names)
        fits = is_token & (widths == width)
        firsts, tokens = offsets[:-1][fits], offsets_from(fits)[sentences]
        columns = {
            name: TextLists(tokens, Spans(block.data, starts[firsts + field], ends[firsts + field]))
            for field, name in enumerate(self.names)
            if self.wants(name)
        }

        def describe_count(line: int) -> str:
            tabs = " separated by tabs" * self.tabs_only
            return f"expected {width} fields{tabs}, found {widths[line]} in {excerpt(lines.item(line))}"

        line_positions = block.positions(numbers)
        row_errors = check_texts(lines, line_positions, self.read_plan)
        row_errors += row_errors_at(np.flatnonzero(is_token & ~fits), Reason.FIELD_COUNT, describe_count)
        position = line_positions[sentences[:-1]]
        for row_error in reversed(row_errors):  # Report a rejected sentence at the line of its error.
            rows, first = np.unique(np.searchsorted(sentences, row_error.rows, side="right") - 1, return_index=True)
            position[rows] = line_positions[row_error.rows[first]]
        row_errors = [row_error.for_lists(sentences) for row_error in row_errors]
        return self.make_multiline_rows(lines, sentences[:-1], sentences[1:] - 1, position, dict(columns), row_errors)


class ConlluReader(ConllReader):
    """A CoNLL reader with the ten tab-separated fields of Universal Dependencies."""

    tabs_only = True

    @property
    def names(self) -> Sequence[str]:
        return "id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"

    def non_token_lines(self, lines: Spans, sentences: Indices) -> Mask:
        """Return a mask of the comments, the multiword ranges such as 1-2, and the empty nodes such as 8.1."""
        first, second, third = (lines.data.take(lines.starts + at, mode="clip") for at in range(3))
        plain_id = (first >= ord("0")) & ((second == _TAB) | (third == _TAB))
        return (first == ord("#")) | _match_lines(lines, ~plain_id & (first != ord("#")), r"^\s*(#|\d+[-.]\d+\s)")


def _match_lines(lines: Spans, candidates: Mask, pattern: str) -> Mask:
    """Return a mask of the `candidates` among the lines that match a pattern."""
    found = np.zeros(len(lines), np.bool_)
    found[candidates] = mask_of(pc.match_substring_regex(lines[candidates].to_array(BINARY), pattern))
    return found


@kernel
def _split_fields(
    data: Bytes, starts: Strided, ends: Strided, tabs_only: bool, offsets: OutInts, firsts: OutInts, lasts: OutInts
) -> None:
    """Split each line at runs of tabs or, if it has none, of spaces. Fields are trimmed of spaces."""
    count = 0
    offsets[0] = 0
    for line in range(len(starts)):
        at, end = starts[line], ends[line]
        while end > at and (load8(data, end - 1) == _SPACE or load8(data, end - 1) == _TAB):
            end -= 1
        while at < end and load8(data, at) == _TAB:
            at += 1
        separator = _TAB if tabs_only or find(data, at, end, _TAB) < end else _SPACE
        while at < end:
            stop = find(data, at, end, separator)
            first, last = at, stop
            while last - first > 1 and load8(data, first) == _SPACE:  # A lone space is a token.
                first += 1
            while last - first > 1 and load8(data, last - 1) == _SPACE:
                last -= 1
            if first < last:
                firsts[count], lasts[count] = first, last
                count += 1
            at = stop + 1
        offsets[line + 1] = count
