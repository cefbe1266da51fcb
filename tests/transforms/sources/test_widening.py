"""Type widening: types that the head of the input does not show, in JSON, Parquet and npz."""

import gzip
import json
import random
import uuid
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordmill.pipeline import build
from recordmill.pipeline.preview import preview
from recordmill.pipeline.specs import resolve_spec
from recordmill.schemas import InputError, SpecError
from recordmill.schemas.errors import TypesChanged
from recordmill.transforms.plan.plan import make_plan
from recordmill.transforms.sources.formats.json.lines import JsonLinesReader
from recordmill.transforms.sources.widening import EVERYTHING
from support.direct import batch_sizes, convert, plan_of

TEXT, NUMBER = {"type": "string", "optional": True}, {"type": "int64", "optional": True}
HEAD = 40
"""This many rows are more than the head holds."""


@pytest.fixture(autouse=True)
def short_head(monkeypatch):
    monkeypatch.setattr("recordmill.transforms.sources.peeking._PEEK_BYTES", 200)
    monkeypatch.setattr("recordmill.transforms.sources.formats.text_file._HEAD_BYTES", 200)
    monkeypatch.setattr("recordmill.transforms.plan.source_types._BLOCK_BYTES", 500)


@pytest.fixture(params=["whole", "tiny"])
def any_cuts(request):
    if request.param == "tiny":
        request.getfixturevalue("tiny_pieces")


def json_spec(mill, rows, steps, features, name="in.jsonl", **source):
    content = "".join(json.dumps({**row, "pad": "." * 30}) + "\n" for row in rows).encode()
    mill.write(name, gzip.compress(content) if name.endswith(".gz") else content)
    return {"source": {"format": "jsonl", "path": name, **source}, "steps": steps, "features": features}


def parquet_spec(mill, tables, steps, features, **source):
    for index, columns in enumerate(tables):
        pq.write_table(pa.table(columns), mill.folder / f"{index:02}.parquet")
    return {"source": {"format": "parquet", "path": "*.parquet", **source}, "steps": steps, "features": features}


def derive(**columns):
    return [{"derive": columns}]


@pytest.mark.parametrize("name", ["in.jsonl", "in.jsonl.gz"])
def test_one_late_float_makes_every_row_a_float(mill, any_cuts, name):
    rows = [{"x": 7.5 if row == 55 else 7} for row in range(60)]
    built = convert(mill, json_spec(mill, rows, derive(text="'v' || x"), {"text": "string"}, name))
    assert built.values("text") == [f"v{float(row['x'])}" for row in rows]


def test_a_build_and_a_preview_start_again(mill, tiny_pieces):
    rows = [{"x": 7}] * 60 + [{"x": 7.5}]
    spec = mill.spec(json_spec(mill, rows, derive(half="x // 2"), {"half": "float32"}))
    result = build(spec, mill.folder / "out", workers=2)
    assert [path.name for path in (mill.folder / "out").rglob("manifest.json")] == ["manifest.json"]
    assert result.manifest.splits["train"].records == 61
    assert build(spec, mill.folder / "out").status == "unchanged"
    assert "3.5" in str(preview(resolve_spec(spec), 1).records[0].record)


def test_without_a_launcher_the_error_says_what_to_declare(mill):
    plan = plan_of(mill, json_spec(mill, [{"x": 7}] * HEAD + [{"x": 7.5}], derive(y="x * 2"), {"y": "float32"}))
    with pytest.raises(TypesChanged, match=r"x needs the type float64.*`types: \{x: float64\}`"):
        batch_sizes(plan)


@pytest.mark.parametrize(
    ("steps", "feature"),
    [
        (derive(n="m.n"), "n"),
        (derive(n="m['n'] + len(l)"), "n"),
        (derive(k="m", n="k.n"), "n"),
        (derive(n="[e.n FOR e IN l IF e.n > 0][1]"), "n"),
        (derive(n="list_filter(l, lambda e: e.n > 0)[1].n"), "n"),
        (derive(n="m.n.abs()"), "n"),
        ([{"explode": ["l"]}, *derive(n="l.n")], "n"),
        ([{"filter": "m IS NOT NULL"}], "late"),
    ],
)
def test_what_the_spec_does_not_use_costs_no_second_reading(mill, monkeypatch, tiny_pieces, steps, feature):
    monkeypatch.setattr(JsonLinesReader, "widen", lambda *_: pytest.fail("read on"))
    early, late = {"n": 1, "junk": 1, "none": None}, {"n": 1, "junk": 1.5, "none": "x", "new": [2]}
    rows = [{"m": early, "l": [early]}] * HEAD + [{"m": late, "l": [late], "late": 3, "other": 1}] * HEAD
    built = convert(mill, json_spec(mill, rows, steps, {feature: NUMBER}))
    assert (len(built.records), built.rejects) == (2 * HEAD, [])
    assert built.values(feature)[-1] > 0


@pytest.mark.parametrize(
    ("early", "late", "expression", "wanted"),
    [
        ({"m": {"w": 1}}, {"m": {"w": 2, "alt": "late"}}, "m.alt", "late"),
        ({"m": {"w": 1}}, {"m": {"ALT": "late"}}, "m.alt", "late"),
        ({"m": None}, {"m": {"a": {"b": "late"}}}, "m.a.b", "late"),
        ({"m": {}}, {"m": {"a": [{"b": "late"}]}}, "m.a[1].b", "late"),
        ({}, {"m": ["late"]}, "m[1]", "late"),
        ({"m": []}, {"m": [{"a": "late"}]}, "m[1]['a']", "late"),
        ({"m": None}, {"m": {"a": 1}}, "CASE WHEN m IS NOT NULL THEN 'there' END", "there"),
        ({}, {"Word": "late"}, "upper(word)", "LATE"),
    ],
)
def test_a_late_column_or_field(mill, any_cuts, early, late, expression, wanted):
    built = convert(mill, json_spec(mill, [early] * HEAD + [late, early], derive(v=expression), {"v": TEXT}))
    assert (built.values("v"), built.rejects) == ([None] * HEAD + [wanted, None], [])


def test_a_declared_column_may_turn_out_to_hold_lists(mill, any_cuts):
    features = {"a": {**NUMBER, "shape": [-1]}}
    built = convert(mill, json_spec(mill, [{"a": None}] * HEAD + [{"a": [1, 2]}], [], features))
    assert built.column("a") == [None] * HEAD + [[1, 2]]


def test_the_first_value_gives_a_late_column_its_kind(mill, any_cuts):
    rows = [{}] * HEAD + [{"a": {}}, {"a": 1}] + [{"a": "x"}] * HEAD
    built = convert(mill, json_spec(mill, rows, derive(v="a + 1"), {"v": NUMBER}))
    assert built.values("v") == [None] * HEAD + [2]
    assert {reason for _, reason in built.reasons} == {"wrong_type"}


def test_an_object_used_whole_keeps_every_field(mill, any_cuts):
    rows = [{"m": [{"text": f"hello {row}"}]} for row in range(HEAD)]
    rows += [{"m": [{"text": "", "tool": tool}]} for tool in ("search", "mail")]
    built = convert(mill, json_spec(mill, rows, [{"dedupe": ["m"]}, *derive(v="len(m)")], {"v": "int64"}))
    assert len(built.records) == HEAD + 2


@pytest.mark.parametrize("seed", range(5))
def test_random_late_fields_come_out_as_they_went_in(mill, any_cuts, seed):
    def value(key, depth):
        if key[0] == "o":
            keys = rng.sample(["o1", "o2", "l1", "n1", "n2", "s1", "s2"][2 * (depth > 2) :], rng.randint(1, 3))
            return {each: value(each, depth + 1) for each in keys}
        if key[0] == "l":
            return [value("n" if depth > 2 else "o", depth + 1) for _ in range(rng.randrange(3))]
        return rng.choice([1, 2, 3, 4.5]) if key[0] == "n" else rng.choice("xyz")

    rng = random.Random(seed)
    objects = [{"n1": 0}] * HEAD + [value("o", 0) for _ in range(40)]
    built = convert(mill, json_spec(mill, [{"m": m} for m in objects], derive(v="to_json(m)"), {"v": "string"}))
    filled = {"object_hook": lambda found: {key: item for key, item in found.items() if item is not None}}
    assert [json.loads(text, **filled) for text in built.values("v")] == objects


@pytest.mark.parametrize("other", [[2], "1"])
def test_a_field_of_another_kind_in_an_object_used_whole_is_rejected(mill, any_cuts, other):
    rows = [{"m": {"c": 1}}] * HEAD + [{"m": {"c": other}}]
    built = convert(mill, json_spec(mill, rows, derive(v="to_json(m)"), {"v": "string"}))
    assert (built.values("v"), built.reasons) == (['{"c":1}'] * HEAD, [(HEAD + 1, "wrong_type")])


def test_keys_that_are_data(mill, monkeypatch):
    monkeypatch.setattr("recordmill.transforms.sources.formats.json.keys.MAX_KEYS", 30)
    monkeypatch.setattr("recordmill.transforms.sources.formats.json.keys.MAX_CELLS", 10)
    rows = [{"m": {f"id{row}": row}} for row in range(60)]
    assert (
        len(convert(mill, json_spec(mill, rows[:30], [{"dedupe": ["m"]}, *derive(v="1")], {"v": "int64"})).records)
        == 30
    )
    with pytest.raises(InputError, match=r"the objects in m have more than .* keys"):
        convert(mill, json_spec(mill, rows, derive(v="to_json(m)"), {"v": "string"}))
    mill.write("step.py", "def step(batch):\n    return batch.append_column('v', batch['m'])\n")
    built = convert(mill, json_spec(mill, rows, [{"python": "step.py:step"}], {"v": "string"}))
    assert [json.loads(text) for text in built.values("v")] == [row["m"] for row in rows]


def test_a_python_step_gets_the_same_columns_in_every_batch(mill, tiny_pieces):
    mill.write("step.py", "def step(batch):\n    return batch.append_column('v', [str(batch.schema)] * len(batch))\n")
    rows = [{"a": 1}] * HEAD + [{"a": 1.5, "b": {"c": 1}}] + [{"a": 1}] * HEAD
    [schema] = set(convert(mill, json_spec(mill, rows, [{"python": "step.py:step"}], {"v": "string"})).values("v"))
    assert "a: double" in schema and "b: struct<c: int64>" in schema


def test_the_source_of_a_join_is_widened_too(mill, any_cuts):
    json_spec(mill, [{"k": k, "m": {"x": 1.5 if k == HEAD else 1}} for k in range(HEAD + 1)], [], {}, "side.jsonl")
    join = {"source": {"format": "jsonl", "path": "side.jsonl"}, "key": "k", "prefix": "s_"}
    spec = json_spec(mill, [{"k": 0}, {"k": HEAD}], [{"join": join}, *derive(v="s_m.x::VARCHAR")], {"v": "string"})
    assert convert(mill, spec).values("v") == ["1.0", "1.5"]


def test_splits_by_the_whole_row_do_not_depend_on_the_byte_ranges(mill, request):
    rows = [{"m": {"id": row, "other": None if row < 30 else [row, str(row)][row % 3 == 0]}} for row in range(90)]
    spec = json_spec(mill, rows, derive(v="m.id"), {"v": "int64"}) | {
        "splits": {"fractions": {"train": 0.5, "test": 0.5}}
    }
    whole = convert(mill, spec).split_of("v")
    request.getfixturevalue("tiny_pieces")
    assert convert(mill, spec).split_of("v") == whole


def test_fields_that_differ_only_in_letter_case(mill):
    rows = [{"o": {"n": 10, "N": 20}}]
    for name, wanted in rows[0]["o"].items():
        assert convert(mill, json_spec(mill, rows, derive(v=f"o.{name}"), {"v": "int64"})).values("v") == [wanted]
        spec = parquet_spec(mill, [{"o": [rows[0]["o"]]}], derive(v=f"o.{name}"), {"v": "int64"})
        assert convert(mill, spec).values("v") == [wanted]
    with pytest.raises(SpecError, match="o has the fields 'n' and 'N'"):
        convert(mill, json_spec(mill, rows, derive(v="o.n + o.N"), {"v": "int64"}))
    spec = json_spec(mill, rows, derive(v="o.n + (to_json(o) ->> 'N')::BIGINT"), {"v": "int64"})
    assert convert(mill, spec).values("v") == [30]


def test_types_cannot_name_a_nested_field(mill):
    with pytest.raises(SpecError, match="cannot name a nested field"):
        convert(mill, json_spec(mill, [{"m": {"w": 1}}], derive(w="m.w"), {"w": NUMBER}, types={"m.w": "int64"}))


def test_a_misspelled_field_is_still_an_error(mill):
    with pytest.raises(SpecError, match='Could not find key "typo"'):
        convert(mill, json_spec(mill, [{"m": {"w": 1}}] * HEAD, derive(w="m.typo"), {"w": NUMBER}))


def test_spellings_of_missing_do_not_count_as_text(mill):
    rows = [{"a": "?", "b": "?"}, {"a": "?", "b": -9}, {"a": 2, "b": 3}]
    built = convert(mill, json_spec(mill, rows, derive(v="a + 1"), {"v": NUMBER, "b": NUMBER}, missing=["?", "-9"]))
    assert (built.values("v"), built.values("b"), built.rejects) == ([None, None, 3], [None, None, 3], [])


def test_a_limit_bounds_the_second_reading(mill, monkeypatch):
    monkeypatch.setattr("recordmill.transforms.sources.widening._OVERSHOOT_BYTES", 100)
    plan = plan_of(mill, json_spec(mill, [{"x": 7}] * 200 + [{"x": 7.5}], derive(y="x * 2"), {"y": "float32"}))
    assert make_plan(plan.spec, plan.inputs, 5, reach=EVERYTHING).last_pass.source.read_plan.seen["x"] == pa.int64()


@pytest.mark.parametrize(
    ("tables", "expression", "wanted"),
    [
        ([{"c": [{"role": "r"}]}, {"c": [{"role": "r", "extra": "e"}]}], "c.extra", [None, "e"]),
        ([{"c": [{"role": "r", "extra": "e"}]}, {"c": [{"role": "r"}]}], "c.extra", ["e", None]),
        (
            [{"c": [[{"a": 1}]]}, {"c": [[{"b": "x", "A": 2}]]}],
            "to_json(c[1])",
            ['{"a":1,"b":null}', '{"a":2,"b":"x"}'],
        ),
        ([{"c": [{"a": 1, "junk": 1}]}, {"c": [{"junk": "x", "a": 2}]}], "c.a", ["1", "2"]),
        ([{"c": [7]}, {"c": [7.5]}], "'v' || c", ["v7.0", "v7.5"]),
        ([{"c": [None]}, {"c": [["x"]]}], "c[1]", [None, "x"]),
        ([{"k": [1]}, {"k": [2], "c": ["x"]}, {"k": [3]}], "upper(c)", [None, "X", None]),
        ([{"k": [1], "c": ["x"]}, {"k": [2], "C": ["y"]}], "c", ["x", "y"]),
    ],
)
def test_parquet_files_that_differ(mill, tables, expression, wanted):
    tables = [{"k": [1], **table} for table in tables]
    built = convert(mill, parquet_spec(mill, tables, derive(v=expression), {"v": TEXT, "k": "int64"}))
    assert (built.values("v"), built.rejects) == (wanted, [])


def test_a_column_that_no_parquet_file_has_is_an_error(mill):
    with pytest.raises(SpecError, match="did you mean 'label'"):
        convert(mill, parquet_spec(mill, [{"label": [1]}] * 2, [], {"lable": NUMBER}))


def test_parquet_types_that_have_nothing_in_common(mill):
    tables = [{"c": [2**60 + 1]}, {"c": ["2"]}]
    spec = parquet_spec(mill, tables, [], {"c": "int64"}, types={"c": "int64"})
    assert convert(mill, spec).values("c") == [2**60 + 1, 2]
    with pytest.raises(InputError, match=r"01.parquet: c holds string in some .* int64 .*`types: \{c: TYPE\}`"):
        convert(mill, parquet_spec(mill, tables, derive(v="c::BIGINT"), {"v": "int64"}))
    spec = parquet_spec(mill, tables, derive(v="c + 1"), {"v": "int64"}, types={"c": "int64"})
    assert convert(mill, spec).values("v") == [2**60 + 2, 3]


def test_a_value_that_the_wider_type_would_change_is_rejected(mill):
    built = convert(mill, parquet_spec(mill, [{"c": [1, 2**60 + 1]}, {"c": [0.5]}], derive(v="c * 2"), {"v": "int64"}))
    assert (built.values("v"), built.reasons) == ([2, 1], [(2, "out_of_range")])
    assert built.rejects[0]["row"] == {"c": 2**60 + 1}


def test_npz_files_that_differ(mill):
    np.savez(mill.folder / "1.npz", x=[7])
    np.savez(mill.folder / "2.npz", x=[7.5])
    spec = {"source": {"format": "npz", "path": "*.npz"}, "steps": derive(v="'v' || x"), "features": {"v": "string"}}
    assert convert(mill, spec).values("v") == ["v7.0", "v7.5"]


@pytest.mark.parametrize("count", [2, HEAD])
@pytest.mark.parametrize("spellings", ["Ww", "wW"])
def test_a_field_is_one_in_any_letter_case(mill, any_cuts, count, spellings):
    rows = [{"m": {spellings[0]: "a"}}] * count + [{"m": {spellings[1]: "b"}}]
    built = convert(mill, json_spec(mill, rows, derive(v="m.w"), {"v": TEXT}))
    assert (built.values("v"), built.warnings) == (["a"] * count + ["b"], [])
    rows.append({"m": {"W": "c", "w": "d"}})
    built = convert(mill, json_spec(mill, rows, derive(v="m.w"), {"v": TEXT}))
    assert (built.values("v"), built.warnings) == (["a"] * count + ["b", "d"], [])


def test_a_late_spelling_of_a_column_hides_no_earlier_value(mill, any_cuts):
    rows = [{"Word": "a"}] * HEAD + [{"word": "b"}]
    built = convert(mill, json_spec(mill, rows, derive(v="upper(word)"), {"v": TEXT}))
    assert built.values("v") == ["A"] * HEAD + ["B"]


def test_a_late_field_moves_no_other_row_to_another_split(mill):
    def splits(rows):
        spec = json_spec(mill, rows, [{"dedupe": ["id", "m"]}], {"id": "int64"})
        return convert(mill, spec | {"splits": {"fractions": {"train": 0.5, "test": 0.5}}}).split_of("id")

    rows = [{"id": row, "m": {"a": 1}} for row in range(HEAD)]
    assert splits(rows).items() < splits([*rows, {"id": HEAD, "m": {"a": 1, "b": 2}}]).items()


@pytest.mark.parametrize(
    "expression", ["coalesce(m, n).a", "(CASE WHEN n.a > 0 THEN m END).a", "if(n.a > 0, m, n).a", "[m, n][1].a"]
)
def test_choosing_among_objects_does_not_use_them_whole(mill, any_cuts, expression):
    rows = [{"m": {"a": 1}, "n": {"a": 2}}] * HEAD + [{"m": {"a": 3, "b": [1]}, "n": {"a": 2, "b": {"c": 4}}}]
    built = convert(mill, json_spec(mill, rows, derive(v=expression), {"v": "int64"}))
    assert built.values("v") == [1] * HEAD + [3]


def test_late_keys_of_several_kinds_reach_a_python_step_as_text(mill, any_cuts):
    mill.write(
        "step.py",
        "def step(batch):\n    return batch.append_column('v', batch['b' if 'b' in batch.schema.names else 'a'])\n",
    )
    late = [
        {"b": 1, "e": 1},
        *[{"a": 1}] * HEAD,
        {"b": "x"},
        {"b": [1]},
        {"c": {"d": 1}},
        {"c": {"d": "x"}, "e": 2**70},
    ]
    rows = [{"a": 1}] * HEAD + late + [{"a": "the head showed numbers"}]
    built = convert(mill, json_spec(mill, rows, [{"python": "step.py:step"}], {"v": TEXT}))
    assert list(filter(None, built.values("v"))) == ["1", "x", "[1]"]
    assert built.reasons == [(len(rows), "wrong_type")]


@pytest.mark.parametrize(
    ("first", "second", "expression", "wanted"),
    [
        (["é"], [b"b"], "c", ["é", "b"]),
        (["é"], [b"b"], "c::VARCHAR", ["é", "b"]),
        ([Decimal("12345678901234567891")], [0.5], "c::VARCHAR", ["12345678901234567891", "0.5"]),
        ([Decimal("1.5")], [2**62], "c::VARCHAR", ["1.5", str(2**62)]),
        (pa.array([2], pa.int32()), [Decimal("1.50")], "(c * 2)::INT", ["4", "3"]),
        ([date(2020, 1, 1)], [datetime(2021, 1, 1)], "year(c)", ["2020", "2021"]),
        ([datetime(9999, 12, 31)], pa.array([0], pa.timestamp("ns")), "year(c)", ["9999", "1970"]),
        (pa.array([2**63 + 5], pa.uint64()), [1], "c % 10", ["3", "1"]),
        ([2**60], [0.25], "c::BIGINT", [str(2**60), "0"]),
        (pa.array([0.1], pa.float32()), [0.2], "c::VARCHAR", ["0.1", "0.2"]),
        ([1], pa.array([], pa.float64()), "'u' || c", ["u1"]),
        ([1], pa.array([None], pa.float64()), "'u' || c", ["u1", None]),
        (["a"], pa.array([None], pa.int32()), "upper(c)", ["A", None]),
    ],
)
def test_another_parquet_file_changes_no_value(mill, first, second, expression, wanted):
    built = convert(mill, parquet_spec(mill, [{"c": first}, {"c": second}], derive(v=expression), {"v": TEXT}))
    assert (built.values("v"), built.rejects) == (wanted, [])


def test_a_decimal_that_floats_would_round_is_rejected(mill):
    tables = [{"c": [0.5]}, {"c": [Decimal("12345678901234567891"), None, Decimal(2**60)]}]
    built = convert(mill, parquet_spec(mill, tables, derive(v="c * 2"), {"v": NUMBER}))
    assert (built.values("v"), built.reasons) == ([1, None, 2**61], [(1, "out_of_range")])


def test_a_python_step_loses_no_row_over_columns_that_differ(mill):
    mill.write("step.py", "def step(batch):\n    return batch\n")
    tables = [{"k": [1], "a": [1], "b": [2**60 + 1]}, {"k": [2], "a": [Decimal("0.5")], "b": [0.5]}]
    assert convert(mill, parquet_spec(mill, tables, [{"python": "step.py:step"}], {"k": "int64"})).values("k") == [1, 2]


def test_an_empty_npz_file_changes_no_type(mill):
    np.savez(mill.folder / "1.npz", x=[7])
    np.savez(mill.folder / "2.npz", x=[])
    spec = {"source": {"format": "npz", "path": "*.npz"}, "steps": derive(v="'v' || x"), "features": {"v": "string"}}
    assert convert(mill, spec).values("v") == ["v7"]


def test_a_key_read_as_json_leaves_the_other_fields_alone(mill, any_cuts):
    rows = [{"m": {"z": 1}}] * HEAD + [{"m": {"a": {"b": 1}, "z": 2**64}}, {"m": {"a": {"c": 2}}}]
    built = convert(mill, json_spec(mill, rows, derive(v="m ->> 'a'"), {"v": TEXT}))
    assert built.values("v") == [None] * HEAD + ['{"b":1,"c":null}', '{"b":null,"c":2}']


@pytest.mark.parametrize("kinds", [(pa.uuid(), pa.binary(16)), (pa.binary(16), pa.uuid())])
def test_a_uuid_equals_its_bytes_in_another_file(mill, kinds):
    value = uuid.UUID(int=7**40).bytes
    tables = [{"k": [1], "u": pa.array([value], kind)} for kind in kinds]
    built = convert(mill, parquet_spec(mill, tables, [{"dedupe": ["u"]}], {"k": "int64"}))
    assert (len(built.records), built.rejects) == (1, [])
    first, second = convert(mill, parquet_spec(mill, tables, [], {"u": "bytes"})).column("u")
    assert first == second
