"""This module turns single records into plain values, and those values into short text.

For a handful of records protobuf's own parser is quicker than `decode`, whose kernels a build would have to compile.
"""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from recordmill.schemas.base import format_size
from recordmill.schemas.manifest import FeatureInfo
from recordmill.transforms.records.packing import unpack
from recordmill.transforms.storage import storage

Record = dict[str, Any]
"""Values by feature name: numbers, strings and bytes, in lists or NumPy arrays. A missing feature is None."""
Tokens = Callable[[int], str | None]
"""The token of an id, if it has one."""
_IMAGES = {b"\xff\xd8\xff": "JPEG image", b"\x89PNG": "PNG image"}


def parse_record(payload: bytes, features: Mapping[str, FeatureInfo] | None = None) -> Record:
    """Return a record in the shapes of its `features`.

    Without them every value is a list, and bytes that are UTF-8 are text.
    Raise `ValueError` if the payload is no record, or does not fit the features.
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


def listed(value: Any) -> Any:
    """Return a value with Python's lists and numbers in place of NumPy's types."""
    if isinstance(value, list):
        return [listed(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def brief(value: Any, width: int, tokens: Tokens | None = None) -> str:
    """Return a value as one line of about `width` characters at most, with ids beside their `tokens`."""
    if value is None:
        return "missing"
    if isinstance(value, bytes):
        kind = image_kind(value)
        return f"<{kind}, {format_size(len(value))}>" if kind else _cut(repr(value[:width]), len(value), width, "bytes")
    if isinstance(value, str):
        return _cut(json.dumps(value[:width], ensure_ascii=False), len(value), width, "characters")
    if not isinstance(value, list | np.ndarray):
        token = tokens(int(value)) if tokens and isinstance(value, np.integer) else None
        plain = token and len(token) < 40 and token.isprintable() and " " not in token
        return str(value) if token is None else f"{value}:{token if plain else brief(token, 100)}"
    parts, used = [], 0
    for item, count in runs(value[: 4 * width]) if tokens else ((item, 1) for item in value):
        if width <= 0:
            break
        parts.append(brief(item, width, tokens) + (f" ×{count}" if count > 1 else ""))
        width, used = width - len(parts[-1]) - 2, used + count
    rest = [f"... {len(value) - used:,} more"] if used < len(value) else []
    return "[" + (" " if tokens else ", ").join(parts + rest) + "]"


def runs(ids: Any) -> Iterator[tuple[Any, int]]:
    """Yield each item with its number of repeats. Only a long run, such as padding, is yielded as one."""
    for _, group in groupby(ids, lambda item: item if isinstance(item, np.integer) else object()):
        items = list(group)
        yield from [(items[0], len(items))] if len(items) > 3 else ((item, 1) for item in items)


def is_textual(value: Any) -> bool:
    """Return whether a value is a string, or holds strings."""
    while isinstance(value, list | np.ndarray) and len(value):
        value = value[0]
    return isinstance(value, str)


def image_kind(content: bytes) -> str | None:
    return next((kind for mark, kind in _IMAGES.items() if content.startswith(mark)), None)


def stored_tokens(path: str, most_bytes: int = -1) -> Tokens:
    """Return a function that looks up tokens in a vocabulary's text file, or in its first `most_bytes`.

    The file is read when the first token is needed.
    """

    @functools.cache
    def lines() -> list[bytes]:
        with storage.open_read(path) as file:
            return file.read(most_bytes).split(b"\n")[:-1]

    return lambda index: lines()[index].decode() if 0 <= index < len(lines()) else None


def describe_feature(info: FeatureInfo, *, stepped: bool) -> str:
    """Return a feature's type and shape, such as `int64[-1]` or `steps of raw float32[128]`."""
    kind = f"raw {info.raw}" if info.raw else "quantized" if info.quantize else "image" if info.image else info.type
    return f"{'steps of ' * stepped}{kind}{info.shape or ''}"


def _cut(text: str, size: int, width: int, unit: str) -> str:
    return text if size <= width else f"{text[:-1]}...{text[-1]} ({size:,} {unit})"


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
