"""A saved vocabulary, read back by recordmill and by TensorFlow."""

from recordmill.transforms.text.vocabulary_files import load_vocabulary, save_vocabulary
from support.direct import convert


def test_awkward_values_keep_their_ids_through_files_and_tensorflow(mill):
    import tensorflow as tf

    values = ["a\n", "a\nb", "a\rb", "a\tb", " ", "plain", "中"]
    mill.write("in.csv", "n,value\n" + "".join(f'1,"{value}"\n' for value in values))
    spec = {
        "source": {"format": "csv", "path": "in.csv"},
        "vocabularies": {"v": {}},
        "steps": [{"lookup": {"from": "value", "to": "id", "vocabulary": "v"}}],
        "features": {"id": "int64"},
    }
    counted = convert(mill, spec)
    assert counted.values("id") == [sorted(values).index(value) for value in values]
    path = mill.folder / save_vocabulary(counted.vocabularies["v"], str(mill.folder), "v").path
    assert load_vocabulary(str(mill.folder), "v").tokens.to_pylist() == sorted(values)
    assert convert(mill, {**spec, "vocabularies": {"v": {"file": str(path)}}}).values("id") == counted.values("id")
    index = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer(str(path), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
    assert tf.lookup.StaticHashTable(lines, -1)[tf.constant(values[3:])].numpy().tolist() == counted.values("id")[3:]
