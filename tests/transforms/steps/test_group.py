"""The `group` step, against plain Python."""

from collections import defaultdict

import pytest

from recordmill.schemas import SpecError
from support.specs import INTS, STRINGS, csv_source
from support.steps import events, run


def test_order_is_by_the_number_and_in_full_precision(mill):
    content, floats = "u,t,i\n1,1700000050,b\n1,1700000001,a\n", {"type": "float32", "shape": [-1]}
    outcome = run(mill, [{"group": {"by": "u", "order_by": "t"}}], {"t": floats, "i": STRINGS}, content)
    assert outcome.column("i") == [[b"a", b"b"]]
    with pytest.raises(SpecError, match="still text here"):
        run(mill, [{"derive": {"z": "trim(t)"}}, {"group": {"by": "u", "order_by": "z"}}], {"z": INTS}, content)


@pytest.mark.parametrize(
    ("keep", "part"), [({}, slice(None)), ({"first": 3}, slice(3)), ({"last": 3}, slice(-3, None))]
)
def test_group_orders_with_ties_in_source_order(mill, tiny_pieces, hashes, keep, part):
    rows, content = events()
    groups = defaultdict(list)
    for user, _, item in sorted(rows, key=lambda row: row[1]):
        groups[user].append(item)
    steps = [{"group": {"by": "user", "order_by": "time", **keep}}]
    outcome = run(mill, steps, {"user": "string", "item": INTS}, content, {"types": {"time": "int64"}})
    expected = sorted(((user, items[part]) for user, items in groups.items()), key=lambda group: min(group[1]))
    assert list(zip(outcome.values("user"), outcome.column("item"), strict=True)) == expected


def test_group_refuses_undeclared_order_and_rejects_an_oversized_group_by_key(mill):
    rows, content = events()
    with pytest.raises(SpecError, match="'time' is text of undeclared type"):
        run(mill, [{"group": {"by": "user", "order_by": "time"}}], {"item": INTS}, content)
    outcome = run(mill, [{"group": {"by": "user"}}], {"item": INTS}, content, limits={"max_group_size": "3KiB"})
    assert outcome.reasons == [(item + 2, "group_too_large") for user, _, item in rows if user == "u1"]
    assert "user = 'u1'" in outcome.rejects[0]["message"]
    assert sum(map(len, outcome.column("item"))) == 400 - len(outcome.rejects)


def test_a_group_with_a_date_that_python_cannot_hold_is_rejected_whole(mill):
    steps = [{"derive": {"t": "'infinity'::TIMESTAMP"}}, {"group": {"by": "n"}}, {"require": "len(t) > 1"}]
    assert [reject["row"]["n"] for reject in run(mill, steps, {"n": "int64"}).rejects] == [1, 2, 3]


@pytest.mark.parametrize("step", [{"group": {"by": "user"}}, {"window": {"by": "user", "size": 2}}])
@pytest.mark.parametrize("types", [{}, {"user": "int64"}])
def test_rows_without_a_key_form_no_group(mill, step, types):
    source = csv_source(mill, "user,n", [(7, 1), ("", 2), ("", 3), (7, 4)], types=types)
    built = mill.build({"source": source, "steps": [step], "features": {"n": INTS}, "checks": {"max_rejected": 2}})
    assert built.column("n") == [[1, 4]]
    assert [(each["line"], each["reason"]) for each in built.rejects] == [(3, "missing_value"), (4, "missing_value")]
