"""Analyses go into as few passes as they can, and count what the records will hold."""

import io
import pickle
import wave

import apache_beam as beam
import pyarrow as pa
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from recordmill.schemas import RecordmillError, SpecError
from recordmill.transforms.beam.translation import RunProgram
from recordmill.transforms.builds import Build
from recordmill.transforms.dataset import history
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.shuffle.runs import KEY
from recordmill.transforms.steps import registry
from recordmill.transforms.steps.base.analysis import Analysis
from recordmill.transforms.steps.base.column import Origin
from recordmill.transforms.steps.base.step import FittedStep
from recordmill.transforms.steps.internal.observe import Observe
from support.direct import batch_sizes, convert, plan_of
from support.specs import HALVES, INTS, csv_source, lookup, python_step, tokenize

ROWS = [("a", "Warm Bread", "One"), ("b", "Cold Tea Now", "Two"), ("a", "", "Three")]
WORDS = {"tokenizer": "whitespace"}
LOWER = "return batch.set_column(batch.schema.get_field_index('more'), 'more', pc.utf8_lower(batch['more']))"


def spec_of(mill, steps, features, **more):
    vocabularies = {"labels": {}, "words": WORDS, "others": WORDS}
    source = csv_source(mill, "label,text,more", ROWS)
    return {"source": source, "vocabularies": vocabularies, "steps": steps, "features": features, **more}


def analyses_by_pass(plan):
    return [
        [each.analysis.split()[-1] + "*" * (each.provisional_until is not None) for each in p.makes]
        for p in plan.passes
    ]


def test_independent_analyses_share_a_pass_that_runs_only_what_they_need(mill):
    steps = [
        {"derive": {"unused": "upper(more)", "low": "lower(text)"}},
        lookup("label", "y", "labels"),
        tokenize("low", "ids", "words"),
        {"filter": "len(ids) > 2"},
        tokenize("more", "extra", "others"),
    ]
    outcome = convert(mill, spec_of(mill, steps, {"y": "int64", "extra": INTS, "unused": "string"}))
    assert analyses_by_pass(outcome.plan) == [["labels", "words", "others"], []]
    assert [step.stage.name for step in outcome.plan.passes[0].steps if not isinstance(step.step, Observe)] == [
        "steps[0] derive low"
    ]
    assert outcome.tokens("others")[2:] == ["One", "Three", "Two"], "a filter on ids is skipped while counting"


def test_a_given_or_unused_vocabulary_needs_no_pass(mill):
    spec = spec_of(mill, [lookup("label", "y", "labels")], {"y": "int64"})
    spec["vocabularies"]["labels"] = {"tokens": ["b", "a"]}
    outcome = convert(mill, spec)
    assert (analyses_by_pass(outcome.plan), outcome.values("y")) == ([[]], [1, 0, 1])


def test_an_analysis_of_ids_waits_for_them(mill):
    steps = [
        tokenize("text", "ids", "words"),
        {"derive": {"size": "'n' || len(ids)"}},
        lookup("size", "y", "labels"),
        {"derive": {"again": "'y' || y"}},
        tokenize("again", "z", "others"),
    ]
    spec = spec_of(mill, steps, {"y": "int64", "z": INTS})
    outcome = convert(mill, spec)
    assert analyses_by_pass(outcome.plan) == [["words"], ["labels"], ["others"], []]
    assert (outcome.tokens("labels"), outcome.tokens("others")[2:]) == (["n0", "n2", "n3"], ["y0", "y1", "y2"])
    assert mill.build(spec).records() == outcome.records


def test_a_vocabulary_cannot_count_its_own_ids(mill):
    steps = [lookup("label", "y", "labels"), {"derive": {"z": "y + 1"}}, lookup("z", "z", "labels")]
    with pytest.raises(SpecError, match=r"steps\[2\].lookup: a vocabulary's counts would depend on ids, through 'z'"):
        plan_of(mill, spec_of(mill, steps, {"z": "int64"}))


def test_a_group_by_ids_costs_no_further_pass(mill):
    steps = [lookup("label", "y", "labels"), {"group": {"by": "y", "first": 1}}, lookup("more", "ids", "others")]
    outcome = convert(mill, spec_of(mill, steps, {"ids": INTS}))
    assert (analyses_by_pass(outcome.plan), outcome.tokens("others")[2:]) == (
        [["labels", "others"], []],
        ["One", "Two"],
    )


def test_a_group_ordered_by_ids_is_counted_in_the_order_of_the_ids(mill):
    steps = [
        lookup("label", "y", "labels"),
        {"derive": {"all": "1"}},
        {"group": {"by": "all", "order_by": "y", "first": 1}},
    ]
    spec = spec_of(mill, [*steps, lookup("more", "ids", "others")], {"ids": INTS})
    spec["vocabularies"]["labels"] = {"tokens": ["b", "a"]}
    outcome = convert(mill, spec)
    assert (outcome.tokens("others")[2:], outcome.column("ids")) == (["Two"], [[2]])


def test_tokens_after_a_function_that_reads_ids_are_those_that_it_gives(mill):
    function = python_step(mill, f"batch = batch.append_column('weight', pc.add(batch['y'], 1))\n{LOWER}")
    steps = [lookup("label", "y", "labels"), function, tokenize("more", "ids", "words")]
    outcome = convert(mill, spec_of(mill, steps, {"ids": INTS, "weight": "int64"}))
    assert (outcome.tokens("words")[2:], outcome.column("ids")) == (["one", "three", "two"], [[2], [4], [3]])
    assert (outcome.values("weight"), outcome.warnings) == ([1, 2, 1], [])


def test_a_function_never_sees_rows_that_a_filter_on_ids_keeps_from_it(mill):
    function = python_step(mill, "return batch.append_column('first', pa.array([i[0] for i in batch['ids'].tolist()]))")
    steps = [tokenize("text", "ids", "words"), {"filter": "len(ids) > 0"}, function, tokenize("more", "b", "others")]
    assert convert(mill, spec_of(mill, steps, {"b": INTS, "first": "int64"})).tokens("others")[2:] == ["One", "Two"]


@pytest.mark.parametrize(("step", "vocabulary"), [(tokenize, "words"), (lookup, "labels")])
def test_one_vocabulary_before_and_after_a_function_is_refused(mill, step, vocabulary):
    steps = [step("text", "a", vocabulary), python_step(mill, LOWER), step("more", "b", vocabulary)]
    with pytest.raises(SpecError, match=r"steps\[1\].python: .* provisional ids; use another vocabulary after"):
        mill.build(spec_of(mill, steps, {"label": "string"}))
    steps[2] = step("more", "b", "others")
    assert convert(mill, spec_of(mill, steps, {"label": "string"})).tokens("others")[2:] == ["one", "three", "two"]


def test_an_exception_while_counting_stops_the_build(mill):
    steps = [lookup("label", "y", "labels"), python_step(mill, "1 / 0"), tokenize("more", "ids", "words")]
    plan = plan_of(mill, spec_of(mill, steps, {"ids": INTS}))
    with pytest.raises(RecordmillError, match="ZeroDivisionError"):
        batch_sizes(plan)


def write_sounds(mill, rates):
    for name, rate in rates.items():
        with wave.open(content := io.BytesIO(), "wb") as sound:
            sound.setparams((1, 2, rate, 0, "NONE", ""))
            sound.writeframes(bytes(8))
        mill.write(name, content.getvalue())


@pytest.mark.parametrize("second_vocabulary", ["words", "others"])
def test_the_sample_rate_is_that_of_the_first_row_to_reach_the_step(mill, second_vocabulary):
    write_sounds(mill, {"One": 8000, "Two": 16000, "Three": 8000})
    load = {"load": {"from": "more", "to": "sound", "as": "audio"}}
    steps = [
        tokenize("text", "ids", "words"),
        {"filter": "len(ids) <> 2"},
        load,
        tokenize("more", "b", second_vocabulary),
    ]
    features = {"b": INTS, "sound": {"type": "float32", "shape": [-1]}}
    built = mill.build(spec_of(mill, steps, features, checks={"max_rejected": 1}))
    assert [built.tokens(second_vocabulary)[ids[0]] for ids in built.column("b")] == ["Two"]
    assert [(reject["line"], reject["reason"]) for reject in built.rejects] == [(4, "sample_rate")]
    assert history._delete_own_files(str(built.folder)) == [], "prune knows the saved rate for one of its own files"


class Largest(Analysis):
    class Found(int):
        is_large = False

        def table(self):
            return pa.table({KEY: [0], "value": [int(self)]})

    def partial(self, batch, observation, earlier):
        return self.Found(max([earlier or 0, *batch.column(observation.columns[0].text).to_pylist()]))

    def reduce(self, tables):
        return pa.concat_tables(tables)

    def finish(self, parts):
        return max((value for part in parts for value in part["value"].to_pylist()), default=0)


class BelowLargest(FittedStep):
    """A fitted step that the planner has never heard of. It uses the model of `dedupe`."""

    def fit(self, spec):
        return Largest(f"the largest at {self.at[1]}")

    def bind(self, scope):
        scope.write(self.options[0], Origin.FITTED, scope.read(self.options[0]))

    def apply(self, batch, fitted, context):
        values = fitted - batch.column(self.options[0]).to_numpy()
        yield batch.with_columns({self.options[0]: pa.array(values, pa.int64())})


def test_a_fitted_step_needs_only_its_class_and_a_line_in_the_registry(mill, monkeypatch):
    monkeypatch.setitem(registry._STEPS, "dedupe", BelowLargest)
    source = csv_source(mill, "a,b", [(3, 5), (10, 6), (4, 9)], types={"a": "int64", "b": "int64"})
    steps = [{"dedupe": "a"}, {"dedupe": "b"}, {"dedupe": "a"}]
    outcome = convert(mill, {"source": source, "steps": steps, "features": {"a": "int64", "b": "int64"}})
    assert (outcome.values("a"), outcome.values("b")) == ([0, 7, 1], [4, 3, 0])
    assert analyses_by_pass(outcome.plan) == [["0", "1"], ["2"], []]


def test_running_a_plan_or_building_its_graph_changes_nothing_and_reads_nothing(mill, monkeypatch):
    join = {"source": csv_source(mill, "label,n", [("a", 1), ("b", 2)], "right.csv"), "key": "label"}
    steps = [{"join": join}, lookup("label", "y", "labels"), python_step(mill, LOWER), tokenize("more", "ids", "words")]
    spec = spec_of(mill, steps, {"ids": INTS, "n": "int64"}, splits={**HALVES, "key": "label"})
    spec["vocabularies"]["words"] = {**WORDS, "stable": True}
    destination = Destination.new(str(mill.folder / "out"))
    plan = plan_of(mill, spec).continue_from(destination)
    before = pickle.dumps(plan)
    assert sum(batch_sizes(plan)) == 3
    for name in ("open_read", "read_bytes", "info", "names_in", "walk", "exists"):
        monkeypatch.setattr(f"recordmill.transforms.storage.storage.{name}", None)
    beam.Pipeline(FnApiRunner()) | RunProgram(Build(plan, destination, "").program())
    assert pickle.dumps(plan) == before


@pytest.mark.parametrize("files", [1, 3])
def test_a_join_through_the_shuffle_may_come_before_a_counted_vocabulary(mill, monkeypatch, files):
    monkeypatch.setattr("recordmill.transforms.steps.join.BROADCAST_BYTES", 0)
    monkeypatch.setattr("recordmill.transforms.sources.tasks.TASK_BYTES", (1, 1))
    for part in range(files):
        mill.write(f"left{part}.csv", f"k\n{part}\n")
    right = csv_source(mill, "k,name", [(0, "a"), (1, "b"), (2, "c")], "right.csv")
    spec = {
        "source": {"format": "csv", "path": "left*.csv"},
        "vocabularies": {"names": {}},
        "steps": [{"join": {"source": right, "key": "k"}}, lookup("name", "id", "names")],
        "features": {"id": "int64"},
        "splits": {"fractions": {"train": 1}, "key": "k"},
    }
    assert mill.build(spec).column("id") == [[part] for part in range(files)]


def test_rows_are_not_tested_against_the_size_of_a_provisional_vocabulary(mill):
    steps = [
        {"derive": {"size": "vocabulary_size('v')"}},
        {"derive": {"rest": "7 % size"}},
        {"require": "size > 2"},
        lookup("k", "id", "v"),
    ]
    source = csv_source(mill, "k", [["a"], ["b"], ["c"]])
    spec = {"source": source, "vocabularies": {"v": {}}, "steps": steps, "features": {"id": "int64", "size": "int64"}}
    outcome = convert(mill, spec)
    assert (outcome.values("id"), outcome.values("size")) == ([0, 1, 2], [3, 3, 3])
