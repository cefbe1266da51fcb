"""The column graph, and the `Scope` through which steps declare their columns."""

import sys

import pyarrow as pa
import pytest

from recordmill.pipeline.specs import resolve_spec
from recordmill.schemas import SpecError
from recordmill.transforms.plan.graph import ColumnGraph
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.steps.base.column import Origin
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import RowStep
from recordmill.transforms.steps.base.versions import Header
from recordmill.transforms.steps.registry import make_steps
from support.direct import plan_of
from support.specs import HALVES, csv_source, lookup, tokenize

FUNCTION = {"python": "step.py:run"}


def graph_of(steps, columns=None, header=None):
    """Bind the steps of a spec to a source that has exactly `columns`, or by default unknown ones."""
    spec = {
        "name": "test",
        "source": {"format": "csv", "path": "in.csv"},
        "vocabularies": {"v": {"tokenizer": "whitespace"}, "labels": {}},
        "steps": steps,
        "features": {"a": "int64"},
    }
    known = Header(Header.of_names(columns).columns, is_complete=True) if columns else Header()
    return ColumnGraph(make_steps(resolve_spec(spec)), header or known)


def lineage_of(graph, name):
    lineage = graph.lineage([graph.column(name)])
    return [node.index for node in lineage.nodes], set(lineage.inputs)


class Declaring(RowStep):
    """A step whose `bind` is the given function."""

    def __init__(self, bind):
        super().__init__(None, ("steps", 0, "test"), None)
        self.bind = bind


def test_writing_a_name_again_makes_a_new_column():
    graph = graph_of([{"derive": {"a": "a + b"}}, {"derive": {"c": "a"}}, {"derive": {"a": "d * 2"}}])
    source, first, second = graph.versions_up_to(graph.column("a"))
    assert [(each.index, each.origin) for each in (source, first, second)] == [
        (-1, Origin.SOURCE),
        (0, Origin.COMPUTED),
        (2, Origin.COMPUTED),
    ]
    assert [graph.column("a", index) for index in range(4)] == [source, first, first, second]
    assert [graph.replaced_at(each) for each in (source, first, second)] == [0, 2, 3]
    assert graph.column("c").original is first
    assert (lineage_of(graph, "c"), lineage_of(graph, "a")) == (([0, 1], {"a", "b"}), ([2], {"d"}))


def test_lineage_can_start_at_a_later_step():
    graph = graph_of([{"derive": {"b": "a + 1", "c": "b + d"}}])
    lineage = graph.lineage([graph.column("c")], since=1)
    assert (lineage.nodes, lineage.inputs) == (graph.nodes[1:], {"b", "d"})


def test_lineage_has_all_that_its_steps_read_until_unused_outputs_are_left_out():
    words = tokenize("words", "ids", "v", words=True, labels={"from": "tag_ids", "to": "y"})
    graph = graph_of([lookup("tags", "tag_ids", "labels"), words])
    assert lineage_of(graph, "ids") == ([0, 1], {"words", "tags"})
    assert lineage_of(graph.without_unused_outputs([graph.column("ids")]), "ids") == ([1], {"words"})


def test_only_sql_ignores_letter_case():
    graph = graph_of([{"derive": {"b": "TEXT || 'x'"}}], ["text"])
    graph.check()
    assert lineage_of(graph, "b") == ([0], {"text"})
    with pytest.raises(SpecError, match="unknown column 'TEXT'"):
        graph_of([lookup("TEXT", "b", "labels")], ["text"]).check()


def test_an_unknown_column_is_refused_only_where_nothing_could_supply_it():
    read = {"filter": "typo > 0"}
    graph_of([read]).check()
    graph_of([FUNCTION, read], ["a"]).check()
    with pytest.raises(SpecError, match="unknown column 'typo'"):
        graph_of([read, FUNCTION], ["a"]).check()


def test_a_function_may_change_every_column():
    graph = graph_of([{"derive": {"b": "a + 1"}}, FUNCTION], ["a"])
    assert [graph.column(name).origin for name in ("a", "b", "new")] == [Origin.UNKNOWN] * 3
    assert graph.column("b").as_written is graph.nodes[0].outputs[0]
    assert [graph.column(name).is_input for name in ("a", "b", "new")] == [True, False, True]


def test_a_group_changes_every_column_but_its_key():
    graph = graph_of([{"group": {"by": "key"}}, {"explode": "a"}], ["key", "a", "b"])
    origins = [graph.column(name).origin for name in ("key", "a", "b")]
    assert origins == [Origin.SOURCE, Origin.EXPLODED, Origin.GROUPED]


def test_after_pack_only_its_columns_remain_even_without_a_header():
    graph = graph_of([{"pack": {"columns": ["a"], "length": 4, "how": "whole", "positions": "at"}}])
    assert (set(graph.names), graph.is_complete) == ({"a", "at"}, True)


def test_unmet_uses_tell_the_source_from_what_a_function_may_make():
    graph = graph_of([{"derive": {"b": "a + 1"}}, FUNCTION, {"filter": "b > c"}])
    sure, possible = graph.unmet_uses([ColumnUse.column("b"), ColumnUse.column("d")])
    assert [{name for use in uses for name in use.refs} for uses in (sure, possible)] == [{"a"}, {"c", "d"}]


def test_nested_fields_are_followed_through_a_copy():
    types = {"o": pa.struct([("x", pa.int64()), ("y", pa.int64())])}
    graph = graph_of([{"derive": {"copy": "o", "b": "copy.X + 1"}}], header=Header.of_types(types))
    assert graph.used_fields([graph.column("b")], graph.nodes) == {"o": {"x": {}}}
    assert graph.used_fields([graph.column("copy")], graph.nodes) == {}, "the object is used whole"


@pytest.mark.parametrize(("first", "derived"), [({"explode": "a"}, False), ({"derive": {"a": "lower(a)"}}, True)])
def test_without_a_header_text_is_derived_only_if_a_step_changed_it(first, derived):
    """`WriteDataset` has no header. A dataset's tokenizer refuses derived text that has been exploded."""
    assert graph_of([first, lookup("a", "ids", "labels")]).column("ids").info.ids.derived is derived


def test_a_step_reads_the_columns_from_before_its_own_writes():
    def swap(scope):
        scope.write("a", Origin.COPY, scope.read("b"))
        scope.write("b", Origin.COPY, scope.read("a"))

    node = Scope(Header()).add(Declaring(swap))
    assert [(each.original.name, each.original.origin) for each in node.outputs] == [
        ("b", Origin.SOURCE),
        ("a", Origin.SOURCE),
    ]


def test_a_scope_keeps_the_first_error_and_goes_on():
    def refuse(scope):
        scope.write("b", Origin.COMPUTED)
        raise SpecError("first")

    scope = Scope(Header(is_complete=True))
    scope.add(Declaring(refuse))
    node = scope.add(Declaring(lambda scope: scope.read("typo")))
    assert (str(scope.error), scope.error.at) == ("first", ("steps", 0, "test"))
    assert (node.index, list(scope.names)) == (1, ["b"])


def calls_to_plan(mill, kinds, width, max_rejected):
    """Count the calls of Python functions, and the items of generators, while a wide spec is planned."""
    names = [f"c{index}" for index in range(width)]
    make = {
        "lookup": lambda name: [lookup(name, f"{name}_lookup", name)],
        "derive": lambda name: [{"derive": {f"{name}_derive": f"coalesce({name.upper()}, '1')"}}],
        "fit": lambda name: [
            {"fill": {"from": name, "to": f"{name}_fit", "with": "mean"}},
            {"scale": {"from": f"{name}_fit", "how": "range"}},
        ],
    }
    spec = {
        "source": csv_source(mill, ",".join(names), [range(width)]),
        "vocabularies": {name: {} for name in names if "lookup" in kinds},
        "steps": [step for name in names for kind in kinds for step in make[kind](name)],
        "features": {f"{name}_{kind}": "float32" for name in names for kind in kinds},
        "splits": HALVES,
        "checks": {"max_rejected": max_rejected},
    }
    spec, calls = resolve_spec(mill.spec(spec)), 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call" and "recordmill" in frame.f_code.co_filename

    earlier = sys.getprofile()
    sys.setprofile(count)
    try:
        plan_of(mill, spec)
    finally:
        sys.setprofile(earlier)
    return calls


@pytest.mark.parametrize(("kinds", "max_rejected"), [(["lookup", "fit"], 0), (["derive", "fit"], "5%")], ids=str)
def test_planning_grows_linearly_with_the_columns(mill, kinds, max_rejected):
    # The first plan fills the caches. After it, each ten columns must cost the same.
    _, narrow, middle, wide = (calls_to_plan(mill, kinds, width, max_rejected) for width in (40, 20, 30, 40))
    assert wide - middle == pytest.approx(middle - narrow, abs=50)
