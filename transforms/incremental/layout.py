"""The parts' results become one version here. Their files get their final names, wherever they were made."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from recordmill.schemas.errors import RecordmillError, SpecError
from recordmill.schemas.manifest import PartInfo, Shard
from recordmill.schemas.parts import KeptFile, PartIndex, PassRecord
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.balance import require_equal
from recordmill.transforms.accounting.dropped import SHOWN
from recordmill.transforms.dataset.finished_parts import INDEX, KEPT, with_checksum
from recordmill.transforms.incremental.causes import cause_of
from recordmill.transforms.incremental.jobs import PartListing
from recordmill.transforms.incremental.outcomes import Outcome
from recordmill.transforms.output import rejects
from recordmill.transforms.output.dropped import Pairs, write_pairs
from recordmill.transforms.output.sharding import MAX_SHARDS, ShardId
from recordmill.transforms.output.shards import shard_paths, write_shard
from recordmill.transforms.storage import storage, stores


class Layout:
    """Names every file at once, so that the checks can run, and leaves the linking to be asked for."""

    def __init__(self, spec: Spec, folder: str, listing: PartListing, outcomes: Sequence[Outcome], passes: int) -> None:
        self._spec, self._folder, self.listing = spec, folder, listing
        # The rejects of joined sources come last, as in any build.
        outcomes = sorted(outcomes, key=lambda each: (each.number, each.rank is None, each.rank or 0))
        ranked = [each for each in outcomes if each.rank is not None]
        require_equal("the passes over parts were to be", passes * len(listing.parts), "they were", len(ranked))
        self.last_outcomes = [each for each in ranked if each.number == passes - 1]
        """The outcome of the last pass over each part."""
        self.shards: list[tuple[ShardId, Shard]] = []
        self.rejected_files: list[str] = []
        self._sources: dict[str, str] = {}
        """For each file of the version, the full path that it has now."""
        self._totals = Counter[int]()
        for outcome in self.last_outcomes:
            self._totals.update({split: len(shards) for split, shards in outcome.result.record.shards.items()})
        if (most := max(self._totals.values(), default=0)) > MAX_SHARDS:
            message = f"this gives {most:,} shards, over the limit of {MAX_SHARDS:,} for a split; make larger parts"
            raise SpecError(spec.origin.describe(("output", "incremental"), message))
        self._named = Counter[int]()
        self._records = [self._renamed(outcome) for outcome in outcomes]
        for split in range(len(spec.split_names)):
            if not self._totals[split]:  # A split without records still has a shard.
                self.shards.append((ShardId(split, 0, 1), write_shard(spec, folder, ShardId(split, 0, 1), [])))

    @property
    def parts(self) -> list[PartInfo]:
        parts = []
        for info, outcome in zip(self.listing.parts, self.last_outcomes, strict=True):
            records = sum(shard.records for shards in outcome.result.record.shards.values() for shard in shards)
            cause = cause_of(outcome, self.listing) if info.change == "unchanged" and not outcome.reused else None
            parts.append(info.model_copy(update={"reused": outcome.reused, "cause": cause, "records": records}))
        return parts

    def link_rejects(self) -> None:
        self._link(self.rejected_files)

    def link_the_rest(self) -> None:
        self._link(self._sources.keys() - self.rejected_files)
        pairs = Pairs()
        for outcome in self.last_outcomes:
            pairs |= {step: [*pairs.get(step, ()), *more][:SHOWN] for step, more in outcome.dropped_pairs.items()}
        write_pairs(pairs, self._folder)
        index = PartIndex(recipe=self.listing.recipe, widenings=self.listing.widenings, records=self._records)
        storage.write_once(storage.join(self._folder, INDEX), with_checksum(index))

    def _link(self, paths: Iterable[str]) -> None:
        def link(path: str) -> None:
            try:
                storage.link(self._sources[path], storage.join(self._folder, path))
            except FileNotFoundError:
                raise RecordmillError(
                    f"{self._sources[path]} was removed while this build ran, so nothing was published; build again"
                ) from None

        if storage.is_remote(self._folder):
            stores.for_each(link, paths)
        else:
            for path in paths:
                link(path)

    def _renamed(self, outcome: Outcome) -> PassRecord:
        """Give a result's files their names in this version, and return its record with those."""
        folder, record = outcome.result.folder, outcome.result.record
        states = [self._moved(folder, file, f"{KEPT}/{record.key}-{n}.state") for n, file in enumerate(record.states)]
        rejected = []
        for file in record.rejects:
            kind = file.path.split("/")[-2]  # The folder of rejected rows, or that of dropped ones.
            self.rejected_files.append(rejects.numbered_path(len(self.rejected_files), kind))
            rejected.append(self._moved(folder, file, self.rejected_files[-1]))
        shards = {split: list(self._renamed_shards(outcome, split)) for split in record.shards}
        return record.model_copy(update={"states": states, "rejects": rejected, "shards": shards})

    def _renamed_shards(self, outcome: Outcome, split: int) -> Iterator[Shard]:
        for old in outcome.result.record.shards[split]:
            place = ShardId(split, self._named[split], self._totals[split])
            self._named[split] += 1
            path, index = shard_paths(self._spec, place)
            self._sources[path] = storage.join(outcome.result.folder, old.path)
            if index and old.index:
                self._sources[index] = storage.join(outcome.result.folder, old.index)
            part = self.listing.parts[outcome.rank or 0].name
            self.shards.append((place, old.model_copy(update={"path": path, "index": index, "part": part})))
            yield self.shards[-1][1]

    def _moved(self, folder: str, file: KeptFile, path: str) -> KeptFile:
        self._sources[path] = storage.join(folder, file.path)
        return file.model_copy(update={"path": path})
