"""Spilled tables. They pass between phases as bytes or, on one machine, as references to files."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

import pyarrow as pa

_SMALL_BYTES = 4 << 10


@dataclass(frozen=True)
class Block:
    """The rows `start` to `stop` of a table that is stored in Arrow's stream format."""

    source: str | bytes
    """A file's path, or the content itself."""
    start: int
    stop: int
    nbytes: int
    owns_file: bool = True
    """Whether no other block refers to its file."""
    folder: str | None = None
    """The folder of the store that it was put in, if that has one."""

    def __len__(self) -> int:
        return self.stop - self.start

    def load(self) -> pa.Table:
        if isinstance(self.source, bytes):
            table = deserialise(self.source)
        else:
            with pa.memory_map(self.source) as file:
                table = deserialise(file)
        table = table.slice(self.start, len(self))
        if self.owns_file or not len(self):
            return table
        # Copy: a view would keep megabytes of the file mapped for each column, and a bucket has a slice of every run.
        return pa.table([pa.concat_arrays(column.chunks) for column in table.columns], schema=table.schema)

    def slice(self, start: int, stop: int) -> "Block":
        """Return some of the rows: a reference into the same file, or a copy of the bytes."""
        if stop - start == len(self):
            return self
        if isinstance(self.source, bytes):
            return replace(SpillStore().put(self.load()[start:stop]), folder=self.folder)
        nbytes = self.nbytes * (stop - start) // len(self)
        return replace(self, start=self.start + start, stop=self.start + stop, nbytes=nbytes, owns_file=False)

    def release(self) -> None:
        """Delete the file after the block's only use. Files are used only where bundles are never retried."""
        if self.owns_file and isinstance(self.source, str):
            os.remove(self.source)


@dataclass(frozen=True)
class SpillStore:
    """Where tables are spilled: a folder that every worker can read or, without one, the blocks themselves."""

    folder: str | None = None

    def put(self, table: pa.Table) -> Block:
        if self.folder is None:
            return Block(serialise(table), 0, len(table), table.nbytes)
        os.makedirs(self.folder, exist_ok=True)
        path = os.path.join(self.folder, f"{uuid.uuid4().hex}.arrows")
        with pa.OSFile(path, "wb") as file:
            write_table(table, file)
        return Block(path, 0, len(table), table.nbytes, folder=self.folder)

    def put_unless_small(self, table: pa.Table) -> Block:
        """Like `put`, but keep a tiny table in its block. Use it only where few such tables can arise."""
        if table.nbytes > _SMALL_BYTES:
            return self.put(table)
        return Block(serialise(table), 0, len(table), table.nbytes, folder=self.folder)

    def move_to_disk(self, block: Block) -> Block:
        """Return the block, first writing it to the folder if it is held in memory."""
        return self.put(block.load()) if isinstance(block.source, bytes) else block


@contextlib.contextmanager
def temporary_spill(parent: str | None = None) -> Iterator[SpillStore]:
    """Yield a store in a temporary folder on this worker's disk, under `parent` if given."""
    if parent:
        os.makedirs(parent, exist_ok=True)  # Tiny blocks name a folder that may have no file yet.
    with tempfile.TemporaryDirectory(prefix="recordmill-", dir=parent) as folder:
        yield SpillStore(folder)


def serialise(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    write_table(table, sink)
    return sink.getvalue().to_pybytes()


def deserialise(source: bytes | pa.NativeFile) -> pa.Table:
    return pa.ipc.open_stream(source, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def write_table(table: pa.Table, sink: pa.NativeFile | BinaryIO) -> None:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
