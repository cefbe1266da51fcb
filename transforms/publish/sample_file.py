"""The file in which a version stores its sample of row hashes."""

import json
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recordmill.transforms.stats.row_sample import RowSample
from recordmill.transforms.storage import storage

ROW_SAMPLE = "row_sample.parquet"
_LARGEST = b"largest"


def sample_bytes(samples: Mapping[str, RowSample]) -> bytes:
    """Return a Parquet file with the columns `split`, `hash` and `count`."""
    sizes = [len(sample.hashes) for sample in samples.values()]
    columns = {
        "split": pa.DictionaryArray.from_arrays(np.repeat(np.arange(len(samples)), sizes), list(samples)),
        "hash": np.concatenate([sample.hashes for sample in samples.values()]),
        "count": np.concatenate([sample.counts for sample in samples.values()]),
    }
    largest = json.dumps({name: sample.largest for name, sample in samples.items()})
    sink = pa.BufferOutputStream()
    table = pa.table(columns, metadata={_LARGEST: largest})
    pq.write_table(table, sink, use_dictionary=["split", "count"], write_page_checksum=True)
    return bytes(sink.getvalue())


def read_samples(path: str) -> dict[str, RowSample] | None:
    """Return each split's sample, or None if the file is missing or damaged."""
    content = storage.read_if_present(path) or b""
    try:
        table = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read(use_threads=False)
        largest = json.loads(table.schema.metadata[_LARGEST])
        splits, hashes, counts = (table[name].to_numpy() for name in ("split", "hash", "count"))
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return {name: RowSample(hashes[splits == name], counts[splits == name], largest[name]) for name in largest}
