"""CSV, TSV and lines as people really save them."""

import bz2
import csv
import gzip
import io
import random
import time
import zipfile

import pyarrow as pa
import pytest

from recordmill.schemas import InputError, SpecError
from recordmill.transforms.kernels.spans import as_bytes
from recordmill.transforms.sources.formats.delimited.records import Dialect, scan_records
from support.direct import convert

CLEAN = 'id,name,price\n1,Ann,1.5\n2,"Lee, 李",7\n'
ROWS = [{"id": [1], "name": [b"Ann"], "price": [1.5]}, {"id": [2], "name": ["Lee, 李".encode()], "price": [7.0]}]
FEATURES = {"id": "int64", "name": "string", "price": "float32"}


def read(mill, content, features=FEATURES, name="in.csv", spec=(), **source):
    mill.write(name, content)
    return convert(mill, {"source": {"format": "csv", "path": name, **source}, "features": features, **dict(spec)})


SAME_AS_CLEAN = {
    "BOM": "\ufeff" + CLEAN,
    "BOM before a quote": '\ufeff"id"' + CLEAN[2:],
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "CR CR LF": CLEAN.replace("\n", "\r\r\n"),
    "no final newline": CLEAN[:-1],
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "rows of empty cells": ",,\n" + CLEAN.replace("1.5\n", '1.5\n,,\n"","",""\n') + ", ,\n",
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "trailing delimiters and CRLF": CLEAN.replace("\n", ",,,\r\n"),
    "trailing delimiter after the data only": 'id,name,price\n1,Ann,1.5,\n2,"Lee, 李",7,\n',
    "trailing delimiter after the header only": CLEAN.replace("price", "price,"),
    "pandas index": ',id,name,price\n0,1,Ann,1.5\n1,2,"Lee, 李",7\n',
    "semicolons": "id;name;price\n1;Ann;1.5\n2;Lee, 李;7\n",
    "tabs": "id\tname\tprice\n1\tAnn\t1.5\n2\tLee, 李\t7\n",
    "space after each comma": 'id, name, price\n1, Ann, 1.5\n2, "Lee, 李", 7\n',
    "sep line": "sep=;\r\nid;name;price\r\n1;Ann;1.5\r\n2;Lee, 李;7\r\n",
    "title": 'Prices, "final\n\nExported,,\n' + CLEAN,
    "header case and spaces": CLEAN.replace("id,name,price", " ID , Name,PRICE "),
    "other column order": 'price,id,name\n1.5,1,Ann\n7,2,"Lee, 李"\n',
    "all quoted": '"id","name","price"\n"1","Ann","1.5"\n"2","Lee, 李","7"\n',
    "number spellings": 'id,name,price\n +1 ,Ann,15e-1\n2.0,"Lee, 李", +7. \n',
}


@pytest.mark.parametrize("content", SAME_AS_CLEAN.values(), ids=SAME_AS_CLEAN)
def test_same_records_and_splits_as_the_clean_file(mill, content):
    assert read(mill, content).records == ROWS
    splits = {"splits": {"fractions": {f"s{index}": 0.02 for index in range(50)}}}
    assert read(mill, content, spec=splits).splits == read(mill, CLEAN, spec=splits).splits


@pytest.mark.parametrize(
    "content", ['1,Ann,1.5\n2,"Lee, 李",7', "1;Ann;1.5\n2;Lee, 李;7\n", '\ufeff1,Ann,1.5,\n\n2,"Lee, 李",7,\n']
)
def test_without_a_header_the_number_of_columns_decides_the_delimiter(mill, content):
    assert read(mill, content, columns=list(FEATURES)).records == ROWS


def test_files_with_one_header_may_still_differ(mill):
    for name, row in enumerate(["1,a,1\n", "2,b,2\n", "3,c,3,\n", "\n4,d,4,\n", "5,e,5\nbad\n"]):
        mill.write(f"{name}.csv", "id,name,price\n" + row)
    outcome = convert(mill, {"source": {"format": "csv", "path": "*.csv"}, "features": FEATURES})
    assert (outcome.values("id"), outcome.reasons) == ([1, 2, 3, 4, 5], [(3, "field_count")])


def test_each_file_has_its_own_layout(mill):
    mill.write("a 中[1].csv", "id,name,price\n1,Ann,1.5\n")
    mill.write("b.csv", "")
    mill.write("c.csv", "id,name,price\n")
    mill.write("d.csv", "Price;NAME;id\n7;Lee, 李;2\n")
    assert convert(mill, {"source": {"format": "csv", "path": "*.csv"}, "features": FEATURES}).records == ROWS
    only = convert(mill, {"source": {"format": "csv", "path": "a 中[1].csv"}, "features": {"_file": "string"}})
    assert only.values("_file") == ["a 中[1].csv"]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("in.csv.gz", gzip.compress(CLEAN[:20].encode(), mtime=0) + gzip.compress(CLEAN[20:].encode(), mtime=0), {}),
        ("in.csv.bz2", bz2.compress(CLEAN.encode()), {}),
        ("in.csv.zst", pa.compress(CLEAN.encode(), "zstd", asbytes=True), {}),
        ("in.csv", CLEAN.encode("gb18030"), {"encoding": "GB18030"}),
        ("in.csv", CLEAN.replace("\n", "\r\n").encode("utf-16"), {"encoding": "utf-16"}),
        ("in.csv", "id;name;price\n1;Ann;1,5\n2;Lee, 李;7\n", {"decimal": ","}),
        ("in.csv", "id::name::price\n1::Ann::1.5\n2::Lee, 李::7\n", {"delimiter": "::"}),
        ("in.csv", "id,name,price\n" + CLEAN, {"skip_rows": 1}),
    ],
    ids=["gzip members", "bz2", "zstd", "gb18030", "utf-16", "decimal comma", "long delimiter", "skip_rows"],
)
def test_explicit_options(mill, name, content, options):
    assert read(mill, content, name=name, **options).records == ROWS


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ('a,b\n"x\ny",1\n', {}, ["x\ny"]),
        ('"a\t1\nb\t2\n', {"format": "tsv", "columns": ["a", "b"]}, ['"a', "b"]),
        ('a,b\n5" nail,1\n6" nail,2\n', {}, ['5" nail', '6" nail']),
        ('a,b\n"say ""hi""",1\n', {}, ['say "hi"']),
        ("a,b\nnull,1\nNA,2\nNone,3\n,4\n 007 ,5\n", {}, ["null", "NA", "None", "", " 007 "]),
        ('a\nx\n""\n\ny\n', {}, ["x", "", "y"]),
        ('a\tb\n"x\ty"\t1\n', {"format": "tsv", "quoted": True}, ["x\ty"]),
        ("a b\r\n\r\n \nb\ta\n", {"format": "lines", "columns": ["a"]}, ["a b", "b\ta"]),
    ],
)
def test_text_stays_as_it_is(mill, content, options, expected):
    assert read(mill, content, {"a": "string"}, **options).values("a") == expected


def test_integer_spellings(mill):
    cells = [" 7 ", "+7", "7.0", "1e3", "TRUE", "false", "9007199254740993", "", "NA", "N/A", "null"]
    outcome = read(mill, "n,x\n" + "".join(f"{cell},x\n" for cell in cells), {"n": {"type": "int64", "optional": True}})
    assert outcome.values("n") == [7, 7, 7, 1000, 1, 0, 9007199254740993, None, None, None, None]


def test_timestamps_do_not_depend_on_the_machines_zone(mill, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Shanghai")
    time.tzset()
    cells = ["2024-03-04T10:15:00Z", "2024-03-04 10:15:00", "2024-03-04T12:15+02:00", "20240304T101500Z"]
    cells += ["2024-03-04 05:15:00 -0500", "2024/3/4 10:15", " 2024-03-04t10:15:00.000z ", "2024-03-04"]
    try:
        outcome = read(mill, "\n".join(["t", *cells]), {"t": "int64"}, types={"t": "timestamp"})
        stated = read(mill, "t\n04/03/2024", {"t": "int64"}, types={"t": "timestamp"}, date_format="%d/%m/%Y")
    finally:
        monkeypatch.undo()
        time.tzset()
    assert outcome.values("t") == [1709547300] * 7 + stated.values("t")
    assert stated.values("t") == [1709510400]


def test_lists_and_runs_of_columns(mill):
    columns = ["tags", {"name": "pair", "width": 2}, {"name": "rest", "width": "rest"}]
    features = {
        name: {"type": kind, "shape": [-1]}
        for name, kind in [("tags", "string"), ("pair", "float32"), ("rest", "int64")]
    }
    outcome = read(mill, 'a|b,1,"2",3,4\n,5,6\nc,7\n', features, columns=columns, lists={"tags": "|"})
    assert outcome.records == [
        {"tags": [b"a", b"b"], "pair": [1, 2], "rest": [3, 4]},
        {"tags": [], "pair": [5, 6], "rest": []},
    ]
    assert outcome.reasons == [(3, "field_count")]


@pytest.mark.parametrize(
    ("row", "reason", "message"),
    [
        (b"3,x", "field_count", "expected 3 fields separated by ',', found 2"),
        (b"3,x,1,5", "field_count", "found 4"),
        (b"3,x,1,", "field_count", "found 4"),
        (b'3,"x"y,1', "bad_quote", "quoted: false"),
        (b"7.5,x,1", "bad_number", "id: '7.5' is not a whole number"),
        (b"9223372036854775808,x,1", "out_of_range", "outside the range of int64"),
        (b"3,x,1e39", "out_of_range", "price: '1e39' is outside the range of float32"),
        (b'3,x,"1,5"', "bad_number", 'set `decimal: ","`'),
        (b"3,caf\xe9,1", "bad_encoding", "set `encoding`"),
        (b",x,1", "missing_value", "id: the value is missing"),
    ],
)
def test_a_bad_row_is_rejected_whole_and_its_neighbours_survive(mill, row, reason, message):
    outcome = read(mill, CLEAN.encode().replace(b"1.5\n", b"1.5\n\n" + row + b"\r\n"))
    assert outcome.records == ROWS
    [reject] = outcome.rejects
    assert (reject["line"], reject["reason"], reject["row"]) == (4, reason, row.decode(errors="backslashreplace"))
    assert message in reject["message"]


def test_ambiguous_dates_and_bytes_outside_a_stated_encoding_are_rejected(mill):
    dates = read(mill, "t\n03/04/2024\n03/04/05\n2024-02-30\nepoch\n", {"t": "int64"}, types={"t": "timestamp"})
    assert dates.reasons == [(line, "bad_timestamp") for line in (2, 3, 4, 5)]
    assert "date_format" in dates.rejects[0]["message"]
    chinese = read(mill, "a\n中\n".encode("gbk") + b"\xff\n" + "文\n".encode("gbk"), {"a": "string"}, encoding="gbk")
    assert (chinese.values("a"), chinese.reasons) == (["中", "文"], [(3, "bad_encoding")])


def workbook():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "id,name,price,Name ,name\n1,a,2,b,c\n", "line 1: the column 'name' is doubled"),
        ("in.csv", CLEAN + '3,"open,1\n4,x,1\n', "line 4: a quote opens in this row and never closes"),
        ("in.csv", 'id,name,price,"x\n1,a,2,b\n', "line 1: a quote opens in the header"),
        ("in.csv.gz", gzip.compress(CLEAN.encode() * 50, mtime=0)[:-12], "gzip data is truncated"),
        ("in.csv", workbook(), r"is an Excel workbook \(.xlsx\)"),
        ("in.csv", CLEAN.encode("utf-16"), "set `encoding: utf-16`"),
        ("in.csv", "id,name,price,é\n".encode("cp1252"), "the header is not utf-8 text"),
        ("in.csv", "id,name,price\nid,name,price,tax\n1,a,2,3\n", "two readings fit"),
    ],
    ids=[
        "doubled",
        "open quote",
        "open quote in header",
        "truncated",
        "xlsx",
        "utf-16",
        "header encoding",
        "ambiguous",
    ],
)
def test_the_build_stops_with_the_cause(mill, name, content, message):
    with pytest.raises(InputError, match=message):
        read(mill, content, name=name)


def test_missing_columns_and_files(mill):
    with pytest.raises(SpecError, match="unknown column 'price'; did you mean 'prize'"):
        read(mill, CLEAN.replace("price", "prize"))
    mill.write("later.csv", "id,name\n3,x\n")
    with pytest.raises(InputError, match=r"later.csv: a column that the spec needs is missing: unknown column 'price'"):
        read(mill, CLEAN, path="*.csv")
    with pytest.raises(InputError, match=r"no file matches \*.tsv"):
        read(mill, CLEAN, path=["in.csv", "*.tsv"])


@pytest.mark.parametrize("content", ["sentence,label\nhello,1\ntext,2\nbye,3\n", "word\nfoo\ntext\nbar\n"])
def test_a_data_row_is_not_taken_for_a_header(mill, content):
    with pytest.raises(SpecError, match="unknown column 'text'"):
        read(mill, content, {"text": "string"})


@pytest.mark.parametrize("row", ["3," + "x" * 3000 + ",1\n", '3,"' + "x\n" * 1500 + '",1\n', "3," + "x" * 300_000])
@pytest.mark.parametrize("small", [False, True])
def test_a_line_over_the_limit_is_refused(mill, request, row, small):
    if small:
        request.getfixturevalue("tiny_pieces")
    with pytest.raises(InputError, match=r"in.csv, line 4: .*limits.max_line_size"):
        read(mill, CLEAN + row[: 9000 if small else None], spec={"limits": {"max_line_size": "1KiB"}})


def test_a_20_megabyte_cell_and_5000_columns(mill):
    cell = "x,\n" * 7_000_000
    assert read(mill, f'a,b\n"{cell}",1\n', {"a": "string"}).values("a") == [cell]
    names = [f"column_{index}" for index in range(5000)]
    wide = read(mill, ",".join(names) + "\n" + ",".join(map(str, range(5000))), dict.fromkeys(names[::50], "int64"))
    assert wide.records == [{name: [50 * index] for index, name in enumerate(names[::50])}]


def test_line_aligned_files(mill, tiny_pieces):
    english, german = [f"line {n}" * (n % 3) for n in range(20_000)], [f"Zeile {n}" for n in range(20_000)]
    mill.write("train.en", "\n".join(english) + "\n")
    mill.write("train.de", "\r\n".join(german))
    spec = {"source": {"format": "lines", "path": "*.{column}", "columns": ["en", "de"]}}
    outcome = convert(
        mill, {**spec, "steps": [{"filter": "de LIKE '%77'"}], "features": {"en": "string", "de": "string"}}
    )
    assert (outcome.values("en"), outcome.values("de")) == (english[77::100], german[77::100])
    mill.write("train.de", "eins\n")
    with pytest.raises(InputError, match=r"train.en has 20000, .*train.de has 1$"):
        convert(mill, {**spec, "features": {"en": "string"}})
    (mill.folder / "train.de").rename(mill.folder / "test.de")
    with pytest.raises(InputError, match=r"train.en would go with .*test.de"):
        convert(mill, {**spec, "features": {"en": "string"}})


@pytest.mark.parametrize("seed", range(8))
def test_any_byte_ranges_give_the_rows_and_lines_of_pythons_csv(mill, tiny_pieces, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr("recordmill.transforms.sources.tasks.TASK_BYTES", (rng.choice([7, 31, 200]),) * 2)
    monkeypatch.setattr("recordmill.transforms.sources.formats.text_file._HEAD_BYTES", rng.choice([16, 4096]))

    def cell():
        text = "".join(rng.choices(['"', ",", "\n", "\r\n", "é", "x", '",\n"', "y" * 40], k=rng.randrange(6)))
        plain = not set(text) & set(",\r\n") and not text.startswith('"') and rng.random() < 0.8
        return text if plain else '"' + text.replace('"', '""') + '"'

    newline = rng.choice(["\n", "\r\n"])
    content = "".join(["n,a,b" + newline, *(f"{n},{cell()},{cell()}{newline * rng.randint(1, 2)}" for n in range(40))])
    reader, expected, line = csv.reader(io.StringIO(content, newline="")), [], 1
    for row in reader:
        expected += [(line, row)] if row else []
        line = reader.line_num + 1
    outcome = read(mill, content, dict.fromkeys("nab", "string"), spec={"steps": [{"require": "n NOT LIKE '%3'"}]})
    assert [list(row) for row in zip(*map(outcome.values, "nab"), strict=True)] == [
        row for _, row in expected[1:] if not row[0].endswith("3")
    ]
    assert [line for line, _ in outcome.reasons] == [line for line, row in expected if row[0].endswith("3")]


@pytest.mark.parametrize("delimiter", [b",", b"::"])
def test_boundary_search_and_scanner_agree_on_any_bytes(delimiter):
    rng, dialect = random.Random(7), Dialect(delimiter, quoted=True)
    for _ in range(2000):
        data = b"".join(rng.choices([b'"', b",", b":", b"\n", b"\r", b" ", b"x" * 33], k=rng.randrange(25))) + b"\n"
        whole = dialect.boundaries(as_bytes(data))[1]
        records = scan_records(as_bytes(data), dialect, keep_blank=True)
        starts = records.bounds[0::2].tolist()
        assert whole == len(data) or (whole == starts[-1] and records.misquoted[-1])
        for cut in (index + 1 for index, byte in enumerate(data[:-1]) if byte == 10):
            inside = dialect.boundaries(as_bytes(data[:cut]))[1] != cut
            first = dialect.boundaries(as_bytes(data[cut:]), inside)[0]
            later = [start for start in [*starts, whole] if start >= cut]
            assert first == (min(later) - cut if later else -1)


def test_real_encodings_equal_their_utf8_twins(mill, data):
    for encoding in ("gbk", "gb18030"):
        source = {"format": "lines", "path": str(data / "chinese" / f"{encoding}.txt"), "encoding": encoding}
        twin = (data / "chinese" / f"{encoding}-utf8.txt").read_text(encoding="utf-8")
        outcome = convert(mill, {"source": source, "features": {"text": "string"}})
        assert outcome.values("text") == [line for line in twin.split("\n") if line.strip()]


@pytest.mark.parametrize("seed", range(8))
def test_many_short_cells_are_read_as_python_reads_them(mill, seed):
    rng, names = random.Random(seed), [f"c{index}" for index in range(20)]
    spellings = ["", "a", "é", "0123456789abcde", "0123456789abcdef", "x" * 17, "y" * 70, "a,b", 'a"b', "a\nb"]
    weights = [1] * 7 + [seed % 3 / 10] * 3
    rows = [["row", *rng.choices(spellings, weights, k=19)] for _ in range(rng.randrange(1, 100))]
    text = io.StringIO()
    csv.writer(text, lineterminator=rng.choice(["\n", "\r\n"])).writerows([names, *rows])
    mill.write("in.csv", text.getvalue())
    wanted = sorted(rng.sample(range(20), 12))
    features = {names[place]: "string" for place in wanted}
    outcome = convert(mill, {"source": {"format": "csv", "path": "in.csv"}, "features": features})
    assert [outcome.values(name) for name in features] == [[row[place] for row in rows] for place in wanted]
