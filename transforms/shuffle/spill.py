"""Tables pass through Beam's shuffle as bytes, or, on one machine, as handles to files."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

import pyarrow as pa


@dataclass(frozen=True)
class Block:
    """A block holds rows of a table in Arrow's stream format."""

    place: str | bytes
    """A file's path, or the content itself."""
    start: int
    stop: int
    nbytes: int
    alone: bool = True
    """Whether no other block shares its file."""

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def folder(self) -> str | None:
        """The folder of its file, if it has one."""
        return os.path.dirname(self.place) if isinstance(self.place, str) else None

    def load(self) -> pa.Table:
        with pa.memory_map(self.place) if isinstance(self.place, str) else contextlib.nullcontext(self.place) as source:
            table = deserialise(source).slice(self.start, len(self))
        if self.alone or not len(self):
            return table
        # A slice would keep megabytes of its file mapped for each column, and a bucket has a slice of every run.
        return pa.table([pa.concat_arrays(column.chunks) for column in table.columns], schema=table.schema)

    def slice(self, start: int, stop: int) -> "Block":
        if stop - start == len(self):
            return self
        if isinstance(self.place, bytes):
            return Spool().put(self.load()[start:stop])
        nbytes = self.nbytes * (stop - start) // len(self)
        return replace(self, start=self.start + start, stop=self.start + stop, nbytes=nbytes, alone=False)

    def release(self) -> None:
        """Free the disk after the block's only use. Files are used only where bundles are never retried."""
        if self.alone and isinstance(self.place, str):
            os.remove(self.place)


@dataclass(frozen=True)
class Spool:
    """Blocks wait in a folder that every worker can read or, without one, in the blocks themselves."""

    folder: str | None = None

    def put(self, table: pa.Table) -> Block:
        if self.folder is None:
            return Block(serialise(table), 0, len(table), table.nbytes)
        os.makedirs(self.folder, exist_ok=True)
        path = os.path.join(self.folder, f"{uuid.uuid4().hex}.arrows")
        with pa.OSFile(path, "wb") as file:
            write_table(table, file)
        return Block(path, 0, len(table), table.nbytes)

    def park(self, block: Block) -> Block:
        """Return the block with its content out of memory."""
        return self.put(block.load()) if isinstance(block.place, bytes) else block


@contextlib.contextmanager
def scratch_spool(parent: str | None = None) -> Iterator[Spool]:
    """Give a spool on this worker's own disk, by default among its temporary files."""
    with tempfile.TemporaryDirectory(prefix="recordmill-", dir=parent) as folder:
        yield Spool(folder)


def serialise(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    write_table(table, sink)
    return sink.getvalue().to_pybytes()


def deserialise(source: bytes | pa.NativeFile) -> pa.Table:
    return pa.ipc.open_stream(source, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def write_table(table: pa.Table, sink: pa.NativeFile | BinaryIO) -> None:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
