"""Train a BPE or unigram model with SentencePiece, from word counts.

The trainer sees only the most frequent words, so its memory is bounded whatever the size of the data. It gets them in a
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
from recordmill.transforms.text.counting import CountingRules, sort_counts, sum_counts
from recordmill.transforms.text.pretrained import encode_texts, load_model
from recordmill.transforms.text.splitters import SPACES, split_texts
from recordmill.transforms.text.table import TokenTable
from recordmill.transforms.text.vocabulary import Vocabulary

MAX_WORDS, MAX_BYTES = 500_000, 8 << 20
"""The trainer gets the most frequent words that fit both limits."""
MAX_TEXT_BYTES = 32 << 20
"""The unigram trainer repeats each word as often as it was counted, so the counts are scaled down to this size."""
_WORD_OVERHEAD = 4
"""The bytes that the unigram trainer adds to each word."""
_MAX_CHARACTER_FRACTION = 0.9
"""Single characters take at most this fraction of the vocabulary. That leaves room for the word-start symbol."""
_TRAINER_ROLES: dict[Role, str] = {"pad": "pad", "unknown": "unk", "start": "bos", "end": "eos"}


def most_frequent_words(counts: pa.Table, rules: CountingRules) -> pa.Table:
    """Return the words to train on, most frequent first. A hash breaks ties, so that no letters are favoured."""
    counts = counts.filter(pc.greater_equal(counts["count"], rules.options.min_count))
    counts = sort_counts(counts, -counts["count"].to_numpy(), hash_spans(Spans.of(canonical(counts["token"]))))
    sizes = np.cumsum(pc.binary_length(counts["token"]).to_numpy())
    # Keep the first word that does not fit too, so that it excludes the same words when these are ranked again.
    return counts.take(np.arange(min(int(np.searchsorted(sizes, MAX_BYTES)) + 1, MAX_WORDS, len(counts))))


def train_subwords(tables: Iterable[pa.Table], rules: CountingRules) -> Vocabulary:
    """Train a vocabulary on the results of `most_frequent_words`, which must not share any word."""
    options, counts = rules.options, sum_counts([])
    for table in tables:
        counts = most_frequent_words(pa.concat_tables([counts, table]), rules)
    words, weights = canonical(counts["token"]), numbers_of(canonical(counts["count"]), np.int64)
    content = _train_model(_training_lines(words, weights, rules), rules)
    model = load_model(options, content)
    tokens, (offsets, ids) = pa.array(model.tokens(), STRING), encode_texts(model, words)
    token_counts = np.zeros(len(tokens), np.int64)
    np.add.at(token_counts, ids, weights[parents_of(offsets)])
    token_counts[: len(rules.reserved)] = 0
    return Vocabulary.of(
        options, tokens, masked=rules.masked, reserved=len(rules.reserved), counts=token_counts, model_file=content
    )


def _training_lines(words: pa.Array, weights: Indices, rules: CountingRules) -> list[str]:
    """Return the trainer's TSV lines of word and count. Reserved tokens and the rarest characters become spaces."""
    for token in rules.reserved:
        words = pc.replace_substring(words, token, " ")
    alphabet, max_characters = _alphabet(words, weights), int((rules.options.size or 0) * _MAX_CHARACTER_FRACTION)
    # SentencePiece reserves the last three.
    to_spaces = dict.fromkeys([*map(ord, alphabet[max_characters:]), 0, ord("\u2581"), ord("\u2585")], " ")
    counted = zip(words.to_pylist(), weights.tolist(), strict=True)
    size = int(((pc.binary_length(words).to_numpy() + _WORD_OVERHEAD) * weights).sum())
    if rules.options.tokenizer == "unigram" and size > MAX_TEXT_BYTES:
        # Rounding errors carry over to the next word, so that rare words keep their total weight.
        scaled = np.diff(offsets_from(weights) // (size // MAX_TEXT_BYTES + 1)).tolist()
        counted = zip([*words.to_pylist(), *alphabet], scaled + [1] * len(alphabet), strict=True)
    cleaned = ((word.translate(to_spaces).strip(), weight) for word, weight in counted if weight)
    return [f"{word}\t{weight}" for word, weight in cleaned if word]


def _alphabet(words: pa.Array, weights: Indices) -> list[str]:
    """Return the distinct characters of the words, most frequent first."""
    table = TokenTable()
    for start in range(0, len(words), 1 << 14):
        offsets, characters = split_texts(words[start : start + (1 << 14)], "characters")
        table.add(characters, weights[start + parents_of(offsets)])
    return sort_counts(pa.table({"token": table.tokens}), -table.values)["token"].to_pylist()


def _train_model(lines: list[str], rules: CountingRules) -> bytes:
    """Return the bytes of a trained model, in which the reserved tokens have the first ids."""
    options, reserved = rules.options, rules.reserved
    settings: dict[str, Any] = {"model_type": options.tokenizer, "vocab_size": len(reserved) + (options.size or 0)}
    if not lines:  # The trainer needs some text, and checking a spec runs it without rows.
        lines, settings = ["a\t1"], {"model_type": "char", "vocab_size": len(reserved) + 2}
    control_symbols = list(reserved)
    for role, name in _TRAINER_ROLES.items():
        token = options.spelling(role)
        if role == "unknown" or (token in control_symbols and token != options.spelling("unknown")):
            control_symbols.remove(token)
            settings |= {f"{name}_id": reserved.index(token), f"{name}_piece": token}
        else:
            settings[f"{name}_id"] = -1
    try:
        return offload(_run_trainer, lines, settings | {"control_symbols": control_symbols}, size=64 * len(lines))
    except (RuntimeError, ValueError, OSError) as error:
        raise SpecError(f"SentencePiece could not train the model: {error}") from None


def _run_trainer(lines: list[str], settings: dict[str, Any]) -> bytes:
    import sentencepiece

    sentencepiece.set_min_log_level(2)
    # The model's only normalization maps all white space to " ", so it also works without recordmill.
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
