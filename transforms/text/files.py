"""This module makes the vocabularies that a spec gives, and saves and loads the files of a dataset's vocabularies."""

import functools
import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import SpecError, excerpt
from recordmill.schemas.manifest import VocabularyInfo
from recordmill.schemas.urls import without_secret_paths
from recordmill.schemas.vocabularies import Pretrained, VocabularyOptions
from recordmill.transforms.kernels.arrays import STRING, canonical, joined_bytes, number_array
from recordmill.transforms.storage import storage
from recordmill.transforms.text.model_files import fetch_chat_templates, fetch_model, fetch_settings
from recordmill.transforms.text.pretrained import open_model
from recordmill.transforms.text.special import named_tokens
from recordmill.transforms.text.vocabulary import Vocabulary
from recordmill.transforms.text.wordpiece import wordpiece_model

FOLDER = "vocabularies"
_OPTIONAL_SETTINGS = ("doubts", "unknown_is_nominal", "chat_template", "tool_template", "chat_tokens", "bucket_ids")


def given_vocabulary(
    options: VocabularyOptions, folder: str, tokens: list[str] | None, *, masked: bool = False, chats: bool = False
) -> Vocabulary:
    """Return the vocabulary of a pretrained tokenizer, whose path is relative to `folder`, or else of `tokens`.

    It notes its mask token if its ids are to be `masked`, and its chat template if it is to read `chats`.
    """
    if not isinstance(options.tokenizer, Pretrained):
        vocabulary = Vocabulary.of(options, pa.array(tokens, STRING), masked=masked)
        for role in options.special:
            vocabulary.require(role, "`special`")
        return vocabulary
    content = fetch_model(options.tokenizer, folder)
    if options.is_wordpiece:
        path = storage.resolve(folder, options.tokenizer.location)
        content = wordpiece_model(_lines_of(content, path), options, path)
    model = open_model(options, content)
    vocabulary = Vocabulary.of(options, pa.array(model.tokens(), STRING), model_file=content)
    named = {role: vocabulary.require(role, "`special`") for role in options.special}
    settings = fetch_settings(options.tokenizer, folder)
    own = model.special(settings)
    if not masked:
        own.ids.pop("mask", None)
    templates = fetch_chat_templates(options.tokenizer, folder, settings) if chats else {}
    return replace(
        vocabulary,
        special=own.ids | named,
        doubts={role: doubt for role, doubt in own.doubts.items() if role not in named},
        unknown_is_nominal=own.unknown_is_nominal and "unknown" not in named,
        chat_template=templates.get("default"),
        tool_template=templates.get("tool_use"),
        chat_tokens=named_tokens(settings) if chats else {},
    )


def save_vocabulary(vocabulary: Vocabulary, version_folder: str, name: str) -> VocabularyInfo:
    import pyarrow.parquet as pq

    stem = storage.join(version_folder, FOLDER, name)
    counts = pa.nulls(len(vocabulary), pa.int64()) if vocabulary.counts is None else number_array(vocabulary.counts)
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"token": vocabulary.tokens, "count": counts}), sink, use_dictionary=False)
    storage.write_bytes(f"{stem}.parquet", sink.getvalue().to_pybytes())
    storage.write_bytes(f"{stem}.txt", joined_bytes(_one_per_line(vocabulary), "\n"))
    if vocabulary.model_file:
        storage.write_bytes(f"{stem}.model", vocabulary.model_file)
    settings = {
        "options": without_secret_paths(vocabulary.options.model_dump(exclude_defaults=True)),
        "size": len(vocabulary),
        "reserved": vocabulary.reserved,
        "special": vocabulary.special,
    }
    settings |= {name: value for name in _OPTIONAL_SETTINGS if (value := getattr(vocabulary, name))}
    storage.write_bytes(f"{stem}.json", json.dumps(settings, indent=2, ensure_ascii=False).encode() + b"\n")
    buckets = vocabulary.id_count - len(vocabulary)
    return VocabularyInfo(
        path=f"{FOLDER}/{name}.txt", size=len(vocabulary), special=vocabulary.special, buckets=buckets
    )


@functools.lru_cache(maxsize=32)
def load_vocabulary(version_folder: str, name: str) -> Vocabulary:
    """Return a vocabulary that `save_vocabulary` wrote. The files never change, so a process reads them once."""
    stem = storage.join(version_folder, FOLDER, name)
    settings = json.loads(storage.read_bytes(f"{stem}.json"))
    options = VocabularyOptions.model_validate(settings["options"])
    table = _read_table(f"{stem}.parquet")
    return Vocabulary(
        options=options,
        tokens=canonical(table["token"]),
        special=settings["special"],
        reserved=settings["reserved"],
        counts=table["count"].to_numpy() if options.counted else None,
        model_file=storage.read_bytes(f"{stem}.model") if options.library else None,
        **{name: settings[name] for name in _OPTIONAL_SETTINGS if name in settings},
    )


def _read_table(path: str) -> pa.Table:
    import pyarrow.parquet as pq

    return pq.ParquetFile(pa.BufferReader(storage.read_bytes(path))).read(use_threads=False)


def _one_per_line(vocabulary: Vocabulary) -> pa.Array:
    """Return the tokens, with a stand-in for each that a line cannot hold, so that line N stays id N."""
    tokens, ids = vocabulary.tokens, vocabulary.unlisted_ids
    if not len(ids):
        return tokens
    awkward = np.zeros(len(tokens), np.bool_)
    awkward[ids] = True
    stand_ins = [f"<id {index}: {json.dumps(tokens[index].as_py())}>" for index in ids]
    return pc.replace_with_mask(tokens, pa.array(awkward), pa.array(stand_ins, STRING))


def _lines_of(content: bytes, path: str) -> list[str]:
    try:
        text = content.decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError as error:
        raise SpecError(f"{path}, line {error.object.count(10, 0, error.start) + 1}: not UTF-8 text") from None
    return text.split("\n") if text else []


def tokens_of_lines(content: bytes, path: str) -> list[str]:
    """Return the tokens of a file with one on each line, in which a stand-in means its token."""
    lines = _lines_of(content, path)
    for index, line in enumerate(lines):
        if line.startswith(prefix := f'<id {index}: "') and line.endswith('">'):
            lines[index] = json.loads(line[len(prefix) - 1 : -1])
    check_distinct(lines, "line")
    return lines


def check_distinct(tokens: list[str], unit: str, first: int = 1) -> None:
    seen: dict[str, int] = {}
    for number, token in enumerate(tokens, first):
        if seen.setdefault(token, number) != number:
            raise SpecError(f"the token {excerpt(token)} is given twice, as {unit} {seen[token]} and {unit} {number}")
