"""The number of rows in a batch of a Parquet file is chosen here, so that a batch stays small however it unpacks."""

from collections.abc import Callable, Collection

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from recordmill.transforms.sources.formats.tables import MOST_ROWS

_SAMPLE_ROWS = 32
_MOST_EXCESS = 16
"""If every row has a dictionary's longest value, a batch may be this many times its usual size."""
_FEW_VALUES = 4096
_INDEX_BITS = 10
"""A dictionary with longer indices has over a thousand values, so most are short: writers stop at about a megabyte."""


class BatchSizes:
    """The footer hides what dictionaries unpack to, so their longest values count too, and so do the last rows read."""

    def __init__(
        self, parquet: pq.ParquetFile, reopen: Callable[..., pq.ParquetFile], names: Collection[str], block_bytes: int
    ) -> None:
        self.parquet, self.reopen, self.names, self.block_bytes = parquet, reopen, list(names), block_bytes
        self.leaves = [leaf for leaf, path in enumerate(parquet.reader.column_paths) if path[0] in names]
        self.last: pa.RecordBatch | None = None

    def rows_for(self, index: int) -> int:
        """Return how many rows of a row group to read at once."""
        group = self.parquet.metadata.row_group(index)
        sample = self.last or next(self.parquet.iter_batches(_SAMPLE_ROWS, [index], self.names, False), None)
        size = 0
        for leaf in self.leaves:
            chunk = group.column(leaf)
            size += max(chunk.total_uncompressed_size, 4 * chunk.num_values)
            if self._may_repeat_long_values(chunk):
                size += chunk.num_values * self._longest_value(index, leaf) // _MOST_EXCESS
        row_bytes = max(size / group.num_rows, sample.nbytes / len(sample) if sample else 0, 1)
        return min(max(int(self.block_bytes / row_bytes), 1), MOST_ROWS)

    def _may_repeat_long_values(self, chunk: pq.ColumnChunkMetaData) -> bool:
        """Tell from the footer alone whether a dictionary is worth a look, which costs as much as reading it."""
        if chunk.num_values <= _FEW_VALUES or chunk.physical_type != "BYTE_ARRAY" or not chunk.has_dictionary_page:
            return False
        index_bytes = chunk.total_compressed_size - (chunk.data_page_offset - chunk.dictionary_page_offset)
        dictionary_bytes = chunk.total_uncompressed_size - index_bytes
        is_large = dictionary_bytes * MOST_ROWS > _MOST_EXCESS * self.block_bytes
        return bool(is_large and 8 * index_bytes <= _INDEX_BITS * chunk.num_values)

    def _longest_value(self, index: int, leaf: int) -> int:
        reader = self.reopen(read_dictionary=[leaf]).reader
        # The dictionary comes with the first rows that have a value.
        for batch in reader.iter_batches(_FEW_VALUES, [index], [leaf], False):
            values = batch.column(0)
            while pa.types.is_nested(values.type):
                values = values.field(0) if pa.types.is_struct(values.type) else values.values
            if not pa.types.is_dictionary(values.type):
                break
            if len(values.dictionary):
                return int(pc.max(pc.binary_length(values.dictionary)).as_py())
        return 0
