"""Read a given vocabulary's `file`: lines of text, or a JSON or pickled mapping from token to id."""

import io
import json
from collections.abc import Iterable
from typing import Any

from recordmill.schemas.errors import SpecError, excerpt
from recordmill.transforms.sources.formats.pickle.safe import PLAIN, Refused, SafeUnpickler
from recordmill.transforms.storage import storage
from recordmill.transforms.text.given import check_distinct, parse_token_lines

_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pk", ".p")
_PICKLE_START = b"\x80"
"""The first byte of a pickle of protocol 2 or later. No UTF-8 text starts with it."""
_MAX_UNUSED_IDS = 1 << 20


def read_tokens(path: str) -> list[str]:
    """Return the tokens of a file in the order of their ids."""
    try:
        content = storage.read_bytes(path)
    except OSError as error:
        raise SpecError(f"cannot read {path}: {error.strerror or 'there is no such file'}") from None
    if path.lower().endswith(".json"):
        tokens = _in_id_order(_json_pairs(content, path), path)
    elif path.lower().endswith(_PICKLE_SUFFIXES) or content.startswith(_PICKLE_START):
        tokens = _in_id_order(_pickled_pairs(content, path), path)
    else:
        tokens = parse_token_lines(content, path)
    if not tokens:
        raise SpecError(f"{path} has no tokens")
    return tokens


def _json_pairs(content: bytes, path: str) -> Iterable[tuple[Any, Any]]:
    try:
        # An object comes as a tuple of its pairs, so that a repeated token is not lost.
        value = json.loads(content, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{path} is not valid JSON: {error}") from None
    return value if isinstance(value, tuple) else _pairs_of(value, path)


def _pickled_pairs(content: bytes, path: str) -> Iterable[tuple[Any, Any]]:
    stream = io.BytesIO(content)
    try:
        value = SafeUnpickler(stream, PLAIN).load()
    except Refused as error:
        raise SpecError(
            f"{path}: the pickle asks for {excerpt(str(error), 200)}; save a plain dict from token to id"
        ) from None
    except Exception as error:  # A damaged pickle can make the unpickler raise any error.
        raise SpecError(f"{path} cannot be read as a pickle ({type(error).__name__}: {excerpt(error, 200)})") from None
    if stream.read(1):
        raise SpecError(f"{path} holds more than one dump; save only the dict from token to id")
    return _pairs_of(value, path)


def _pairs_of(value: Any, path: str) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list):
        return zip(value, range(len(value)), strict=True)
    raise SpecError(f"{path} holds neither a mapping from token to id nor a list of tokens")


def _in_id_order(pairs: Iterable[tuple[Any, Any]], path: str) -> list[str]:
    """Return the tokens by id. An id that no token has, as 0 in Keras's `word_index`, gets a placeholder."""
    by_id: dict[int, str] = {}
    for key, index in pairs:
        token = _as_token(key, path)
        if type(index) is not int or not 0 <= index < 2**63:
            found = excerpt(index) if isinstance(index, str | float) else "something else"
            raise SpecError(
                f"{path} must map each token to a whole number from 0, but maps {excerpt(token)} to {found}"
            )
        if index in by_id:
            raise SpecError(f"{path} gives the id {index} to both {excerpt(by_id[index])} and {excerpt(token)}")
        by_id[index] = token
    size = max(by_id, default=-1) + 1
    if size - len(by_id) > _MAX_UNUSED_IDS:
        raise SpecError(
            f"{path} has {len(by_id):,} tokens but ids up to {size - 1:,}; at most {_MAX_UNUSED_IDS:,} may be unused"
        )
    tokens = [by_id.get(index, f"<unused id {index}>") for index in range(size)]
    check_distinct(tokens, "id", first=0)
    return tokens


def _as_token(key: Any, path: str) -> str:
    """Return a key as the text that `lookup` makes of such a value."""
    if type(key) not in (str, bytes, int):
        raise SpecError(f"{path} has a token of type {type(key).__name__}; tokens must be text or whole numbers")
    try:
        return (key if isinstance(key, bytes) else str(key).encode()).decode()
    except ValueError:
        raise SpecError(f"{path} has a token that is not UTF-8 text") from None
