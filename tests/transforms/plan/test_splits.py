"""Rows that belong together share a split, and old rows stay in theirs."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordmill.schemas import CheckError, SpecError
from support.direct import convert
from support.specs import HALVES, csv_source, jsonl_source, lookup, python_step, tokenize

rng = random.Random(0)
ROWS = [(n, f"{rng.choice('uU')}{rng.randrange(40)}", f"t{rng.randrange(30)}", "a|b") for n in range(300)]
LOWER_USER = "return batch.set_column(batch.schema.get_field_index('user'), 'user', pc.utf8_lower(batch['user']))"


def spec_of(mill, steps, features, key=None, rows=ROWS, **vocabularies):
    source = csv_source(mill, "n,user,text,tags", rows, lists={"tags": "|"})
    splits = {**HALVES, **({"key": key} if key else {})}
    return {"source": source, "vocabularies": vocabularies, "steps": steps, "features": features, "splits": splits}


def in_both(outcome, name):
    train, test = ({tuple(record[name]) for record in outcome.splits[split]} for split in ("train", "test"))
    assert train
    assert test
    return train & test


@pytest.mark.parametrize(
    ("steps", "column"),
    [
        ([{"dedupe": "text"}], "text"),
        ([{"dedupe": "text"}, {"explode": "tags"}], "text"),
        ([{"derive": {"user": "lower(user)"}}, {"dedupe": "user"}, {"derive": {"text": "user", "user": "n"}}], "text"),
        ([lookup("user", "id", "lower"), {"dedupe": "id"}], "id"),
        ([lookup("user", "user", "lower"), {"dedupe": "user"}], "user"),
        (["python", {"dedupe": "user"}], "user"),
    ],
)
def test_the_default_key_follows_dedupe(mill, steps, column):
    steps = [python_step(mill, LOWER_USER) if step == "python" else step for step in steps]
    outcome = convert(mill, spec_of(mill, steps, {column: "string"}, lower={"lowercase": True}))
    assert (in_both(outcome, column), outcome.warnings) == (set(), [])


@pytest.mark.parametrize(
    ("steps", "column"),
    [
        ([{"explode": "tags"}, {"dedupe": "text"}], "text"),
        ([{"dedupe": "text"}, {"dedupe": "user"}], "user"),
        ([{"dedupe": "user"}, lookup("user", "id", "lower"), {"dedupe": "id"}], "id"),
        ([tokenize("text", "ids", "words"), {"derive": {"h": "ids[1]"}}, {"dedupe": "h"}], "h"),
    ],
)
def test_a_dedupe_that_the_key_does_not_follow_leaves_each_value_once(mill, steps, column):
    words = {"tokenizer": "words", "tokens": ["<unk>", *(f"t{n}" for n in range(30))]}
    outcome = convert(mill, spec_of(mill, steps, {column: "string"}, lower={"lowercase": True}, words=words))
    assert len(outcome.split_of(column)) == sum(map(len, outcome.splits.values())) > 10


@pytest.mark.parametrize(
    ("steps", "subject"),
    [
        ([{"group": {"by": "text"}}, {"explode": "user"}, {"group": {"by": "user"}}], r"steps.2. group works within"),
        ([{"explode": "tags"}, {"group": {"by": "tags"}}], r"the rows that steps.0. explode makes of one row"),
    ],
)
def test_a_default_key_that_can_leak_is_refused(mill, steps, subject):
    spec = spec_of(mill, [*steps, {"derive": {"one": "1"}}], {"one": "int64"})
    with pytest.raises(SpecError, match=f"{subject}.*`splits.key`"):
        convert(mill, spec)
    spec["splits"]["key"] = "n"
    assert all(convert(mill, spec).splits.values())


@pytest.mark.parametrize(
    "steps",
    [
        [{"dedupe": ["user", "text"]}, {"group": {"by": "user"}}],
        [{"dedupe": "user"}, {"derive": {"copy": "user"}}, {"dedupe": ["text", "copy"]}],
        [{"dedupe": ["user", "text"]}, lookup("user", "id", "users"), {"group": {"by": "id"}}],
    ],
)
def test_a_default_key_that_cannot_leak_is_not(mill, steps):
    assert convert(mill, spec_of(mill, [*steps, {"derive": {"one": "1"}}], {"one": "int64"}, users={})).warnings == []


def test_a_function_that_changes_the_key_is_refused_with_a_line_that_helps(mill):
    steps = [python_step(mill, LOWER_USER)]
    with pytest.raises(CheckError, match=r"changes 'user' after the splits .* `- derive: {user: user}`"):
        mill.build(spec_of(mill, steps, {"user": "string"}, "user"))
    outcome = convert(mill, spec_of(mill, [*steps, {"derive": {"user": "user"}}], {"user": "string"}, "user"))
    assert in_both(outcome, "user") == set()


@pytest.mark.parametrize("vocabulary", [{}, {"order": "frequency"}, {"unknown": "token"}])
@pytest.mark.parametrize(
    ("steps", "key"),
    [
        ([lookup("user", "id", "v")], "id"),
        ([lookup("user", "id", "v"), {"derive": {"copy": "ID"}}], "copy"),
        ([lookup("user", "id", "v"), {"group": {"by": "id"}}, {"explode": "n"}], None),
    ],
)
def test_a_key_of_ids_splits_as_the_values_behind_them(mill, steps, key, vocabulary):
    by_value = convert(mill, spec_of(mill, [], {"n": "int64"}, "user")).split_of("n")
    outcome = convert(mill, spec_of(mill, steps, {"n": "int64"}, key, v=vocabulary))
    assert (outcome.split_of("n"), outcome.warnings) == (by_value, [])


@pytest.mark.parametrize(
    ("steps", "key"),
    [
        ([{"derive": {"users": "[user]"}}, lookup("users", "id", "v"), {"explode": "id"}], "id"),
        ([lookup("user", "user", "v"), {"derive": {"later": "text || 'x'"}}], ["user", "later"]),
    ],
)
def test_ids_whose_values_are_gone_split_as_their_tokens(mill, steps, key):
    few = convert(mill, spec_of(mill, steps, {"n": "int64"}, key, v={})).split_of("n")
    many = convert(mill, spec_of(mill, steps, {"n": "int64"}, key, [*ROWS, (999, "AAA", "t", "a")], v={})).split_of("n")
    assert few.items() <= many.items()
    assert set(few.values()) == {"train", "test"}


def test_ids_that_never_change_are_hashed_as_released(mill):
    users = sorted({row[1] for row in ROWS})
    given = convert(mill, spec_of(mill, [lookup("user", "id", "v")], {"n": "int64"}, "id", v={"tokens": users}))
    numbered = [(n, users.index(user), *rest) for n, user, *rest in ROWS]
    assert given.split_of("n") == convert(mill, spec_of(mill, [], {"n": "int64"}, "user", numbered)).split_of("n")


def test_a_key_computed_from_fresh_ids_is_refused(mill):
    steps = [lookup("user", "id", "v"), {"derive": {"bucket": "id % 7"}}]
    with pytest.raises(SpecError, match=r"depend on ids of the vocabulary v.*`stable: true`"):
        mill.build(spec_of(mill, steps, {"n": "int64"}, "bucket", v={}))
    assert convert(mill, spec_of(mill, steps, {"n": "int64"}, "bucket", v={"stable": True})).warnings == []


VALUES = {
    "float32": [f"{n}.15" for n in range(58)] + ["1234567.89", ""],
    "float64": [f"{n}.15" for n in range(56)] + ["9007199254740993", "1e20", "nan", "NA"],
    "int64": [f"00{n}" for n in range(58)] + ["true", "1e3"],
    "timestamp": [f"2024-01-{1 + n % 28:02}T00:{n:02}" for n in range(60)],
    "string": [f"{n}.50" for n in range(60)],
}


@pytest.mark.parametrize("key", [None, "x", ["x", "derived"], "copy"])
@pytest.mark.parametrize("decimal", [".", ","])
@pytest.mark.parametrize("kind", VALUES)
def test_declaring_a_type_moves_no_row(mill, kind, decimal, key):
    mill.write("in.csv", "n;x\n" + "".join(f"{n};{x.replace('.', decimal)}\n" for n, x in enumerate(VALUES[kind])))

    def splits(types):
        source = {"format": "csv", "path": "in.csv", "delimiter": ";", "decimal": decimal, "types": types}
        spec = {"source": source, "steps": [{"derive": {"derived": "n % 3", "copy": "x"}}], "features": {"n": "int64"}}
        return convert(mill, {**spec, "splits": {**HALVES, "key": key}}).split_of("n")

    plain, declared = splits({}), splits({"x": kind})
    assert len(plain) == len(declared) == 60
    # A key goes by its value, which a type changes if it rounds the text or reads it as a time or as missing.
    changed = {"float32": {58}, "float64": {56, 57, 58}, "timestamp": set(plain)}.get(kind, set()) if key else set()
    assert {n for n in plain if plain[n] != declared[n]} <= changed


@pytest.mark.parametrize("is_feature", [False, True])
@pytest.mark.parametrize("key", [None, "x"])
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_declaring_a_type_moves_no_row_of_a_typed_format(mill, kind, key, is_feature):
    rows = [{"n": n, "x": n + 0.15, "unused": "a"} for n in range(60)]
    pq.write_table(pa.Table.from_pylist(rows), mill.folder / "in.parquet")
    source = jsonl_source(mill, rows) if kind == "jsonl" else {"format": "parquet", "path": "in.parquet"}
    spec = {"features": {"n": "int64", **({"x": "float32"} if is_feature else {})}, "splits": {**HALVES, "key": key}}
    plain, *declared = (
        convert(mill, {**spec, "source": {**source, "types": types}}).split_of("n")
        for types in ({}, {"x": "float32"}, {"x": "string", "unused": "string"})
    )
    assert declared == [plain, plain]


@pytest.mark.parametrize("steps", [[], [{"explode": "x"}]])
def test_declaring_a_type_moves_no_row_of_a_joined_or_exploded_key(mill, steps):
    def splits(types):
        right = csv_source(mill, "n,x", [(n, f"{n}.15") for n in range(60)], "right.csv", lists={"x": "|"})
        join = {"source": {**right, "types": {"n": "int64", **types}}, "key": "n"}
        source = csv_source(mill, "n", [[n] for n in range(60)])
        spec = {"source": source, "steps": [{"join": join}, *steps], "features": {"n": "int64"}}
        return convert(mill, {**spec, "splits": {**HALVES, "key": "x"}}).split_of("n")

    assert splits({"x": "float32"}) == splits({})


def rebuild(mill, before, after, *, release=None):
    """Build two specs into one dataset, and return whether the second is refused for moving rows."""
    old = mill.build(before, "out")
    if release:
        (old.folder / "manifest.json").write_text(json.dumps(old.manifest | {"release": release, "row_sample": None}))
    try:
        mill.build(after, "out", force=True)
    except CheckError as error:
        if "allow_split_change" not in str(error):
            raise
        return True
    return False


@pytest.mark.parametrize(
    ("steps", "is_refused"),
    [
        ([{"derive": {"k": "upper(user)"}}], True),
        ([{"filter": "n > 5"}, {"derive": {"other": "1", "k": "lower(user)"}}], False),
        ([{"derive": {"other": "text", "k": "upper(user)"}}], True),
    ],
)
def test_a_key_that_is_made_otherwise_is_refused(mill, steps, is_refused):
    spec = spec_of(mill, [{"derive": {"k": "lower(user)"}}], {"n": "int64"}, "k")
    assert rebuild(mill, spec, {**spec, "steps": steps}) == is_refused


def test_a_new_used_column_changes_a_split_by_row(mill):
    spec = spec_of(mill, [], {"n": "int64"})
    wider = csv_source(mill, "n,user,text,tags,new", [(*row, 1) for row in ROWS], "wider.csv", lists={"tags": "|"})
    assert rebuild(mill, spec, {**spec, "source": wider, "steps": [{"filter": "new = 1"}]})


@pytest.mark.parametrize(
    ("release", "steps", "key", "types", "is_refused"),
    [
        ("0.1.0", [], None, {"n": "int64"}, False),
        ("0.1.0", [{"dedupe": "n"}], "user", {}, False),
        ("0.1.0", [{"dedupe": "text"}], None, {}, True),
        ("0.1.0", [lookup("user", "id", "v")], "id", {}, True),
        ("0.1.0", [], None, {"n": "float32"}, True),
        ("0.2.0", [{"dedupe": "text"}], None, {}, False),
        ("0.2.0", [{"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}}], None, {}, True),
        ("0.2.0", [{"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}}], "text", {}, False),
    ],
)
def test_a_key_that_an_earlier_release_hashed_otherwise_is_refused(mill, release, steps, key, types, is_refused):
    used = {"v": {}, "words": {"tokenizer": "words"}}
    spec = spec_of(mill, steps, {"n": "int64"}, key, **{v: used[v] for v in used if f"'{v}'" in str(steps)})
    spec["source"]["types"] = types
    assert rebuild(mill, spec, spec, release=release) == is_refused


def test_a_time_cutoff_of_an_earlier_release_is_not_refused(mill):
    source = csv_source(mill, "time", [(f"2025-03-0{day}",) for day in range(1, 9)], types={"time": "timestamp"})
    spec = {
        "source": source,
        "steps": [{"derive": {"part": "if(time < TIMESTAMP '2025-03-05', 'train', 'test')"}}],
        "features": {"time": "int64"},
        "splits": {"column": "part", "names": ["train", "test"]},
    }
    assert not rebuild(mill, spec, spec, release="0.2.0")


SPELLINGS = {
    "timestamp": [text for n in range(60) for text in (f"2024-01-01T10:{n:02}Z", f"2024-01-01T11:{n:02}+01:00")],
    "float32": [text for n in range(60) for text in (f"{n}.1", f"{n}.1000000001")],
}


def spelled_spec(mill, kind, steps, key):
    source = csv_source(mill, "x", [[text] for text in SPELLINGS[kind]], types={"x": kind})
    features = {"x": "int64" if kind == "timestamp" else kind}
    return {"source": source, "steps": steps, "features": features, "splits": {**HALVES, "key": key}}


@pytest.mark.parametrize("key", [None, "x"])
@pytest.mark.parametrize("step", [{"dedupe": "x"}, {"group": {"by": "x"}}])
@pytest.mark.parametrize("kind", SPELLINGS)
def test_two_spellings_of_a_compared_key_meet(mill, kind, step, key):
    outcome = convert(mill, spelled_spec(mill, kind, [step], key))
    assert (in_both(outcome, "x"), sum(map(len, outcome.splits.values())), outcome.warnings) == (set(), 60, [])


@pytest.mark.parametrize("kind", SPELLINGS)
def test_two_spellings_of_any_key_share_a_split(mill, kind):
    assert in_both(convert(mill, spelled_spec(mill, kind, [], "x")), "x") == set()


@pytest.mark.parametrize(
    ("steps", "change"),
    [
        ([{"derive": {"k": "user || n"}}], {"features": {"user": "string", "n": "int64"}}),
        ([{"derive": {"k": "user || n"}}], {"types": {"n": "int64"}}),
        ([{"derive": {"k": "n"}}, {"dedupe": "k"}], {"types": {"n": "float32"}}),
    ],
)
def test_a_type_that_can_move_rows_is_refused(mill, steps, change):
    spec = spec_of(mill, steps, {"user": "string"}, "k")
    spec["checks"] = {"allow_schema_change": True}
    source = {**spec["source"], "types": change.get("types", {})}
    assert rebuild(mill, spec, {**spec, "source": source, "features": change.get("features", spec["features"])})


def test_a_function_after_a_lookup_leaves_the_split_to_the_values(mill):
    steps = [lookup("user", "id", "v"), python_step(mill, "return batch")]
    by_id, by_value = (convert(mill, spec_of(mill, steps, {"n": "int64"}, key, v={})) for key in ("id", "user"))
    assert (by_id.split_of("n"), by_id.warnings) == (by_value.split_of("n"), [])
