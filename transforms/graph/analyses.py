"""The Beam transform that makes the vocabularies."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from recordmill.schemas.manifest import VocabularyInfo
from recordmill.transforms.dataset import leases
from recordmill.transforms.exchange.buckets import open_buckets
from recordmill.transforms.exchange.spool import Spool
from recordmill.transforms.graph.counting import Bulk
from recordmill.transforms.graph.exchange import Exchange
from recordmill.transforms.text.counting import CountingRules, merge_counts, rank
from recordmill.transforms.text.files import save_vocabulary
from recordmill.transforms.text.vocabulary import Vocabulary


@dataclass(eq=False)
class RankVocabularies(beam.PTransform):
    """Collections of (name, partial counts) to (name, `Vocabulary`). Each hash partition is pruned first."""

    recipes: Mapping[str, CountingRules]
    spool: Spool

    def expand(self, counts: Any) -> beam.PCollection:
        pruned = counts | Exchange(self.spool) | "Merge" >> beam.FlatMap(_merge, self.recipes, self.spool)
        # A vocabulary that no token reached must still be made.
        names = pruned.pipeline | "Names" >> beam.Create([(name, None) for name in self.recipes], reshuffle=False)
        ranked = (pruned, names) | beam.Flatten() | beam.GroupByKey() | "Rank" >> beam.Map(_rank, self.recipes)
        ranked.element_type = Bulk
        return ranked


@dataclass(eq=False)
class SaveVocabularies(beam.PTransform):
    """(name, `Vocabulary`) to (name, `VocabularyInfo`), once its files are in the version's folder.

    Workers read a vocabulary from those files, so the side input that they wait for stays small.
    """

    folder: str

    def expand(self, vocabularies: beam.PCollection) -> beam.PCollection:
        return vocabularies | beam.Map(_save, self.folder)


def _merge(element: Any, recipes: Mapping[str, CountingRules], spool: Spool) -> Iterator[tuple[str, Any]]:
    for bucket in open_buckets(element):
        for name, rules in recipes.items():
            yield name, spool.put(merge_counts(bucket.tables(name), rules))


def _rank(element: tuple[str, Iterable[Any]], recipes: Mapping[str, CountingRules]) -> tuple[str, Vocabulary]:
    name, blocks = element
    return name, rank((block.load() for block in blocks if block is not None), recipes[name])


def _save(element: Any, folder: str) -> tuple[str, VocabularyInfo | None]:
    name, vocabulary = element
    return name, None if leases.has_manifest(folder) else save_vocabulary(vocabulary, folder, name)
