"""Specs, inputs and outputs on gs:// and s3://, against emulators."""

import pytest

from recordmill.loaders import open_dataset
from recordmill.pipeline import build
from recordmill.schemas import RecordmillError, SpecError
from recordmill.transforms.dataset import history, versions
from recordmill.transforms.storage import storage, stores
from support import emulators
from support.emulators import outcome, write_workload

gcs, s3 = emulators.gcs, emulators.s3


@pytest.fixture(params=["gcs", "s3"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["gcs", "s3", "tmp_path"])
def anywhere(request):
    return str(request.getfixturevalue(request.param))


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    return build(write_workload(folder), folder / "out", workers=1)


def test_a_build_in_a_bucket_gives_the_local_bytes_and_can_be_read(bucket, local):
    spec, output = write_workload(bucket), f"{bucket}/out"
    first = build(spec, output, workers=2)
    assert outcome(first.path) == outcome(local.path)
    assert storage.names_in(output) == [first.version, "CURRENT"]
    assert not storage.exists(f"{first.path}/_work")
    frames = [open_dataset(folder).to_pandas("train") for folder in (output, local.path)]
    assert frames[0]["user"].tolist() == frames[1]["user"].tolist() != []

    assert build(spec, output + "/").status == "unchanged"
    storage.write_bytes(f"{bucket}/kinds.txt", b"c\nb\na\n")
    second = build(spec, output, workers=1)
    assert history.roll_back(output).restored == first.version == versions.current_version(output)
    storage.write_bytes(f"{second.path}/notes.txt", b"mine")
    assert [each.version.name for each in history.prune(output, 0) if each.removed] == [second.version]
    assert [file.path for file in storage.walk(second.path)] == [f"{second.path}/notes.txt"]
    assert outcome(first.path) == outcome(local.path)


def test_names_and_globs_mean_the_same_everywhere(anywhere):
    for name in ("a[1].csv", "a1.csv", "b #?%20.csv", ".hidden.csv", "in/c.csv", "in/.git/d.csv", "in-old/e.csv"):
        storage.write_bytes(f"{anywhere}/{name}", name.encode())

    def matches(pattern):
        return [file.path[len(anywhere) + 1 :] for file in storage.match(anywhere, pattern)]

    assert matches("a[1].csv") == ["a[1].csv"]
    assert matches("*.csv") == ["a1.csv", "a[1].csv", "b #?%20.csv"]
    assert matches("in/**/*.csv") == ["in/c.csv"]
    assert matches(".*.csv") == [".hidden.csv"]
    assert matches("in") == matches("nowhere/*") == []
    assert storage.read_bytes(f"{anywhere}/b #?%20.csv") == b"b #?%20.csv"
    storage.remove(f"{anywhere}/a[1].csv")
    storage.remove(f"{anywhere}/in")
    assert matches("**/*.csv") == ["a1.csv", "b #?%20.csv", "in-old/e.csv"]


def test_a_file_has_one_stamp_however_it_is_found_and_another_once_rewritten(anywhere, monkeypatch):
    monkeypatch.setattr(storage, "_WORTH_A_LISTING", 2)
    path, absent = f"{anywhere}/f.csv", f"{anywhere}/g.csv"
    storage.write_bytes(path, b"1")
    found = storage.info(path)
    assert storage.match(anywhere, "*.csv") == storage.walk(anywhere) == [found]
    assert storage.infos([path, absent]) == {path: found, absent: None}
    storage.write_bytes(path, b"2")
    assert storage.info(path) != found


def test_a_write_that_breaks_off_leaves_nothing(anywhere):
    with pytest.raises(ZeroDivisionError), storage.open_write(f"{anywhere}/half") as file:
        file.write(b"x" * 1000)
        raise ZeroDivisionError
    assert storage.walk(anywhere) == []


@pytest.mark.parametrize("first", [None, b"old "])
def test_an_update_on_s3_starts_again_if_another_came_between(s3, first):
    path, seen = f"{s3}/file", []
    if first:
        storage.write_bytes(path, first)

    def change(content):
        seen.append(content)
        if len(seen) == 1:
            storage.write_bytes(path, b"theirs ")
        return (content or b"") + b"mine"

    storage.update(path, change)
    assert (seen, storage.read_bytes(path)) == ([first, b"theirs "], b"theirs mine")


def test_an_update_on_gcs_asks_for_the_generation_that_it_read(gcs, monkeypatch):
    """The emulator does not enforce the condition, so this checks the request."""
    store, asked = stores.filesystem(gcs), []
    call = store._call

    async def recording(method, *args, **kwargs):
        asked.extend([kwargs.get("ifGenerationMatch")] if method == "POST" else [])
        return await call(method, *args, **kwargs)

    monkeypatch.setattr(store, "_call", recording)
    storage.update(f"{gcs}/file", lambda _: b"1")
    generation = stores.details(f"{gcs}/file")["generation"]
    storage.update(f"{gcs}/file", lambda _: b"2")
    assert [str(each) for each in asked] == ["0", str(generation)]


def test_a_missing_bucket_is_one_message_before_any_work(bucket, tmp_path):
    output = bucket.replace("bucket", "no-such-bucket")
    with pytest.raises(RecordmillError, match=f"cannot write to the output folder {output}: No such"):
        build(write_workload(tmp_path), output)


def test_an_unknown_scheme_is_refused(tmp_path):
    with pytest.raises(SpecError, match="use a local path, gs:// or s3://"):
        build(write_workload(tmp_path), "gsx://bucket/out")
