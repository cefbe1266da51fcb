"""A Hugging Face tokenizer's special tokens, against the library's own post-processing."""

import json
import re

import pytest

from recordmill.schemas import SpecError
from recordmill.transforms.text.files import load_vocabulary, save_vocabulary
from support.direct import convert

TOKENS = ["red", "fox", "<|endoftext|>", "<a>", "<b>", "<c>", "<?>"]
BOTH = {"start": True, "end": True}


def template(*pieces):
    single = [{"Sequence" if piece == "A" else "SpecialToken": {"id": piece, "type_id": 0}} for piece in pieces]
    special = {name: {"id": name, "ids": [TOKENS.index(name)], "tokens": [name]} for name in pieces if name != "A"}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}


def write_model(mill, post_processor=None, unknown="<?>", name="tokenizer.json", **files):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocab = {token: index for index, token in enumerate(TOKENS)}
    model = {"type": "WordLevel", "unk_token": unknown} if unknown else {"type": "BPE", "merges": []}
    content = {
        "version": "1.0",
        "added_tokens": [{"id": vocab[token], "content": token, "special": True, **flags} for token in TOKENS[2:]],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": post_processor,
        "model": {**model, "vocab": vocab},
    }
    for stem, settings in files.items():
        mill.write(f"model/{stem}.json", json.dumps(settings))
    return mill.write(f"model/{name}", json.dumps(content))


def tokenize(mill, step=BOTH, text="red fox", model="model", **vocabulary):
    mill.write("in.txt", text)
    spec = {
        "source": {"format": "lines", "path": "in.txt"},
        "vocabularies": {"v": {"tokenizer": {"huggingface": model}, **vocabulary}},
        "steps": [{"tokenize": {"from": "text", "to": "ids", "vocabulary": "v", **step}}],
        "features": {"ids": {"type": "int64", "shape": [-1]}},
    }
    return convert(mill, spec)


@pytest.mark.parametrize(
    "post_processor",
    [
        template("<a>", "A", "<b>"),
        {"type": "BertProcessing", "cls": ["<a>", 3], "sep": ["<b>", 4]},
        {"type": "Sequence", "processors": [template("<a>", "A", "<b>")]},
    ],
)
def test_the_post_processor_comes_before_the_settings(mill, post_processor):
    import tokenizers

    path = write_model(mill, post_processor, tokenizer_config={"bos_token": "<c>", "eos_token": "<c>"})
    outcome = tokenize(mill)
    library = tokenizers.Tokenizer.from_file(str(path)).compile()
    assert outcome.column("ids") == [library.encode("red fox").ids] == [[3, 0, 1, 4]]
    assert outcome.warnings == []


@pytest.mark.parametrize("model", ["model", "model/tokenizer.json"])
def test_the_settings_come_before_spelling(mill, model):
    write_model(mill, tokenizer_config={"bos_token": "<a>", "eos_token": {"content": "<b>"}, "pad_token": "<c>"})
    outcome = tokenize(mill, {**BOTH, "pad": True, "max_length": 6}, "red fox jumps", model)
    assert (outcome.column("ids"), outcome.warnings) == ([[3, 0, 1, 6, 4, 5]], [])
    assert outcome.vocabularies["v"].special == {"pad": 5, "unknown": 6, "start": 3, "end": 4}


@pytest.mark.parametrize(("more", "end"), [({}, 5), ({"added_tokens_decoder": {}}, 4)])
def test_the_map_of_special_tokens_counts_for_older_models(mill, more, end):
    write_model(mill, tokenizer_config={"eos_token": "<b>", **more}, special_tokens_map={"eos_token": "<c>"})
    assert tokenize(mill, {"end": True}).column("ids") == [[0, 1, end]]


def test_a_setting_of_null_is_not_guessed_at(mill):
    write_model(mill, tokenizer_config={"bos_token": None, "eos_token": "<b>"})
    with pytest.raises(SpecError, match=re.escape("`special: {start: ...}`")):
        tokenize(mill)
    assert tokenize(mill, special={"start": "<c>"}).column("ids") == [[5, 0, 1, 4]]
    with pytest.raises(SpecError, match="needs the token '<typo>'"):
        tokenize(mill, {"end": True}, special={"end": "<typo>"})


def test_a_guess_warns_only_where_it_is_used(mill):
    write_model(mill, name="other.json", tokenizer_config={"eos_token": "<b>"})
    [warning] = tokenize(mill, {"end": True}, model="model/other.json").warnings
    assert "'<|endoftext|>' (id 2)" in warning
    assert "by its spelling" in warning
    assert tokenize(mill, {}, model="model/other.json").warnings == []
    assert tokenize(mill, {"end": True}, model="model/other.json", special={"end": "<b>"}).warnings == []


def test_a_template_of_several_tokens_warns(mill):
    write_model(mill, template("<a>", "<c>", "A", "<b>"))
    [warning] = tokenize(mill).warnings
    assert "the model's template has <a> <c> there" in warning


def test_a_token_that_is_unknown_only_in_name_is_known_in_a_text(mill):
    write_model(mill, unknown=None, tokenizer_config={"unk_token": "<|endoftext|>"})
    outcome = tokenize(mill, {}, "<|endoftext|>", unknown="reject")
    assert outcome.column("ids") == [[2]]
    save_vocabulary(outcome.vocabularies["v"], str(mill.folder), "v")
    saved = load_vocabulary(str(mill.folder), "v")
    assert (saved.special["unknown"], saved.unknown_id, saved.doubts) == (2, None, outcome.vocabularies["v"].doubts)


def test_damaged_settings_are_named(mill):
    write_model(mill)
    mill.write("model/tokenizer_config.json", '{"bos_token": ')
    with pytest.raises(SpecError, match=r"tokenizer_config\.json is not valid JSON"):
        tokenize(mill)


@pytest.mark.parametrize("status", [200, 404, 503])
def test_settings_on_the_hub_may_be_absent_but_may_not_fail(mill, monkeypatch, status):
    from types import SimpleNamespace

    folder = write_model(mill, tokenizer_config={"eos_token": "<b>", "added_tokens_decoder": {}}).parent

    def download(model, name):
        if name == "tokenizer.json" or status == 200:
            return str(folder / name)
        error = OSError(f"status {status}")
        error.response = SimpleNamespace(status_code=status)
        raise FileNotFoundError("not in the cache") from error

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    if status == 503:
        with pytest.raises(SpecError, match=r"did not give the tokenizer_config\.json of 'owner/name': status 503"):
            tokenize(mill, model="owner/name")
    else:
        assert tokenize(mill, {"end": True}, model="owner/name").column("ids") == [[0, 1, 4 if status == 200 else 2]]
