"""What the report reads from a version's folder. Every read is bounded, whatever the size of the dataset."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recordmill.schemas.manifest import Manifest
from recordmill.schemas.spec import Spec
from recordmill.schemas.statistics import SplitStatistics, Statistics
from recordmill.transforms.kernels.arrays import Indices, canonical, numbers_of
from recordmill.transforms.records.containers.registry import container_of
from recordmill.transforms.records.display import Tokens, stored_tokens
from recordmill.transforms.storage import storage

_SPLITS = 4
_RECORD_BYTES, _REJECT_BYTES, _TOKEN_BYTES = 8 << 20, 8 << 20, 1 << 20
_FILES, _COUNTED_TOKENS = 4, 2_000_000


@dataclass
class ReportedVersion:
    spec: Spec
    manifest: Manifest
    statistics: Statistics
    folder: str
    _tokens: dict[str, Tokens] = field(default_factory=dict)

    @property
    def compared(self) -> dict[int, tuple[str, SplitStatistics]]:
        """The splits that are shown side by side, by their index."""
        filled = [(index, split) for index, split in enumerate(self.statistics.splits.items()) if split[1].records]
        return dict(filled[:_SPLITS])

    def tokens(self, vocabulary: str | None) -> Tokens | None:
        if vocabulary is None:
            return None
        path = storage.join(self.folder, self.manifest.vocabularies[vocabulary].path)
        return self._tokens.setdefault(vocabulary, stored_tokens(path, _TOKEN_BYTES))

    def token_counts(self, vocabulary: str) -> Indices | None:
        """How often each token was seen, commonest first, if the vocabulary was counted and is not huge."""
        import pyarrow.parquet as pq

        info = self.manifest.vocabularies[vocabulary]
        if not self.spec.vocabularies[vocabulary].counted or info.size > _COUNTED_TOKENS:
            return None
        with storage.open_read(storage.join(self.folder, f"{info.path.removesuffix('.txt')}.parquet")) as file:
            column = pq.ParquetFile(file).read(["count"], use_threads=False)["count"]
        counts = numbers_of(canonical(column), np.int64)
        return np.sort(counts[counts > 0])[::-1]

    def payloads(self, split: str) -> Iterator[bytes]:
        """The first records of a split, as far as they are small enough."""
        room = _RECORD_BYTES
        for shard in [shard for shard in self.manifest.splits[split].shards if shard.records][:_FILES]:
            taken = 0
            for payload in container_of(self.manifest).first_payloads(self.folder, shard, room):
                room, taken = room - len(payload), taken + 1
                yield payload
            if taken < shard.records:
                return

    def rejects(self, each: int) -> dict[str, list[dict[str, Any]]]:
        """Up to `each` rejects a reason, from the heads of the first files. A `row` is the start of its JSON."""
        found: dict[str, list[dict[str, Any]]] = {reason: [] for reason in self.manifest.rejected}
        paths = self.manifest.rejected_files[:_FILES]
        for path in paths:
            with storage.open_read(storage.join(self.folder, path)) as file:
                content = file.read(_REJECT_BYTES // len(paths))
            for reason, samples in found.items():
                at, tries = 0, 20 * each
                while len(samples) < each and tries and (at := content.find(f'"reason": "{reason}"'.encode(), at)) >= 0:
                    start, end = content.rfind(b"\n", 0, at) + 1, content.find(b"\n", at) + 1 or len(content)
                    head, whole, row = content[start:end].partition(b', "row": ')
                    if (
                        whole
                        and not row.startswith(b"null}")
                        and (reject := json.loads(head + b"}"))["reason"] == reason
                    ):
                        samples.append({**reject, "row": row[:1200].decode(errors="ignore").removesuffix("}\n")})
                    at, tries = end, tries - 1
        return found
