"""Besides shards and rejects, a pass over a part leaves its state: what a later version needs, to go without it."""

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from recordmill.schemas.parts import KeptFile
from recordmill.transforms.accounting.counts import Counts
from recordmill.transforms.kernels.crc import crc32c
from recordmill.transforms.kernels.spans import as_bytes
from recordmill.transforms.output.dropped import Pairs
from recordmill.transforms.runtime.pickles import dump_summary, load_summary
from recordmill.transforms.stats.collector import Key, Summary
from recordmill.transforms.storage import storage

_SIZE_BYTES = 8
_CODEC = "zstd"


@dataclass
class State:
    """A part with large partial results has several states. All but the last hold nothing else."""

    partials: list[tuple[str, bytes]] = field(default_factory=list)
    """The tables of the partial results in Arrow's stream format, each with the name of its analysis."""
    counts: Counts = field(default_factory=Counts)
    summaries: dict[Key, Summary] = field(default_factory=dict)
    dropped_pairs: Pairs = field(default_factory=dict)
    media: dict[str, str | None] = field(default_factory=dict)
    """The size and time of each media file that was asked for, if it was there."""


def save_state(state: State, folder: str, path: str) -> KeptFile:
    plain = dump_summary(state)
    content = len(plain).to_bytes(_SIZE_BYTES, "little") + pa.compress(plain, _CODEC, asbytes=True)
    storage.write_bytes(storage.join(folder, path), content)
    return KeptFile(path=path, bytes=len(content), crc32c=crc32c(as_bytes(content), 0))


def last_state(folder: str, files: Sequence[KeptFile]) -> State | None:
    """Return the last of a record's states, or None if any of their files is missing or damaged."""
    content = None
    for file in files:
        content = storage.read_if_present(storage.join(folder, file.path))
        if content is None or crc32c(as_bytes(content), 0) != file.crc32c:
            return None
    with contextlib.suppress(pickle.UnpicklingError):
        return None if content is None else _decode(content)
    return None


def earlier_states(folder: str, files: Sequence[KeptFile]) -> Iterator[State]:
    """Yield the states before the last, once `last_state` has found them whole."""
    return (_decode(storage.read_bytes(storage.join(folder, file.path))) for file in files[:-1])


def _decode(content: bytes) -> State:
    size = int.from_bytes(content[:_SIZE_BYTES], "little")
    return load_summary(pa.decompress(content[_SIZE_BYTES:], size, _CODEC, asbytes=True))
