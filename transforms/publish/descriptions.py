"""This module makes the files that describe a version, besides its manifest."""

from pydantic import BaseModel

from recordmill.schemas.loading import spec_data
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.spec import Spec
from recordmill.schemas.statistics import Statistics
from recordmill.schemas.urls import without_secret_paths
from recordmill.schemas.yaml_file import dump_yaml
from recordmill.transforms.dataset import versions
from recordmill.transforms.publish.protos import schema_text, statistics_files
from recordmill.transforms.publish.tfds import tfds_files
from recordmill.transforms.report.page import REPORT, report_bytes


def describe_version(spec: Spec, manifest: Manifest, statistics: Statistics, folder: str) -> dict[str, bytes]:
    """Return the content of each file by name. The shards, vocabularies and rejects are already in `folder`."""
    return {
        "spec.yaml": dump_yaml(without_secret_paths(spec_data(spec))).encode(),
        "schema.pbtxt": schema_text(manifest).encode(),
        **statistics_files(manifest, statistics),
        versions.STATISTICS: json_bytes(statistics),
        REPORT: report_bytes(spec, manifest, statistics, folder),
        **tfds_files(manifest),
    }


def json_bytes(model: BaseModel) -> bytes:
    return model.model_dump_json(indent=1).encode() + b"\n"
