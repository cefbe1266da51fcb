"""The `join` step. A small source is broadcast to every worker; a large one meets the rows in the exchange."""

from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from recordmill.schemas import steps
from recordmill.schemas.errors import Location, SpecError
from recordmill.schemas.spec import Spec
from recordmill.transforms.exchange.buckets import Bucket
from recordmill.transforms.exchange.runs import concat, keys_of
from recordmill.transforms.kernels.arrays import Indices, number_array, offsets_from, parents_of, ranges, take, valid_of
from recordmill.transforms.kernels.hashing import hash_keys
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.read.parts import InputFile
from recordmill.transforms.read.reader import FILE_COLUMN, ReadPlan
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import describe_type
from recordmill.transforms.steps.keys import ROWS, equal_values, keyed
from recordmill.transforms.steps.step import Context, Step
from recordmill.transforms.storage.streams import compression_of

JOINED = "joined"
"""The side of the exchange on which the second source travels."""
BROADCAST_BYTES = 24 << 20
_EXPANSION = 5
"""What a compressed or columnar file is taken to grow by."""


class JoinIndex:
    """Rows of the second source, by the hash of their key and then in source order."""

    def __init__(self, table: pa.Table) -> None:
        self.batch = Batch.from_table(table)
        self.order = sort_order(keys_of(table), self.batch.position)
        self.totals = offsets_from(self.batch.row_sizes()[self.order])
        """The bytes before each place in `order`."""
        hashes, firsts = np.unique(keys_of(table)[self.order], return_index=True)
        self.hashes = np.append(hashes, 0)
        """The distinct hashes, and a last entry without rows for those that are not found."""
        self.offsets = np.append(firsts, [len(table), len(table)])

    def candidates(self, hashes: Indices) -> tuple[Indices, Indices]:
        """For each hash, where its rows start in `order`, and how many there are."""
        places = np.searchsorted(self.hashes[:-1], hashes)
        places[self.hashes[places] != hashes] = len(self.hashes) - 1
        return self.offsets[places], self.offsets[places + 1] - self.offsets[places]


class Join(Step):
    fans_out = True

    def __init__(self, options: steps.Join, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.wants = [ColumnUse.column(name, *at, "key") for name in options.key]
        self.read_plan = ReadPlan(options.source, (*at, "source"), spec.limits)
        """How the second source is read. The plan settles its columns."""
        self.broadcast = True

    @property
    def exchanges(self) -> bool:
        return not self.broadcast

    def choose_method(self, files: Sequence[InputFile]) -> None:
        packed = self.options.source.format in ("parquet", "npz")
        size = sum(file.size * (_EXPANSION if packed or compression_of(file.path) else 1) for file in files)
        self.broadcast = size <= BROADCAST_BYTES

    def added_names(self, names: Iterable[str], taken: Container[str] = ()) -> dict[str, str]:
        """The columns that the join adds, each with its name in the second source. Its key yields to a `taken` name."""
        keys = self.options.key.items()
        shared = {right for left, right in keys if left == right or self.options.prefix + right in taken}
        shared |= set() if self.options.prefix else {FILE_COLUMN}
        return {self.options.prefix + name: name for name in names if name not in shared}

    def send_joined(self, batch: Batch) -> pa.Table:
        """A batch of the second source, keyed. A row with a missing key matches nothing."""
        for name in self.options.key.values():
            valid = valid_of(batch.column(name))
            batch = batch if valid is None else batch.filter(valid)
        return keyed(batch, hash_keys(0, (batch.columns[name] for name in self.options.key.values())), originals=False)

    def index(self, tables: Iterable[pa.Table]) -> JoinIndex:
        """The index of tables from `send_joined`. Without any, its columns are those that the plan saw."""
        if tables := list(tables):
            return JoinIndex(concat(tables))
        read_plan, none = self.read_plan, np.zeros(0, np.int64)
        kinds = read_plan.seen or dict.fromkeys(read_plan.names)
        nothing = Batch({name: pa.nulls(0, kind) for name, kind in kinds.items()}, none, none)
        return JoinIndex(self.send_joined(nothing.select(read_plan.columns)))

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        return self._join(batch, self._hashes(batch), context.broadcast[self.label], context)

    def send(self, batch: Batch, context: Context) -> Iterator[tuple[str, pa.Table]]:
        yield ROWS, keyed(batch, self._hashes(batch), originals=context.counter.keep_rejects)

    def merge(self, bucket: Bucket, context: Context) -> Iterator[Batch]:
        index = self.index(bucket.tables(JOINED))
        for table in bucket.tables(ROWS):
            yield from self._join(Batch.from_table(table), keys_of(table), index, context)

    def _hashes(self, batch: Batch) -> Indices:
        return hash_keys(0, (batch.column(name) for name in self.options.key))

    def _check(self, batch: Batch, right: Batch) -> None:
        for ours, theirs in self.options.key.items():
            kinds = batch.column(ours).type, right.column(theirs).type
            families = (pa.types.is_integer, pa.types.is_floating, pa.types.is_timestamp)
            alike = kinds[0] == kinds[1] or any(all(map(family, kinds)) for family in families)
            if not alike and not any(map(pa.types.is_null, kinds)):
                raise SpecError(
                    f"the key {ours!r} is {describe_type(kinds[0])}, but {theirs!r} of the joined source is "
                    f"{describe_type(kinds[1])}; give both the same type under `types`",
                    (*self.at, "key"),
                )
        added = self.added_names(right.columns, batch.columns)
        if len(right) and (clashing := [name for name in added if name in batch.columns]):
            raise self.clash(clashing[0])

    def clash(self, name: str) -> SpecError:
        return SpecError(f"both sides have a column {name!r}; set `prefix` to keep them apart", self.at)

    def _join(self, batch: Batch, hashes: Indices, index: JoinIndex, context: Context) -> Iterator[Batch]:
        self._check(batch, index.batch)
        added = {
            name: index.batch.columns[source]
            for name, source in self.added_names(index.batch.columns).items()
            if name not in batch.columns and (self.keep is None or name in self.keep)
        }
        starts, counts = index.candidates(hashes)
        sizes = batch.row_sizes() * np.maximum(counts, 1) + index.totals[starts + counts] - index.totals[starts]
        for cut in batch.cuts(sizes):
            part = batch.take(cut)
            left, right = parents_of(offsets_from(counts[cut])), index.order[ranges(starts[cut], counts[cut])]
            for ours, theirs in self.options.key.items():
                equal = equal_values(take(part.columns[ours], left), take(index.batch.columns[theirs], right))
                left, right = left[equal], right[equal]
            unmatched = np.flatnonzero(np.bincount(left, minlength=len(part)) == 0)
            context.counter.count(self.label, "unmatched", len(unmatched))
            places = index.batch.position[right]
            if self.options.how == "left":
                at = np.searchsorted(left, unmatched)
                left, right, places = np.insert(left, at, unmatched), np.insert(right, at, -1), np.insert(places, at, 0)
            else:
                context.counter.count(self.label, "filtered", len(unmatched))
            picks = number_array(right, right >= 0)
            joined = part.select(self.keep).fan_out(left, places)
            yield joined.with_columns({name: column.take(picks) for name, column in added.items()})
