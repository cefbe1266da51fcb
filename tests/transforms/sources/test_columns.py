"""How the names in a spec resolve to a source's columns."""

import pytest

from recordmill.schemas import SpecError
from support.direct import convert
from support.specs import csv_source


def test_a_column_that_is_named_like_a_range_is_reached_through_sql(mill):
    source = csv_source(mill, "a1..a2,b", [(1, 2)])
    with pytest.raises(SpecError, match=r"a1..a2 is read as a range.*`derive"):
        convert(mill, {"source": source, "features": {"a1..a2": "int64"}})
    spec = {"source": source, "steps": [{"derive": {"a": '"a1..a2"'}}], "features": {"a": "int64"}}
    assert convert(mill, spec).values("a") == [1]
