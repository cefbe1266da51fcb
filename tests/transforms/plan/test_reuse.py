"""New files are built with the vocabularies and fitted values of an earlier dataset."""

import json

import pytest

from recordmill.loaders import open_dataset
from recordmill.pipeline import build
from recordmill.pipeline.specs import apply_variant_flags, resolve_spec
from recordmill.schemas import CheckError, SpecError
from recordmill.transforms.plan.variants import without_features
from support.builds import Built
from support.direct import convert, plan_of
from support.specs import HALVES, csv_source, jsonl_source, lookup, python_step

SPEC = {
    "source": {"format": "csv", "path": "in.csv", "types": {"label": "string"}},
    "vocabularies": {"cities": {"unknown": "token"}, "labels": {}},
    "steps": [
        {"require": "label <> ''"},
        {"derive": {"label": "lower(label)", "city": "lower(city)"}},
        lookup("label", "y", "labels"),
        lookup("city", "city", "cities"),
        {"scale": {"from": "x", "how": "range"}},
        {"resample": {"by": "y", "shares": "equal"}},
    ],
    "features": {"x": "float32", "city": "int64", "y": "int64"},
}


@pytest.fixture
def trained(mill):
    csv_source(mill, "x,city,label", [(0, "Oslo", "a"), (10, "Rome", "B")])
    built = mill.build(SPEC, "trained")
    csv_source(mill, "x,city,label", [(5, "Rome", "a"), (20, "Bern", "b")])
    return built


def test_reused_values_do_not_grow_and_need_no_pass(mill, trained):
    spec = {**SPEC, "steps": SPEC["steps"][:-1], "fitted_from": "trained"}
    built = mill.build(spec)
    assert (built.column("x"), built.column("city")) == ([[0.5], [2]], [[2], [0]])
    assert (built.tokens("cities"), len(plan_of(mill, spec).passes)) == (trained.tokens("cities"), 1)
    assert open_dataset(built.dataset).transform({"x": 1}, "x") == open_dataset(trained.dataset).transform(
        {"x": 1}, "x"
    )


def test_an_unlabelled_file_from_the_command_line(mill, trained):
    csv_source(mill, "x,city", [(5, "Rome"), (5, "Bern"), (5, "Oslo")], "new.csv")
    flags = ["build", "spec.yaml", "--output", "new", "--input", "new.csv", "--into-split", "test", "--without", "y"]
    refused = mill.run(*flags)
    assert (refused.returncode, "--fitted-from" in refused.stderr) == (2, True)
    assert mill.run(*flags, "--fitted-from", "trained").returncode == 0
    built = Built(mill.folder / "new")
    assert built.records("test") == [{"x": [0.5], "city": [index]} for index in (2, 0, 1)]
    assert list(built.manifest["vocabularies"]) == ["cities"]


def test_the_reused_values_enter_the_fingerprint(mill, trained):
    following = {name: options | {"stable": False} for name, options in SPEC["vocabularies"].items()}
    spec = {**SPEC, "vocabularies": following, "fitted_from": "trained"}

    def status():
        return build(mill.spec(spec), mill.folder / "out", workers=1).status

    assert (status(), status()) == ("published", "unchanged")
    mill.build(SPEC | {"seed": 1}, "trained")
    assert status() == "published"
    mill.build(SPEC | {"seed": 1}, "trained", force=True)
    assert status() == "unchanged"


def test_current_fits_only_while_there_is_no_version(mill):
    spec = {**SPEC, "fitted_from": "current", "checks": {"max_unknown_rise": 1}}
    csv_source(mill, "x,city,label", [(0, "Oslo", "a"), (10, "Rome", "b")])
    mill.build(spec, "out")
    assert build(mill.spec(spec), mill.folder / "out").status == "unchanged"
    csv_source(mill, "x,city,label", [(5, "Rome", "a"), (20, "Bern", "b")])
    assert mill.build(spec, "out").column("x") == [[0.5], [2]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"steps": [{"scale": {"from": "x", "how": "z_score"}}]},
            "steps.0..scale: the settings differ.*`how` is range",
        ),
        (
            {"steps": [{"fill": {"from": "x", "with": "mean"}}]},
            "steps.0..fill: .* has nothing that was fitted like this",
        ),
        ({"vocabularies": {"cities": {}}}, "vocabularies.cities: the settings differ.*`unknown` is token"),
        ({"fitted_from": "nowhere"}, "fitted_from: there is no dataset or version"),
    ],
)
def test_other_settings_are_an_error(mill, trained, change, message):
    spec = {"source": SPEC["source"], "features": {"x": "float32"}, "fitted_from": "trained"}
    with pytest.raises(SpecError, match=message):
        convert(mill, spec | change)


def test_a_column_that_is_made_otherwise_is_refused(mill, trained):
    steps = [{"derive": {"x": "x::INT * 2"}}, SPEC["steps"][4]]
    spec = {"source": SPEC["source"], "steps": steps, "features": {"x": "float32"}, "fitted_from": "trained"}
    with pytest.raises(SpecError, match="'x' is computed differently"):
        convert(mill, spec)


def test_a_join_that_only_brings_the_label_goes_with_it(mill):
    labels = csv_source(mill, "k,label", [(1, 1)], "labels.csv")
    spec = {
        "source": csv_source(mill, "k,x", [(2, 7)]),
        "steps": [{"join": {"source": labels, "key": "k"}}],
        "features": {"x": "int64", "label": "int64"},
        "splits": {**HALVES, "key": "k"},
    }
    build(apply_variant_flags(resolve_spec(mill.spec(spec)), None, "test", ["label"]), mill.folder / "out", workers=1)
    assert Built(mill.folder / "out").records("test") == [{"x": [7]}]


def test_fitted_values_are_shown(mill, trained):
    built = mill.build(SPEC | {"seed": 1}, "trained")
    assert json.loads((built.folder / "fitted.json").read_text())["steps"][0]["values"] == {"min": 5, "max": 20}
    assert "min 5, max 20" in mill.run("stats", "trained").stdout
    assert "scale x: min 0, max 10 -> min 5, max 20" in mill.run("diff", "trained").stdout
    assert "min 5, max 20" in (built.folder / "report.html").read_text()


def test_max_skew_compares_each_split_with_train(mill):
    source = csv_source(mill, "x,part", [(n, "train" if n < 80 else "test") for n in range(100)])
    spec = {"source": source, "features": {"x": "int64"}, "splits": {"column": "part", "names": ["test", "train"]}}
    with pytest.raises(CheckError, match=r"against the split train:\n  the feature x differs by 1 in test"):
        mill.build(spec | {"checks": {"max_skew": 0.5}})
    dataset = open_dataset(mill.build(spec | {"splits": HALVES, "checks": {"max_skew": {"x": 0.5}}}).dataset)
    both = dataset.to_pandas(["test", "train"])["x"].tolist()
    assert both == [*dataset.to_pandas("test")["x"], *dataset.to_pandas("train")["x"]]
    assert [int(record["x"]) for record in dataset.tf_dataset(["test", "train"])] == both


def scaled(name):
    return [
        {"derive": {"scratch": name}},
        {"scale": {"from": "scratch", "how": "range"}},
        {"derive": {f"{name}_01": "scratch"}},
    ]


@pytest.mark.parametrize("case", ["scratch column", "function", "type of a feature"])
def test_without_leaves_the_other_features_as_they_were(mill, case):
    steps, features = {
        "scratch column": ([*scaled("a"), *scaled("b")], {"a_01": "float32", "b_01": "float32"}),
        "function": (
            [
                {"scale": {"from": "a", "how": "range"}},
                python_step(mill, "return batch.append_column('y', batch['a'])"),
            ],
            {"a": "float32", "y": "float32"},
        ),
        "type of a feature": ([{"derive": {"y": "a || '_'"}}], {"a": "int64", "y": "string"}),
    }[case]
    spec = {"source": csv_source(mill, "a,b", [("007", 10), ("9", 30)]), "steps": steps, "features": features}
    whole, (dropped, kept) = mill.build(spec, "whole"), features
    build(
        apply_variant_flags(resolve_spec(mill.spec(spec)), str(whole.dataset), "test", [dropped]),
        mill.folder / "out",
        workers=1,
    )
    assert Built(mill.folder / "out").records("test") == [{kept: values} for values in whole.column(kept)]


def test_whole_numbers_are_floats_where_the_stored_versions_were(mill):
    steps = [{"fill": {"from": "x", "with": "commonest"}}, {"derive": {"x": "x // 2"}}]
    spec = {"source": jsonl_source(mill, [{"x": 1.5}]), "steps": steps, "features": {"x": "float32"}}
    mill.build(spec, "trained")
    jsonl_source(mill, [{"x": 3}, {"x": None}])
    assert convert(mill, spec | {"fitted_from": "trained"}).values("x") == [1.5, 0.75]


def test_into_split_reuses_the_current_version_if_there_is_one(mill, trained):
    spec = resolve_spec(mill.spec(SPEC))
    with pytest.raises(SpecError, match="--into-split test would fit"):
        apply_variant_flags(spec, "current", "test", [], str(mill.folder / "empty"))
    done = mill.run("build", "spec.yaml", "--output", "trained", "--fitted-from", "current", "--into-split", "test")
    assert done.returncode == 0, done.stderr
    assert [record["x"] for record in Built(mill.folder / "trained").records("test")] == [[0.5], [2]]


@pytest.mark.parametrize("maker", ["derive", "function", "jsonl"])
def test_without_declares_a_type_only_for_a_source_that_has_the_column_as_text(mill, maker):
    source, first = csv_source(mill, "k", [[1]]), []
    if maker == "jsonl":
        source, first = jsonl_source(mill, [{"k": "1", "y": 0.1}]), [{"filter": "y::DOUBLE = 0.1"}]
    else:
        function = python_step(mill, "return batch.append_column('y', batch['k'])")
        first = [function if maker == "function" else {"derive": {"y": "k"}}, {"filter": "y IS NOT NULL"}]
    join = {"join": {"source": csv_source(mill, "k,name", [(1, "a")], "names.csv"), "key": "k"}}
    spec = {"source": source, "steps": [*first, join], "features": {"y": "float32", "name": "string"}}
    variant = apply_variant_flags(resolve_spec(mill.spec(spec)), None, None, ["y"])
    assert convert(mill, variant).records == [{"name": [b"a"]}]


def test_without_drops_sql_that_names_a_dropped_column_in_another_case(mill):
    steps = [{"derive": {"unused": "len(LABEL)"}}, {"hash": {"from": "label", "to": "y", "buckets": 4}}]
    source = csv_source(mill, "x,other", [(1, "a")])
    spec = {"source": source, "steps": steps, "features": {"x": "int64", "y": "int64"}}
    assert without_features(resolve_spec(mill.spec(spec)), ["y"]).steps == []
