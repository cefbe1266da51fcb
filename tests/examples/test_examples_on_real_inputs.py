"""The examples' specs on real files, against plain Python references."""

import json
import re
import wave
from collections import defaultdict

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from recordmill.pipeline import build
from recordmill.pipeline.specs import resolve_spec
from support.builds import Built
from support.direct import convert
from support.example_builds import EXAMPLES


def build_example(name, path, output, *settings):
    build(resolve_spec(EXAMPLES / name / "spec.yaml", [str(path)], settings), output, workers=2)
    return Built(output)


def decoded(built, feature, vocabulary):
    tokens = built.tokens(vocabulary)
    return [[tokens[index] for [index] in steps] for steps in built.column(feature)]


def blocks(path):
    """Return the fields of each line of each sentence."""
    sentences = re.split(r"\n[ \t]*\n", path.read_text().strip("\n\t "))
    return [[re.split(r"[\t ]", line) for line in sentence.split("\n")] for sentence in sentences]


def test_ratings_joined_to_movies_and_grouped(mill, data):
    ratings, movies = (data / "ratings/movietweetings" / name for name in ("ratings.dat", "movies.dat"))

    def source(path, *columns):
        return {"format": "csv", "path": str(path), "delimiter": "::", "quoted": False, "columns": columns}

    spec = {
        "source": source(ratings, "user", "movie", "rating", "time") | {"types": {"time": "int64"}},
        "steps": [
            {
                "join": {
                    "source": source(movies, "movie", "title", "genres") | {"lists": {"genres": "|"}},
                    "key": "movie",
                }
            },
            {"group": {"by": "user", "order_by": "time"}},
        ],
        "features": {"user": "int64"},
        "feature_lists": {"rating": "float32", "title": "string", "genres": {"type": "string", "shape": [-1]}},
    }
    about = {movie: rest for movie, *rest in (line.split(b"::") for line in movies.read_bytes().splitlines())}
    histories = defaultdict(list)
    for line in ratings.read_bytes().splitlines():
        user, movie, rating, time = line.split(b"::")
        histories[int(user)].append((int(time), float(rating), *about[movie]))
    for events in histories.values():
        events.sort(key=lambda event: event[0])
    assert mill.build(spec, workers=2).records() == [
        {
            "user": [user],
            "rating": [[rating] for _, rating, _, _ in events],
            "title": [[title] for _, _, title, _ in events],
            "genres": [genres.split(b"|") if genres else [] for *_, genres in events],
        }
        for user, events in histories.items()
    ]


@pytest.mark.parametrize(("name", "count"), [("wnut17train.conll", 3394), ("wikigold.conll.txt", 1696)])
def test_tagged_sentences(data, tmp_path, name, count):
    path = data / "conll" / name
    built = build_example("tagging", path, tmp_path, "vocabularies.words.lowercase=false")
    sentences = [sentence for sentence in blocks(path) if sentence[0][0] != "-DOCSTART-"]
    assert len(sentences) == count
    assert decoded(built, "tokens", "words") == [[word for word, _ in sentence] for sentence in sentences]
    assert decoded(built, "labels", "tags") == [[tag for _, tag in sentence] for sentence in sentences]


def test_a_treebank_without_its_ranges_and_empty_nodes(mill, data):
    path = data / "conll/en_ewt-ud-dev.conllu"
    lists = {"form": "string", "upos": "string", "head": "int64"}
    outcome = convert(mill, {"source": {"format": "conllu", "path": str(path)}, "feature_lists": lists})
    sentences = [
        [line.split(b"\t") for line in block.split(b"\n")] for block in path.read_bytes().strip().split(b"\n\n")
    ]
    sentences = [[fields for fields in sentence if fields[0].isdigit()] for sentence in sentences]
    assert outcome.records == [
        {"form": [[f[1]] for f in words], "upos": [[f[3]] for f in words], "head": [[int(f[6])] for f in words]}
        for words in sentences
    ]


def test_proteins(data, tmp_path):
    built = build_example("proteins", data / "fasta/*", tmp_path)
    texts = [path.read_text() for path in sorted(data.glob("fasta/*"))]
    entries = [entry.split("\n") for text in texts for entry in re.split(r"^>", text, flags=re.MULTILINE)[1:]]
    assert len(entries) == 105
    assert built.column("id") == [[header.split()[0].encode()] for header, *_ in entries]
    assert decoded(built, "primary", "amino_acids") == [list("".join("".join(r).upper().split())) for _, *r in entries]


def test_grocery_and_awkward_images(data, tmp_path):
    built = build_example("image_folder", data / "images/**/*.*", tmp_path)
    paths, classes = sorted(data.glob("images/**/*.*"), key=str), built.tokens("classes")
    changed = set()
    for record, path in zip(built.records(), paths, strict=True):
        [jpeg], [label] = record["image"], record["label"]
        assert classes[label] == path.parent.name
        assert jpeg.startswith(b"\xff\xd8")
        pixels = tf.io.decode_jpeg(jpeg).numpy()
        assert pixels.shape[2] == 3
        if jpeg != path.read_bytes():
            changed.add(path.stem)
            with Image.open(path) as image:
                turns = {6: -1, 8: 1}.get(image.getexif().get(0x0112), 0)
                original = np.rot90(np.asarray(image.convert("RGBA"), np.float32), turns)
            alpha = original[..., 3:] / 255
            assert np.abs(pixels - (original[..., :3] * alpha + 255 * (1 - alpha))).mean() < 3
    assert changed == {"Landscape_6", "Portrait_8", "camera", "hopper_gray", "horse", "name0_0001", "pil_sample_cmyk"}


def test_coco_captions_whose_images_are_missing_are_rejected_by_name(data, tmp_path):
    path, images = data / "captions/coco/captions_val2017.json", data / "captions/coco/val2017"
    settings = [f"steps[0].join.source.path={path}", f"steps[2].load.root={images}", "checks.max_rejected=335"]
    built = build_example("image_captions", path, tmp_path, *settings, "vocabularies.words.tokenizer=whitespace")
    coco = json.loads(path.read_text())
    files = {image["id"]: images / image["file_name"] for image in coco["images"]}
    rows = [(files[row["image_id"]], row["caption"]) for row in coco["annotations"]]
    found = [(file, caption) for file, caption in rows if file.exists()]
    assert len(found) == 60
    assert built.column("image/data") == [[file.read_bytes()] for file, _ in found]
    assert decoded(built, "image/caption_ids", "words") == [["<s>", *text.lower().split(), "</s>"] for _, text in found]
    assert [(reject["reason"], reject["message"].partition(";")[0]) for reject in built.rejects] == [
        ("unreadable_file", f"{file.name!r} does not exist (looked for {file})")
        for file, _ in rows
        if not file.exists()
    ]


def test_spoken_digits(mill, data):
    spec = {
        "source": {"format": "files", "path": str(data / "audio/*.wav")},
        "steps": [{"load": {"from": "path", "to": "samples", "as": "audio"}}, {"derive": {"digit": "name[1]"}}],
        "features": {"digit": "int64", "samples": {"type": "float32", "shape": [-1]}},
    }
    expected = []
    for path in sorted(data.glob("audio/*.wav")):
        with wave.open(str(path)) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
        expected.append({"digit": [int(path.name[0])], "samples": samples.tolist()})
    assert mill.build(spec, workers=2).records() == expected
