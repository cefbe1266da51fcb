"""What the commands and the report make of packed and masked records."""

import re

import pytest

from recordmill.loaders import open_dataset
from recordmill.schemas import SpecError
from support import commands
from support.builds import Built, Mill
from support.packing import LISTS, pack_spec, write_rows

run = commands.run

TEXTS = ["a b", "c", "d e f g h i j k l", "m n o"]
TOKENIZE = {"tokenize": {"from": "text", "to": "ids", "vocabulary": "words", "end": True}}
WORDS = {"vocabularies": {"words": {"tokenizer": "whitespace"}}}


def output_of(result):
    status, output, messages = result
    assert not status, messages
    return output


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    mill = Mill(tmp_path_factory.mktemp("packed"))
    source = write_rows(mill, [{"text": text} for text in TEXTS])
    return mill.build(pack_spec(source, TOKENIZE, length=7, how="whole", too_long="truncate") | WORDS)


def test_the_accounts_show_real_and_dropped_tokens(packed, run):
    tokens = {"tokens_in": 19, "packed": 16, "padding": 5, "truncated": 3, "remainder": 0}
    assert [step["tokens"] for step in packed.manifest["steps"]] == [None, None, {"train": tokens}, None]
    assert re.search(r"steps\[1\] pack +train +19 +3 +16 +5 +76.2%", output_of(run("stats", packed.dataset)))
    page = (packed.folder / "report.html").read_text()
    assert "real tokens" in page and "76.2%" in page and "could not be made" not in page


def test_decode_shows_a_record_whole(packed, run):
    lines = "".join(f"{ids}\n" for ids in packed.column("ids"))
    texts = ["a b </s> m n o </s>", "c </s>", "d e f g h i j"]
    assert output_of(run("decode", packed.dataset, "--feature", "ids", stdin=lines.encode())).splitlines() == texts


def test_preview_shows_each_record_at_its_first_row(packed, run):
    shown = output_of(run("preview", packed.dataset.parent / "spec.yaml"))
    assert re.findall(r"rows.jsonl, line (\d+)", shown) == ["1", "2", "3"]
    assert "[1, 1, 1, 2, 2, 2, 2]" in shown


def test_a_build_without_the_segment_ids_still_packs(packed, run, tmp_path):
    without = "--without", "segments", "--without", "positions"
    output_of(run("build", packed.dataset.parent / "spec.yaml", *without, "--output", tmp_path))
    assert Built(tmp_path).records() == [{"ids": ids} for ids in packed.column("ids")]


@pytest.mark.parametrize("feature", ["ids", "segments"])
def test_transform_refuses_what_is_packed(packed, feature):
    with pytest.raises(SpecError, match=rf"'{feature}' passes through steps\[1\] pack"):
        open_dataset(packed.dataset).transform({"text": "a"}, features=[feature])


def test_transform_refuses_what_is_masked_or_in_windows_but_serves_the_rest(mill):
    windows = {"tokenize": TOKENIZE["tokenize"] | {"to": "window", "max_length": 3, "every": 2}}
    steps = [TOKENIZE, {"derive": {"plain": "ids"}}, {"mask": {"from": "ids", "vocabulary": "words"}}, windows]
    features = dict.fromkeys(["ids", "masked_lm_ids", "plain", "window"], LISTS)
    built = mill.build({"source": write_rows(mill, [{"text": "a b"}]), "steps": steps, "features": features, **WORDS})
    dataset = open_dataset(built.dataset)
    for feature, step in (("ids", "mask"), ("masked_lm_ids", "mask"), ("window", "tokenize with `every`")):
        with pytest.raises(SpecError, match=rf"'{feature}' passes through steps\[\d\] {step}"):
            dataset.transform({"text": "a b"}, features=[feature])
    assert dataset.transform({"text": "a b"}, features=["plain"]) == {"plain": built.column("plain")[0]}
