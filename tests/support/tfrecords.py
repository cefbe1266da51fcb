"""Writing TFRecord files without any of the product's code."""

import struct

import google_crc32c


def record(features, feature_lists=None):
    """Serialize a record from lists of values. None is a Feature with no kind; an empty list is one of int64."""
    from tensorflow.core.example.example_pb2 import SequenceExample

    def fill(feature, values):
        feature.SetInParent()
        if values is not None:
            kind = {int: "int64_list", float: "float_list", bytes: "bytes_list"}[type(values[0]) if values else int]
            getattr(feature, kind).SetInParent()
            getattr(feature, kind).value.extend(values)

    message = SequenceExample()
    for name, values in features.items():
        fill(message.context.feature[name], values)
    for name, steps in (feature_lists or {}).items():
        stored = message.feature_lists.feature_list[name]
        for values in steps:
            fill(stored.feature.add(), values)
    return message.SerializeToString(deterministic=True)


def write_records(path, payloads, compression=""):
    from tensorflow.python.lib.io.tf_record import TFRecordWriter

    with TFRecordWriter(str(path), compression) as writer:
        for payload in payloads:
            writer.write(payload)
    return path


def masked_crc(content):
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def framed(payload):
    length = struct.pack("<Q", len(payload))
    return length + masked_crc(length) + payload + masked_crc(payload)
