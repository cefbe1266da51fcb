"""Drafts for files that differ from each other, or that a naive reading gets wrong, build and keep every row."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordmill.pipeline.draft.draft import draft_spec
from recordmill.schemas.errors import InputError
from support.direct import convert


def drafted_rows(mill):
    draft = draft_spec(str(mill.folder / "d"))
    outcome = convert(mill, draft.text())
    assert not outcome.rejects
    names = [entry.key for entry in draft.features if not entry.hint]
    return list(zip(*map(outcome.values, names), strict=True))


@pytest.mark.parametrize(
    ("files", "rows"),
    [
        ({"a.csv": 'text,n\n"open,1\nb,0\nshut",0\n'}, [('"open', 1), ("b", 0), ('shut"', 0)]),
        ({"a.csv": "text,label\ngood,pos\ntext,label\nbad,neg\n"}, [("good", "pos"), ("bad", "neg")]),
        ({"a.csv": "n,t\n1,a\r2,b\r3,c\r4,d\r"}, [(1, "a"), (2, "b"), (3, "c"), (4, "d")]),
        ({"a.csv": "n,m\n1,2\n", "b.csv": "N,m,t\n3,4,x\n"}, [(1, 2, None), (3, 4, "x")]),
        ({"a.jsonl": '{"label": 1}\n{"Label": 2}\n'}, [(1,), (2,)]),
        ({"a.jsonl": '{"x": 1, "X": 2}\n'}, [(1, 2)]),
    ],
)
def test_a_draft_of_text_files_keeps_the_rows(mill, files, rows):
    for name, content in files.items():
        mill.write(f"d/{name}", content)
    assert drafted_rows(mill) == rows


def test_a_draft_declares_a_type_where_the_files_have_unrelated_ones(mill):
    for name, value in (("a", 7), ("b", True)):
        pq.write_table(pa.table({"x": [value]}), mill.write(f"d/{name}.parquet", ""))
    assert drafted_rows(mill) == [(7,), (1,)]


def test_the_log_of_a_delta_table_is_not_drafted(mill):
    pq.write_table(pa.table({"n": [1]}), mill.write("d/part-0.parquet", ""))
    for version in range(2):
        mill.write(f"d/_delta_log/{version:020}.json", '{"add": {"path": "part-0.parquet"}}\n')
    with pytest.raises(InputError, match="d is a Delta table"):
        drafted_rows(mill)
