"""Whole builds on the local runner: shards, determinism, row counts and the command line."""

import gzip
import json
import os
import pty
import random
import subprocess
import sys
from collections import Counter, defaultdict

import google_crc32c
import pytest

from recordmill.pipeline import build
from recordmill.schemas import CheckError, InputError, RecordmillError
from support.builds import Built, raw_records, read_rejects

NUMBERS = {"source": {"format": "csv", "path": "*.csv"}, "features": {"n": "int64", "text": "string"}}


def write_numbers(mill, count, name="in.csv", start=0):
    rng = random.Random(start)
    rows = [(n, " ".join(f"w{rng.randrange(30)}" for _ in range(n % 7))) for n in range(start, start + count)]
    mill.write(name, "n,text\n" + "".join(f'{n},"{text}\n"\n' for n, text in rows))
    return rows


def numbers(built, split="train"):
    return [values[0] for values in built.column("n", split)]


def per_shard(built, key="records", split="train"):
    return [shard[key] for shard in built.manifest["splits"][split]["shards"]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_bytes_depend_on_neither_workers_nor_cuts(mill, request, shuffle):
    rows = write_numbers(mill, 300, "a.csv") + write_numbers(mill, 20, "b.csv", 300)
    spec = {
        **NUMBERS,
        "vocabularies": {"words": {"tokenizer": "whitespace", "size": 20}},
        "steps": [{"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}}],
        "feature_lists": {"ids": "int64"},
        "splits": {"fractions": {"train": 0.7, "test": 0.3}},
        "output": {"shuffle": shuffle, "shard_size": "4KiB", "compression": "gzip" if shuffle else "none"},
    }
    whole = mill.build(spec)
    request.getfixturevalue("tiny_pieces")
    for workers in (1, 2, 3):
        assert mill.build(spec, workers=workers).content() == whole.content()
    train = numbers(whole)
    assert sorted(train + numbers(whole, "test")) == list(range(320))
    assert (train == sorted(train)) != shuffle
    counts = Counter(word for n in train for word in rows[n][1].split())
    assert whole.tokens("words") == ["<pad>", "<unk>", *sorted(counts, key=lambda word: (-counts[word], word))[:20]]
    sizes = [len(gzip.decompress(path.read_bytes())) if shuffle else path.stat().st_size for path in whole.shards()]
    assert len(sizes) > 4
    assert 3200 < min(sizes[:-1]) <= max(sizes) <= 4096


def test_the_random_order_is_global_and_follows_the_seed(mill):
    write_numbers(mill, 1000)
    first, second = (numbers(mill.build({**NUMBERS, "seed": seed, "output": {"shuffle": True}})) for seed in (0, 1))
    assert first != second
    assert 400 < sum(first[:100]) / 100 < 600


def test_join_dedupe_and_group_through_the_shuffle(mill, request, monkeypatch):
    rng = random.Random(2)
    rows = [(int(rng.paretovariate(0.5)) % 30, rng.randrange(40), rng.randrange(9)) for _ in range(500)]
    titles = [(movie % 35, f"title {movie}") for movie in range(45)]
    mill.write("events.csv", "user,movie,time\n" + "".join(f"{u},{m},{t}\n" for u, m, t in rows) + "bad\n")
    mill.write("movies.txt", "".join(f"{movie}::{title}\n" for movie, title in titles))
    movies = {"format": "csv", "path": "movies.txt", "delimiter": "::", "columns": ["movie", "title"]}
    spec = {
        "source": {"format": "csv", "path": "events.csv", "types": {"time": "int64"}},
        "vocabularies": {"titles": {"order": "frequency"}},
        "steps": [
            {"dedupe": ["user", "movie"]},
            {"join": {"source": movies, "key": "movie", "how": "inner"}},
            {"lookup": {"from": "title", "to": "title", "vocabulary": "titles"}},
            {"group": {"by": "user", "order_by": "time"}},
        ],
        "features": {"user": "int64", "title": {"type": "int64", "shape": [-1]}},
        "checks": {"max_rejected": 1},
    }
    broadcast = mill.build(spec)
    request.getfixturevalue("tiny_pieces")
    monkeypatch.setattr("recordmill.transforms.steps.join.BROADCAST_BYTES", 0)
    shuffled = mill.build(spec, workers=2)
    assert shuffled.content() == broadcast.content()
    assert shuffled.manifest["steps"] == broadcast.manifest["steps"]
    firsts, histories = {}, defaultdict(list)
    for user, movie, time in rows:
        firsts.setdefault((user, movie), time)
    for (user, movie), time in firsts.items():
        for title in (title for key, title in titles if key == movie):
            histories[user].append((time, title))
    tokens = shuffled.tokens("titles")
    assert [(r["user"][0], [tokens[index] for index in r["title"]]) for r in shuffled.records()] == [
        (user, [title for _, title in sorted(history, key=lambda event: event[0])])
        for user, history in histories.items()
    ]
    unmatched = sum(movie >= 35 for _, movie in firsts)
    assert shuffled.manifest["rows"] == {"read": 501, "rejected": 1, "filtered": 500 - len(firsts) + unmatched}
    assert [stage["unmatched"] for stage in shuffled.manifest["steps"] if stage["name"].endswith("join")] == [unmatched]


def test_one_huge_group_does_not_sink_the_build(mill, tiny_pieces):
    mill.write("in.csv", "user,n\n" + "".join(f"{n if n % 50 == 0 else 1},{n}\n" for n in range(400)))
    spec = {
        "source": {"format": "csv", "path": "in.csv"},
        "steps": [{"group": {"by": "user"}}],
        "features": {"n": {"type": "int64", "shape": [-1]}},
        "limits": {"max_group_size": "2KiB"},
        "checks": {"max_rejected": "100%"},
    }
    built = mill.build(spec, workers=2)
    assert numbers(built) == list(range(0, 400, 50))
    assert [reject["line"] for reject in built.rejects] == [n + 2 for n in range(400) if n % 50]


def test_an_inner_join_without_any_match_is_an_error(mill):
    write_numbers(mill, 3)
    mill.write("other.tsv", "n\tx\n007\t1\n")
    steps = [{"join": {"source": {"format": "tsv", "path": "other.tsv"}, "key": "n", "how": "inner"}}]
    with pytest.raises(InputError, match="none of the 3 rows has a match"):
        mill.build({**NUMBERS, "features": {"n": "string"}, "steps": steps})


def test_a_number_of_shards_with_names_checksums_and_indexes(mill):
    write_numbers(mill, 10)
    built = mill.build({**NUMBERS, "output": {"shards": 4, "index": True}})
    assert per_shard(built, "path") == [f"test-train.tfrecord-0000{index}-of-00004" for index in range(4)]
    assert (sorted(per_shard(built)), numbers(built)) == ([2, 2, 3, 3], list(range(10)))
    for path, shard in zip(built.shards(), built.manifest["splits"]["train"]["shards"], strict=True):
        content = path.read_bytes()
        assert (shard["bytes"], int(shard["crc32c"], 16)) == (len(content), google_crc32c.value(content))
        places = [map(int, line.split()) for line in (built.folder / shard["index"]).read_text().splitlines()]
        assert [content[offset + 12 : offset + size - 4] for offset, size in places] == raw_records([path])


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_shard_per_file(mill, shuffle):
    for index, count in enumerate([30, 0, 20]):
        write_numbers(mill, count, f"{index}.csv", 100 * index)
    built = mill.build({**NUMBERS, "output": {"shards": "per_file", "shuffle": shuffle}})
    assert (per_shard(built), per_shard(built, "input")) == ([30, 0, 20], ["0.csv", "1.csv", "2.csv"])
    assert sorted(numbers(built)[:30]) == list(range(30))
    assert (numbers(built) == sorted(numbers(built))) != shuffle


def test_records_larger_than_a_shard_leave_none_empty(mill):
    mill.write("in.csv", "n,text\n" + "".join(f"{n},{'x' * (3000 if n % 3 else 5)}\n" for n in range(12)))
    built = mill.build({**NUMBERS, "output": {"shard_size": 1000}})
    assert numbers(built) == list(range(12))
    assert 1 <= min(per_shard(built)) <= max(per_shard(built)) <= 2


def test_limit_counts_source_rows_across_files(mill):
    mill.write("a.csv", "n,text\n0,a\nbad\n")
    mill.write("b.csv", "n,text\n2,a\n3,b\nbad\n")
    built = mill.build({**NUMBERS, "checks": {"max_rejected": 1}}, limit=3)
    assert (numbers(built), built.manifest["rows"]) == ([0, 2], {"read": 3, "rejected": 1, "filtered": 0})


def test_statistics_files(mill):
    from google.protobuf import text_format
    from tensorflow_metadata.proto.v0 import schema_pb2, statistics_pb2

    mill.write("in.csv", "x,tags\n1,a|b\n,a\nnan,\ninf,c\n4,a\n")
    spec = {
        "source": {"format": "csv", "path": "in.csv", "lists": {"tags": "|"}},
        "features": {"x": {"type": "float32", "optional": True, "finite": False}},
        "feature_lists": {"tags": "string"},
    }
    built = mill.build(spec)
    text = (built.folder / "statistics.json").read_text()
    features = json.loads(text, parse_constant=pytest.fail)["splits"]["train"]["features"]
    keys = ("count", "missing", "min", "max", "mean", "deviation", "nan", "positive_infinity")
    assert [features["x"][key] for key in keys] == [4, 1, 1, 4, 2.5, 1.5, 1, 1]
    assert (features["tags"]["commonest"][0], features["tags"]["lengths"]["max"]) == ({"value": "a", "count": 3}, 2)
    [dataset] = statistics_pb2.DatasetFeatureStatisticsList.FromString(
        (built.folder / "statistics.pb").read_bytes()
    ).datasets
    assert (dataset.num_examples, dataset.features[0].num_stats.mean, dataset.features[1].string_stats.unique) == (
        5,
        2.5,
        3,
    )
    schema = text_format.Parse((built.folder / "schema.pbtxt").read_text(), schema_pb2.Schema())
    assert (schema.feature[0].type, schema.feature[1].struct_domain.feature[0].name) == (schema_pb2.FLOAT, "tags")


def test_no_rows_publish_nothing(mill):
    mill.write("a.csv", "")
    mill.write("b.csv", "n,text\n")
    with pytest.raises(CheckError, match=r"checks.min_records .*the input has no rows"):
        mill.build(NUMBERS, "out")
    assert not (mill.folder / "out" / "CURRENT").exists()


def test_mostly_bad_input_stops_early(mill, monkeypatch, tiny_pieces):
    monkeypatch.setattr("recordmill.transforms.accounting.tolerance._REJECTS_TO_COLLECT", 10)
    monkeypatch.setattr("recordmill.transforms.sources.formats.text_file._HEAD_BYTES", 64)
    mill.write("in.csv", "n,text\n" + "bad,row\n" * 2000)
    with pytest.raises(CheckError, match="before the build stopped early"):
        mill.build(NUMBERS, "out", workers=2)
    assert 10 < len(read_rejects(next((mill.folder / "out").glob("*/rejected")).parent)) < 500


def test_many_rows_without_a_match_in_a_small_join_are_judged_as_a_fraction_of_all(mill, monkeypatch):
    monkeypatch.setattr("recordmill.transforms.accounting.tolerance._REJECTS_TO_COLLECT", 10)
    mill.write("in.csv", "k\n" + "".join(f"{'ab'[row < 40]}\n" for row in range(100)))
    mill.write("right.csv", "k,v\na,x\n")
    spec = {
        "source": {"format": "csv", "path": "in.csv"},
        "steps": [{"join": {"source": {"format": "csv", "path": "right.csv"}, "key": "k"}}],
        "features": {"v": "string"},
    }
    assert len(mill.build({**spec, "checks": {"max_rejected": "50%"}}).rejects) == 40
    with pytest.raises(CheckError, match="no_match"):
        mill.build(spec, "strict")


def test_an_error_in_one_worker_leaves_nothing_behind(mill, tiny_pieces):
    write_numbers(mill, 300, "a.csv")
    mill.write("b.csv", 'n,text\n1,"open\n')
    with pytest.raises(InputError, match=r"b.csv, line 2: a quote opens"):
        mill.build(NUMBERS, "out", workers=3)
    assert not list(mill.folder.glob("out/**/*.*"))


def test_a_dict_spec_is_relative_to_the_working_folder(mill, monkeypatch):
    write_numbers(mill, 2)
    monkeypatch.chdir(mill.folder)
    result = build({"name": "test", **NUMBERS}, "out")
    assert (result.path, result.manifest.records) == (str(Built(mill.folder / "out").folder), 2)
    with pytest.raises(RecordmillError, match="cannot write to the output folder"):
        build({"name": "test", **NUMBERS}, "in.csv/out")


def test_the_command_explains_rejects_and_then_tolerates_them(mill):
    mill.write("in.csv", "n,text\n1,fine\n\x1b[2Jx,bad\n")
    spec = mill.spec({**NUMBERS, "output": {"shards": 4}})
    failed = mill.run("build", spec, "--output", "my data")
    assert (failed.returncode, failed.stdout) == (3, "")
    assert "in.csv, line 3: n: '\\x1b[2Jx' is not a number [bad_number]" in failed.stderr
    assert "--set checks.max_rejected=1" in failed.stderr
    assert "\x1b" not in failed.stderr
    [folder] = (mill.folder / "my data").glob("*/rejected")
    assert str(folder) in failed.stderr
    assert [(r["file"], r["line"], r["row"]) for r in read_rejects(folder.parent)] == [("in.csv", 3, "\x1b[2Jx,bad")]
    assert not [*folder.parent.glob("*.tfrecord*"), *folder.parent.glob("manifest.json")]

    done = mill.run("build", spec, "--output", "my data", "--set", "checks.max_rejected=1")
    assert done.returncode == 0
    assert "2 read, 0 filtered, 1 rejected" in done.stdout
    assert "warning: 3 of the 4 shards of train are empty" in done.stderr
    assert all(line.startswith(("warning:", "Converting", "Writing")) for line in done.stderr.splitlines())

    wrong = mill.run("build", spec, "--output", "my data", "--set", "output.shufle=true")
    assert (wrong.returncode, wrong.stderr.count("\n")) == (2, 1)


def test_a_build_imports_no_tensorflow_opens_no_socket_and_shows_a_bar(mill):
    write_numbers(mill, 5)
    mill.spec(NUMBERS)
    script = """
import sys
import recordmill.loaders, recordmill.schemas, recordmill.transforms.text.ids
assert not {"apache_beam", "tensorflow"} & set(sys.modules)
import apache_beam
used = []
sys.addaudithook(lambda event, _: used.append(event) if event.startswith(("socket.", "subprocess.")) else None)
from recordmill.pipeline import build
build("spec.yaml", "out", workers=2, progress=True)
assert "tensorflow" not in sys.modules and not {"socket.connect", "socket.bind", "socket.getaddrinfo"} & set(used), used
"""
    terminal, stream = pty.openpty()
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=mill.folder, stderr=stream, env={**os.environ, "TERM": "xterm"}
    )
    shown = os.read(terminal, 1 << 16).decode(errors="replace")
    assert done.returncode == 0, shown
    assert "━" in shown
