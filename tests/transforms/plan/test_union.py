"""Several sources in one dataset."""

import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordmill.loaders import open_dataset
from recordmill.pipeline import build
from recordmill.pipeline.preview import preview
from recordmill.pipeline.specs import apply_variant_flags, resolve_spec
from recordmill.schemas import InputError, SpecError, load_spec
from support.direct import convert

FEATURES = {"id": "int64", "text": "string", "_source": "string"}


def jsonl(mill, name, rows, **options):
    mill.write(name, "".join(json.dumps(row) + "\n" for row in rows))
    return {"format": "jsonl", "path": name, **options}


def parquet(mill, name, columns, **options):
    pq.write_table(pa.table(columns), mill.folder / name)
    return {"format": "parquet", "path": name, **options}


def csv(mill, name, text, **options):
    mill.write(name, text)
    return {"format": "csv", "path": name, **options}


def three_sources(mill, rows=2):
    """Their names and files are in another order than they are written in."""
    ids = range(rows)
    sums = {"id": pa.array([1000 + n for n in ids], pa.int32()), "q": [f"q{n}" for n in ids], "a": ["a"] * rows}
    notes = "ID,parts\n" + "".join(f"{2000 + n},x{n}|y\n" for n in ids)
    own = [{"explode": "parts"}, {"derive": {"text": "upper(parts)"}}]
    return {
        "web": jsonl(mill, "z.jsonl", [{"id": n, "text": f"page {n}", "extra": [n]} for n in ids]),
        "math": parquet(mill, "m.parquet", sums, steps=[{"derive": {"text": "q || ' ' || a"}}]),
        "notes": csv(mill, "a.csv", notes, lists={"parts": "|"}, steps=own),
    }


def test_sources_come_in_written_order_each_through_its_own_steps(mill):
    found = convert(mill, {"sources": three_sources(mill), "features": FEATURES})
    assert found.values("text") == ["page 0", "page 1", "q0 a", "q1 a", "X0", "Y", "X1", "Y"]
    assert found.values("id") == [0, 1, 1000, 1001, 2000, 2000, 2001, 2001]
    assert found.values("_source") == ["web"] * 2 + ["math"] * 2 + ["notes"] * 4
    assert [(name, stage.rows_in, stage.rows_out) for name, stage in found.stages.items()] == [
        ("read", 6, 6),
        ("sources.web read", 2, 2),
        ("sources.math read", 2, 2),
        ("sources.math.steps[0] derive text", 2, 2),
        ("sources.notes read", 2, 2),
        ("sources.notes.steps[0] explode", 2, 4),
        ("sources.notes.steps[1] derive text", 4, 4),
        ("sources together", 8, 8),
        ("encode", 8, 8),
    ]
    assert found.warnings == []


def test_a_spec_has_either_a_source_or_sources(mill):
    web = jsonl(mill, "a.jsonl", [{"id": 1}])
    assert load_spec(mill.spec({"source": web, "features": {"id": "int64"}})).source.path == "a.jsonl"
    with pytest.raises(SpecError, match="give only one"):
        load_spec(mill.spec({"source": web, "sources": {"web": web}, "features": {"id": "int64"}}))
    with pytest.raises(SpecError, match="`source` is required"):
        load_spec(mill.spec({"features": {"id": "int64"}}))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (1, "1", "'v' is int64 in the source a, but string in b"),
        (1, 1.5, "'v' is int64 in the source a, but float64 in b"),
        (["x"], "x", "'v' is list of string in the source a, but string in b"),
        ({"k": 1}, {"k": "x"}, "'v.k' is int64 in the source a, but string in b"),
    ],
)
def test_different_types_are_an_error_that_names_both_sources(mill, first, second, message):
    sources = {"a": jsonl(mill, "a.jsonl", [{"v": first}]), "b": jsonl(mill, "b.jsonl", [{"v": second}])}
    with pytest.raises(SpecError, match=message):
        convert(mill, {"sources": sources, "steps": [{"derive": {"t": "to_json(v)"}}], "features": {"t": "string"}})


def test_unused_columns_widths_and_fields_may_differ(mill):
    sources = {
        "a": jsonl(mill, "a.jsonl", [{"n": 1, "m": {"x": 1}, "unused": 1}], steps=[{"derive": {"w": "0.5"}}]),
        "b": parquet(mill, "b.parquet", {"n": pa.array([2], "int8"), "m": [{"y": "z"}], "unused": ["x"], "w": [0.25]}),
    }
    steps = [{"dedupe": "n"}, {"derive": {"t": "to_json(m)"}}]
    found = convert(mill, {"sources": sources, "steps": steps, "features": {"t": "string", "w": "float32"}})
    assert found.values("t") == ['{"x":1,"y":null}', '{"x":null,"y":"z"}']
    assert found.values("w") == [0.5, 0.25]


def test_a_type_that_only_the_data_shows_is_checked_too(mill):
    mill.write("f.py", "def f(batch):\n    return batch.append_column('v', batch['w'])\n")
    sources = {
        "a": jsonl(mill, "a.jsonl", [{"v": 1}]),
        "b": jsonl(mill, "b.jsonl", [{"w": "2"}], steps=[{"python": "f.py:f"}]),
    }
    with pytest.raises(SpecError, match="int64 in the source a, but string in b"):
        convert(mill, {"sources": sources, "features": {"v": "int64"}})


def test_a_column_that_one_source_lacks(mill):
    sources = {"a": jsonl(mill, "a.jsonl", [{"id": 1, "score": 3}]), "b": csv(mill, "b.csv", "id\n2\n")}
    with pytest.raises(SpecError, match=r"(?s)sources\.b: .*'score'.*Every source must have it"):
        convert(mill, {"sources": sources, "features": {"id": "int64", "score": "int64"}})
    with pytest.raises(SpecError, match=r"features\.scor: .*'score'"):
        convert(mill, {"sources": sources, "features": {"scor": "int64"}})
    sources["b"]["format"], sources["b"]["path"] = "parquet", parquet(mill, "b.parquet", {"id": [2]})["path"]
    found = convert(mill, {"sources": sources, "features": {"score": {"type": "int64", "optional": True}}})
    assert (found.values("score"), found.warnings) == ([3, None], [])
    spec = {"sources": sources, "steps": [{"filter": "score > 1"}], "features": {"id": "int64"}}
    with pytest.raises(SpecError, match=r"(?s)sources\.b: .*'score'.*Every source must have it"):
        convert(mill, spec)
    sources["b"]["steps"] = [{"derive": {"score": "NULL"}}]
    assert convert(mill, spec).values("id") == [1]


def test_a_key_that_first_shows_late_in_a_source_is_read(mill):
    late = [{"id": n, "pad": "x" * 100} for n in range(5000)] + [{"id": -1, "score": 7}]
    sources = {"a": jsonl(mill, "a.jsonl", [{"id": -2, "score": 3}]), "b": jsonl(mill, "b.jsonl", late)}
    found = convert(mill, {"sources": sources, "steps": [{"filter": "score > 1"}], "features": {"id": "int64"}})
    assert (found.values("id"), found.warnings) == ([-2, -1], [])


def test_sql_finds_a_column_in_each_sources_letter_case(mill):
    sources = {"a": jsonl(mill, "a.jsonl", [{"Text": "x"}]), "b": jsonl(mill, "b.jsonl", [{"TEXT": "y"}])}
    spec = {"sources": sources, "steps": [{"derive": {"t": "text || '!'"}}], "features": {"t": "string"}}
    assert convert(mill, spec).values("t") == ["x!", "y!"]


def test_untyped_text_is_still_not_ordered(mill):
    sources = {"a": csv(mill, "a.csv", "k,t\n1,9\n"), "b": csv(mill, "b.csv", "k,t\n1,10\n")}
    with pytest.raises(SpecError, match="types"):
        convert(mill, {"sources": sources, "steps": [{"filter": "t < '5'"}], "features": {"k": "int64"}})


def test_each_source_has_its_own_decimal_mark(mill):
    sources = {"a": csv(mill, "a.csv", "x\n1.5\n"), "b": csv(mill, "b.csv", 'x\n"2,5"\n', decimal=",")}
    assert convert(mill, {"sources": sources, "features": {"x": "float32"}}).values("x") == [1.5, 2.5]
    steps = [{"scale": {"from": "x", "to": "z", "how": "z_score"}}]
    with pytest.raises(SpecError, match="differ in `decimal`"):
        convert(mill, {"sources": sources, "steps": steps, "features": {"z": "float32"}})


def test_errors_in_a_sources_steps_have_their_line(mill):
    mill.write("a.csv", "c1,c2\n1,2\n")
    text = """name: t
sources:
  a:
    format: csv
    path: a.csv
    missing: [-99.90]
    types: {c1..c2: int64}
    steps:
      - each: {column: c1..c2, steps: [{derive: {$column: $column + 1}}]}
      - STEP
features: {c1..c2: int64}
"""
    assert convert(mill, text.replace("STEP", "filter: c1 > 0")).records == [{"c1": [2], "c2": [3]}]
    assert load_spec(mill.folder / "spec.yaml").sources["a"].missing == ["-99.90"]
    with pytest.raises(SpecError, match=r"line 10: sources\.a\.steps\[2\]\.filter: .*'c3'"):
        convert(mill, text.replace("STEP", "filter: c3 > 0"))
    with pytest.raises(
        SpecError,
        match=r"line 10: .*dedupe: this needs more than one row at a time, so it belongs under the spec's `steps`",
    ):
        convert(mill, text.replace("STEP", "dedupe: c1"))


def test_paths_name_the_splits_and_a_plain_one_is_train(mill):
    for name, value in (("a", 1), ("b", 2), ("c", 3), ("d", 4)):
        mill.write(f"{name}.csv", f"n\n{value}\n")
    sources = {
        "plain": {"format": "csv", "path": "a.csv"},
        "parted": {"format": "csv", "path": {"test": "b.csv", "train": "c.csv"}},
        "held": {"format": "csv", "path": {"test": "d.csv"}},
    }
    spec = {"sources": sources, "features": {"n": "int64"}, "output": {"shards": "per_file"}}
    built = mill.build(spec)
    assert (built.column("n"), built.column("n", "test")) == ([[1], [3]], [[2], [4]])
    assert [shard["input"] for shard in built.manifest["splits"]["test"]["shards"]] == ["b.csv", "d.csv"]
    one_split = apply_variant_flags(resolve_spec(mill.spec(spec)), None, "all", ())
    assert build(one_split, mill.folder / "all").manifest.splits["all"].records == 4


@pytest.mark.parametrize("key", [{}, {"key": "id"}])
def test_rows_get_the_splits_that_they_would_get_alone(mill, key):
    sources = three_sources(mill, 60)
    rest = {"features": {"id": "int64", "text": "string"}, "splits": {"fractions": {"train": 0.5, "test": 0.5}, **key}}
    alone = {}
    for source in sources.values():
        options = {name: value for name, value in source.items() if name != "steps"}
        alone |= convert(mill, {"source": options, "steps": source.get("steps"), **rest}).split_of("id")
    assert convert(mill, {"sources": sources, **rest}).split_of("id") == alone
    assert len(set(alone.values())) == 2


def test_splits_can_be_stratified_by_source(mill):
    splits = {"fractions": {"train": 0.75, "test": 0.25}, "stratify": "_source"}
    found = convert(mill, {"sources": three_sources(mill, 20), "features": FEATURES, "splits": splits})
    names = [record["_source"][0] for record in found.splits["test"]]
    assert [names.count(name) for name in (b"web", b"math", b"notes")] == [5, 5, 10]


def test_builds_agree_through_shuffles_and_rejects_keep_their_rows(mill, tiny_pieces):
    sources = three_sources(mill, 60)
    mill.write("p.pkl", pickle.dumps({"id": [3000, 3001], "text": ["page 1", "pickled"]}))
    sources["old"] = {"format": "pickle", "path": "p.pkl"}
    tags = csv(mill, "tags.csv", "_source,tag\nweb,1\nmath,2\nnotes,3\nold,4\n")
    spec = {
        "sources": sources,
        "vocabularies": {"words": {"tokenizer": "words"}},
        "steps": [
            {"dedupe": "text"},
            {"require": "id % 1000 <> 7"},
            {"join": {"source": tags, "key": "_source"}},
            {"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}},
            {"resample": {"by": "_source", "shares": "equal", "total": 200}},
        ],
        "features": {**FEATURES, "tag": "int64", "ids": {"type": "int64", "shape": [-1]}},
        "checks": {"max_rejected": 3},
    }
    one, three = (mill.build(spec, workers=workers) for workers in (1, 3))
    assert one.content() == three.content()
    assert one.records() == convert(mill, spec).records
    assert one.column("tag") == [[tag] for tag in (1, 2, 3, 4) for _ in range(50)]
    assert one.manifest["rows"]["read"] == 182
    assert [(reject["file"], reject["row"]) for reject in three.rejects] == [
        ("z.jsonl", '{"id": 7, "text": "page 7", "extra": [7]}'),
        ("m.parquet", {"id": 1007, "q": "q7", "a": "a"}),
        ("a.csv", "2007,x7|y"),
    ]
    assert "sources.math read" in (one.folder / "report.html").read_text()


def test_a_source_of_files_loads_them_itself(mill):
    mill.write("docs/a.txt", "from a file")
    own = [{"load": {"from": "path", "to": "content"}}, {"derive": {"text": "decode(content)"}}]
    sources = {
        "docs": {"format": "files", "path": "docs/*.txt", "steps": own},
        "web": jsonl(mill, "a.jsonl", [{"text": "from a line"}]),
    }
    found = convert(mill, {"sources": sources, "features": {"text": "string", "_file": "string"}})
    assert (found.values("text"), found.values("_file")) == (["from a file", "from a line"], ["a.txt", "a.jsonl"])


def test_limit_and_preview_take_from_every_source(mill):
    spec = {"sources": three_sources(mill, 9), "features": FEATURES}
    assert mill.build(spec, limit=1).column("id") == [[0], [1000], [2000], [2000]]
    found = preview(resolve_spec(mill.spec(spec)), 10, limit=1)
    assert [shown.file for shown in found.records] == ["z.jsonl", "m.parquet", "a.csv", "a.csv"]
    assert preview(resolve_spec(mill.spec(spec)), 1).read == 27
    with pytest.raises(SpecError, match=r"--set sources\.web\.path=GLOB"):
        resolve_spec(mill.spec(spec), ["other.jsonl"])


def test_the_fingerprint_follows_files_code_and_which_source_has_a_file(mill):
    for name in "abc":
        mill.write(f"{name}.csv", "n\n1\n")
    mill.write("f.py", "def f(batch):\n    return batch\n")

    def status(first, second):
        sources = {"x": {"format": "csv", "path": first, "steps": [{"python": "f.py:f"}]}}
        sources["y"] = {"format": "csv", "path": second}
        spec = mill.spec({"sources": sources, "features": {"n": "int64", "_source": "string"}})
        return build(spec, mill.folder / "out", workers=1).status

    assert [status("[ab].csv", "c.csv"), status(["a.csv", "b.csv"], "c*.csv")] == ["published", "unchanged"]
    assert status("a.csv", "[bc].csv") == "published"
    mill.write("f.py", "def f(batch):\n    return batch.slice(0)\n")
    assert status("a.csv", "[bc].csv") == "published"


def test_served_rows_go_through_their_sources_steps_and_fits_can_be_reused(mill):
    sources = three_sources(mill)
    del sources["notes"]
    spec = {
        "sources": sources,
        "vocabularies": {"words": {"tokenizer": "words"}},
        "steps": [{"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}}],
        "features": {**FEATURES, "ids": {"type": "int64", "shape": [-1]}, "q": {"type": "string", "default": ""}},
    }
    built = mill.build(spec)
    dataset, payloads = open_dataset(built.dataset), built.payloads()
    rows = [{"_source": "math", "id": 1001, "q": "q1", "a": "a"}, {"_source": "web", "id": 0, "text": "page 0"}]
    assert dataset.transform(rows, serialized=True) == [payloads[3], payloads[0]]
    assert dataset.transform(pa.Table.from_pylist(rows[:1]))["text"].to_pylist() == ["q1 a"]
    with pytest.raises(InputError, match="each row needs _source"):
        dataset.transform({"id": 0, "text": "page 0"})
    with pytest.raises(InputError, match="row 2: id"):
        dataset.transform([rows[0], {**rows[1], "id": "x"}])
    jsonl(mill, "z.jsonl", [{"id": 5, "text": "new page"}])
    assert mill.build({**spec, "fitted_from": str(built.dataset)}).tokens("words") == built.tokens("words")


def test_an_incremental_build_converts_only_the_source_that_changed(mill):
    spec = {"sources": three_sources(mill), "features": FEATURES, "output": {"incremental": "file"}}
    mill.build(spec, "out")
    jsonl(mill, "z.jsonl", [{"id": 5, "text": "new page", "extra": [5]}])
    built = mill.build(spec, "out")
    assert [part["reused"] for part in built.manifest["parts"]] == [False, True, True]
    assert built.records() == convert(mill, spec).records
