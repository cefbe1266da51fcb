"""Building small datasets, and reading them back with TensorFlow's own reader and protos."""

import json
import subprocess
import sys
from pathlib import Path

from recordmill.pipeline import build


def feature_values(feature):
    kind = feature.WhichOneof("kind")
    return None if kind is None else list(getattr(feature, kind).value)


def raw_records(paths, compression=None):
    """Return the payloads of TFRecord files. TensorFlow checks both CRCs of each."""
    from tensorflow.python.lib.io.tf_record import TFRecordOptions, tf_record_iterator

    options = TFRecordOptions("GZIP" if compression == "gzip" else "")
    return [record for path in paths for record in tf_record_iterator(str(path), options)]


def parse_record(payload):
    """Parse a record into a dict with a list for each feature, and a list of lists for each feature list."""
    from tensorflow.core.example.example_pb2 import SequenceExample

    record = SequenceExample.FromString(payload)  # An Example parses as the context of one.
    steps = record.feature_lists.feature_list
    return {
        **{name: feature_values(feature) for name, feature in record.context.feature.items()},
        **{name: [feature_values(step) for step in steps[name].feature] for name in steps},
    }


class Built:
    """The current version of a dataset, read without any of the product's code."""

    def __init__(self, dataset):
        self.dataset = Path(dataset)
        self.folder = self.dataset / (self.dataset / "CURRENT").read_text().strip()
        self.manifest = json.loads((self.folder / "manifest.json").read_text())
        self.statistics = json.loads((self.folder / "statistics.json").read_text())

    def shards(self, split="train"):
        return [self.folder / shard["path"] for shard in self.manifest["splits"][split]["shards"]]

    def payloads(self, split="train"):
        return raw_records(self.shards(split), self.manifest["compression"])

    def records(self, split="train"):
        return [parse_record(payload) for payload in self.payloads(split)]

    def column(self, name, split="train"):
        return [record.get(name) for record in self.records(split)]

    def tokens(self, vocabulary):
        return (self.folder / "vocabularies" / f"{vocabulary}.txt").read_bytes().decode().split("\n")[:-1]

    def content(self):
        """Return the bytes of every file that must not depend on the runner."""
        paths = [*self.folder.glob("*.tfrecord-*"), *self.folder.glob("vocabularies/*")]
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in paths}

    @property
    def rejects(self):
        return read_rejects(self.folder)


def read_rejects(folder):
    paths = sorted(Path(folder).glob("rejected/*.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_bytes().split(b"\n")[:-1]]


class Mill:
    """A folder to write inputs in and build from."""

    def __init__(self, folder):
        self.folder = folder
        self.builds = 0

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def spec(self, spec):
        """Save a spec, given as YAML text or as a dict that may leave out its name."""
        return self.write(
            "spec.yaml", spec if isinstance(spec, str) else json.dumps({"name": "test", **spec}, ensure_ascii=False)
        )

    def build(self, spec, output=None, workers=1, **options):
        """Build in this process, by default into a new folder."""
        self.builds += 1
        output = self.folder / (output or f"out{self.builds}")
        build(self.spec(spec), output, workers=workers, **options)
        return Built(output)

    def run(self, *arguments, stdin=None):
        """Run the command in a process of its own."""
        command = [sys.executable, "-m", "recordmill.pipeline", *map(str, arguments)]
        return subprocess.run(command, cwd=self.folder, input=stdin, capture_output=True, text=True, check=False)
