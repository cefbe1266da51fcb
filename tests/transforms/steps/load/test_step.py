"""The `files` source and the `load` step."""

import io
import json
import os
import threading
import time
import wave

import fsspec
import numpy as np
import pyarrow as pa
import pytest
import soundfile
import tensorflow as tf
from PIL import Image

from recordmill.pipeline import build
from recordmill.pipeline.specs import resolve_spec
from recordmill.schemas.errors import InputError, SpecError
from recordmill.schemas.steps.load import Load
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.kernels.arrays import canonical
from recordmill.transforms.media.audio import to_samples
from recordmill.transforms.media.errors import UnusableFile
from recordmill.transforms.media.fetching import Fetcher
from recordmill.transforms.media.images import to_image
from recordmill.transforms.media.npy import cast_to_form, read_array, to_arrow_row
from recordmill.transforms.plan.graph import ColumnGraph
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.steps.base.context import Context, PlannedStep
from recordmill.transforms.steps.base.running import apply_step
from recordmill.transforms.steps.registry import make_steps, open_files
from recordmill.transforms.storage import storage
from support.builds import Built
from support.direct import convert, first_rejects

LIMIT = 1 << 28
NOISE = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
TONE = 0.5 * np.sin(np.arange(16000) * 2 * np.pi * 440 / 16000)


def saved(image, kind, **options):
    image.save(output := io.BytesIO(), kind, **options)
    return output.getvalue()


def to_jpeg(content, resize, limit):
    options = {"from": "a", "to": "b", "as": "image", "encode": "jpeg", "exif": "apply", "white": "full"}
    return to_image(content, Load.model_validate({**options, "resize": resize}), limit).content


def pixels(jpeg):
    assert jpeg.startswith(b"\xff\xd8")
    return tf.io.decode_jpeg(jpeg, dct_method="INTEGER_ACCURATE").numpy().astype(int)


def sound(samples, rate=16000, kind="WAV", subtype=None):
    soundfile.write(output := io.BytesIO(), samples, rate, subtype, format=kind)
    return output.getvalue()


def npy(array):
    np.save(output := io.BytesIO(), array)
    return output.getvalue()


def load(mill, names, positions=None, **options):
    """The step's batches for a column of names, and the messages of its rejects."""
    steps = [{"load": {"from": "name", "to": "value", **options}}]
    spec = mill.spec({"source": {"format": "csv", "path": "x"}, "steps": steps, "features": {"value": "bytes"}})
    [node] = ColumnGraph(map(open_files, make_steps(resolve_spec(spec)))).nodes
    step, context = PlannedStep.of(node), Context(RowCounter(), dict.fromkeys(node.artifacts))
    positions = np.array(range(len(names)) if positions is None else positions, np.int64)
    batches = list(apply_step(step, Batch({"name": canonical(pa.array(names))}, positions, 0 * positions), context))
    return batches, [reject["message"] for reject in first_rejects(context.counter, ["x"], None)]


def values(batches):
    return [value for batch in batches for value in batch.columns["value"].to_pylist()]


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}, {"keep_rgb": True}])
def test_an_upright_rgb_jpeg_is_untouched(options):
    jpeg = saved(Image.fromarray(NOISE), "JPEG", **options)
    assert to_jpeg(jpeg, None, LIMIT) is jpeg
    assert to_jpeg(jpeg, (40, 56), LIMIT) is jpeg
    assert pixels(jpeg).shape == (40, 56, 3)
    assert pixels(to_jpeg(jpeg, (10, 30), LIMIT)).shape == (10, 30, 3)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "expected"),
    [
        ("L", 90, "JPEG", {}, (90, 90, 90)),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
        ("RGB", (10, 120, 200), "PNG", {}, (10, 120, 200)),
        ("RGB", (10, 120, 200), "PNG", {"transparency": (10, 120, 200)}, (255, 255, 255)),
        ("RGB", (10, 120, 200), "BMP", {}, (10, 120, 200)),
        ("RGB", (10, 120, 200), "GIF", {}, (10, 120, 200)),
        ("RGB", (10, 120, 200), "WEBP", {"lossless": True}, (10, 120, 200)),
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "PNG", {}, (255, 127, 127)),
        ("LA", (0, 128), "PNG", {}, (127, 127, 127)),
        ("P", 0, "PNG", {"transparency": 0}, (255, 255, 255)),
        ("1", 1, "PNG", {}, (255, 255, 255)),
        ("I;16", 100 * 257, "PNG", {}, (100, 100, 100)),
        ("I;16", 100 * 257, "TIFF", {}, (100, 100, 100)),
        ("I;16", 100 * 257, "PPM", {}, (100, 100, 100)),
        ("F", 0.2, "TIFF", {}, (51, 51, 51)),
    ],
)
def test_other_images_become_rgb_jpegs(mode, colour, kind, options, expected):
    found = pixels(to_jpeg(saved(Image.new(mode, (9, 5), colour), kind, **options), None, LIMIT))
    assert found.shape == (5, 9, 3)
    assert np.abs(found - expected).max() <= 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_turned_as_exif_says(kind, orientation):
    upright = np.kron(np.array([[0, 50, 100], [150, 200, 250]], np.uint8), np.ones((8, 8), np.uint8))
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [each.T for each in stored]
    exif = Image.Exif()
    exif[0x0112] = orientation
    jpeg = to_jpeg(saved(Image.fromarray(stored[orientation - 1]).convert("RGB"), kind, exif=exif), None, LIMIT)
    assert np.abs(pixels(jpeg) - upright[..., None]).max() <= 3
    assert Image.open(io.BytesIO(jpeg)).getexif().get(0x0112, 1) == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "options"), [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {})])
def test_a_damaged_image_is_refused_or_decodes_in_tensorflow(kind, options):
    whole, random = saved(Image.fromarray(NOISE), kind, **options), np.random.default_rng(1)
    for size in (0, 1, 30, len(whole) // 2, len(whole) - 40):
        with pytest.raises(UnusableFile):
            to_jpeg(whole[:size], None, LIMIT)
    damaged = [whole[:-1], whole[:-2], whole + b"more"]
    for at in random.integers(0, len(whole), 300):
        damaged.append(whole[:at] + random.choice([b"\xff", random.bytes(1)]).ljust(1, b"\0") + whole[at + 1 :])
    for content in damaged:
        try:
            jpeg = to_jpeg(content, None, 1 << 20)
        except UnusableFile:
            continue
        assert pixels(jpeg).shape[2] == 3


def test_a_small_file_of_a_huge_image_is_refused():
    with pytest.raises(UnusableFile, match=r"has 2000 x 1000 pixels, which take 5\.7.*max_record_size \(1MiB\)"):
        to_jpeg(saved(Image.new("1", (2000, 1000)), "PNG"), None, 1 << 20)


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_wav_channels_are_averaged_and_scaled(width):
    top = 1 << 8 * width - 1
    frames = np.random.default_rng(width).integers(-top, top, (50, 2))
    with wave.open(output := io.BytesIO(), "wb") as file:
        file.setparams((2, width, 8000, 0, "NONE", ""))
        stored = (frames + 128 * (width == 1)).ravel().tolist()
        file.writeframes(b"".join(value.to_bytes(width, "little", signed=width > 1) for value in stored))
    samples, rate = to_samples(output.getvalue(), None, LIMIT)
    assert (samples.dtype, rate) == (np.float32, 8000)
    np.testing.assert_allclose(samples, frames.mean(axis=1) / top, atol=1e-7)


def test_audio_is_resampled():
    samples, rate = to_samples(sound(TONE), 8000, LIMIT)
    assert (len(samples), rate) == (8000, 8000)
    np.testing.assert_allclose(samples[100:-100], TONE[::2][100:-100], atol=1e-3)
    assert len(to_samples(sound([]), 8000, LIMIT)[0]) == 0


@pytest.mark.parametrize("kind", ["WAV", "AIFF", "AU", "FLAC", "OGG", "MP3"])
def test_audio_that_is_cut_short_is_refused(kind):
    whole = sound(np.random.default_rng(0).uniform(-0.5, 0.5, 40000), kind=kind)
    assert len(to_samples(whole, None, LIMIT)[0]) == 40000
    for size in (0, 10, len(whole) // 2, len(whole) * 9 // 10):
        with pytest.raises(UnusableFile):
            to_samples(whole[:size], None, LIMIT)


def test_other_awkward_audio():
    piped = bytearray(sound(TONE))
    piped[4:8] = piped[40:44] = b"\xff" * 4
    assert len(to_samples(bytes(piped), None, LIMIT)[0]) == len(TONE)
    with pytest.raises(UnusableFile, match="not finite"):
        to_samples(sound([0, np.nan], subtype="FLOAT"), None, LIMIT)
    with pytest.raises(UnusableFile, match="max_record_size"):
        to_samples(sound(TONE, rate=1), 48000, LIMIT)


@pytest.mark.parametrize(
    "array",
    [
        np.float64(1.5),
        np.arange(6, dtype=">i2").reshape(2, 3),
        np.asfortranarray(np.arange(24, dtype=np.float16).reshape(2, 3, 4)),
        np.zeros((0, 3), np.float32),
        np.zeros((2, 0), np.uint8),
        np.array([True, False]),
        np.array(["é", "long"]),
        np.array([b"a", b"bc"]),
    ],
    ids=repr,
)
def test_arrays_keep_their_values(array):
    assert to_arrow_row(read_array(npy(array), LIMIT)).to_pylist() == [array.tolist()]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(np.array([{}], object)), "holds values of type object"),
        (npy(np.zeros(2, complex)), "holds values of type complex128"),
        (npy(np.zeros(9))[:-1], "is cut short"),
        (npy(np.zeros(9))[:20], "is not a .npy file"),
        (npy(np.zeros((10**12, 0))), "max_record_size"),
        (b"", "is not a .npy file"),
    ],
    ids=range(6),
)
def test_unusable_arrays(content, message):
    with pytest.raises(UnusableFile, match=message):
        read_array(content, LIMIT)


def test_arrays_take_the_first_files_type_only_if_they_fit():
    assert cast_to_form(np.array([1.0, 2.0]), (1, "uint8"), "a").dtype == np.uint8
    assert cast_to_form(np.array([0.1, np.nan]), (1, "float32"), "a", may_round=True)[0] == np.float32(0.1)
    for array, kind in [([0.1], "float32"), ([2**53 + 1], "float64"), ([-1], "uint64")]:
        with pytest.raises(UnusableFile):
            cast_to_form(np.array(array), (1, kind), "a")
    for array, kind in [([0.5], "int64"), ([300], "uint8"), ([1e300], "float32"), (["1"], "int64"), ([[1]], "int64")]:
        with pytest.raises(UnusableFile):
            cast_to_form(np.array(array), (1, kind), "a")


def test_a_later_array_is_rounded_only_for_a_float32_feature(mill):
    np.save(mill.folder / "a.npy", np.float32(0.5))
    np.save(mill.folder / "b.npy", np.float64(0.123456789012))
    spec = {
        "source": {"format": "files", "path": "*.npy"},
        "steps": [{"load": {"from": "path", "to": "x", "as": "npy"}}],
        "checks": {"max_rejected": 1},
    }
    assert mill.build({**spec, "features": {"x": "float32"}}).column("x") == [[0.5], [np.float32(0.123456789012)]]
    assert "do not fit float32" in mill.build({**spec, "features": {"x": {"raw": "float64"}}}).rejects[0]["message"]


def test_a_name_is_only_a_name(mill):
    for name in ("a.bin", "[a].bin", "~", "x::y", "empty"):
        mill.write(name, name if name != "empty" else "")
    os.mkfifo(mill.folder / "pipe")
    good = ["[a].bin", "~", "x::y", "empty", str(mill.folder / "a.bin"), f"file://{mill.folder}/a.bin", None, ""]
    bad = ["*.bin", "pipe", ".", "a\0", "x" * 5000, "memory://a.bin", "simplecache::file://a.bin"]
    batches, rejects = load(mill, good + bad)
    assert values(batches) == [b"[a].bin", b"~", b"x::y", b"", b"a.bin", b"a.bin", None, None]
    assert len(rejects) == len(bad)
    assert f"'*.bin' does not exist (looked for {mill.folder}/*.bin)" in rejects[0]
    assert "'pipe' is not a regular file" in rejects[1]
    assert "was not fetched" in rejects[5]


def test_the_message_for_a_missing_file_says_where_names_start(mill):
    _, (relative, absolute) = load(mill, ["a/gone", str(mill.folder / "gone")])
    assert f"(looked for {mill.folder}/a/gone); names are relative to the step's `root`" in relative
    assert "`root`" not in absolute


def test_remote_files(monkeypatch):
    fsspec.filesystem("memory").pipe({"/load/a": b"one", "/load/[a]": b"two"})
    fetcher = Fetcher("memory://load", 3)
    assert [read.result() for read in fetcher.read_ahead(["a", "[a]", "memory://load/a"])] == [b"one", b"two", b"one"]
    with pytest.raises(UnusableFile, match="does not exist"):
        fetcher.read("*")
    with pytest.raises(UnusableFile, match="holds 3B, more than limits"):
        Fetcher("memory://load", 2).read("a")

    def time_out(*_, **__):
        raise TimeoutError("no answer")

    monkeypatch.setattr(type(fsspec.filesystem("memory")), "cat_file", time_out)
    with pytest.raises(InputError, match="cannot read memory://load/a: no answer"):
        fetcher.read("a")


@pytest.mark.parametrize("names", [["slow", *"abcd"], [f"gs://bucket/{name}" for name in "abcd"]])
def test_reads_overlap_if_they_are_remote_or_one_was_slow(mill, monkeypatch, names):
    def read(self, name):
        time.sleep(0.05) if name == "slow" else together.wait()
        return name.encode()

    together = threading.Barrier(4, timeout=20)
    monkeypatch.setattr(Fetcher, "read", read)
    assert values(load(mill, names)[0]) == [name.encode() for name in names]


def test_quick_local_reads_need_no_threads(monkeypatch):
    monkeypatch.setattr(Fetcher, "read", lambda self, name: threading.get_ident())
    monkeypatch.setattr("recordmill.transforms.media.fetching._SPARE_SECONDS", 60)
    assert {read.result() for read in Fetcher("/", 3).read_ahead("abcd")} == {threading.get_ident()}


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_16_bit_channels_are_averaged_exactly(channels):
    samples = np.random.default_rng(channels).integers(-32768, 32768, (1001, channels), np.int16)
    soundfile.write(file := io.BytesIO(), samples, 8000, format="WAV")
    expected = (samples.mean(axis=1) / 32768).astype(np.float32)
    assert to_samples(file.getvalue(), None, 1 << 20)[0].tolist() == expected.tolist()


def test_lists_of_names_and_repeats(mill, monkeypatch):
    reads = []
    monkeypatch.setattr(storage, "read_bytes", lambda path: reads.append(path) or path[-1:].encode())
    mill.write("d/a", ""), mill.write("d/b", "")
    batches, rejects = load(mill, [["a", "b", "a"], [], None, ["b", "gone", "lost"], [None, "b"]], root="d")
    assert values(batches) == [[b"a", b"b", b"a"], [], None, [None, b"b"]]
    assert len(reads) == 2
    assert len(rejects) == 1
    assert "'gone' does not exist" in rejects[0]


def test_batches_are_bounded_even_within_one_source_row(mill, monkeypatch):
    monkeypatch.setattr("recordmill.transforms.steps.load.step.BATCH_BYTES", 150)
    mill.write("a", "x" * 100)
    batches, _ = load(mill, ["a"] * 7, [1, 2, 2, 2, 3, 4, 5])
    assert [batch.position.tolist() for batch in batches] == [[1, 2], [2, 2], [3, 4], [5]]


def test_mistakes_in_the_spec(mill):
    with pytest.raises(SpecError, match="holds int64, not file names"):
        load(mill, [1])
    with pytest.raises(SpecError, match="there is no folder"):
        load(mill, ["a"], root="nowhere")


@pytest.mark.parametrize("workers", [1, 2])
def test_the_first_readable_file_sets_the_rate_whatever_the_batches(mill, tiny_pieces, workers):
    rates = [None, 8000, *[16000] * 9, 8000]
    for index, rate in enumerate(rates):
        mill.write(f"clips/{index:02}.wav", sound(TONE[:100], rate) if rate else b"junk")
    built = mill.build(
        {
            "source": {"format": "files", "path": "clips/*"},
            "steps": [{"load": {"from": "path", "to": "samples", "as": "audio"}}],
            "features": {"name": "string", "samples": {"type": "float32", "shape": [100]}},
            "checks": {"max_rejected": 10},
        },
        workers=workers,
    )
    assert built.column("name") == [[b"01.wav"], [b"11.wav"]]
    assert [reject["reason"] for reject in built.rejects] == ["unreadable_file"] + ["sample_rate"] * 9
    assert built.rejects[1]["message"] == (
        "'clips/02.wav' is at 16000 Hz, but the first file ('clips/01.wav') is at 8000 Hz; "
        "set `sample_rate` to resample"
    )


def test_files_under_input_with_litter_and_a_name_that_is_not_text(mill, monkeypatch):
    for name in ("cat/1.bin", "cat/.DS_Store", "dog/2 é.bin", os.fsdecode(b"dog/\xff.bin")):
        mill.write(f"elsewhere/pets/{name}", os.fsencode(name))
    spec = {
        "source": {"format": "files", "path": "none/*"},
        "steps": [{"load": {"from": "path", "to": "data"}}],
        "features": {"path": "string", "name": "string", "folder": "string", "data": "bytes"},
        "checks": {"max_rejected": 1},
    }
    monkeypatch.chdir(mill.folder / "elsewhere")
    build(resolve_spec(mill.spec(spec), ["pets/*/*"]), mill.folder / "out", workers=1)
    built = Built(mill.folder / "out")
    assert [{key: value.decode() for key, [value] in record.items()} for record in built.records()] == [
        {"path": "pets/cat/1.bin", "name": "1.bin", "folder": "cat", "data": "cat/1.bin"},
        {"path": "pets/dog/2 é.bin", "name": "2 é.bin", "folder": "dog", "data": "dog/2 é.bin"},
    ]
    assert [reject["reason"] for reject in built.rejects] == ["bad_encoding"]


def test_splits_do_not_depend_on_where_the_files_lie(mill):
    found = []
    for place in ("here", "there/too"):
        for number in range(20):
            mill.write(f"{place}/class/{number}", "")
        source = {"format": "files", "path": f"{place}/*/*"}
        splits = {"fractions": {"train": 0.5, "test": 0.5}}
        found.append(convert(mill, {"source": source, "features": {"name": "string"}, "splits": splits}).values("name"))
    assert found[0] == found[1]
    assert 0 < len(found[0]) < 20


def test_the_first_file_is_stored_and_read_as_earlier_releases_did(mill):
    np.save(mill.folder / "a.npy", np.zeros(2, np.float32))
    steps = [{"load": {"from": "path", "to": "x", "as": "npy"}}]
    spec = {"source": {"format": "files", "path": "*.npy"}, "steps": steps}
    mill.build({**spec, "features": {"x": {"type": "float32", "shape": [2]}}})
    [path] = mill.folder.rglob("load-0.json")
    assert list(json.loads(path.read_text())) == ["place", "name", "form"]

    path.write_text('{"place": [7], "name": "b.npy", "form": [1, "int64"]}\n')
    [step] = make_steps(resolve_spec(mill.spec({**spec, "features": {"x": "int64"}})))
    first = step.analysis.loader()(str(path.parents[1]))
    assert (first.position, first.name, first.form) == ([7], "b.npy", [1, "int64"])
