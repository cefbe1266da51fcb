"""FASTA sequences."""

import bz2
import random

import pytest

from recordmill.schemas import InputError
from support.sources import read_source

CLEAN = ">sp|1 First  protéine > 2\nMKv\nlA*\n>2\n>3\nAC-\n"
ROWS = [
    {"id": "sp|1", "description": "First  protéine > 2", "sequence": "MKvlA*"},
    {"id": "2", "description": "", "sequence": ""},
    {"id": "3", "description": "", "sequence": "AC-"},
]


def read(mill, content, name="in.fa", **source):
    return read_source(mill.write(name, content), format="fasta", **source)


def plain(text):
    records = [record.partition("\n") for record in ("\n" + text).split("\n>")[1:]]
    return [
        {"id": title.split()[0], "description": title.partition(" ")[2].strip(), "sequence": "".join(body.split())}
        for title, _, body in records
    ]


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN[:-1],
    "blank lines": "\n" + CLEAN.replace("\n", " \n\n"),
    "spaces in the sequence": CLEAN.replace("MKv", " M K\tv"),
    "space before the id and a tab after": CLEAN.replace(">sp|1 ", "> sp|1\t"),
    "comments": "; made by hand\n" + CLEAN.replace("MKv\n", "MKv\n;note\n"),
}


@pytest.mark.parametrize("kind", SAME_AS_CLEAN)
def test_same_as_the_clean_file(mill, kind):
    found = read(mill, SAME_AS_CLEAN[kind])
    assert (found.rows, found.rejects) == (ROWS, [])


def test_compressed_and_in_another_encoding(mill):
    assert read(mill, bz2.compress(CLEAN.encode("cp1252")), "in.fa.bz2", encoding="cp1252").rows == ROWS


def test_rows_do_not_depend_on_the_byte_ranges(mill, tiny_pieces):
    rng = random.Random(1)
    bodies = [("ACGT" * rng.choice([1, 200]) + "\n") * rng.choice([0, 1, 3]) for _ in range(150)]
    text = "".join(f">s{index} d\n{body}" for index, body in enumerate(bodies))
    found = read(mill, text)
    assert found.rows == plain(text)
    assert found.lines == [number for number, line in enumerate(text.split("\n"), 1) if line.startswith(">")]
    assert len(found.batches) > 10


def test_bad_records_are_rejected_whole(mill):
    found = read(mill, b">1\nAA\n>2\nCC>3\nGG\n>4 \xe9\nTT\n>5\nAA\n")
    assert (found["id"], found.reasons) == (["1", "5"], [(3, "bad_record"), (6, "bad_encoding")])
    assert found.rejects[0]["row"] == ">2\nCC>3\nGG"


@pytest.mark.parametrize(
    ("content", "message"), [("\nACGT\n>1\nA\n", "line 2: .* found 'ACGT'"), ("@r1\nA\n+\nI\n", "FASTQ")]
)
def test_text_before_the_first_header_stops_the_build(mill, content, message):
    mill.write("0.fa", CLEAN)
    mill.write("1.fa", content)
    with pytest.raises(InputError, match=message):
        read_source(mill.folder / "*.fa", format="fasta")


def test_limits(mill):
    with pytest.raises(InputError, match=r"limits\.max_record_size"):
        read(mill, ">1\n" + "ACGT\n" * 100, limits={"max_record_size": 100})
    with pytest.raises(InputError, match=r"limits\.max_line_size"):
        read(mill, ">1\n" + "ACGT" * 100, limits={"max_line_size": 100})


def test_real_files(data):
    paths = sorted((data / "fasta").iterdir())
    rows = read_source(data / "fasta/*", format="fasta").rows
    assert rows == [row for path in paths for row in plain(path.read_text())]
    assert len(rows) == 105
