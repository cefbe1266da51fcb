"""Decode one record to Python values with protobuf's own parser.

For a handful of records that is faster than `examples.py`, whose kernels a build would have to compile.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from recordmill.schemas.manifest import FeatureInfo
from recordmill.transforms.records.raw_numbers import unpack

Record = dict[str, Any]
"""Values by feature name: numbers, strings and bytes, in lists or NumPy arrays. A missing feature is None."""


def parse_record(payload: bytes, features: Mapping[str, FeatureInfo] | None = None) -> Record:
    """Decode a record to the shapes of its `features`.

    Without `features`, every value is a list, and bytes that are valid UTF-8 become text.

    Raises:
        ValueError: If the payload is not a record, or does not fit the features.
    """
    try:
        message = _message_class().FromString(payload)
    except DecodeError:
        raise ValueError("the record is neither an Example nor a SequenceExample") from None
    context = {entry.key: entry.value for entry in message.context.entries}
    steps = {entry.key: entry.value.steps for entry in message.lists.entries}
    if features is None:
        record = {name: _values(context[name], None) for name in sorted(context)}
        for name in sorted(steps):
            record[f"{name} (feature list)" if name in context else name] = [_values(s, None) for s in steps[name]]
        return record
    record = dict.fromkeys(features)
    for name, info in features.items():
        if name in steps:
            record[name] = [_values(step, info) for step in steps[name]]
        elif name in context:
            record[name] = _values(context[name], info)
    return record


def _values(feature: Any, info: FeatureInfo | None) -> Any:
    kind = feature.WhichOneof("kind")
    if kind is None:
        return None
    values = getattr(feature, kind).value
    if kind != "bytes":
        array = np.array(values, kind)
    elif info is None:
        return [_text_or_bytes(value) for value in values]
    elif info.raw or info.quantize:
        array = unpack(np.frombuffer(b"".join(values), np.uint8), info.raw, info.quantize)
    else:
        array = np.array([value.decode() if info.type == "string" else value for value in values], object)
    return array if info is None else array.reshape(info.shape)[()]


def _text_or_bytes(value: bytes) -> str | bytes:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value


@functools.cache
def _message_class() -> Any:
    """Return a message class with the wire format of SequenceExample. An Example parses as the context of one."""
    field = descriptor_pb2.FieldDescriptorProto
    scalars = {
        "bytes": field.TYPE_BYTES,
        "float": field.TYPE_FLOAT,
        "int64": field.TYPE_INT64,
        "key": field.TYPE_STRING,
    }
    messages = {
        "Bytes": ["value bytes*"],
        "Floats": ["value float*"],
        "Ints": ["value int64*"],
        "Feature": ["bytes Bytes", "float32 Floats", "int64 Ints"],
        "Steps": ["steps Feature*"],
        "NamedFeature": ["key key", "value Feature"],
        "NamedSteps": ["key key", "value Steps"],
        "Context": ["entries NamedFeature*"],
        "Lists": ["entries NamedSteps*"],
        "Record": ["context Context", "lists Lists"],
    }
    file = descriptor_pb2.FileDescriptorProto(name="record.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (key, kind) in enumerate(map(str.split, fields), 1):
            label = field.LABEL_REPEATED if kind.endswith("*") else field.LABEL_OPTIONAL
            kind = kind.removesuffix("*")
            typed = {"type": scalars[kind]} if kind in scalars else {"type": field.TYPE_MESSAGE, "type_name": kind}
            message.field.add(name=key, number=number, label=label, **typed)
        if name == "Feature":
            message.oneof_decl.add(name="kind")
            for member in message.field:
                member.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Record"))
