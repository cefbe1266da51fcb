"""Ambiguous text files: each is read correctly, or refused with the spec option that resolves it."""

import csv
import io
import random

import pytest

from recordmill.schemas import InputError
from support.direct import convert

TEXTS = {"text": "string", "label": "string"}


@pytest.fixture(params=["whole", "in pieces"])
def any_cut(request):
    if request.param == "in pieces":
        request.getfixturevalue("tiny_pieces")


def read(mill, content, features=TEXTS, **source):
    mill.write("in", content)
    return convert(mill, {"source": {"format": "csv", "path": "in", **source}, "features": features})


def written(rows, **options):
    csv.writer(stream := io.StringIO(), **options).writerows(rows)
    return stream.getvalue()


@pytest.mark.parametrize("header", ["text,label", '"text","label"', "\ufefftext, label", "Text,LABEL"])
@pytest.mark.parametrize("source", [{}, {"columns": ["text", "label"]}])
def test_a_repeated_header_is_skipped_and_counted(mill, any_cut, header, source):
    content = "text,label\n" + f"text,1\nlabel,2\n{header}\n" * 50
    built = read(mill, content, {"text": "string", "label": "int64"}, **source)
    assert (built.values("text"), built.rejects) == (["text", "label"] * 50, [])
    assert built.stages["read"].filtered == 50 + bool(source)


def test_a_header_is_repeated_in_the_other_case_of_any_script(mill):
    assert read(mill, "текст,класс\na,1\nТекст,КЛАСС\nb,2\n", {"текст": "string"}).values("текст") == ["a", "b"]


def test_a_header_in_another_order_is_refused(mill, any_cut):
    content = "text,label\n" + "text,text\nlabel,label\nlabel,texts\n" * 20
    assert len(read(mill, content).values("text")) == 60
    content += "Label,text\npos,good\n"
    with pytest.raises(InputError, match=r"in, line 62: .*another order.*`columns`, with `skip_rows: 1`"):
        read(mill, content)
    assert read(mill, content, {"a": "string"}, columns=["a", "b"], skip_rows=1).values("a")[-2:] == ["Label", "pos"]
    assert read(mill, "0,1\n1,0\n", {"0": "int64"}).values("0") == [1]


def test_a_line_that_equals_a_header_of_numbers_is_refused(mill):
    content = "0,1\n1,1\n0,1\n"
    with pytest.raises(InputError, match=r"in: line 3 equals the header.*`columns`, with `skip_rows: 1`"):
        read(mill, content, {"0": "int64", "1": "int64"})
    assert read(mill, content, {"a": "int64"}, columns=["a", "b"], skip_rows=1).values("a") == [1, 0]


@pytest.mark.parametrize("plain", ["a.csv", "c.csv"])
def test_skip_rows_keeps_the_header_of_a_file_with_a_shorter_title(mill, plain):
    mill.write(plain, "text,label\nx,pos\n")
    mill.write("b.csv", "Survey,May\nBy,Ann\ntext,label\ny,neg\n")
    built = convert(mill, {"source": {"format": "csv", "path": "*.csv", "skip_rows": 2}, "features": TEXTS})
    assert sorted(built.values("text")) == ["x", "y"]


def test_the_name_of_an_only_column_is_data(mill):
    assert read(mill, "text\na\ntext\n", {"text": "string"}).values("text") == ["a", "text"]


@pytest.mark.parametrize("line", ["good film,pos\n", "good film,pos", "stray,", ",stray", "#tag,stray", "Hello, stray"])
def test_a_line_above_the_header_that_could_be_a_row_is_refused(mill, line):
    content = f"{line}\ntext,label\nbad film,neg\nno label,\n"
    skip = line.count("\n") + 1
    with pytest.raises(InputError, match=f"in, line 1: .* looks like a row of data.*`skip_rows: {skip}`"):
        read(mill, content)
    assert read(mill, content, skip_rows=skip).values("text") == ["bad film", "no label"]


@pytest.mark.parametrize("title", ["Exported on,2024-05-01\n", "# source: survey,v2", "Survey,", "Survey"])
def test_a_line_that_cannot_be_a_row_is_a_title(mill, title):
    built = read(mill, f"{title}\ntext,label\nx,1\ny,2\n")
    assert (built.values("text"), built.warnings) == (["x", "y"], [])


@pytest.mark.parametrize("content", ["one\rtwo\rthree\rfour\n", "one\ntwo\rthree\rfour\r"])
def test_lone_crs_that_look_like_line_ends_are_refused(mill, content):
    def lines(**source):
        return read(mill, content, {"text": "string"}, format="lines", **source).values("text")

    with pytest.raises(InputError, match=r"`lone_cr: line_end`.*`lone_cr: text`"):
        lines()
    assert lines(lone_cr="line_end") == content.splitlines()
    assert lines(lone_cr="text") == content.strip().split("\n")


@pytest.mark.parametrize("kind", ["lines", "csv"])
@pytest.mark.parametrize("before", [50, 20_000])
def test_lone_crs_are_found_past_the_head(mill, kind, before):
    content, features = "text\r\n" * before + "old mac\r" * 20 + "last\n", {"text": "string"}
    with pytest.raises(InputError, match=rf"in, line {before + 1}: .*`lone_cr: line_end`"):
        read(mill, content, features, format=kind)
    assert read(mill, content, features, format=kind, lone_cr="line_end").values("text").count("old mac") == 20


def test_a_rare_or_quoted_cr_is_text(mill):
    assert read(mill, "a\rb\nc\n", {"text": "string"}, format="lines").values("text") == ["a\rb", "c"]
    assert read(mill, 'text,label\n"a\rb\rc\rd",x\n').values("text") == ["a\rb\rc\rd"]
    assert read(mill, written([("text", "label"), ("a\r" * 20, "x")])).values("text") == ["a\r" * 20]


@pytest.mark.parametrize(
    ("texts", "quoting"), [(["plain"] * 200 + ['He said "hi"'], csv.QUOTE_MINIMAL), (["a"] * 200, csv.QUOTE_ALL)]
)
def test_a_tsv_file_with_rfc_4180_quotes_is_refused(mill, any_cut, texts, quoting):
    content = "text\tlabel\n" + written([(text, "x") for text in texts], delimiter="\t", quoting=quoting)
    with pytest.raises(InputError, match=r"in: .* on line \d+ looks quoted.*`quoted: true`.*`quoted: false`"):
        read(mill, content, format="tsv")
    assert read(mill, content, format="tsv", quoted=True).values("text") == texts
    assert read(mill, content, format="tsv", quoted=False).values("text")[-1].startswith('"')


@pytest.mark.parametrize(
    "texts", [["plain"] * 200 + ['"Hello."'] * 200, ['"Go," he said.', *["plain"] * 200, '"It is ""odd"""']]
)
def test_quotations_in_a_tsv_file_are_text(mill, any_cut, texts):
    assert read(mill, "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts), format="tsv").values("text") == texts


def test_dots_that_may_mark_thousands_are_refused(mill, any_cut):
    def amounts(*cells, **source):
        content = "item;amount\n" + "".join(f"a;{cell}\n" for cell in cells)
        return read(mill, content, {"item": "string", "amount": "float32"}, **source).values("amount")

    with pytest.raises(InputError, match=r"""'7.500' on line 3.*`decimal: ","`.*`decimal: "."`"""):
        amounts("950", "7.500", "15.250")
    assert amounts("950", "7.500", "-1.015.250,5", decimal=",") == [950, 7500, -1015250.5]
    assert amounts("950", "7.500", decimal=".") == [950, 7.5]
    for proof in ("0.125", "1.5", "1234.125"):
        assert amounts(*["7.500"] * 200, proof) == [7.5] * 200 + [float(proof)]


@pytest.mark.parametrize(
    ("content", "source"),
    [
        ("k;n\na;15.000\nb;n.a.\n", {"missing": ["n.a."]}),
        ("k;n\na;950 15.000\n", {"lists": {"n": " "}}),
        ("a;950;15.000\n", {"columns": ["k", {"name": "n", "width": 2}]}),
    ],
)
def test_dots_are_checked_in_lists_and_beside_missing_values(mill, content, source):
    features = {"k": "string", "n": {"type": "float32", "optional": True, "shape": [] if "missing" in source else [-1]}}
    with pytest.raises(InputError, match=r"'15.000' on line"):
        read(mill, content, features, **source)
    assert read(mill, content, features, decimal=",", **source).column("n")[0][-1] == 15000


def test_the_advice_on_dots_gives_sql_the_number(mill):
    source = {"format": "csv", "path": str(mill.write("in", "k;n\na;15.000\n"))}
    spec = {"source": source, "steps": [{"derive": {"m": "n::DOUBLE"}}], "features": {"m": "float32"}}
    with pytest.raises(InputError, match=r"""`decimal: ","` and, for SQL, `types: \{n: float64\}`"""):
        convert(mill, spec)
    source |= {"decimal": ","}
    for sql in ("n::DOUBLE", "TRY_CAST(trim(n) AS INT)", "n::DECIMAL(9, 2)"):
        with pytest.raises(InputError, match=r"'15.000' on line 2.*`types: \{n: float64\}`"):
            convert(mill, spec | {"steps": [{"derive": {"m": sql}}]})
    assert convert(mill, spec | {"steps": [{"derive": {"m": "replace(n, '.', '')::INT"}}]}).values("m") == [15000]
    assert convert(mill, spec | {"source": source | {"types": {"n": "float64"}}}).values("m") == [15000]
    mill.write("in", "k;n\na;15\n")
    assert convert(mill, spec).values("m") == [15]


@pytest.mark.parametrize("seed", range(3))
def test_grouped_numbers_are_read_as_python_formats_them(mill, seed):
    rng = random.Random(seed)
    numbers = [rng.randrange(-(10**digits), 10**digits) for digits in rng.choices(range(1, 18), k=200)]
    content = "a;n\n" + "".join(f"x;{number:_}\n".replace("_", ".") for number in numbers) + "x;1.23\nx;0.123\n"
    built = read(mill, content, {"n": "int64"}, decimal=",")
    assert (built.values("n"), built.reasons) == (numbers, [(202, "bad_number"), (203, "bad_number")])


def test_whole_rows_between_stray_quotes_are_rejected(mill, any_cut):
    content, features = 'text,label\n"unclosed,1\nsecond,0\nsize 5",0\nlast,1\n', {"text": "string", "label": "int64"}
    built = read(mill, content, features)
    assert (built.values("text"), built.reasons) == (["last"], [(line, "bad_quote") for line in (2, 3, 4)])
    assert "`quoted: true`" in built.rejects[0]["message"]
    assert read(mill, content, features, quoted=True).values("text") == ["unclosed,1\nsecond,0\nsize 5", "last"]
    for other in (content.replace(",0\n", ",\n", 1), content.replace("\n", ",\n")):
        assert read(mill, other, features).reasons == built.reasons
    assert read(mill, content.replace(",", "\t"), features, format="tsv", quoted=True).reasons == built.reasons


@pytest.mark.parametrize(
    ("rows", "source"),
    [
        ('"open,pos\nmeh, neg\nshut",pos\n', {}),
        ('"open,\nmeh,\nshut",\n', {}),
        ('"open,pos\nmeh,neg\nshut",pos\n', {"escape": "\\"}),
        ('"open,1\nmeh,unknown\nshut",0\n', {}),
        ('"open\t pos\nmeh\t neg\nshut"\t pos\n', {"format": "tsv", "quoted": True}),
    ],
)
def test_one_odd_line_does_not_make_joined_rows_prose(mill, rows, source):
    header = "text\tlabel\n" if "format" in source else "text,label\n"
    assert read(mill, header + rows, **source).reasons == [(line, "bad_quote") for line in (2, 3, 4)]


@pytest.mark.parametrize("text", ["Hi,\nBo", "Hi,\r\nBo", "Well, yes\nand no", "好,很好\n再来", "a\nb", "a,1\n\nb"])
def test_prose_may_span_lines(mill, text):
    built = read(mill, written([("text", "label"), (text, 1)]))
    assert (built.values("text"), built.rejects) == ([text], [])


@pytest.mark.parametrize("separator", ["\t", " "])
def test_conll_comments_precede_the_first_token(mill, separator):
    lines = ["# sent_id = s1", "# text = a #", f"a{separator}O", f"#{separator}O", "", "# alone here too"]
    lines += ["", f"#{separator}B", f"#tag{separator}I"]
    mill.write("in", "\n".join(lines))
    source = {"format": "conll", "path": "in", "columns": ["token", "tag"]}
    built = convert(mill, {"source": source, "features": {"token": {"type": "string", "shape": [-1]}}})
    assert (built.column("token"), built.rejects) == ([[b"a", b"#"], [b"#", b"#tag"]], [])


def test_a_failed_file_check_publishes_nothing(mill, tiny_pieces):
    mill.write("in.csv", "item;amount\n" + "a;950\n" * 200 + "b;7.688\n")
    spec = {"source": {"format": "csv", "path": "in.csv"}, "features": {"amount": "float32"}}
    with pytest.raises(InputError, match=r"in.csv: '7.688' on line 202"):
        mill.build(spec, "out")
    assert not (mill.folder / "out/CURRENT").exists()
