"""The argument of the commands that take either a dataset or anyone's record files."""

import os
from collections.abc import Sequence
from typing import Annotated

import typer

from recordmill.schemas.errors import RecordmillError, SpecError

Targets = Annotated[
    list[str],
    typer.Argument(
        metavar="DATASET_OR_FILES", help="A dataset's folder, or any TFRecord files or globs.", show_default=False
    ),
]


def record_files(targets: Sequence[str], split: str | None, version: str | None) -> list[str]:
    """Return the files that the arguments name, in their order, or none if they mean a dataset."""
    from recordmill.transforms.storage import storage

    paths = []
    for target in targets:
        path = storage.resolve(os.getcwd(), target)
        if storage.info(path):
            paths.append(path)
        elif storage.exists(path) or not set(target) & set("*?["):
            if len(targets) == 1:
                return []
            raise SpecError(f"give one dataset, or files, but {target} is not a file")
        elif matched := storage.match(os.getcwd(), target):
            paths += [file.path for file in matched]
        else:
            raise RecordmillError(f"no file matches {target}")
    if split is not None or version is not None:
        raise SpecError(f"--split and --version go with a dataset's folder, but {paths[0]} is a file")
    return list(dict.fromkeys(paths))
