"""The `hash` step, against TensorFlow."""

from support.direct import convert
from support.specs import INTS, jsonl_source, lookup, tokenize


def test_hash_and_unknown_buckets_are_tensorflows(mill):
    import tensorflow as tf

    words = ["a", "b", "", "é" * 40, "zebra"]
    source = jsonl_source(mill, [{"word": word, "n": -n, "text": f"a {word} c"} for n, word in enumerate(words)])
    vocabulary = {"tokens": ["b", "a"], "unknown": {"buckets": 50}, "tokenizer": "whitespace"}
    steps = [lookup("word", "id", "v"), tokenize("text", "ids", "v"), {"derive": {"size": "vocabulary_size('v')"}}]
    steps += [{"hash": {"from": name, "buckets": 1000}} for name in ("word", "n")]
    features = {**dict.fromkeys(["word", "n", "id", "size"], "int64"), "ids": INTS}
    outcome = convert(mill, {"source": source, "vocabularies": {"v": vocabulary}, "steps": steps, "features": features})
    table = tf.lookup.StaticVocabularyTable(
        tf.lookup.KeyValueTensorInitializer(["b", "a"], tf.constant([0, 1], tf.int64)), 50
    )
    assert outcome.values("word") == tf.strings.to_hash_bucket_fast(words, 1000).numpy().tolist()
    assert outcome.values("n") == tf.strings.to_hash_bucket_fast([str(-n) for n in range(5)], 1000).numpy().tolist()
    assert outcome.values("id") == table.lookup(tf.constant(words)).numpy().tolist()
    assert outcome.column("ids")[4] == table.lookup(tf.constant(["a", "zebra", "c"])).numpy().tolist()
    assert outcome.values("size") == [52] * 5
