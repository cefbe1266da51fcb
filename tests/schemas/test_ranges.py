"""Expanding ranges and `each` steps."""

import pytest

from recordmill.schemas import SpecError
from recordmill.schemas.parser import parse_spec, spec_data
from recordmill.schemas.ranges import expand_range

SPEC = """name: t
source: {format: tsv, path: a.tsv, columns: [label, I1..I3, C1..C2], types: {I1..I3: float64, I2: int64}}
vocabularies:
  C1..C2: {min_count: 2}
steps:
  - dedupe: C1..C2
  - each:
      column: I1..I3
      steps:
        - derive: {$column_z: "$column + 1"}
        - scale: {from: $column_z, how: z_score}
  - each: {column: [C1, C2], steps: [{lookup: {from: $column, to: $column, vocabulary: $column}}]}
features:
  I1_z..I3_z: float32
  C1..C2: int64
"""


def parse(text):
    return parse_spec(text.encode(), "spec.yaml", ".")


@pytest.mark.parametrize(
    ("text", "names"),
    [("I9..I11", "I9 I10 I11"), ("f08..f10", "f08 f09 f10"), ("0..2", "0 1 2"), ("v2_x0..v2_x1", "v2_x0 v2_x1")],
)
def test_a_range_expands_to_its_names(text, names):
    assert list(expand_range(text)) == names.split()


@pytest.mark.parametrize("text", ["I3..I1", "I1..I1", "I1..C3", "a1_1..a2_2", "f1..f012", "I1..I9999999999"])
def test_a_wrong_range_is_refused_with_its_line(text):
    with pytest.raises(SpecError, match=r"line 14: features.*(range|limit)"):
        parse(SPEC.replace("I1_z..I3_z", text))


def test_ranges_and_each_expand_throughout_a_spec():
    data = spec_data(parse(SPEC))
    assert [column["name"] for column in data["source"]["columns"]] == ["label", "I1", "I2", "I3", "C1", "C2"]
    assert data["source"]["types"] == {"I1": "float64", "I2": "int64", "I3": "float64"}
    assert data["steps"][0] == {"dedupe": ["C1", "C2"]}
    assert data["steps"][3:5] == [{"derive": {"I2_z": "I2 + 1"}}, {"scale": {"from": "I2_z", "how": "z_score"}}]
    assert (len(data["steps"]), list(data["vocabularies"])) == (9, ["C1", "C2"])
    assert list(data["features"]) == ["I1_z", "I2_z", "I3_z", "C1", "C2"]


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("z_score", "zscore", 11),
        ("min_count", "min_cont", 4),
        ("vocabulary: $column", "vocabulary: x$column", 12),
        ("C1..C2: int64", "C1..C2: int65", 15),
        ("      column: I1..I3", "      colum: I1..I3", 8),
    ],
)
def test_errors_keep_their_lines(old, new, line):
    with pytest.raises(SpecError, match=f"spec.yaml, line {line}:"):
        parse(SPEC.replace(old, new))


@pytest.mark.parametrize(
    ("step", "expanded"),
    [
        ("explode: C1..C2", {"explode": ["C1", "C2"]}),
        ("group: {by: C1..C2, order_by: I1..I2}", {"group": {"by": ["C1", "C2"], "order_by": ["I1", "I2"]}}),
        (
            "join: {key: C1..C2, source: {format: parquet, path: b, types: {J1..J2: int64}}}",
            {
                "join": {
                    "source": {"format": "parquet", "path": "b", "types": {"J1": "int64", "J2": "int64"}},
                    "key": {"C1": "C1", "C2": "C2"},
                }
            },
        ),
    ],
)
def test_ranges_expand_in_every_option_that_lists_columns(step, expanded):
    assert spec_data(parse(SPEC.replace("dedupe: C1..C2", step)))["steps"][0] == expanded


def test_a_list_of_splits_holds_no_ranges():
    with pytest.raises(SpecError, match=r"steps\[0\].resample.splits: unknown split 's1..s2'"):
        parse(SPEC.replace("dedupe: C1..C2", "resample: {by: C1, shares: equal, splits: s1..s2}"))
