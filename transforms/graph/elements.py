"""The graph's transforms share these few tools for their elements."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import apache_beam as beam


def tagged(tag: str, value: Any) -> Any:
    return beam.pvalue.TaggedOutput(tag, value)


def once() -> beam.PTransform:
    """Return a transform that gives a single element, for work that is to be done once."""
    return "Once" >> beam.Create([None], reshuffle=False)


def local_workers(pipeline: beam.Pipeline) -> int:
    """Return the number of workers if they are the threads of our own local runner, and else 0."""
    return getattr(pipeline.runner, "local_workers", 0)


class Bulk:
    """This is the element type of batches and tables, which are meant to stay within one fused stage."""


class _BulkCoder(beam.coders.Coder):
    """Beam sizes a sample of every collection's elements, and by default does so by pickling them."""

    def encode(self, value: Any) -> bytes:
        return pickle.dumps(value, protocol=5)

    def decode(self, encoded: bytes) -> Any:
        return pickle.loads(encoded)

    def estimate_size(self, value: Any) -> int:
        """Return a nominal size. Adding up a wide batch's columns would cost more than the figure is worth."""
        return 1 << 20

    def to_type_hint(self) -> type:
        return Bulk


beam.coders.registry.register_coder(Bulk, _BulkCoder)


@dataclass(eq=False)
class Spread(beam.PTransform):
    """Deals elements out to the workers by a key. Unlike `Reshuffle`, it ends a fused stage on every runner."""

    key: Callable[[Any], Any]

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        key = self.key
        return (
            elements
            | "Key" >> beam.Map(lambda element: (key(element), element))
            | beam.GroupByKey()
            | "Unkey" >> beam.FlatMapTuple(lambda _, group: group)
        )
