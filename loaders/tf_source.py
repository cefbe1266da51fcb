"""The feature spec for `tf.io.parse_*`, and the standalone Python source that `recordmill parser` prints."""

import math
from typing import Any

from recordmill.loaders.padding import fillers, has_variable_length, unpaddable_features
from recordmill.schemas.manifest import FeatureInfo, Manifest

Declaration = tuple[str, str, dict[str, Any]]
"""The name of a class in `tf.io`, its dtype, and its other arguments. `partitions` are uniform row lengths."""

SIGNED = {"uint32": "int32", "uint64": "int64"}
"""The raw types that `tf.io.decode_raw` cannot read, each with the signed type to read and then bitcast."""

_UNPACK = '''
def _unpack(strings, dtype, shape, convert=tf.identity):
    """The numbers in each byte string. Strings of varying length, as a -1 in `shape` allows, give ragged rows."""
    flat = tf.reshape(strings, [-1])
    numbers = convert(tf.io.decode_raw(tf.strings.reduce_join(flat), dtype))
    if shape[:1] != [-1]:
        return tf.reshape(numbers, [-1, *shape] if strings.shape.rank else shape)
    numbers = tf.reshape(numbers, shape)
    if not strings.shape.rank:
        return numbers
    width = dtype.size * tf.TensorShape(shape[1:]).num_elements()
    return tf.RaggedTensor.from_row_lengths(numbers, tf.cast(tf.strings.length(flat) // width, tf.int64))
'''
_PAD = '''
def pad(batch, label=(), fill=None):
    """Pad the lists of a batch: dataset.map(parse).ragged_batch(32).map(pad).

    Ids without a pad token have None in PADDING. Name them in `label` to pad with -100, or give `fill={NAME: VALUE}`.
    """
    padded, labels = dict(batch), [label] if isinstance(label, str) else label
    for name, value in batch.items():
        if isinstance(value, tf.RaggedTensor):
            padding = (fill or {}).get(name, PADDING.get(name))
            if padding is None and name not in labels:
                raise ValueError(f"{name!r} has no pad token; pass fill={{{name!r}: VALUE}} or label={name!r}")
            padded[name] = value.to_tensor(tf.constant(-100 if padding is None else padding, value.dtype))
    return padded'''


def stored_type(info: FeatureInfo) -> str:
    return "string" if info.type == "bytes" else info.type


def declarations(manifest: Manifest) -> tuple[dict[str, Declaration], dict[str, Declaration]]:
    """Return the declarations of the features, and those of the feature lists."""
    absent = {name: pair[1] for name, pair in fillers(manifest, None).items()}
    return (
        {name: _declare(info, absent[name], is_feature_list=False) for name, info in manifest.features.items()},
        {name: _declare(info, absent[name], is_feature_list=True) for name, info in manifest.feature_lists.items()},
    )


def _declare(info: FeatureInfo, absent: Any, *, is_feature_list: bool) -> Declaration:
    packed, dtype = bool(info.raw or info.quantize), stored_type(info)
    shape = [] if packed else info.shape
    if shape[:1] == [-1]:
        return "RaggedFeature", dtype, {"partitions": shape[1:]} if shape[1:] else {}
    if is_feature_list:
        return "FixedLenSequenceFeature", dtype, {"shape": shape} | ({"allow_missing": True} if info.optional else {})
    default = {"default_value": b"" if packed else absent} if info.optional else {}
    return "FixedLenFeature", dtype, {"shape": shape} | default


def parser_source(manifest: Manifest) -> str:
    """Return a module that parses the records with TensorFlow alone. Feature names appear only as ASCII literals."""
    features, lists = declarations(manifest)
    lines = ['"""Parse the records of a recordmill dataset: dataset.map(parse)."""', "", "import tensorflow as tf", ""]
    lines += _dict_lines("FEATURES", features)
    if manifest.record_type == "example":
        body = ["record = tf.io.parse_single_example(serialized, FEATURES)"]
    else:
        lines += _dict_lines("FEATURE_LISTS", lists)
        body = [
            "context, steps = tf.io.parse_single_sequence_example(serialized, FEATURES, FEATURE_LISTS)",
            "record = {**context, **steps}",
        ]
    packed = {name: info for name, info in manifest.all_features.items() if info.raw or info.quantize}
    body += [_unpack_line(name, info, name in lists) for name, info in packed.items()]
    lines += ["", _UNPACK.rstrip()] if packed else []
    lines += ["", "", "def parse(serialized):", *(f"    {line}" for line in [*body, "return record"])]
    return "\n".join([*lines, *_padding_lines(manifest)])


def _dict_lines(title: str, declared: dict[str, Declaration]) -> list[str]:
    """Return the lines that assign a dict of declarations to the name `title`."""
    lines = [f"{title} = {{"]
    for name, (kind, dtype, options) in declared.items():
        arguments = [str(options["shape"]), f"tf.{dtype}"] if "shape" in options else [f"tf.{dtype}"]
        arguments += [f"{key}={_argument(key, dtype, options)}" for key in options if key != "shape"]
        lines.append(f"    {name!a}: tf.io.{kind}({', '.join(arguments)}),")
    return [*lines, "}"]


def _argument(key: str, dtype: str, options: dict[str, Any]) -> str:
    value = options[key]
    if key == "partitions":
        return f"[{', '.join(f'tf.io.RaggedFeature.UniformRowLength({length})' for length in value)}]"
    literal = _literal(value)
    if key == "default_value" and options["shape"]:
        return f"tf.constant({literal}, shape={options['shape']}, dtype=tf.{dtype})"
    return literal


def _literal(value: Any) -> str:
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else ascii(value)


def _padding_lines(manifest: Manifest) -> list[str]:
    """Return the lines of the function `pad`, or none if no feature's length varies."""
    padding, without_fill = {}, unpaddable_features(manifest)
    for name, (pad, absent) in fillers(manifest, None).items():
        info = manifest.all_features[name]
        if has_variable_length(manifest, name):
            padding[name] = None if name in without_fill else pad
        elif info.optional and (info.raw or info.quantize):
            padding[name] = absent
    if not padding:
        return []
    return ["", "", "PADDING = {", *(f"    {name!a}: {_literal(pad)}," for name, pad in padding.items()), "}", "", _PAD]


def _unpack_line(name: str, info: FeatureInfo, is_feature_list: bool) -> str:
    """Return the line that decodes a raw or quantized feature.

    An optional feature of fixed shape gains a first dimension, of length 0 where it is absent.
    """
    shape = [-1, *info.shape] if info.optional and not is_feature_list and info.shape[:1] != [-1] else info.shape
    if info.quantize:
        low, high = info.quantize
        scale = f"tf.cast(q, tf.float64) * {high - low!r} / 255 + {(high - low) / 512!r} + {low!r}"
        dtype, convert = "uint8", f", lambda q: tf.cast({scale}, tf.float32)"
    else:
        dtype = SIGNED.get(str(info.raw), str(info.raw))
        convert = f", lambda bits: tf.bitcast(bits, tf.{info.raw})" if dtype != info.raw else ""
    return f"record[{name!a}] = _unpack(record[{name!a}], tf.{dtype}, {shape}{convert})"
