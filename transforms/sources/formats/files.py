"""The `files` format: a row for each file, which is not opened."""

import posixpath
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from recordmill.schemas.urls import without_secrets
from recordmill.transforms.kernels.arrays import BINARY
from recordmill.transforms.rows.batch import position_of
from recordmill.transforms.rows.cells.convert import convert
from recordmill.transforms.sources.input_files import ByteRange, InputFile
from recordmill.transforms.sources.reader import Reader, Rows

_ROW_BYTES = 256


class FilesReader(Reader):
    """A reader with the columns `path`, `name` and `folder`."""

    def read(self, byte_ranges: Sequence[ByteRange]) -> Iterator[Rows]:
        step = max(self.block_bytes // _ROW_BYTES, 1)
        for start in range(0, len(byte_ranges), step):
            yield _file_rows([byte_range.file for byte_range in byte_ranges[start : start + step]])


def _folder_of(file: InputFile) -> str:
    """Return the name of a file's folder. For a member at the top of its archive, that is the archive's name."""
    folder = posixpath.dirname(without_secrets(file.path))
    if file.archives and folder == without_secrets(file.archives[0].path) + "!":
        folder = folder.removesuffix("!")
    return posixpath.basename(folder)


def _file_rows(files: Sequence[InputFile]) -> Rows:
    names = {
        "path": [file.name for file in files],
        "name": [posixpath.basename(without_secrets(file.path)) for file in files],
        "folder": [_folder_of(file) for file in files],
    }
    raw = {key: pa.array([n.encode(errors="surrogateescape") for n in names[key]], BINARY) for key in names}
    converted = {key: convert(column, "string") for key, column in raw.items()}
    return Rows(
        columns={key: column for key, (column, _) in converted.items()},
        position=np.array([position_of(file.index, 1) for file in files], np.int64),
        row_errors=[
            row_error.with_subject(key) for key, (_, row_errors) in converted.items() for row_error in row_errors
        ],
        originals=raw["path"],
        original_index=np.arange(len(files)),
    )
