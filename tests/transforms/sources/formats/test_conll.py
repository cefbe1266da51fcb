"""CoNLL and CoNLL-U sentences."""

import gzip
import random
import re

import pytest

from recordmill.schemas import InputError
from support.direct import convert
from support.sources import read_source

CLEAN = "#\tO\n李\tB-PER\n\nruns\tO\n\n"
ROWS = [{"token": ["#", "李"], "tag": ["O", "B-PER"]}, {"token": ["runs"], "tag": ["O"]}]
UD = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]


def read(mill, content, name="in.conll", **source):
    return read_source(mill.write(name, content), format="conll", columns=["token", "tag"], **source)


def plain(text, names, skip):
    sentences = [[line for line in block.split("\n") if line.strip()] for block in re.split(r"\n\s*\n", text)]
    tokens = [[line.split("\t" if "\t" in line else " ") for line in lines if not skip(line)] for lines in sentences]
    return [dict(zip(names, map(list, zip(*fields, strict=True)), strict=True)) for fields in tokens if fields]


SAME_AS_CLEAN = {
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final blank line": CLEAN.rstrip(),
    "many blank lines": "\n\n" + CLEAN.replace("\n\n", "\n\t\n \n\n"),
    "spaces": CLEAN.replace("\t", " "),
    "aligned": CLEAN.replace("\t", "    ").replace("runs", "  runs"),
    "aligned with tabs": CLEAN.replace("\t", " \t\t "),
    "trailing white space": CLEAN.replace("\n", " \t\n"),
    "documents": "-DOCSTART- -X- O\n\n" + CLEAN.replace("\n\nruns", "\n-DOCSTART-\nruns"),
}


@pytest.mark.parametrize("kind", SAME_AS_CLEAN)
def test_same_as_the_clean_file(mill, kind):
    found = read(mill, SAME_AS_CLEAN[kind])
    assert (found.rows, found.rejects) == (ROWS, [])


def test_compressed_and_in_another_encoding(mill):
    assert read(mill, gzip.compress(CLEAN.encode("gb18030")), "in.gz", encoding="gb18030").rows == ROWS


def test_with_tabs_a_token_may_hold_or_be_a_space(mill):
    assert read(mill, "New York\tB\n \tO\n\u3000\tO\n")["token"] == [["New York", " ", "\u3000"]]


def test_a_sentence_is_rejected_whole_by_its_bad_line(mill):
    found = read(mill, b"a O\n\nb O\nc\nd O O\n\ne O\n\xff O\n\nf O\n")
    assert (found["token"], found.lines) == ([["a"], ["f"]], [1, 10])
    assert found.reasons == [(4, "field_count"), (8, "bad_encoding")]
    assert (found.rejects[0]["row"], found.rejects[0]["message"]) == (
        "b O\nc\nd O O",
        "expected 2 fields, found 1 in 'c'",
    )


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_rows_do_not_depend_on_the_byte_ranges(mill, tiny_pieces, newline):
    rng = random.Random(1)
    sentences = ["".join(f"w{rng.random()} T\n" for _ in range(rng.choice([1, 2, 60]))) for _ in range(40)]
    text = "".join(sentence + rng.choice(["\n", " \n", "\n\n\n"]) for sentence in sentences)
    found = read(mill, text.replace("\n", newline))
    assert found.rows == plain(text, ["token", "tag"], lambda _: False)
    assert found.lines == [text.count("\n", 0, text.index(sentence)) + 1 for sentence in sentences]
    assert len(found.batches) > 10


def test_a_sentence_never_runs_into_the_next_file(mill):
    for name, content in {"1": "a O", "2": "", "3": "b O\n", "4": "c O\n"}.items():
        mill.write(f"{name}.conll", content)
    found = read_source(mill.folder / "*.conll", format="conll", columns=["token", "tag"])
    assert (found["token"], found["_file"], found.lines) == (
        [["a"], ["b"], ["c"]],
        ["1.conll", "3.conll", "4.conll"],
        [1] * 3,
    )


def test_a_file_without_blank_lines_meets_the_record_limit(mill, tiny_pieces):
    with pytest.raises(InputError, match=r"limits\.max_record_size") as raised:
        read(mill, "a O\n\n" + "b O\n" * 50_000, limits={"max_record_size": 1000})
    assert raised.value.position == 3


def test_conllu_through_a_spec(mill):
    def line(number, form, head):
        return "\t".join([number, form, "_", "_", "_", "_", head, "_", "_", "_"]) + "\n"

    words = line("1-2", "du", "_") + line("1", "#", "0") + line("1.1", "x", "_") + line("2", "10 000", "1")
    mill.write("in.conllu", "# only a comment\n\n# text = a\tb\n" + words)
    source = {"format": "conllu", "path": "in.conllu"}
    built = convert(mill, {"source": source, "feature_lists": {"form": "string", "head": "int64"}})
    assert built.records == [{"form": [[b"#"], [b"10 000"]], "head": [[0], [1]]}]


def test_conllu_is_never_cut_at_spaces(mill):
    found = read_source(mill.write("in.conllu", "text = a comment that lost its mark on saving\n"), format="conllu")
    assert "expected 10 fields separated by tabs, found 1" in found.rejects[0]["message"]


@pytest.mark.parametrize(("name", "count"), [("wnut17train.conll", 3394), ("wikigold.conll.txt", 1696)])
def test_real_conll(data, name, count):
    path, names = data / "conll" / name, ["token", "tag"]
    rows = read_source(path, format="conll", columns=names).rows
    assert rows == plain(path.read_text(), names, lambda line: line.startswith("-DOCSTART-"))
    assert len(rows) == count


def test_real_conllu(data):
    path = data / "conll/en_ewt-ud-dev.conllu"
    rows = read_source(path, format="conllu").rows
    assert rows == plain(path.read_text(), UD, lambda line: not line.split("\t")[0].isdigit())
    assert len(rows) == 2001
