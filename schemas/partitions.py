"""The index of an incremental version: the results of each pass over each partition, for later builds to reuse."""

from pydantic import Field

from recordmill.schemas.manifest import Shard, Stored


class KeptFile(Stored):
    """A file that holds some of a partition's results."""

    path: str
    bytes: int
    crc32c: int | None = None


class Reliance(Stored):
    """How much of an artifact a partition's results depend on."""

    digest: str
    size: int | None = None
    """The number of entries that the digest covers, if the results hold for any artifact that starts with them."""


class PassRecord(Stored):
    """The results of one pass over one partition. Paths are relative to the version's folder."""

    key: str
    """A hash of the partition's files, and of everything else known before the build that affects the results."""
    relies_on: dict[str, Reliance] = Field(default_factory=dict)
    """The artifacts that the results depend on, by name."""
    states: list[KeptFile] = Field(default_factory=list)
    """The files that hold its counts, and its statistics or the partial results of its analyses."""
    shards: dict[int, list[Shard]] = Field(default_factory=dict)
    """The shards, by the index of their split."""
    rejects: list[KeptFile] = Field(default_factory=list)
    """The files of rejected and of dropped rows."""

    def sizes(self) -> dict[str, int | None]:
        """Return the path of each of its files, with the size that the file must have where that is known."""
        shards = [shard for shards in self.shards.values() for shard in shards]
        sizes: dict[str, int | None] = {shard.index: shard.index_bytes for shard in shards if shard.index}
        sizes.update((file.path, file.bytes) for file in (*self.states, *self.rejects))
        sizes.update((shard.path, shard.bytes) for shard in shards)
        return sizes


class Widenings(Stored):
    """The input files that needed wider types than the head of the input showed."""

    head: str = ""
    """A hash of the recipe with the types of the head alone."""
    files: list[str] = Field(default_factory=list)
    """A hash of the name, size and time of each file."""


class PartIndex(Stored):
    """The results of every pass over every partition."""

    recipe: dict[str, str] = Field(default_factory=dict)
    """The settings that all the records' keys share, each under the name that messages use for it."""
    widenings: Widenings = Field(default_factory=Widenings)
    records: list[PassRecord] = Field(default_factory=list)
