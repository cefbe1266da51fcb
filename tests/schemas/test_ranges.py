"""Ranges and `each` stand for the names and steps that they spell out."""

import pytest

from recordmill.schemas import SpecError
from recordmill.schemas.loading import parse_spec, spec_data
from recordmill.schemas.ranges import names_of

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


def parsed(text):
    return parse_spec(text.encode(), "spec.yaml", ".")


@pytest.mark.parametrize(
    ("text", "names"),
    [("I9..I11", "I9 I10 I11"), ("f08..f10", "f08 f09 f10"), ("0..2", "0 1 2"), ("v2_x0..v2_x1", "v2_x0 v2_x1")],
)
def test_a_range_stands_for_its_names(text, names):
    assert list(names_of(text)) == names.split()


@pytest.mark.parametrize("text", ["I3..I1", "I1..I1", "I1..C3", "a1_1..a2_2", "f1..f012", "I1..I9999999999"])
def test_a_wrong_range_is_refused_with_its_line(text):
    with pytest.raises(SpecError, match=r"line 14: features.*(range|limit)"):
        parsed(SPEC.replace("I1_z..I3_z", text))


def test_a_spec_is_written_out():
    data = spec_data(parsed(SPEC))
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
        parsed(SPEC.replace(old, new))
