"""Save and load the files in a version's `vocabularies/` folder."""

import functools
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.manifest import VocabularyInfo
from recordmill.schemas.urls import without_secret_paths
from recordmill.schemas.vocabularies import VocabularyOptions
from recordmill.transforms.kernels.arrays import STRING, canonical, joined_bytes, number_array
from recordmill.transforms.storage import storage
from recordmill.transforms.text.vocabulary import Vocabulary

FOLDER = "vocabularies"
_OPTIONAL_SETTINGS = ("doubts", "unknown_is_nominal", "chat_template", "tool_template", "chat_tokens", "bucket_ids")
"""Fields of `Vocabulary` that NAME.json holds under the same names, unless they are empty."""


def save_vocabulary(vocabulary: Vocabulary, version_folder: str, name: str) -> VocabularyInfo:
    """Write NAME.parquet, NAME.txt, NAME.json and any NAME.model, and return the manifest's entry."""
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
    """Load a vocabulary that `save_vocabulary` wrote. The files never change, so the result is cached."""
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
    """Return the tokens, with a placeholder for each that a line cannot hold, so that line N stays id N."""
    tokens, ids = vocabulary.tokens, vocabulary.unlisted_ids
    if not len(ids):
        return tokens
    is_unlisted = np.zeros(len(tokens), np.bool_)
    is_unlisted[ids] = True
    placeholders = [f"<id {index}: {json.dumps(tokens[index].as_py())}>" for index in ids]
    return pc.replace_with_mask(tokens, pa.array(is_unlisted), pa.array(placeholders, STRING))
