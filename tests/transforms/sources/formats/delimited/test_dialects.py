"""Stray quotes, stray rows, mixed line ends, runs of spaces, backslashes and documents."""

import csv
import gzip
import io
import random
import re

import pytest

from recordmill.schemas import InputError, SpecError
from recordmill.transforms.kernels.spans import as_bytes
from recordmill.transforms.sources.formats.delimited.records import WHITESPACE, Dialect, scan_records
from support.direct import convert
from support.sources import read_source


@pytest.fixture(params=["whole", "in pieces"])
def any_cut(request, monkeypatch):
    if request.param == "in pieces":
        request.getfixturevalue("tiny_pieces")
        monkeypatch.setattr("recordmill.transforms.sources.formats.text_file._HEAD_BYTES", 64)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("closing", "reason"), [('150,"c" d', "bad_quote"), ('150,5",x', "field_count")])
def test_each_line_that_a_stray_quote_swallows_is_a_reject(mill, any_cut, newline, closing, reason):
    lines = ["id,text", ",", '0,"a', 'b"', '1,"ab', *(f"{n},x" for n in range(2, 150)), "", closing, ",", "151,y"]
    found = read_source(mill.write("a.csv", newline.join(lines)), ["id", "text"], format="csv")
    assert found.rows == [{"id": "0", "text": f"a{newline}b"}, {"id": "151", "text": "y"}]
    swallowed = [(number, line) for number, line in enumerate(lines, 1) if line][4:-2]
    assert [(reject["line"], reject["row"]) for reject in found.rejects] == swallowed
    assert found.reasons == [(5, reason), *((number, "bad_quote") for number, _ in swallowed[1:])]
    assert "a quote joins lines 5 to 155" in found.rejects[0]["message"]
    assert "row on line 5" in found.rejects[-1]["message"]


@pytest.mark.parametrize(
    "content",
    ["2,b\n3,c\nid,text\n5,e\n", "2,\n\nid,text\n5,e\n", "Title\nb,c\nid,text\nd,e\n", "2,b\nid,text\n"],
)
def test_data_above_a_header_is_no_title(mill, content):
    with pytest.raises(InputError, match=r"a.csv, line \d: .* looks like a row of data.*`skip_rows: \d`") as stop:
        read_source(mill.write("a.csv", content), ["id", "text"], format="csv")
    skip = int(str(stop.value)[-2])
    found = read_source(mill.folder / "a.csv", ["id", "text"], format="csv", skip_rows=skip)
    assert found["id"] == [line[0] for line in content.splitlines()[skip + 1 :]]


@pytest.mark.parametrize("title", ["Sales, 2020\n", "Exported,2020-01-01\n", "Sales,\n", "a,b,c\n", "2020\n"])
def test_a_title_is_still_skipped(mill, title):
    assert read_source(mill.write("a.csv", title + "id,text\n5,e\n"), ["id", "text"], format="csv")["id"] == ["5"]


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_one_line_feed_anywhere_decides_the_line_ends(mill, name):
    def lines(text, **limits):
        content = gzip.compress(text.encode()) if name.endswith(".gz") else text
        return read_source(mill.write(name, content), format="lines", limits=limits, lone_cr="text")["text"]

    head = "a\rb\rc\r" * 40_000
    assert lines(head + "x\ny\nz\n") == [head + "x", "y", "z"]
    assert lines(head) == lines(head, max_line_size="1KiB") == head.split()
    with pytest.raises(InputError, match=r"line 1: the file has an LF.*max_line_size"):
        lines(head + "x\ny\n", max_line_size="1KiB")


def test_a_header_that_ends_with_a_lone_cr_among_line_feeds_is_refused(mill):
    with pytest.raises(InputError, match="lone CR"):
        read_source(mill.write("a.csv", "id,text\r1,a\r2,b\n"), ["id"], format="csv")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_runs_of_spaces_split_as_pythons_split(mill, any_cut, newline):
    rng = random.Random(1)

    def gap(least):
        return "".join(rng.choices(" \t", k=rng.randint(least, 4)))

    rows = [["a", "b", "c"], *([str(n), rng.choice(["é", '5"', "x,y"]), "0.5"] for n in range(200))]
    lines = [gap(0) + gap(1).join(row) + gap(0) + newline * rng.randint(1, 2) for row in rows]
    expected = [dict(zip("abc", line.split(), strict=True)) for line in lines[1:]]
    options = {"format": "csv", "delimiter": "whitespace"}
    assert read_source(mill.write("a", "".join(lines)), "abc", **options).rows == expected
    assert read_source(mill.write("b", "".join(lines[1:])), columns=list("abc"), **options).rows == expected


def test_quotes_among_runs_of_spaces(mill):
    path = mill.write("a.data", ' 1  "a  b"\t""\n2 "c\n d" e \n3 x\n')
    found = read_source(path, format="csv", delimiter="whitespace", columns=list("abc"))
    assert [list(row.values()) for row in found.rows] == [["1", "a  b", ""], ["2", "c\n d", "e"]]
    assert found.reasons == [(4, "field_count")]
    single = read_source(mill.write("b.data", "1  2\n"), format="csv", delimiter=" ", columns=list("ab"))
    assert "delimiter: whitespace" in single.rejects[0]["message"]


def test_quotes_in_a_tsv_file_are_named_as_the_cause(mill):
    with pytest.raises(InputError, match="names are in quotes; set `quoted: true`"):
        read_source(mill.write("a.tsv", '"a"\t"b"\n1\t2\n'), "ab", format="tsv")
    found = read_source(mill.write("b.tsv", 'a\tb\n"x\ty"\t2\n'), "ab", format="tsv")
    assert "`quoted: true`" in found.rejects[0]["message"]


def test_backslashes_are_read_as_pythons_csv_writes_them(mill, any_cut):
    rng, stream = random.Random(2), io.StringIO()
    rows = [[str(n), "".join(rng.choices(['"', "\\", ",", "\n", "é", "x" * 40], k=n % 7))] for n in range(300)]
    csv.writer(stream, quoting=csv.QUOTE_ALL, doublequote=False, escapechar="\\").writerows([["a", "b"], *rows])
    found = read_source(mill.write("a.csv", stream.getvalue()), "ab", format="csv", escape="\\", quoted=True)
    assert [list(row.values()) for row in found.rows] == rows


def test_a_backslash_before_anything_else_is_text(mill):
    path = mill.write("a.csv", "\n".join(["t", r"\\host\dir", r'"C:\new"', r"5\" nail", '"a""b"', r'"say \"hi\" now"']))
    assert read_source(path, format="csv", escape="\\")["t"] == [
        r"\\host\dir",
        r"C:\new",
        '5" nail',
        'a"b',
        'say "hi" now',
    ]
    assert r'set `escape: "\\"`' in read_source(path, format="csv").rejects[0]["message"]
    with pytest.raises(InputError, match=r"never closes.*`escape"):
        read_source(mill.write("b.csv", 't\n"5\\""\n'), format="csv")


@pytest.mark.parametrize(("delimiter", "escape"), [(b",", True), (WHITESPACE, False), (WHITESPACE, True)])
def test_boundary_search_and_scanner_agree_on_any_bytes(delimiter, escape):
    rng, dialect = random.Random(7), Dialect(delimiter, quoted=True, escape=escape)
    alphabet = [b'"', b",", b"\\", b"\n", b"\r", b" ", b"\t", b"x" * 33]
    for _ in range(2000):
        data = b"".join(rng.choices(alphabet, k=rng.randrange(25))) + b"\n"
        whole = dialect.boundaries(as_bytes(data))[1]
        records = scan_records(as_bytes(data), dialect, keep_blank=True)
        starts = records.bounds[0::2].tolist()
        assert whole == len(data) or (whole == starts[-1] and records.misquoted[-1])
        for cut in (index + 1 for index, byte in enumerate(data[:-1]) if byte == 10):
            inside = dialect.boundaries(as_bytes(data[:cut]))[1] != cut
            later = [start for start in [*starts, whole] if start >= cut]
            assert dialect.boundaries(as_bytes(data[cut:]), inside)[0] == (min(later) - cut if later else -1)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_documents_are_runs_of_lines(mill, any_cut, newline):
    rng = random.Random(3)
    texts = ["\n".join(rng.choices(["", " \t", " one", "two é ", "x" * 90], k=size)) for size in (300, 0, 4, 4, 50)]
    for index, text in enumerate(texts):
        mill.write(f"{index}.txt", text.replace("\n", newline))
    runs = [run for text in texts for run in re.findall(r"(?m)(?:^.*\S.*\n?)+", text)]
    found = read_source(mill.folder / "*.txt", format="lines", documents="blank_line")
    assert found["text"] == [run.splitlines() for run in runs]


def test_documents_become_records_and_a_bad_line_rejects_its_own(mill):
    mill.write("a.en", b"a\nb\n\nc\n\xff\n\nd")
    source = {"format": "lines", "path": "a.en", "documents": "blank_line"}
    outcome = convert(mill, {"source": source, "features": {"text": {"type": "string", "shape": [-1]}}})
    assert (outcome.column("text"), outcome.reasons) == ([[b"a", b"b"], [b"d"]], [(4, "bad_encoding")])
    mill.write("a.de", "a\n")
    with pytest.raises(SpecError, match="line-aligned files cannot be read as documents"):
        convert(
            mill, {"source": source | {"path": "a.{column}", "columns": ["en", "de"]}, "features": {"en": "string"}}
        )
