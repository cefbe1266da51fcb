"""A version of an incremental dataset lists here what each pass made of each part, so that a later build can use it."""

from pydantic import Field

from recordmill.schemas.manifest import Shard, Stored


class KeptFile(Stored):
    path: str
    bytes: int
    crc32c: int | None = None


class Reliance(Stored):
    """This says how much of an artifact a part's results depend on."""

    digest: str
    size: int | None = None
    """If the results hold for any artifact that begins as this one does, how many of its entries the digest covers."""


class PassRecord(Stored):
    """These are the results of one pass over one part. The paths start from a version's folder."""

    key: str
    """A hash of the part's files, and of all else that is known before the build and can change the results."""
    relies_on: dict[str, Reliance] = Field(default_factory=dict)
    states: list[KeptFile] = Field(default_factory=list)
    """The files that hold its counts, and its statistics or the partial results of its analyses."""
    shards: dict[int, list[Shard]] = Field(default_factory=dict)
    """By the index of their split."""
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
    """These files have types that the head of the input does not show."""

    head: str = ""
    """A hash of the recipe that the head alone gave."""
    files: list[str] = Field(default_factory=list)
    """A hash of the name, size and time of each."""


class PartIndex(Stored):
    recipe: dict[str, str] = Field(default_factory=dict)
    """What all the keys have in common, each piece under the words that a message uses for it."""
    widenings: Widenings = Field(default_factory=Widenings)
    records: list[PassRecord] = Field(default_factory=list)
