"""The `python` step, and the SQL functions that spare users one."""

import os
from urllib.parse import quote_plus

import numpy as np
import pyarrow as pa
import pytest

from recordmill.pipeline.specs import resolve_spec
from recordmill.schemas.errors import RecordmillError, SpecError
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.kernels.arrays import canonical
from recordmill.transforms.plan.graph import ColumnGraph
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.duckdb_queries import DuckError, query
from recordmill.transforms.runtime.offload import helper_processes
from recordmill.transforms.steps.base.context import Context, PlannedStep
from recordmill.transforms.steps.base.running import apply_step
from recordmill.transforms.steps.registry import make_steps, open_files
from support.direct import convert

FUNCTIONS = """\
import os
import pyarrow as pa
import pyarrow.compute as pc

def added(batch):
    return batch.append_column("m", pc.multiply(batch["n"], 2))

def rebuilt(batch):
    return pa.table({"n": batch["n"], "m": pc.multiply(batch["n"], 2), "nan": [float("nan")] * len(batch)})

def filtered(batch):
    return added(batch.filter(pc.greater(batch["n"], 4)))

def sorted_with_row(batch):
    return added(batch.sort_by([("n", "descending")]))

def sorted_without_row(batch):
    return sorted_with_row(batch).drop_columns("_row")

def fanned_with_row(batch):
    rows = [{**row, "m": copy} for row in batch.to_pylist() for copy in range(row["n"] % 3)]
    return pa.RecordBatch.from_pylist(rows)

def fanned_without_row(batch):
    return pa.Table.from_pylist([{"n": n, "m": copy} for n in batch["n"].to_pylist() for copy in range(n % 3)])

def nothing_left(batch):
    return pa.table({})

def process(batch):
    return batch.append_column("m", pa.array([os.getpid()] * len(batch)))

def joined(batch):
    return batch.append_column("m", pc.binary_join_element_wise(batch["text"], "!", ""))
"""
DOUBLED, FANNED = [(n, 2 * n) for n in range(12)], [(n, copy) for n in range(12) for copy in range(n % 3)]


def spec_of(function, **more):
    source = {"format": "csv", "path": "in.csv", "types": {"n": "int64"}}
    return {"source": source, "steps": [{"python": f"steps.py:{function}"}], "features": {"m": "int64"}, **more}


def run(mill, function, source=FUNCTIONS, size=12):
    """Twelve rows through the step, `size` at a time."""
    mill.write("steps.py", source)
    [node] = ColumnGraph(map(open_files, make_steps(resolve_spec(mill.spec(spec_of(function)))))).nodes
    step, context = PlannedStep.of(node), Context(RowCounter())
    n = np.arange(12)
    columns = {"n": pa.array(n), "text": canonical(pa.array(list("abcdefghijkl")))}
    whole = Batch(columns, 100 + n, n % 2, hidden={"extra": pa.array(-n)})
    pieces = [whole.take(slice(0, 0)), *(whole.take(slice(at, at + size)) for at in range(0, 12, size))]
    batches = [batch for piece in pieces for batch in apply_step(step, piece, context)]
    return batches, context.counter.counts.of(step.stage).filtered


@pytest.mark.parametrize("size", [1, 3, 5, 12])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("added", DOUBLED),
        ("rebuilt", DOUBLED),
        ("filtered", DOUBLED[5:]),
        ("sorted_with_row", DOUBLED),
        ("sorted_without_row", DOUBLED),
        ("fanned_with_row", FANNED),
        ("fanned_without_row", FANNED),  # In batches of 3 and 12, as many rows come out as went in.
        ("nothing_left", []),
    ],
)
def test_rows_keep_their_position_split_and_hidden_columns(mill, function, expected, size):
    batches, filtered = run(mill, function, size=size)
    found = [
        row
        for batch in batches
        for row in zip(
            *(column.to_pylist() for column in (batch.columns["n"], batch.columns["m"], batch.hidden["extra"])),
            *(index.tolist() for index in (batch.position, batch.split, *batch.child_indices)),
            strict=True,
        )
    ]
    assert found == [(n, m, -n, 100 + n, n % 2, m if expected is FANNED else 0) for n, m in expected]
    assert filtered == 12 - len(dict(expected))
    assert not any("_row" in batch.columns for batch in batches)


def test_text_has_arrows_ordinary_type(mill):
    assert run(mill, "joined")[0][0].columns["m"][0].as_py() == "a!"


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        ("def f(batch):\n  return g()\ndef g():\n  return 1 / 0", RecordmillError, "line 4, in g: ZeroDivisionError"),
        ("import json\ndef f(batch):\n  json.loads('{')", RecordmillError, "steps.py, line 3, in f: JSONDecodeError"),
        ("def f(batch):\n  raise SystemExit", RecordmillError, "steps.py, line 2, in f: SystemExit$"),
        ("def f():\n  pass", RecordmillError, "steps.py, calling f: TypeError"),
        ("def f(batch):\n  pass", RecordmillError, "f returned nothing; it must return a pyarrow.RecordBatch"),
        ("def f(b):\n  return b.append_column('n', b['n'])", RecordmillError, "two columns named 'n'"),
        ("def f(b):\n  return b.set_column(2, '_row', b['text'])", RecordmillError, "changed the values of `_row`"),
        ("def f(b):\n  return b.set_column(2, '_row', [12] * 12)", RecordmillError, "changed the values"),
        ("x = 1\ndef f(batch)\n  pass", SpecError, "steps.py, line 2: SyntaxError"),
        ("\nimport no_such_module", SpecError, "steps.py, line 2, in <module>: ModuleNotFoundError"),
        ("def ff(batch):\n  pass", SpecError, "unknown function 'f'; did you mean 'ff'"),
    ],
)
def test_errors_name_the_users_file(mill, source, kind, message):
    with pytest.raises(RecordmillError, match=message) as caught:
        run(mill, "f", source)
    assert caught.value.exit_status == kind.exit_status


def test_a_file_as_windows_saves_it(mill):
    source = "\ufefffrom dataclasses import dataclass\r\n@dataclass\r\nclass A:\r\n  b: 'int'\r\nf = lambda b: b\r\n"
    assert len(run(mill, "f", source)[0][0]) == 12


def test_helper_processes_run_the_function_and_report_its_errors(mill, monkeypatch):
    monkeypatch.setattr("recordmill.transforms.runtime.offload.MIN_OFFLOAD_BYTES", 0)
    with helper_processes():
        assert run(mill, "process")[0][0].columns["m"][0].as_py() != os.getpid()
        with pytest.raises(RecordmillError, match=r"steps\.py, line 2, in f: KeyError"):
            run(mill, "f", "def f(batch):\n  batch['absent']")


def test_a_missing_file_is_found_before_any_work(mill):
    mill.write("in.csv", "n\n1\n")
    with pytest.raises(SpecError, match=r"line 1: steps\[0\]\.python: there is no file steps\.py"):
        mill.build(spec_of("f"), "out")
    assert not (mill.folder / "out").exists()


def test_a_build_does_not_depend_on_batches(mill, request):
    mill.write("steps.py", FUNCTIONS)
    mill.write("in.csv", "n\n" + "".join(f"{n}\n" for n in range(300)))
    more = {"splits": {"fractions": {"a": 0.5, "b": 0.5}}, "output": {"shuffle": True}}
    spec = spec_of("fanned_without_row", features={"n": "int64", "m": "int64"}, **more)
    built = mill.build(spec)
    a, b = ([(*record["n"], *record["m"]) for record in built.records(split)] for split in "ab")
    assert sorted(a + b) == [(n, copy) for n in range(300) for copy in range(n % 3)]
    assert not dict(a).keys() & dict(b).keys()
    assert built.manifest["rows"] == {"read": 300, "rejected": 0, "filtered": 100}
    request.getfixturevalue("tiny_pieces")
    assert mill.build(spec, workers=2).content() == built.content()


@pytest.mark.parametrize("kept", ["ids", "b"])
def test_counts_follow_a_function_even_if_it_reads_ids(mill, kept):
    test = {"ids": "pc.equal(batch['ids'], 0)", "b": "pc.equal(batch['b'], 'x')"}[kept]
    mill.write("steps.py", f"import pyarrow.compute as pc\ndef f(batch):\n  return batch.filter({test})")
    mill.write("in.csv", "a,b\np,x\nq,y\n")
    first, second = (
        {"lookup": {"from": name, "to": to, "vocabulary": name}} for name, to in [("a", "ids"), ("b", "m")]
    )
    more = {"source": {"format": "csv", "path": "in.csv"}, "vocabularies": {"a": {}, "b": {}}}
    outcome = convert(mill, spec_of("f", steps=[first, {"python": "steps.py:f"}, second], **more))
    assert (outcome.tokens("b"), outcome.values("m")) == (["x"], [0])


def sql(expression, values):
    return query(expression, {"x": canonical(pa.array(values))}).to_pylist()


def test_url_decode_bytes():
    blobs = [bytes(range(256)), b"", *(np.random.default_rng(size).bytes(size) for size in range(40))]
    assert sql("url_decode_bytes(x)", [quote_plus(blob) for blob in blobs]) == blobs
    assert sql("URL_DECODE_BYTES(x)", ["é\\x41'\"%ff", None]) == ["é\\x41'\"".encode() + b"\xff", None]
    with pytest.raises(DuckError):
        sql("url_decode_bytes(x)", ["100%"])


@pytest.mark.parametrize(
    ("expression", "values", "expected"),
    [
        ("segments(x, 2)", [[1, 2, 3, 4, 5], [1], [], None], [[[1, 2], [3, 4]], [], [], None]),
        ("segments(x, 0)", [[1]], [None]),
        ("mean_vector(x)", [[[1, 2], [2, 6]], [[1], [1, 2]], [[1], None], [], None], [[1.5, 4], *[None] * 4]),
        ("multi_hot(x, 3)", [[2, 0, 2], [], [3], [-1], [None], None], [[1, 0, 1], [0, 0, 0], *[None] * 4]),
    ],
)
def test_list_functions(expression, values, expected):
    assert sql(expression, values) == expected
