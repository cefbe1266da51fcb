"""A BPE or unigram model is trained here by SentencePiece, from word counts.

The trainer sees only the commonest words, so its memory is bounded whatever the size of the data. It gets them in a
fixed order and runs on one thread, so the same counts give the same bytes.
"""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import SpecError
from recordmill.schemas.vocabularies import Role
from recordmill.transforms.kernels.arrays import STRING, Indices, canonical, numbers_of, offsets_from, parents_of
from recordmill.transforms.kernels.hashing import hash_spans
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.runtime.offload import offload
from recordmill.transforms.text.counting import CountingRules, sorted_counts, summed
from recordmill.transforms.text.pretrained import encode_texts, open_model
from recordmill.transforms.text.splitters import SPACES, split_texts
from recordmill.transforms.text.table import TokenTable
from recordmill.transforms.text.vocabulary import Vocabulary

MOST_WORDS, MOST_BYTES = 500_000, 8 << 20
"""The trainer gets the commonest words that fit both."""
MOST_TEXT_BYTES = 32 << 20
"""The unigram trainer writes each word out as often as it was counted, so the counts are scaled down to this."""
_WORD_BYTES = 4
"""What it adds to each word there."""
_CHARACTER_SHARE = 0.9
"""Single characters take at most this share of the pieces. That leaves one for the mark of a word's start."""
_TRAINER_ROLES: dict[Role, str] = {"pad": "pad", "unknown": "unk", "start": "bos", "end": "eos"}


def commonest_words(counts: pa.Table, rules: CountingRules) -> pa.Table:
    """Return the words to train on, commonest first. Ties go by a hash, which favours no part of the alphabet."""
    counts = counts.filter(pc.greater_equal(counts["count"], rules.options.min_count))
    counts = sorted_counts(counts, -counts["count"].to_numpy(), hash_spans(Spans.of(canonical(counts["token"]))))
    sizes = np.cumsum(pc.binary_length(counts["token"]).to_numpy())
    # The first word that does not fit stays too. It then shuts out the same words wherever these are ranked again.
    return counts.take(np.arange(min(int(np.searchsorted(sizes, MOST_BYTES)) + 1, MOST_WORDS, len(counts))))


def train(parts: Iterable[pa.Table], rules: CountingRules) -> Vocabulary:
    """Return the vocabulary from the results of `commonest_words`, which hold no word twice."""
    options, counts = rules.options, summed([])
    for part in parts:
        counts = commonest_words(pa.concat_tables([counts, part]), rules)
    words, weights = canonical(counts["token"]), numbers_of(canonical(counts["count"]), np.int64)
    content = _trained_model(_training_lines(words, weights, rules), rules)
    model = open_model(options, content)
    tokens, (offsets, ids) = pa.array(model.tokens(), STRING), encode_texts(model, words)
    seen = np.zeros(len(tokens), np.int64)
    np.add.at(seen, ids, weights[parents_of(offsets)])
    seen[: len(rules.reserved)] = 0
    return Vocabulary.of(
        options, tokens, masked=rules.masked, reserved=len(rules.reserved), counts=seen, model_file=content
    )


def _training_lines(words: pa.Array, weights: Indices, rules: CountingRules) -> list[str]:
    """Return each word with its count, parted at reserved tokens and at characters for which there is no room."""
    for token in rules.reserved:
        words = pc.replace_substring(words, token, " ")
    alphabet, room = _alphabet(words, weights), int((rules.options.size or 0) * _CHARACTER_SHARE)
    # SentencePiece has its own use for the last three.
    gaps = dict.fromkeys([*map(ord, alphabet[room:]), 0, ord("\u2581"), ord("\u2585")], " ")
    counted = zip(words.to_pylist(), weights.tolist(), strict=True)
    size = int(((pc.binary_length(words).to_numpy() + _WORD_BYTES) * weights).sum())
    if rules.options.tokenizer == "unigram" and size > MOST_TEXT_BYTES:
        # What a count loses by rounding goes to the next word, so that rare words keep their share of the whole.
        scaled = np.diff(offsets_from(weights) // (size // MOST_TEXT_BYTES + 1)).tolist()
        counted = zip([*words.to_pylist(), *alphabet], scaled + [1] * len(alphabet), strict=True)
    parted = ((word.translate(gaps).strip(), weight) for word, weight in counted if weight)
    return [f"{word}\t{weight}" for word, weight in parted if word]


def _alphabet(words: pa.Array, weights: Indices) -> list[str]:
    """Return the characters of some words, commonest first."""
    table = TokenTable()
    for start in range(0, len(words), 1 << 14):
        offsets, characters = split_texts(words[start : start + (1 << 14)], "characters")
        table.add(characters, weights[start + parents_of(offsets)])
    return sorted_counts(pa.table({"token": table.tokens}), -table.values)["token"].to_pylist()


def _trained_model(lines: list[str], rules: CountingRules) -> bytes:
    options, reserved = rules.options, rules.reserved
    settings: dict[str, Any] = {"model_type": options.tokenizer, "vocab_size": len(reserved) + (options.size or 0)}
    if not lines:  # The trainer must have some text. A spec is checked with none.
        lines, settings = ["a\t1"], {"model_type": "char", "vocab_size": len(reserved) + 2}
    others = list(reserved)
    for role, name in _TRAINER_ROLES.items():
        token = options.spelling(role)
        if role == "unknown" or (token in others and token != options.spelling("unknown")):
            others.remove(token)
            settings |= {f"{name}_id": reserved.index(token), f"{name}_piece": token}
        else:
            settings[f"{name}_id"] = -1
    try:
        return offload(_run_trainer, lines, settings | {"control_symbols": others}, size=64 * len(lines))
    except (RuntimeError, ValueError, OSError) as error:
        raise SpecError(f"SentencePiece could not train the model: {error}") from None


def _run_trainer(lines: list[str], settings: dict[str, Any]) -> bytes:
    import sentencepiece

    sentencepiece.set_min_log_level(2)
    # The model itself reads every kind of space as one, and changes nothing else, so it also serves on its own.
    normalizer = sentencepiece.SentencePieceNormalizer(
        norm_map=[(chr(point), " ") for point in SPACES if point != ord(" ")],
        add_dummy_prefix=True,
        escape_whitespaces=True,
        remove_extra_whitespaces=True,
    )
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        normalizer=normalizer,
        input_format="tsv",
        character_coverage=1.0,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **settings,
    )
    return model.getvalue()
