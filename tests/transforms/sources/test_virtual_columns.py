"""The virtual columns `_path`, `_line`, and those of `KEY=VALUE` folders."""

import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from recordmill.schemas import InputError, SpecError
from support.direct import convert
from support.sources import read_source


def write_rows(mill, name, kind, rows):
    path = mill.write(name, "")
    if kind == "csv":
        path.write_text("\n".join(",".join(map(str, line)) for line in [rows[0], *(row.values() for row in rows)]))
    elif kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif kind == "pickle":
        path.write_bytes(pickle.dumps(rows))
    else:
        pq.write_table(pa.Table.from_pylist(rows), path)
    return path


FORMATS = pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "pickle"])


@FORMATS
def test_path_line_and_folder_columns(mill, kind):
    write_rows(mill, "t/year=2023/city=New%20York%2FNY/p", kind, [{"x": 1}, {"x": 2}])
    write_rows(mill, "t/year=2024/city=__HIVE_DEFAULT_PARTITION__/p", kind, [{"x": 3}])
    features = {"x": "int64", "_path": "string", "_line": "int64", "year": "int64", "late": "int64"}
    made = convert(
        mill,
        {
            "source": {"format": kind, "path": "t/*/*/p", "types": {"year": "int64"}},
            "steps": [{"derive": {"late": "YEAR - 2023"}}],
            "features": features | {"city": {"type": "string", "default": "none"}},
        },
    )
    assert made.values("_path")[1:] == [
        "year=2023/city=New%20York%2FNY/p",
        "year=2024/city=__HIVE_DEFAULT_PARTITION__/p",
    ]
    assert made.values("_line") == ([2, 3, 2] if kind == "csv" else [1, 2, 1])
    assert (made.values("year"), made.values("late")) == ([2023, 2023, 2024], [0, 0, 1])
    assert made.values("city") == ["New York/NY", "New York/NY", "none"]


def test_folder_values_match_arrows(mill):
    table = pa.table({"x": range(6), "label": ["a b", "c/d", "é=%", None, "a b", "1+1"]})
    pq.write_to_dataset(table, mill.folder / "t", partition_cols=["label"])
    read = read_source(mill.folder / "t/*/*.parquet", ["x", "label"], whole=True, format="parquet")
    assert sorted(read.rows, key=lambda row: row["x"]) == table.to_pylist()


@FORMATS
def test_a_files_own_column_wins(mill, kind):
    write_rows(mill, "k=folder/p", kind, [{"k": "own", "_path": "mine"}])
    spec = {"source": {"format": kind, "path": "*/p"}, "features": {"k": "string", "_path": "string"}}
    made = convert(mill, spec)
    assert (made.values("k"), made.values("_path")) == (["own"], ["mine"])


@FORMATS
@pytest.mark.parametrize("types", [{}, {"day": "int64"}])
def test_using_virtual_columns_moves_no_row_to_another_split(mill, kind, types):
    write_rows(mill, "day=1/p", kind, [{"x": x} for x in range(200)])
    spec = {"source": {"format": kind, "path": "*/p"}, "splits": {"fractions": {"train": 0.5, "test": 0.5}}}
    plain = convert(mill, spec | {"features": {"x": "int64"}})
    spec["source"]["types"] = types
    named = convert(mill, spec | {"features": {"x": "int64", "day": "int64", "_line": "int64", "_path": "string"}})
    assert named.split_of("x") == plain.split_of("x")
    assert named.plan.split_identity.key == plain.plan.split_identity.key


def test_a_folder_can_name_the_split_or_be_its_key(mill):
    for name, first in (("train", 0), ("test", 50)):
        write_rows(mill, f"part={name}/p", "parquet", [{"x": x} for x in range(first, first + 50)])
    spec = {"source": {"format": "parquet", "path": "*/p"}, "features": {"x": "int64"}}
    by_column = convert(mill, spec | {"splits": {"column": "part", "names": ["train", "test"]}}).split_of("x")
    assert by_column == {x: "train" if x < 50 else "test" for x in range(100)}
    by_key = convert(mill, spec | {"splits": {"key": "part", "fractions": {"train": 0.5, "test": 0.5}}}).split_of("x")
    assert len({by_key[x] for x in range(50)}) == 1


def test_a_join_has_virtual_columns_only_with_a_prefix(mill):
    write_rows(mill, "a.csv", "csv", [{"x": 1}])
    write_rows(mill, "b.csv", "csv", [{"x": 2, "y": 0}, {"x": 1, "y": 0}])
    join = {"source": {"format": "csv", "path": "b.csv"}, "key": "x"}
    steps, features = [{"join": join}, {"join": join | {"prefix": "b"}}], {"_line": "int64", "b_line": "int64"}
    made = convert(mill, {"source": {"format": "csv", "path": "a.csv"}, "steps": steps, "features": features})
    assert made.records == [{"_line": [2], "b_line": [3]}]


def test_a_glob_that_changes_the_path_column_rebuilds(mill):
    write_rows(mill, "d/a.csv", "csv", [{"x": 1}])
    for pattern, path in (("d/*.csv", b"a.csv"), ("*/a.csv", b"d/a.csv")):
        built = mill.build({"source": {"format": "csv", "path": pattern}, "features": {"_path": "string"}}, "out")
        assert built.column("_path") == [[path]]


def test_a_prefix_keeps_the_folders_of_a_join_apart(mill):
    for value in "ab":
        write_rows(mill, f"k={value}/p", "csv", [{"x": 1}])
    join = {"source": {"format": "csv", "path": "k=b/p"}, "key": "x"}
    spec = {"source": {"format": "csv", "path": "k=a/p"}, "features": {"k": "string"}}
    with pytest.raises(SpecError, match="both sides have a column 'k'; set `prefix`"):
        convert(mill, spec | {"steps": [{"join": join}]})
    assert convert(mill, spec | {"steps": [{"join": join | {"prefix": "b_"}}]}).values("k") == ["a"]


def test_virtual_columns_exist_only_if_the_spec_names_them(mill):
    path = write_rows(mill, "k=1/p", "csv", [{"x": 1}])
    assert read_source(path, format="csv").rows == [{"x": "1"}]
    with pytest.raises(SpecError, match="unknown column 'j'"):
        convert(mill, {"source": {"format": "csv", "path": "*/p"}, "features": {"j": "int64"}})


def test_a_file_outside_the_folders_stops_the_build(mill):
    for folder in ("k=1", "other"):
        write_rows(mill, f"{folder}/p", "csv", [{"x": 1}])
    with pytest.raises(InputError, match="other/p: the column 'k' comes from folders named k=VALUE"):
        convert(mill, {"source": {"format": "csv", "path": "*/p"}, "features": {"k": "int64"}})


def test_lines_are_right_wherever_a_file_is_cut(mill, tiny_pieces):
    path = mill.write("a.txt", "".join(f"{line}\n" if line % 7 else "\n" for line in range(1, 900)))
    read = read_source(path, ["text", "_line", "_path"], whole=True, format="lines")
    assert read["_line"] == [int(text) for text in read["text"]]
    assert set(read["_path"]) == {"a.txt"}


@FORMATS
@pytest.mark.parametrize("own_first", [True, False])
def test_a_column_that_some_files_have_and_others_leave_to_their_folders_is_refused(mill, kind, own_first):
    for x, own in enumerate([own_first] * 17 + [not own_first]):
        write_rows(mill, f"year={2000 + x}/p", kind, [{"x": x, "year": 1900 + x} if own else {"x": x}])
    spec = {"source": {"format": kind, "path": "*/p"}, "features": {"x": "int64", "year": "int64"}}
    with pytest.raises(InputError, match=r"year=2017/p.*'year' is a column of some files") as stop:
        convert(mill, spec)
    step = yaml.safe_load(str(stop.value).split("`")[-2])
    assert convert(mill, spec | {"steps": [step]}).values("year") == list(range(2000, 2018))
