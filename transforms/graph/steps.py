"""The Beam transform that applies the steps."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import apache_beam as beam
import numpy as np

from recordmill.schemas.errors import located
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.dataset.versions import WORK
from recordmill.transforms.exchange.buckets import open_buckets
from recordmill.transforms.exchange.runs import concat
from recordmill.transforms.exchange.spool import Block, Spool, deserialise, serialise
from recordmill.transforms.graph.counting import Accounted, Books, Spread, tagged
from recordmill.transforms.graph.exchange import Exchange
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.steps.join import JOINED, Join
from recordmill.transforms.steps.run import merge, run_steps, send
from recordmill.transforms.steps.step import Context, Step
from recordmill.transforms.storage import storage
from recordmill.transforms.text.counting import CountingRules, TokenCounts
from recordmill.transforms.text.files import load_vocabulary

_COUNTS = "counts"
_LOADING = threading.Lock()


@dataclass(eq=False)
class ApplySteps(beam.PTransform):
    """`Batch`es to a dict of `batches` and, in the pass that has `recipes`, of the token `counts`.

    Neighbouring steps run in one DoFn. The graph is cut only where rows are exchanged or dealt out anew. There is no
    side input, which would cut it too: vocabularies and broadcast joins are read from files that are already saved.
    """

    steps: Sequence[Step]
    books: Books
    spool: Spool
    folder: str
    """The version's folder."""
    joined: Mapping[str, beam.PCollection] = field(default_factory=dict)
    """By label, the keyed second source of each join that is not broadcast."""
    recipes: Mapping[str, CountingRules] = field(default_factory=dict)

    def expand(self, elements: beam.PCollection) -> Any:
        counts = {}
        for number, stretch in enumerate(_stretches(self.steps)):
            work = _Apply(stretch, self.spool, self.folder, self.recipes)
            outputs = self.books.run(elements, work, tags=[_COUNTS], label=stretch.label)
            elements, counts[f"counts {number}"] = outputs.main, outputs[_COUNTS]
            if stretch.next and stretch.next.exchanges:
                inputs = (elements, self.joined[stretch.next.label]) if isinstance(stretch.next, Join) else elements
                elements = inputs | f"Exchange {stretch.next.label}" >> Exchange(self.spool)
            elif stretch.next:
                elements = elements | f"Spread {stretch.next.label}" >> Spread(lambda piece: piece[0])
                if stretch.next.surveys:
                    elements = elements | f"Survey {stretch.next.label}" >> _Survey(stretch.next)
        return {"batches": elements, **(counts if self.recipes else {})}


@dataclass(eq=False)
class _Survey(beam.PTransform):
    """Dealt pieces to the same, each followed by the least of what the step's survey finds in any of them."""

    step: Step

    def expand(self, pieces: beam.PCollection) -> beam.PCollection:
        found = pieces | "Find" >> beam.FlatMap(_survey, self.step)
        least = found | "Least" >> beam.CombineGlobally(lambda found: min(filter(None, found), default=None))
        return pieces | "Attach" >> beam.Map(lambda piece, least: (*piece, least), beam.pvalue.AsSingleton(least))


def _survey(piece: Any, step: Step) -> list[Any]:
    with located(*step.at):
        return step.survey(Batch.from_table(piece[1].load()))


@dataclass(eq=False)
class PrepareJoin(beam.PTransform):
    """The `Batch`es of a join's source, keyed for the exchange or, for a broadcast, to the path of their one file."""

    join: Join
    folder: str
    counting: bool

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        keyed = batches | "Key" >> beam.Map(_key_joined, self.join)
        if not self.join.broadcast:
            return keyed
        path = _broadcast_path(self.folder, self.join, self.counting)
        return keyed | beam.GroupByKey() | "Save" >> beam.Map(_save_broadcast, path)


def _key_joined(batch: Any, join: Join) -> tuple[str, Any]:
    return JOINED, join.send_joined(batch)


def _broadcast_path(folder: str, join: Join, counting: bool) -> str:
    return storage.join(folder, WORK, f"join-{join.at[1]}{'-counting' * counting}.arrows")


def _save_broadcast(element: tuple[str, Iterable[Any]], path: str) -> str:
    storage.write_bytes(path, serialise(concat(list(element[1]))))
    return path


@dataclass
class _Stretch:
    """Steps that run together. They start from the buckets of `merges`, or from dealt pieces, and feed `next`."""

    merges: Step | None = None
    dealt: bool = False
    steps: list[Step] = field(default_factory=list)
    next: Step | None = None

    @property
    def label(self) -> str:
        if first := self.merges or next(iter(self.steps), None):
            return f"From {first.label}"
        return "Send"


def _stretches(steps: Sequence[Step]) -> list[_Stretch]:
    stretches = [_Stretch()] if steps else []
    for step in steps:
        dealt = any(other.spread_rows for other in stretches[-1].steps)
        if step.exchanges or step.surveys or (step.spread_rows and not dealt):
            stretches[-1].next = step
            stretches.append(_Stretch(merges=step) if step.exchanges else _Stretch(dealt=True, steps=[step]))
        else:
            stretches[-1].steps.append(step)
    return stretches


class _Apply(Accounted):
    def __init__(self, stretch: _Stretch, spool: Spool, folder: str, recipes: Mapping[str, CountingRules]) -> None:
        self.stretch, self.spool, self.folder, self.recipes = stretch, spool, folder, recipes

    def start_bundle(self) -> None:
        super().start_bundle()
        self._counts = TokenCounts(self.recipes)
        self._context: Context | None = None

    def work(self, element: Any, counter: RowCounter) -> Iterator[Any]:
        context = self._context = self._context or self._open(counter)
        following = self.stretch.next
        for batch in run_steps(self.stretch.steps, self._batches(element, context), context):
            if following and following.exchanges:
                yield from send(following, [batch], context)
            elif following and len(batch):
                yield from self._pieces(batch, following.spread_rows or 1, counter)
            elif len(batch) and not self.recipes:
                yield batch
            for counts in self._counts.drain(everything=False):
                yield tagged(_COUNTS, counts)

    def flush(self) -> Iterable[tuple[str, Any]]:
        return [(_COUNTS, counts) for counts in self._counts.drain(everything=True)]

    def _open(self, counter: RowCounter) -> Context:
        names = {name for step in self.stretch.steps for name in step.vocabularies}
        broadcast = {}
        for join in (step for step in self.stretch.steps if isinstance(step, Join)):
            path = _broadcast_path(self.folder, join, bool(self.recipes))
            broadcast[join.label] = join.index([deserialise(storage.read_bytes(path))] if storage.exists(path) else [])
        with _LOADING:  # The threads of a process share one copy, and one table of it.
            vocabularies = {name: load_vocabulary(self.folder, name) for name in names}
            for vocabulary in vocabularies.values():
                _ = vocabulary.model or vocabulary.table
        return Context(counter, vocabularies, broadcast, self._counts)

    def _batches(self, element: Any, context: Context) -> Iterator[Batch]:
        if self.stretch.merges:
            for bucket in open_buckets(element):
                yield from merge(self.stretch.merges, bucket, context)
        elif self.stretch.dealt:
            if self.stretch.steps[0].surveys:
                context.broadcast[self.stretch.steps[0].label] = element[2]
            yield Batch.from_table(element[1].load())
        else:
            yield element

    def _pieces(self, batch: Batch, rows: int, counter: RowCounter) -> Iterator[tuple[tuple[int, ...], Block]]:
        table = batch.to_table(originals=counter.keep_rejects)
        block = self.spool.put(table) if self.spool.folder else None
        # Small batches are cut finer, so that a short list of slow rows still reaches every worker.
        for cut in batch.cuts(np.ones(len(batch), np.int64), min(rows, max(len(batch) // 16, 4))):
            key = tuple(int(index[cut.start]) for index in (batch.position, *batch.fan))
            yield key, block.slice(cut.start, cut.stop) if block else self.spool.put(table[cut])
