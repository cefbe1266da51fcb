"""The container of each `output.format`."""

from recordmill.schemas.manifest import Manifest
from recordmill.schemas.output import Output
from recordmill.transforms.records.containers.array_record import ArrayRecord
from recordmill.transforms.records.containers.container import Container
from recordmill.transforms.records.containers.tfrecord import TFRecord

_CONTAINERS: dict[str, type[Container]] = {"tfrecord": TFRecord, "arrayrecord": ArrayRecord}


def container_of(options: Output | Manifest) -> Container:
    """Return the container that a spec's `output` asks for, or that a version was written with."""
    return _CONTAINERS[options.format](options.compression)
