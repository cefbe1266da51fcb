"""JSON lines and JSON arrays, against Python's own parser."""

import gzip
import json
import math
import random

import pyarrow as pa
import pytest

from recordmill.schemas import InputError, SpecError
from recordmill.transforms.kernels import json_scanner as scanner
from recordmill.transforms.kernels.spans import Spans
from support.direct import convert
from support.sources import read_source
from support.specs import jsonl_source

LETTERS = 'ab "\\/\n\t\x00\x7fé李\u2028😀,:[]{}'
DEFAULT = {"type": "int64", "default": 0}


def lines(mill, content, use=("a",), name="in.jsonl", **source):
    content = content if isinstance(content, str | bytes) else "".join(json.dumps(row) + "\n" for row in content)
    return read_source(mill.write(name, content), use, format="jsonl", **source)


def array(mill, content, use=("a",), name="in.json", **source):
    return read_source(mill.write(name, content), use, format="json", **source)


def text(rng):
    return "".join(rng.choices(LETTERS, k=rng.choice([0, 1, 5, 70])))


def anything(rng, depth=0):
    choice = rng.randrange(7 if depth < 4 else 5)
    if choice < 5:
        return [None, rng.random() < 0.5, rng.randint(-99, 10**20), rng.uniform(-1, 1) * 1e30, text(rng)][choice]
    items = [anything(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if choice == 5 else {text(rng): item for item in items}


def typed_rows(rng, count):
    def maybe(value):
        return None if rng.random() < 0.2 else value

    def pair():
        return {"x": maybe(rng.random() < 0.5), "y": maybe([text(rng) for _ in range(rng.randrange(3))])}

    return [
        {
            "int": maybe(rng.randint(-(2**63), 2**63 - 1) >> rng.randrange(64)),
            "float": maybe(rng.uniform(-1, 1) * 10.0 ** rng.randint(-300, 300)),
            "té\nxt": maybe(text(rng)),
            "grid": maybe([maybe([rng.randrange(9)] * rng.randrange(3)) for _ in range(rng.randrange(3))]),
            "pairs": maybe([maybe(pair()) for _ in range(rng.randrange(3))]),
        }
        for _ in range(count)
    ]


def respelled(rng, row, **options):
    """The row with its keys shuffled, some nulls left out, and keys that nothing uses."""
    members = [(key, value) for key, value in row.items() if value is not None or rng.random() < 0.5]
    members += [("wild", anything(rng)), (text(rng) + "!", anything(rng))]
    rng.shuffle(members)
    return json.dumps(dict(members), ensure_ascii=rng.random() < 0.5, **options)


@pytest.mark.parametrize("pieces", ["whole", "tiny"])
def test_values_equal_pythons(mill, request, pieces):
    if pieces == "tiny":
        request.getfixturevalue("tiny_pieces")
    rng = random.Random(1)
    rows = typed_rows(rng, 80)
    found = lines(mill, "\n".join(respelled(rng, row) for row in rows), rows[0])
    assert (found.rows, found.rejects, found.lines) == (rows, [], list(range(1, 81)))
    assert len({tuple(column.type for column in batch.columns.values()) for batch in found.batches}) == 1
    items = ",".join(respelled(rng, row, indent=rng.choice([None, 1])) for row in rows)
    before = json.dumps([anything(rng) for _ in range(900)])
    found = array(mill, f'{{"before": {before}, "r\\u006fws": [{items}], "after": {{"rows": 1}}}}', rows[0], at="rows")
    assert (found.rows, found.rejects) == (rows, [])


def test_the_scanner_accepts_exactly_what_python_does():
    rng, texts = random.Random(2), []
    words = [*'{}[]",:\\u0 1-+.eE\t\x01', "true", "null", "NaN", "Infinity", "\\u12", "\\ud83d"]
    for _ in range(6000):
        sample = json.dumps({"a": anything(rng, 2), "b": anything(rng, 3)}, ensure_ascii=rng.random() < 0.5)
        at = rng.randrange(len(sample))
        texts.append(sample[:at] + rng.choice(["", *words]) + sample[at + rng.choice([0, 1, 1, 999]) :])
    children = scanner.scan(Spans.of(pa.array(texts, pa.large_string())), scanner.OPEN_OBJECT, 64)
    strings, sound = children.values.texts(), 0
    for row, sample in enumerate(texts):
        try:
            members = json.loads(sample, object_pairs_hook=tuple)
        except ValueError:
            members = None
        assert (children.status[row] == scanner.VALID) == isinstance(members, tuple), sample
        for child, (key, value) in enumerate(members if isinstance(members, tuple) else (), children.offsets[row]):
            sound += 1
            assert children.keys.item(child) == key.encode(errors="surrogatepass")
            if isinstance(value, str):
                assert strings.item(child) == value.encode(errors="surrogatepass")
    assert sound > 2000


def test_a_damaged_array_gives_rows_rejects_or_one_error(mill):
    rng, outcomes = random.Random(3), set()
    clean = json.dumps({"x": ["]\\", {}], "rows": [{"a": 1, "b": '"\\'}, {"a": 2, "b": [{}]}], "y": 1})
    for at in range(len(clean)):
        for content in (clean[: at + 1][:-1] or "{", clean[:at] + rng.choice('"\\[]{},') + clean[at + 1 :]):
            try:
                found = array(mill, content, (), at="rows")
            except InputError:
                outcomes.add("error")
            else:
                assert len(content) == len(clean)
                outcomes.add("rejects" if found.rejects else "rows")
    assert outcomes == {"error", "rejects", "rows"}


@pytest.mark.parametrize(
    "content",
    [
        b'\xef\xbb\xbf{"a": 1}\r\n\r\n  \r\n{"a": 2}',
        b'{"a": 1}\r{"a": 2}\r',
        b' { "b" : [ ] , "a" : 1 } \n{"a": 0, "a": 2}\n',
        b'{"\\u0061": 1, "b": "\\ud800"}\n{"a": 2, "b": 1e999}\n',
    ],
)
def test_same_as_the_clean_file(mill, content):
    found = lines(mill, content)
    assert (found["a"], found.rejects) == ([1, 2], [])


def test_encodings_and_compression(mill):
    assert lines(mill, gzip.compress('{"a": "李"}'.encode("utf-16")), name="a.gz", encoding="utf-16")["a"] == ["李"]
    assert array(mill, gzip.compress('[{"a": "李"}]'.encode("gb18030")), name="b.gz", encoding="gb18030")["a"] == ["李"]
    assert array(mill, b'\xef\xbb\xbf\r\n[\r\n{"a": 1},\r\n]\r\n')["a"] == [1]


@pytest.mark.parametrize(
    ("line", "reason", "message"),
    [
        (b'{"a": 2', "bad_json", "ends too early"),
        (b'{"a": 2,}', "bad_json", "character 9, '}': expected a key in double quotes"),
        (b"{'a': 2}", "bad_json", "expected a key in double quotes"),
        (b'{"a": 02}', "bad_json", "expected a value"),
        (b'{"a": 2, "b": "\t"}', "bad_json", "control character"),
        (b'{"a": 2}{"a": 2}', "bad_json", "more text follows"),
        (b"[2]", "bad_json", "must be a JSON object"),
        (b'{"a": "2"}', "wrong_type", "a: expected a number, found the string '2'"),
        (b'{"a": [2]}', "wrong_type", "a: expected a number, found [2]"),
        (b'{"a": 9223372036854775808}', "out_of_range", "outside the range of int64"),
        (b'{"a": 2, "b": "\xe9"}', "bad_encoding", "`encoding`"),
    ],
)
def test_a_bad_line_is_rejected_and_its_neighbours_survive(mill, line, reason, message):
    found = lines(mill, b'{"a": 1}\n\n' + line + b'\n{"a": 9007199254740993}\n')
    assert (found["a"], found.reasons) == ([1, 9007199254740993], [(3, reason)])
    assert message in found.rejects[0]["message"]
    assert found.rejects[0]["row"] == line.decode(errors="backslashreplace")


def test_the_commonest_kind_wins_even_if_the_first_row_is_the_odd_one(mill, tiny_pieces):
    found = lines(mill, [{"a": "x"}, *[{"a": [1]}] * 99, *[{"a": [1, "y"]}] * 50])
    assert found["a"] == [[1]] * 99
    assert [line for line, _ in found.reasons] == [1, *range(101, 151)]


def test_half_a_surrogate_pair_is_no_text(mill):
    found = lines(mill, '{"a": "\\ud83d\\ude00"}\n{"a": "\\ud83d"}\n')
    assert (found["a"], found.reasons) == (["😀"], [(2, "bad_encoding")])


def test_integers_in_one_file_and_floats_in_the_next(mill):
    mill.write("1.jsonl", '{"a": 1}\n')
    mill.write("2.jsonl", '{"a": 1.5}\n{"a": 9007199254740993}\n{"a": 9007199254740992}\n')
    found = read_source(mill.folder / "*.jsonl", ["a"], format="jsonl")
    assert (found["a"], found.reasons) == ([1.0, 1.5, 2.0**53], [(2, "out_of_range")])


def test_declared_types(mill):
    content = '{"a": 1.50}\n{"a": "7"}\n{"a": true}\n{"a": null}\n{"a": NaN}\n{"a": 12345678901234567890123}\n'
    assert lines(mill, content, types={"a": "string"})["a"] == [
        "1.50",
        "7",
        "true",
        None,
        None,
        "12345678901234567890123",
    ]
    found = lines(mill, content, types={"a": "int64"})
    assert (found["a"], found.reasons) == ([7, 1, None, None], [(1, "bad_number"), (6, "out_of_range")])
    assert lines(mill, '{"a": [1.5, "2,5"]}', types={"a": "float32"}, decimal=",")["a"] == [[1.5, 2.5]]
    assert lines(mill, [{"a": "1|2"}, {"a": 3}, {}], types={"a": "int64"}, lists={"a": "|"})["a"] == [[1, 2], [3], None]
    assert lines(mill, [{"a": "2024-01-02"}])["a"] == ["2024-01-02"]
    assert lines(mill, [{"a": "2024-01-02"}], types={"a": "timestamp"})["a"][0].year == 2024


def test_nan_and_infinity(mill):
    low, high, neither = lines(mill, [{"a": -math.inf}, {"a": math.inf}, {"a": math.nan}])["a"]
    assert (low, high, math.isnan(neither)) == (-math.inf, math.inf, True)
    assert lines(mill, [{"a": "x"}, {"a": math.nan}])["a"] == ["x", None]


def test_a_key_that_first_appears_late(mill):
    mill.write("in.jsonl", '{"a": 1, "pad": "%s"}\n' % ("x" * 9999) * 60 + '{"a": 2, "late": [3], "m": {"n": 1}}\n')
    features = {"a": "int64", "late": {"type": "int64", "shape": [-1], "optional": True}}
    built = convert(mill, {"source": {"format": "jsonl", "path": "in.jsonl"}, "features": features})
    assert built.column("late") == [None] * 60 + [[3]]


def test_only_the_nested_fields_in_use_can_cost_a_row(mill):
    rows = [{"m": {"id": 1, "junk": 1}}, {"m": {"id": 2, "junk": ["x"]}}, {"m": {"id": "x"}}, {"m": {"id": 4}}]
    mill.write("in.jsonl", "\n".join(map(json.dumps, rows)))
    source = {"format": "jsonl", "path": "in.jsonl"}
    built = convert(mill, {"source": source, "steps": [{"derive": {"n": "m.id"}}], "features": {"n": "int64"}})
    assert (built.values("n"), built.reasons) == ([1, 2, 4], [(3, "wrong_type")])


def test_splits_follow_the_whole_row_however_it_is_spelled_or_cut(mill, request):
    rng = random.Random(4)
    rows = [{"a": 0, "wild": anything(rng), f"key{row}": [row]} for row in range(60)]

    def hashes(found):
        assert not found.rejects
        return found["_other_keys"]

    plain = hashes(lines(mill, rows, whole=True))
    request.getfixturevalue("tiny_pieces")
    content = json.dumps([{"none": None, **row} for row in rows], indent=2, sort_keys=True, ensure_ascii=False)
    assert hashes(array(mill, content, whole=True)) == plain
    assert len(set(plain)) == 60


def test_a_python_step_sees_the_keys_that_the_spec_does_not_name(mill):
    mill.write("in.jsonl", '{"a": 1, "b": 2}\n')
    mill.write("step.py", "def step(batch):\n    return batch.append_column('c', batch['b'])\n")
    source = {"format": "jsonl", "path": "in.jsonl"}
    built = convert(mill, {"source": source, "steps": [{"python": "step.py:step"}], "features": {"c": "int64"}})
    assert built.values("c") == [2]


def test_a_misspelled_key_is_a_spec_error(mill):
    mill.write("in.jsonl", '{"label": 1}\n')
    with pytest.raises(SpecError, match="did you mean 'label'"):
        convert(mill, {"source": {"format": "jsonl", "path": "in.jsonl"}, "features": {"lable": "int64"}})


def test_array_items_are_numbered_by_their_line(mill, tiny_pieces):
    rows = [{"a": "x" if row == 50 else row} for row in range(1, 100)]
    assert array(mill, json.dumps(rows, indent=1)).reasons == [(3 * 50 - 1, "wrong_type")]
    assert array(mill, json.dumps(rows)).reasons == [(50, "wrong_type")]
    found = array(mill, '[{"a": 1}, {"a": oops}, 7, {"a": 2}]')
    assert (found["a"], found.reasons) == ([1, 2], [(2, "bad_json"), (3, "bad_json")])


@pytest.mark.parametrize(
    ("read", "content", "options", "message"),
    [
        (lines, '[{"a": 1}, {"a": 2}]', {}, "use `format: json`"),
        (lines, '[\n {"a": 1}\n]', {}, "use `format: json`"),
        (lines, '{\n "rows": []\n}', {}, "use `format: json` and `at`"),
        (array, '{"a": 1}\n{"a": 2}\n', {}, "line 2: .* use `format: jsonl`"),
        (array, '{"info": 1, "rows": []}', {}, r"set `at` to the key that holds the rows \('rows'\)"),
        (array, '{"rows": []}', {"at": "row"}, "did you mean 'rows'"),
        (array, '{"rows": {}}', {"at": "rows"}, "must hold an array"),
        (array, '{"rows": [], "rows": []}', {"at": "rows"}, "appears twice"),
        (array, "[]", {"at": "rows"}, "leave out `at`"),
        (array, '[{"a": 1},\n{"a": ', {}, "line 2: the JSON is truncated"),
        (array, '[["x", 1], ["y", 2]]', {}, "the rows are arrays.*`columns`"),
        (lines, '[{"a": 1}]\n[{"a": 2}]', {}, "the rows are arrays.*`columns`"),
        (lines, '{"a": 1}', {"columns": ["a"]}, "leave out `columns`"),
        (lines, "[\n [1],\n [2]\n]", {"columns": ["a"]}, "use `format: json`"),
        (array, "a,b", {}, "expected a JSON array or object"),
        (lines, '{"b": ' + "[" * 100_000, {}, "limits.max_nesting"),
        (array, "[" * 100_000, {}, "limits.max_nesting"),
        (lines, '{"a": [[1]]}', {"limits": {"max_nesting": 2}}, "limit of 2"),
        (lines, '{"a": "%s"}' % ("x" * 200), {"limits": {"max_line_size": 100}}, "limits.max_line_size"),
        (array, '[{"a": "%s' % ("x" * 200), {"limits": {"max_line_size": 100}}, "limits.max_line_size"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_unreadable_input_stops_the_build(mill, read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(mill, content, **options)


def test_rows_that_are_arrays_take_their_names_from_columns(mill, tiny_pieces):
    rows = [[{"n": row}, f"text {row}", [row / 2]] for row in range(40)]
    names, wanted = ["m", "text", "v"], [{"m": m, "text": text, "v": v} for m, text, v in rows]
    assert lines(mill, rows, names, columns=names).rows == wanted
    assert array(mill, json.dumps({"train": rows}), names, columns=names, at="train").rows == wanted


def test_an_array_of_another_length_is_rejected(mill):
    found = lines(mill, [[1, "x"], [2.5], [3.5, "y", 4], [], {"a": 5}, [6, None]], columns=["a", "b"])
    assert found.reasons == [(2, "field_count"), (3, "field_count"), (4, "field_count"), (5, "bad_json")]
    assert json.dumps(found["a"]) == "[1, 6]"


def test_nesting_up_to_the_highest_limit(mill):
    content = '{"a": 1, "b": ' + '{"c": [' * 127 + "]}" * 127 + "}"
    assert lines(mill, content, whole=True, limits={"max_nesting": 256})["a"] == [1]


def test_files_without_rows(mill):
    assert [array(mill, content).lines for content in ("", " [ ] ")] == [[], []]
    assert lines(mill, "\n\n", ()).lines == []


def test_real_files(data):
    for name in ("gsm8k_test.jsonl", "iiw400.jsonl"):
        rows = [json.loads(line) for line in (data / "jsonl" / name).read_text().splitlines()]
        keys = list(dict.fromkeys(key for row in rows for key in row))
        found = read_source(data / "jsonl" / name, keys, format="jsonl")
        assert found.rows == [dict.fromkeys(keys) | row for row in rows]
    path = data / "captions/coco/captions_val2017.json"
    rows = json.loads(path.read_text())["annotations"]
    assert read_source(path, rows[0], format="json", at="annotations").rows == rows


@pytest.mark.parametrize("name", ["label", "LABEL", "lAbEl"])
def test_a_json_key_in_another_letter_case_is_the_same_key(mill, name):
    source = jsonl_source(mill, [{"label": 1}, {"Label": 2}, {"other": 9}, {"LABEL": 3}])
    built = convert(mill, {"source": source, "features": {name: DEFAULT}})
    assert (built.values(name), built.warnings) == ([1, 2, 0, 3], [])


def test_of_two_spellings_in_one_object_the_spec_gets_its_own(mill):
    source = jsonl_source(mill, [{"n": 1, "N": 2, "o": {"n": 1, "N": 2}}, {"N": 3, "o": {"N": 3}}])
    spec = {"source": source, "steps": [{"derive": {"v": "o.n"}}], "features": {"n": DEFAULT, "v": DEFAULT}}
    built = convert(mill, spec)
    assert (built.values("n"), built.values("v"), built.warnings) == ([1, 3], [1, 3], [])
