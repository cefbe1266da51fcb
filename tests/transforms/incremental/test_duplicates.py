"""`dedupe`, `near_dedupe` and `pack` in incremental builds, against forced builds and builds without partitions."""

import itertools
import json
import random
import shutil
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from recordmill.pipeline import build
from recordmill.pipeline.runners import local
from recordmill.schemas import RecordmillError, SpecError
from recordmill.transforms.dataset import history
from recordmill.transforms.dataset.checkpoints import read_index
from recordmill.transforms.engine.in_process import run_in_process
from recordmill.transforms.incremental import conversion, partitions, repeated_keys, states
from recordmill.transforms.rows.batch import POSITION
from recordmill.transforms.shuffle import runs
from recordmill.transforms.steps.corpus.candidates import FindCandidates
from recordmill.transforms.steps.corpus.duplicates import FindDuplicates
from recordmill.transforms.storage import storage
from support import days as support
from support import emulators
from support.builds import Built
from support.days import fail_a_build
from support.direct import convert
from support.random_specs import random_case

days, s3 = support.days, emulators.s3

SOURCE = {"format": "jsonl", "path": "days/**/*.jsonl"}
BASE = {
    "source": SOURCE,
    "vocabularies": {},
    "features": {"n": "int64"},
    "checks": {"max_rejected": "100%", "min_records": 0, "allow_split_change": True, "max_shrink": "100%"},
}
SPLITS = {"splits": {"fractions": {"train": 0.7, "test": 0.3}, "key": "n"}}
BY_FOLDER = {"output": {"incremental": "folder"}}
NEAR = {"near_dedupe": {"from": "text", "ngram": 2, "similarity": 0.7}}
TOKENIZE = {"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}}
IDS = {"ids": {"type": "int64", "shape": [-1]}}
ONE_STEP = {
    "first": {"steps": [{"dedupe": "user"}]},
    "held out": {"steps": [{"dedupe": ["user", "tags"]}], **SPLITS, **BY_FOLDER},
    "within splits": {"steps": [{"dedupe": ["user", "_split"]}], **SPLITS},
    "latest": {"steps": [{"dedupe": {"by": "user", "keep": "last", "order_by": ["time", "user"]}}], **BY_FOLDER},
    "near": {"steps": [NEAR], **SPLITS, **BY_FOLDER},
    "window": {"steps": [NEAR], "source": SOURCE | {"last": {"files": 3}}},
}
COMBINED = {
    "fitted": {
        "vocabularies": {"words": {"tokenizer": "whitespace", "min_count": 2, "stable": False}},
        "steps": [{"dedupe": "text"}, NEAR, TOKENIZE, {"scale": {"from": "n", "to": "x", "how": "z_score"}}],
        "features": {"n": "int64", "x": "float32", **IDS},
        "splits": {"fractions": {"train": 0.7, "test": 0.3}},
        "checks": BASE["checks"] | {"max_unknown_rise": "100%"},
    },
    "exploded": {
        "steps": [{"explode": "tags"}, {"dedupe": ["user", "tags"]}, NEAR],
        "features": {"n": "int64", "tags": "string"},
        **SPLITS,
        **BY_FOLDER,
    },
    "vocabulary on both sides": {
        "vocabularies": {"words": {"tokenizer": "whitespace", "stable": False}},
        "steps": [{"tokenize": TOKENIZE["tokenize"] | {"from": "user", "to": "name"}}, {"dedupe": "user"}, TOKENIZE],
        "features": {"n": "int64", "name": IDS["ids"], **IDS},
    },
}


@pytest.fixture
def quick(days, monkeypatch):
    """The `days` fixture, with builds that run on the in-process engine."""
    monkeypatch.setattr(local, "_run_pipeline", lambda program, *_: run_in_process(program))
    return days


def write_rows(days, name, rows):
    days.write(f"days/{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def page(topic, revision=0):
    """Return a text that resembles the next revision or two, and no later one."""
    return " ".join(f"w{topic}x{word}" for word in range(3 * revision, 3 * revision + 40))


def random_rows(rng, numbers):
    return [
        {
            "n": next(numbers),
            "user": rng.choice([None, "", *(f"user {each}" for each in range(30))]) if row else "user 0",
            "time": rng.choice([None, *"abcdef"]) if row else "c",
            "tags": rng.choices("pq", k=rng.randint(1, 2)),
            "text": page(rng.randrange(9), rng.randrange(7)),
        }
        for row in range(rng.choice([1, 6, 15]))
    ]


def dropped_rows(folder):
    lines = [json.loads(line) for path in sorted(folder.glob("dropped/*")) for line in path.read_text().splitlines()]
    return sorted(lines, key=lambda line: json.dumps(line))


def files_by_name(built):
    return {path.name: path.read_bytes() for path in built.folder.glob("dropped/*")}


def results(built):
    """Return what an incremental build must share with an ordinary one."""
    records = {split: sorted(built.records(split), key=repr) for split in built.manifest["splits"]}
    vocabularies = {name: built.tokens(name) for name in built.manifest["vocabularies"]}
    rejects = sorted(built.rejects, key=json.dumps)
    return records, vocabularies, rejects, dropped_rows(built.folder), built.manifest["steps"]


def check(days, spec):
    """Build, and compare with a forced build and with an ordinary one. Return the manifest."""
    days.define(**spec)
    manifest = days.build_and_compare()
    assert files_by_name(days.built) == files_by_name(Built(days.folder / "twin"))
    days.define(**spec | {"output": {}})
    shutil.rmtree(days.folder / "whole", ignore_errors=True)
    build(days.spec, days.folder / "whole", workers=1)
    days.define(**spec)
    assert results(days.built) == results(Built(days.folder / "whole"))
    return manifest


def kept_by_partition(built):
    kept = {part["name"]: [] for part in built.manifest["parts"]}
    for split, info in built.manifest["splits"].items():
        records = iter(built.column("n", split))
        for shard in filter(lambda shard: shard["records"], info["shards"]):
            kept[shard["part"]] += itertools.islice(records, shard["records"])
    return kept


@pytest.mark.parametrize("name", [*ONE_STEP, *COMBINED])
def test_random_histories(quick, name):
    days, spec = quick, BASE | (ONE_STEP | COMBINED)[name]
    rng, numbers = random.Random(name), itertools.count()

    def add():
        # The files of the folder `m` sort on both sides of those of `m/m`, so partitions interleave.
        folder = rng.choice(["a", "m", "m", "m/m", "z"])
        write_rows(days, f"{folder}/{rng.choice('bx')}{rng.randrange(10**6)}", random_rows(rng, numbers))

    for _ in range(4):
        add()
    days.define(**spec)
    days.build()
    for event in rng.sample(["add", "edit", "remove", "kill"], 4):
        version = days.built.folder
        before, path = kept_by_partition(days.built), rng.choice(sorted(days.folder.glob("days/**/*.jsonl")))
        if event == "edit":
            write_rows(days, str(path.relative_to(days.folder / "days").with_suffix("")), random_rows(rng, numbers))
        elif event == "remove":
            path.unlink()
        else:
            add()
        if event == "kill":
            fail_a_build(days, rng.randrange(2, 25), killed=True)
        manifest, after = check(days, spec), kept_by_partition(days.built)
        if name in ONE_STEP and event != "kill" and days.built.folder != version:
            for part in manifest.parts:
                assert part.change != "unchanged" or part.reused == (before[part.name] == after[part.name])
            assert not any("converted again" in warning for warning in manifest.warnings)


def test_old_files_are_read_only_for_new_candidates_and_new_drops(days):
    spec = BASE | {"steps": [{"dedupe": {"by": "id", "keep": "last"}}, NEAR]}
    for day in range(3):
        write_rows(days, day, [{"n": day, "id": day, "text": page(day)}, {"n": 9, "id": 9 + day, "text": page(9)}])
    check(days, spec)
    write_rows(days, 3, [{"n": 3, "id": 3, "text": page(1, 1)}, {"n": 9, "id": 20, "text": page(9, 1)}])
    assert days.converted(workers=2) == ["3.jsonl"]
    assert sorted(days.read) == ["1.jsonl", *["3.jsonl"] * 4]
    write_rows(days, 4, [{"n": 4, "id": 2, "text": page(4)}])
    part = days.build().manifest.parts[2]
    assert (part.reused, part.cause) == (False, "steps[0] dedupe now drops other rows")
    assert set(days.read) == {"2.jsonl", "4.jsonl"}


def write_table(days, name, rows):
    sink = pa.BufferOutputStream()
    (pq.write_table if name.endswith("parquet") else csv.write_csv)(pa.Table.from_pylist(rows), sink)
    days.write(f"days/{name}", sink.getvalue().to_pybytes())


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_an_old_row_is_summarized_once(quick, monkeypatch, kind):
    """Each day replaces the day before, and has a near copy of one row of the first file."""
    summarized, summarize = [], FindDuplicates.summarize

    def record(self, batch, observation):
        summarized.extend(batch.column("text").to_pylist())
        return summarize(self, batch, observation)

    def add(name, texts):
        rows = [{"n": n, "text": text} for n, text in enumerate(texts)]
        write_rows(quick, name, rows) if kind == "jsonl" else write_table(quick, f"{name}.{kind}", rows)

    monkeypatch.setattr(FindDuplicates, "summarize", record)
    spec = BASE | {"steps": [NEAR], "source": {"format": kind, "path": f"days/*.{kind}"}}
    add("0", [page(topic) for topic in range(20)])
    check(quick, spec)
    for day, (topic, is_new) in enumerate([(3, True), (7, True), (3, False)], 1):
        for path in quick.folder.glob("days/[1-9].*"):
            path.unlink()
        add(str(day), [page(topic, 1), page(100 + day)])
        summarized.clear()
        assert quick.build().manifest.splits["train"].records == 21
        assert sorted(summarized) == [page(topic)] * is_new + [page(topic, 1)]
        assert (f"0.{kind}" in quick.read) == is_new
        check(quick, spec)


@pytest.mark.parametrize("small", [0, conversion._PENDING_BYTES])
@pytest.mark.parametrize("seed", range(2))
def test_summaries_gathered_over_many_nights(quick, monkeypatch, small, seed):
    monkeypatch.setattr(conversion, "_PENDING_BYTES", small)
    rng, numbers = random.Random(seed), itertools.count()
    spec = BASE | SPLITS | {"steps": [{"explode": "tags"}, NEAR], "source": SOURCE | {"last": {"folders": 4}}}
    for day in range(7):
        for name in "ab":
            texts = [page(rng.randrange(40), rng.randrange(4)) for _ in range(6)]
            rows = [{"n": next(numbers), "tags": ["p"] * rng.choice([1, 1, 1, 2]), "text": text} for text in texts]
            write_rows(quick, f"{day}/{name}", rows)
        check(quick, spec | BY_FOLDER)
        list(history.prune(str(quick.out), keep=1))
    most = max(len(record.states) for record in read_index(str(quick.built.folder)).records)
    assert most == 1 if small else most > 2


def test_a_few_added_summaries_add_no_file_to_a_large_part(quick, monkeypatch):
    monkeypatch.setattr(conversion, "_PENDING_BYTES", 8000)
    texts = [*(page(n // 2) for n in range(3000)), *(page(-day) for day in (1, 2, 3))]
    write_rows(quick, 0, [{"n": n, "text": text} for n, text in enumerate(texts)])
    quick.define(**BASE | {"steps": [NEAR]})
    for day in (1, 2, 3):
        quick.build()
        write_rows(quick, day, [{"n": day, "text": page(-day, 1)}])
    assert quick.build().manifest.splits["train"].records == 1503
    folder = str(quick.built.folder)
    [record] = [each for each in read_index(folder).records if len(each.states) > 1]
    assert len(record.states) == 2
    assert len(states.load_last_state(folder, record.states).partials) == 1


def test_a_damaged_state_among_several_is_made_again(quick, monkeypatch):
    monkeypatch.setattr(conversion, "_PENDING_BYTES", 0)
    spec = BASE | {"steps": [NEAR]}
    write_rows(quick, 0, [{"n": n, "text": text} for n, text in enumerate([page(0), page(0, 1), page(1), page(2)])])
    for day in (1, 2):
        check(quick, spec)
        write_rows(quick, day, [{"n": 10 + day, "text": page(day, 1)}])
    [record] = [each for each in read_index(str(quick.built.folder)).records if len(each.states) == 3]
    path = quick.built.folder / record.states[0].path
    path.write_bytes(path.read_bytes()[::-1])
    assert check(quick, spec).splits["train"].records == 3


def test_a_new_match_converts_nothing(quick):
    spec = BASE | {"steps": [NEAR], "source": SOURCE | {"last": {"files": 3}}}
    for day in range(4):
        write_rows(quick, day, [{"n": day, "text": page(day)}, {"n": 9, "text": page(9)}])
        manifest = check(quick, spec)
    assert [part.reused for part in manifest.parts] == [False, True, False]
    assert [row["match"] for row in dropped_rows(quick.built.folder)] == [{"file": "days/1.jsonl", "line": 2}] * 2


def test_partitions_with_equal_positions_and_many_buckets(quick, monkeypatch):
    monkeypatch.setattr(partitions, "FIRST_JOINED_INDEX", partitions.MAX_PARTITION_FILES + 1)
    monkeypatch.setattr(runs, "RUN_BYTES", 2000)
    monkeypatch.setattr(runs, "BUCKET_BYTES", (2000, 20_000))
    rng = random.Random(0)
    for day in range(3):
        # Hundreds of these share a band, so each is compared only with its neighbours there.
        texts = [f"{page(0)} {page(rng.randrange(100), 0)[: rng.randrange(50, 150)]}" for _ in range(200)]
        write_rows(quick, 9 - day, [{"n": 1000 * day + n, "text": text} for n, text in enumerate(texts)])
        if day:
            manifest = check(quick, BASE | {"steps": [{"dedupe": "text"}, NEAR]})
    assert 10 < manifest.splits["train"].records < 500


@pytest.mark.parametrize(("bits", "compared"), [(repeated_keys._BITS, 2), (8, 102)])
def test_only_signatures_that_share_a_band_are_shuffled(quick, monkeypatch, bits, compared):
    """A bitmap that is too small lets the others through, and changes no result."""
    monkeypatch.setattr(repeated_keys, "_BITS", bits)
    positions, reduce = set(), FindCandidates.reduce

    def record(self, tables):
        tables = list(tables)
        positions.update(position for table in tables for position in table[POSITION].to_pylist())
        return reduce(self, tables)

    monkeypatch.setattr(FindCandidates, "reduce", record)
    for day in range(2):
        write_rows(quick, day, [{"n": n, "text": page(n and 100 * day + n) + " end" * day} for n in range(51)])
    quick.define(**BASE | {"steps": [NEAR]})
    assert quick.build().manifest.splits["train"].records == 101
    assert len(positions) == compared


def test_nights_on_an_object_store(s3, tmp_path):
    spec = BASE | {"name": "n", "source": SOURCE | {"path": f"{s3}/days/*"}, "output": {"incremental": "file"}}
    spec["steps"] = [{"dedupe": "text"}, NEAR]
    for day in range(2):
        rows = [{"n": 10 * day + n, "text": text} for n, text in enumerate([page(day), page(8), page(9, day)])]
        storage.write_bytes(f"{s3}/days/{day}.jsonl", "\n".join(map(json.dumps, rows)).encode())
        result = build(spec, f"{s3}/out", workers=1)
    assert [(part.reused, part.records) for part in result.manifest.parts] == [(True, 3), (False, 1)]
    assert support.exact_outcome(result.path) == support.exact_outcome(build(spec, tmp_path / "out", workers=1).path)


def test_several_sources(quick):
    rng, numbers = random.Random(0), itertools.count()
    for name in ("a/1", "a/2", "b/1", "b/2"):
        write_rows(quick, name, random_rows(rng, numbers) * 2)
    quick.write("erased.jsonl", '{"user": "user 3"}\n')
    join = {"join": {"source": SOURCE | {"path": "erased.jsonl"}, "key": "user", "how": "anti"}}
    sources = {name: SOURCE | {"path": f"days/{name}/*"} for name in "ba"}
    check(quick, BASE | {"source": None, "sources": sources, "steps": [join, {"dedupe": "user"}, NEAR]})


@pytest.mark.parametrize(
    "values",
    [
        pa.array([-500, 500, 1, 2, 1], pa.timestamp("ns")),
        pa.array([Decimal(f"0.1{'0' * 25}{digit}") for digit in (0, 1, 2, 3, 1)]),
        pa.array([Decimal(2**70 + step * 2**64) for step in (0, 1, 2, 3, 1)]),
        pa.array([["a", "b"], ["b", "a"], ["a", None, "b"], [], ["a", "b"]]),
        pa.array([{"a": 1, "b": 2}, {"a": 2, "b": 1}, {"a": 1, "b": None}, {"a": None, "b": 1}, {"a": 2, "b": 1}]),
        pa.array([0.0, 0.5, 1.0, 2.0, -0.0]),
    ],
    ids=lambda values: str(values.type),
)
def test_keys_are_told_apart_by_value(mill, values):
    pq.write_table(pa.table({"n": range(5), "key": values}), mill.folder / "rows.parquet")
    spec = {"source": {"format": "parquet", "path": "rows.parquet"}, "steps": [{"dedupe": "key"}]}
    outcome = convert(mill, spec | {"features": {"n": "int64"}, "output": {"incremental": "file"}})
    assert outcome.values("n") == [0, 1, 2, 3]


def test_no_file_holds_a_key_or_a_text(quick):
    for day in range(2):
        write_rows(quick, day, [{"n": n, "user": f"secret{n + day}", "text": "secret " + page(0, n)} for n in range(3)])
    check(quick, BASE | {"steps": [{"dedupe": {"by": "user", "order_by": ["user", "n"]}}, NEAR]})
    assert quick.built.column("n") == [[0]]
    for path in filter(lambda path: path.is_file(), quick.out.rglob("*")):
        content = path.read_bytes()
        assert b"secret" not in (repr(states._decode(content)).encode() if path.suffix == ".state" else content)


def test_a_wrong_order_is_a_spec_error(quick):
    write_rows(quick, 0, [{"n": 1, "tags": ["a"]}])
    quick.define(**BASE | {"steps": [{"dedupe": {"by": "n", "order_by": "tags"}}]})
    with pytest.raises(SpecError, match=r"steps\[0\].dedupe.order_by: cannot order by 'tags'"):
        quick.build()


@pytest.mark.parametrize("how", ["whole", "concatenate"])
def test_each_partition_is_packed_as_it_would_be_alone(quick, mill, how):
    steps = [{"dedupe": "ids"}, {"pack": {"columns": ["ids"], "length": 8, "how": how, "fill": {"ids": 0}}}]
    if how == "concatenate":
        del steps[1]["pack"]["fill"]
    spec = BASE | {"steps": steps, "features": {"ids": {"type": "int64", "shape": [8]}}}
    rng, expected = random.Random(how), []
    for day in range(3):
        rows = [{"ids": [100 * day + n + 1] * rng.randint(1, 7)} for n in range(20)]
        write_rows(quick, day, rows)
        expected += convert(
            mill, spec | {"name": "alone", "source": SOURCE | {"path": str(quick.folder / f"days/{day}.jsonl")}}
        ).column("ids")
        write_rows(quick, f"{day}b", rows[:5])
        quick.define(**spec)
        assert quick.converted() == [f"{day}.jsonl", f"{day}b.jsonl"]
        assert quick.built.column("ids") == expected


def test_packed_sequences_are_compared_across_partitions(quick):
    steps = [{"pack": {"columns": ["ids"], "length": 2, "how": "concatenate"}}, {"dedupe": "ids"}]
    quick.define(**BASE | {"steps": steps, "features": {"ids": {"type": "int64", "shape": [2]}}})
    for day, ids in enumerate([[1, 2, 3, 4], [5, 6, 1, 2], [3, 4, 7, 8]]):
        write_rows(quick, day, [{"ids": ids}])
        assert quick.converted() == [f"{day}.jsonl"]
    assert quick.built.column("ids") == [[1, 2], [3, 4], [5, 6], [7, 8]]


def test_kept_fits_and_a_stable_vocabulary_leave_old_partitions_alone(quick):
    spec = BASE | COMBINED["fitted"] | {"vocabularies": {"words": {"tokenizer": "whitespace", "stable": True}}}
    del spec["splits"]
    quick.define(**spec, fitted_from="current")
    for day in range(3):
        write_rows(quick, day, [{"n": day, "text": page(day)}, {"n": 7, "text": page(9, day)}])
        assert quick.converted() == [f"{day}.jsonl"]
    assert len(quick.built.records()) == 4
    assert "w9x40" not in quick.built.tokens("words")


def test_packed_partitions_are_shuffled_differently(quick):
    steps = [{"pack": {"columns": ["ids"], "length": 2, "how": "concatenate"}}]
    output = {"incremental": "file", "shuffle": True}
    quick.define(**BASE | {"steps": steps, "features": {"ids": {"type": "int64", "shape": [2]}}, "output": output})
    for day in range(2):
        write_rows(quick, day, [{"ids": [n, n]} for n in range(20)])
    quick.build()
    found = quick.built.column("ids")
    assert sorted(found[:20]) == sorted(found[20:])
    assert found[:20] != found[20:]


def cases_with_duplicates():
    """Yield the random specs that remove duplicates, and have nothing that `incremental` refuses or changes."""
    others = {"group", "window", "rolling", "k_core", "negatives", "resample", "pack", "mask"}
    for seed in range(150):
        case = random_case(seed)
        kinds, splits = {kind for step in case.spec["steps"] for kind in step}, case.spec.get("splits", {})
        if kinds & {"dedupe", "near_dedupe"} and not kinds & others and not {"stratify", "leave_last"} & set(splits):
            yield pytest.param(case, id=str(seed))


@pytest.mark.parametrize("case", list(cases_with_duplicates()))
def test_random_specs_keep_the_rows_of_an_ordinary_build(quick, case):
    for name, content in case.files.items():
        quick.write(name, content)
    outcomes = []
    for output in ({}, {"incremental": "file"}):
        quick.spec.write_text(json.dumps(case.spec | {"output": output}))
        try:
            outcomes.append(
                results(Built(Path(build(quick.spec, quick.folder / str(len(output)), workers=1).path).parent))
            )
        except RecordmillError as error:
            outcomes.append(type(error))
    assert outcomes[0] == outcomes[1]
