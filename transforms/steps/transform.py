"""The Beam transform that applies the steps."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

from recordmill.transforms.batch import Batch
from recordmill.transforms.books import Accounted, Books, Spread, tagged
from recordmill.transforms.exchange.buckets import open_buckets
from recordmill.transforms.exchange.spool import Block, Spool
from recordmill.transforms.exchange.transform import Exchange
from recordmill.transforms.ledger import Ledger
from recordmill.transforms.steps.join import JOINED, Join
from recordmill.transforms.steps.run import merge, run_steps, send
from recordmill.transforms.steps.step import Context, Step
from recordmill.transforms.text.counting import Recipe, TokenCounts
from recordmill.transforms.text.files import load_vocabulary

_COUNTS = "counts"


@dataclass(eq=False)
class ApplySteps(beam.PTransform):
    """`Batch`es to a dict of `batches` and, in the pass that has `recipes`, of the token `counts`.

    Neighbouring steps run in one DoFn. The graph is cut only where rows are exchanged or dealt out anew.
    """

    steps: Sequence[Step]
    books: Books
    spool: Spool
    folder: str
    """The version's folder, which holds the vocabularies."""
    joined: Mapping[str, beam.PCollection] = field(default_factory=dict)
    """The batches of each join's source, by label."""
    vocabularies: beam.PCollection | None = None
    """(name, anything) for each vocabulary, once it is saved."""
    recipes: Mapping[str, Recipe] = field(default_factory=dict)

    def expand(self, elements: beam.PCollection) -> Any:
        counts = {}
        for stretch in _stretches(self.steps):
            label = (stretch.merges or next(iter(stretch.steps), None) or stretch.next).label  # type: ignore[union-attr]
            label = f"{'After' if stretch.merges else 'From' if stretch.steps else 'Before'} {label}"
            work = _Apply(stretch, self.spool, self.folder, self.recipes, self.vocabularies is not None)
            sides = [] if self.vocabularies is None else [beam.pvalue.AsList(self.vocabularies)]
            sides += [
                beam.pvalue.AsIter(self._keyed(join) | f"Values {join.label}" >> beam.Values()) for join in work.joins
            ]
            outputs = self.books.run(elements, work, *sides, tags=[_COUNTS], label=label)
            elements, counts[f"counts {len(counts)}"] = outputs.main, outputs[_COUNTS]
            if stretch.next and stretch.next.exchanges:
                inputs = (elements, self._keyed(stretch.next)) if isinstance(stretch.next, Join) else elements
                elements = inputs | f"Exchange {stretch.next.label}" >> Exchange(self.spool)
            elif stretch.next:
                elements = elements | f"Spread {stretch.next.label}" >> Spread(lambda piece: piece[0])
        return {"batches": elements, **(counts if self.recipes else {})}

    def _keyed(self, join: Join) -> beam.PCollection:
        return self.joined[join.label] | f"Key {join.label}" >> beam.Map(lambda b: (JOINED, join.send_joined(b)))


@dataclass
class _Stretch:
    """Steps that run together. They start from the buckets of `merges`, or from dealt pieces, and feed `next`."""

    merges: Step | None = None
    dealt: bool = False
    steps: list[Step] = field(default_factory=list)
    next: Step | None = None


def _stretches(steps: Sequence[Step]) -> list[_Stretch]:
    stretches = [_Stretch()] if steps else []
    for step in steps:
        if step.exchanges or (step.spread_rows and not any(other.spread_rows for other in stretches[-1].steps)):
            stretches[-1].next = step
            stretches.append(_Stretch(merges=step) if step.exchanges else _Stretch(dealt=True, steps=[step]))
        else:
            stretches[-1].steps.append(step)
    return stretches


class _Apply(Accounted):
    def __init__(
        self, stretch: _Stretch, spool: Spool, folder: str, recipes: Mapping[str, Recipe], waits: bool
    ) -> None:
        self.stretch, self.spool, self.folder, self.recipes, self.waits = stretch, spool, folder, recipes, waits
        self.joins = [step for step in stretch.steps if isinstance(step, Join)]

    def start_bundle(self) -> None:
        super().start_bundle()
        self._counts = TokenCounts(self.recipes)
        self._context: Context | None = None

    def work(self, element: Any, ledger: Ledger, *sides: Any) -> Iterator[Any]:
        context = self._context = self._context or self._open(ledger, list(sides))
        following = self.stretch.next
        for batch in run_steps(self.stretch.steps, self._batches(element, context), context):
            if following and following.exchanges:
                yield from send(following, [batch], context)
            elif following and len(batch):
                yield from self._pieces(batch, following.spread_rows or 1, ledger)
            elif len(batch) and not self.recipes:
                yield batch
            for counts in self._counts.drain(everything=False):
                yield tagged(_COUNTS, counts)

    def flush(self) -> Iterable[tuple[str, Any]]:
        return [(_COUNTS, counts) for counts in self._counts.drain(everything=True)]

    def _open(self, ledger: Ledger, sides: list[Iterable[Any]]) -> Context:
        saved = sides.pop(0) if self.waits else ()
        vocabularies = {name: load_vocabulary(self.folder, name) for name, _ in saved}
        broadcast = {join.label: join.index(tables) for join, tables in zip(self.joins, sides, strict=True)}
        return Context(ledger, vocabularies, broadcast, self._counts)

    def _batches(self, element: Any, context: Context) -> Iterator[Batch]:
        if self.stretch.merges:
            for bucket in open_buckets(element):
                yield from merge(self.stretch.merges, bucket, context)
        else:
            yield Batch.from_table(element[1].load()) if self.stretch.dealt else element

    def _pieces(self, batch: Batch, rows: int, ledger: Ledger) -> Iterator[tuple[tuple[int, ...], Block]]:
        table: pa.Table = batch.to_table(originals=ledger.keep_rejects)
        block = self.spool.put(table) if self.spool.folder else None
        # Small batches are cut finer, so that a short list of slow rows still reaches every worker.
        for cut in batch.cuts(np.ones(len(batch), np.int64), min(rows, max(len(batch) // 16, 4))):
            key = tuple(int(index[cut.start]) for index in (batch.position, *batch.fan))
            yield key, block.slice(cut.start, cut.stop) if block else self.spool.put(table[cut])
