"""Batch sizes for Parquet files, chosen so that a decoded batch stays small."""

from collections.abc import Callable, Collection

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from recordmill.transforms.sources.formats.tables import MAX_BATCH_ROWS

_SAMPLE_ROWS = 32
_MAX_EXCESS = 16
"""The factor by which a batch may exceed its target size if every row has its dictionary's longest value."""
_FEW_VALUES = 4096
_INDEX_BITS = 10
"""Wider indices mean over a thousand values, and so short ones: writers cap a dictionary at about a megabyte."""


class BatchSizes:
    """An estimator of the rows per batch.

    The footer omits the decoded size of dictionary columns. So the estimate also uses each dictionary's longest value,
    and the size of the previous batch, which the caller stores in `last`.
    """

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
                size += chunk.num_values * self._longest_value(index, leaf) // _MAX_EXCESS
        row_bytes = max(size / group.num_rows, sample.nbytes / len(sample) if sample else 0, 1)
        return min(max(int(self.block_bytes / row_bytes), 1), MAX_BATCH_ROWS)

    def _may_repeat_long_values(self, chunk: pq.ColumnChunkMetaData) -> bool:
        """Return whether the footer suggests that a dictionary has long values. Reading it to check is costly."""
        if chunk.num_values <= _FEW_VALUES or chunk.physical_type != "BYTE_ARRAY" or not chunk.has_dictionary_page:
            return False
        index_bytes = chunk.total_compressed_size - (chunk.data_page_offset - chunk.dictionary_page_offset)
        dictionary_bytes = chunk.total_uncompressed_size - index_bytes
        is_large = dictionary_bytes * MAX_BATCH_ROWS > _MAX_EXCESS * self.block_bytes
        return bool(is_large and 8 * index_bytes <= _INDEX_BITS * chunk.num_values)

    def _longest_value(self, index: int, leaf: int) -> int:
        """Return the size of the longest value in the dictionary of one column of a row group."""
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
