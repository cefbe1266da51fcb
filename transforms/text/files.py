"""This module makes the vocabularies that a spec gives, and saves and loads the files of a dataset's vocabularies."""

import functools
import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import SpecError, excerpt
from recordmill.schemas.manifest import VocabularyInfo
from recordmill.schemas.vocabularies import Pretrained, VocabularyOptions
from recordmill.transforms.kernels.arrays import STRING, canonical, joined_bytes, number_array
from recordmill.transforms.storage import storage
from recordmill.transforms.text.model_files import fetch_model, fetch_settings
from recordmill.transforms.text.pretrained import open_model
from recordmill.transforms.text.vocabulary import Vocabulary

FOLDER = "vocabularies"


def given_vocabulary(
    options: VocabularyOptions, folder: str, tokens: list[str] | None, *, masked: bool = False
) -> Vocabulary:
    """Return the vocabulary of a pretrained tokenizer, whose path is relative to `folder`, or else of `tokens`."""
    if isinstance(options.tokenizer, Pretrained):
        content = fetch_model(options.tokenizer, folder)
        model = open_model(options.tokenizer, content)
        vocabulary = Vocabulary.of(options, pa.array(model.tokens(), STRING), model_file=content)
        named = {role: vocabulary.require(role, "`special`") for role in options.special}
        own = model.special(fetch_settings(options.tokenizer, folder))
        if not masked:
            own.ids.pop("mask", None)
        vocabulary = replace(
            vocabulary,
            special=own.ids | named,
            doubts={role: doubt for role, doubt in own.doubts.items() if role not in named},
            unknown_is_nominal=own.unknown_is_nominal and "unknown" not in named,
        )
    else:
        vocabulary = Vocabulary.of(options, pa.array(tokens, STRING), masked=masked)
    for role in options.special:
        vocabulary.require(role, "`special`")
    return vocabulary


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
        "options": vocabulary.options.model_dump(exclude_defaults=True),
        "size": len(vocabulary),
        "reserved": vocabulary.reserved,
        "special": vocabulary.special,
    }
    if vocabulary.doubts:
        settings["doubts"] = vocabulary.doubts
    if vocabulary.unknown_is_nominal:
        settings["unknown_is_nominal"] = True
    storage.write_bytes(f"{stem}.json", json.dumps(settings, indent=2, ensure_ascii=False).encode() + b"\n")
    buckets = vocabulary.options.buckets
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
        model_file=storage.read_bytes(f"{stem}.model") if isinstance(options.tokenizer, Pretrained) else None,
        doubts=settings.get("doubts", {}),
        unknown_is_nominal=settings.get("unknown_is_nominal", False),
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


def tokens_of_lines(content: bytes, path: str) -> list[str]:
    """Return the tokens of a file with one on each line, in which a stand-in means its token."""
    try:
        text = content.decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError as error:
        raise SpecError(f"{path}, line {error.object.count(10, 0, error.start) + 1}: not UTF-8 text") from None
    lines = text.split("\n") if text else []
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
