"""The report's reads from a version's folder. Each is bounded, whatever the size of the dataset."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from recordmill.schemas.manifest import Manifest
from recordmill.schemas.spec import Spec
from recordmill.schemas.statistics import SplitStatistics, Statistics
from recordmill.transforms.kernels.arrays import Indices, canonical, numbers_of
from recordmill.transforms.records.containers.registry import container_of
from recordmill.transforms.records.formatting import TokenLookup, load_token_lookup
from recordmill.transforms.storage import storage

_SPLITS = 4
_RECORD_BYTES, _REJECT_BYTES, _TOKEN_BYTES = 8 << 20, 8 << 20, 1 << 20
_FILES, _COUNTED_TOKENS = 4, 2_000_000


@dataclass
class ReportedVersion:
    """The version that a report describes."""

    spec: Spec
    manifest: Manifest
    statistics: Statistics
    folder: str
    _tokens: dict[str, TokenLookup] = field(default_factory=dict)

    @property
    def compared(self) -> dict[int, tuple[str, SplitStatistics]]:
        """The first few splits that have records, by index. They are shown side by side."""
        filled = [(index, split) for index, split in enumerate(self.statistics.splits.items()) if split[1].records]
        return dict(filled[:_SPLITS])

    def tokens(self, vocabulary: str | None) -> TokenLookup | None:
        """Return the function from a vocabulary's ids to its tokens, or None without a vocabulary."""
        if vocabulary is None:
            return None
        path = storage.join(self.folder, self.manifest.vocabularies[vocabulary].path)
        return self._tokens.setdefault(vocabulary, load_token_lookup(path, _TOKEN_BYTES))

    def token_counts(self, vocabulary: str) -> Indices | None:
        """Return each token's count in descending order, or None if the vocabulary is huge or was not counted."""
        import pyarrow.parquet as pq

        info = self.manifest.vocabularies[vocabulary]
        if not self.spec.vocabularies[vocabulary].counted or info.size > _COUNTED_TOKENS:
            return None
        with storage.open_read(storage.join(self.folder, f"{info.path.removesuffix('.txt')}.parquet")) as file:
            column = pq.ParquetFile(file).read(["count"], use_threads=False)["count"]
        counts = numbers_of(canonical(column), np.int64)
        return np.sort(counts[counts > 0])[::-1]

    def first_records(self, split: str) -> Iterator[bytes]:
        """Yield the first serialised records of a split, up to a total size."""
        bytes_left = _RECORD_BYTES
        for shard in [shard for shard in self.manifest.splits[split].shards if shard.records][:_FILES]:
            taken = 0
            for payload in container_of(self.manifest).first_payloads(self.folder, shard, bytes_left):
                bytes_left, taken = bytes_left - len(payload), taken + 1
                yield payload
            if taken < shard.records:
                return

    def rejects(self, per_reason: int) -> dict[str, list[dict[str, Any]]]:
        """Return a few rejects for each reason, from the start of the first files. A `row` is truncated JSON text."""
        found: dict[str, list[dict[str, Any]]] = {reason: [] for reason in self.manifest.rejected}
        paths = self.manifest.rejected_files[:_FILES]
        for path in paths:
            with storage.open_read(storage.join(self.folder, path)) as file:
                content = file.read(_REJECT_BYTES // len(paths))
            for reason, samples in found.items():
                samples += islice(_find_rejects(content, reason, 20 * per_reason), per_reason - len(samples))
        return found


def _find_rejects(content: bytes, reason: str, max_lines: int) -> Iterator[dict[str, Any]]:
    """Yield the rejects with this reason that show their row, from the first `max_lines` lines that mention it."""
    end = 0
    for _ in range(max_lines):
        at = content.find(f'"reason": "{reason}"'.encode(), end)
        if at < 0:
            return
        start, end = content.rfind(b"\n", 0, at) + 1, content.find(b"\n", at) + 1 or len(content)
        head, has_row, row = content[start:end].partition(b', "row": ')
        if has_row and not row.startswith(b"null}") and (reject := json.loads(head + b"}"))["reason"] == reason:
            yield {**reject, "row": row[:1200].decode(errors="ignore").removesuffix("}\n")}
