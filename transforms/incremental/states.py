"""The state files of a partition: the counts, statistics and partial results that a build needs to skip reading it.

A file holds the size of a pickle, and then that pickle compressed with zstd.
"""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from recordmill.schemas.partitions import KeptFile
from recordmill.transforms.accounting.counts import Counts
from recordmill.transforms.kernels.arrays import Indices
from recordmill.transforms.kernels.crc import crc32c
from recordmill.transforms.kernels.spans import as_bytes
from recordmill.transforms.output.dropped import Pairs
from recordmill.transforms.runtime.safe_pickle import dump_summary, load_summary
from recordmill.transforms.stats.collector import Summary, SummaryKey
from recordmill.transforms.storage import storage

_SIZE_BYTES = 8
_CODEC, _LEVEL = "zstd", -7
"""States hold mostly hashes, which the slower levels do not shrink any further."""


@dataclass
class State:
    """The content of one state file. Large partial results spill into extra states, which hold nothing else."""

    partials: list[tuple[str, bytes]] = field(default_factory=list)
    """The tables of the partial results in Arrow's stream format, each with the name of its analysis."""
    counts: Counts = field(default_factory=Counts)
    summaries: dict[SummaryKey, Summary] = field(default_factory=dict)
    dropped_pairs: Pairs = field(default_factory=dict)
    media: dict[str, str | None] = field(default_factory=dict)
    """The size and time of each media file that the steps requested, or None for a missing one."""
    summarized: Indices | None = None
    """If the pass summarizes only the rows of a list, the ids of those that the states hold."""


def save_state(state: State, folder: str, path: str) -> KeptFile:
    """Write a state to the relative `path` in a version's folder."""
    plain = dump_summary(state)
    content = len(plain).to_bytes(_SIZE_BYTES, "little") + pa.Codec(_CODEC, _LEVEL).compress(plain, asbytes=True)
    storage.write_bytes(storage.join(folder, path), content)
    return KeptFile(path=path, bytes=len(content), crc32c=crc32c(as_bytes(content), 0))


def load_last_state(folder: str, files: Sequence[KeptFile]) -> State | None:
    """Return the last of a record's states, or None if any of their files is missing or damaged."""
    content = None
    for file in files:
        content = storage.read_if_present(storage.join(folder, file.path))
        if content is None or crc32c(as_bytes(content), 0) != file.crc32c:
            return None
    try:
        return None if content is None else _decode(content)
    except pickle.UnpicklingError:
        return None


def load_earlier_states(folder: str, files: Sequence[KeptFile]) -> Iterator[State]:
    """Yield all states but the last. Call `load_last_state` first, which verifies their checksums."""
    return (_decode(storage.read_bytes(storage.join(folder, file.path))) for file in files[:-1])


def _decode(content: bytes) -> State:
    size = int.from_bytes(content[:_SIZE_BYTES], "little")
    return load_summary(pa.decompress(content[_SIZE_BYTES:], size, _CODEC, asbytes=True))
