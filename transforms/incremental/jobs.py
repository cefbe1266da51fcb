"""The launcher plans an incremental build here: a job for each pass over each part, with the results that may serve."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from recordmill.schemas.base import format_size
from recordmill.schemas.errors import SpecError
from recordmill.schemas.manifest import Manifest, PartInfo
from recordmill.schemas.parts import PartIndex, PassRecord, Widenings
from recordmill.schemas.urls import without_secrets
from recordmill.transforms.dataset.finished_parts import INDEX, finished_records, record_path
from recordmill.transforms.dataset.history import list_versions
from recordmill.transforms.dataset.versions import Destination, files_in, is_intact
from recordmill.transforms.incremental.parts import SourcePart, digest_of, divide, joined_part
from recordmill.transforms.incremental.recipe import pass_digest, recipe_of
from recordmill.transforms.plan.passes import Pass
from recordmill.transforms.plan.plan import Plan
from recordmill.transforms.sources.tasks import ReadTasks, expected_bytes
from recordmill.transforms.steps.base.step import Branch, Step
from recordmill.transforms.steps.vocabularies import analysis_name

MOST_JOINED_BYTES = 512 << 20
"""Every worker holds the joined sources whole, since a part is converted without the exchange."""


@dataclass(frozen=True)
class Result:
    """A result is a record, and the folder of the version that holds its files."""

    folder: str
    record: PassRecord


@dataclass(frozen=True)
class Job:
    rank: int | None
    """The place of the part among the others, or None for the job that counts the rows of the joined sources."""
    part: SourcePart
    key: str
    candidates: tuple[Result, ...]
    """Earlier results with the same key. Whether one still holds depends on this build's artifacts."""
    is_new: bool
    """Whether the current version lacks the part as it is now."""


@dataclass(frozen=True)
class PartListing:
    """This is what publishing needs to know of the launcher's findings."""

    parts: list[PartInfo]
    removed: list[str]
    recipe: dict[str, str]
    old_recipe: dict[str, str]
    """The current version's."""
    forced: bool
    widenings: Widenings
    growing: frozenset[str]
    """The analyses of the `stable` vocabularies."""


@dataclass(frozen=True)
class IncrementalPlan:
    plan: Plan
    """The plan, with passes that exchange nothing and have no files of the main source."""
    joined: SourcePart
    jobs: list[list[Job]]
    """For each pass, those that are likely to take longest first."""
    listing: PartListing


def plan_parts(
    plan: Plan, destination: Destination, index: PartIndex, widenings: Widenings, *, force: bool
) -> IncrementalPlan:
    """Divide a plan's input into parts, and find what earlier builds made of them. With `force`, nothing is sought.

    `index` is that of the current version, and `widenings` say where the plan's types came from.
    """
    parts = divide(plan.inputs.files, plan.spec)
    joined = joined_part(plan.inputs)
    plan = replace(plan, passes=tuple(_for_parts(each, joined) for each in plan.passes))
    recipe, current = recipe_of(plan, joined), destination.parent_manifest()
    ranked: list[tuple[int | None, SourcePart]] = [*enumerate(parts), *([(None, joined)] if joined.files else [])]
    keys = []
    for planned in plan.passes:
        common = digest_of([recipe, pass_digest(planned)])
        keys.append([digest_of([common, part.digest]) for _, part in ranked])
    candidates: dict[str, list[Result]] = {}
    for result in [] if force else _earlier_results(destination, index, {key for each in keys for key in each}):
        candidates.setdefault(result.record.key, []).append(result)
    infos = _compared(parts, current)
    jobs = []
    for pass_keys in keys:
        made = [
            Job(rank, part, key, tuple(candidates.get(key, ())), rank is not None and infos[rank].change != "unchanged")
            for (rank, part), key in zip(ranked, pass_keys, strict=True)
        ]
        jobs.append(sorted(made, key=lambda job: (bool(job.candidates), -job.part.size)))
    names = {part.name for part in parts}
    removed = [old.name for old in (current and current.parts) or () if old.name not in names]
    growing = frozenset(analysis_name(name) for name, options in plan.spec.vocabularies.items() if options.stable)
    listing = PartListing(infos, removed, recipe, index.recipe, force, widenings, growing)
    return IncrementalPlan(plan, joined, jobs, listing)


def _for_parts(planned: Pass, joined: SourcePart) -> Pass:
    steps = tuple(_with_whole_branch(step, joined) for step in planned.steps)
    return replace(planned, source=replace(_without_files(planned.source), steps=steps))


def _without_files(branch: Branch) -> Branch:
    return replace(branch, files=(), tasks=ReadTasks(), members=tuple(map(_without_files, branch.members)))


def _with_whole_branch(step: Step, joined: SourcePart) -> Step:
    if step.branch is None:
        return step
    size = expected_bytes(step.branch.read_plan, step.branch.files)
    if size > MOST_JOINED_BYTES:
        raise SpecError(
            f"with `output.incremental` every worker holds this source in memory, and its {format_size(size)} or so "
            f"are over the limit of {format_size(MOST_JOINED_BYTES)}",
            (*step.at, "source"),
        )
    numbered = dict(zip(joined.listed_as, joined.files, strict=True))
    files = tuple(numbered[file.index] for file in step.branch.files)
    return step.replaced(exchanges=False, branch=replace(step.branch, files=files, tasks=ReadTasks()))


def _earlier_results(destination: Destination, index: PartIndex, keys: Collection[str]) -> Iterator[Result]:
    """Yield the results with these keys in the current version, and then in builds that have ended unpublished."""
    yield from _whole(destination.parent_folder, [record for record in index.records if record.key in keys])
    lacking = set(keys).difference(record.key for record in index.records)
    for version in list_versions(destination.dataset):
        if version.state == "abandoned":
            # A later failure may have been fitted to newer data, and so may serve where the current version does not.
            wanted = keys if version.name > (destination.parent or "") else lacking
            yield from _whole(version.folder, list(finished_records(version.folder, wanted)))


def _whole(folder: str, records: Sequence[PassRecord]) -> Iterator[Result]:
    """Yield the records whose files are all there, as they were written."""
    found = files_in(folder) if records else {}
    for record in records:
        listed_in = found.get(INDEX) or found.get(record_path("", record.key))
        shards = (shard for shards in record.shards.values() for shard in shards)
        has_sizes = all(path in found and size in (None, found[path].size) for path, size in record.sizes().items())
        if has_sizes and all(is_intact(shard, found[shard.path], listed_in) for shard in shards):
            yield Result(folder, record)


def _compared(parts: Sequence[SourcePart], current: Manifest | None) -> list[PartInfo]:
    """Say of each part whether the current version has it. One that is not incremental is known by its inputs."""
    digests = {old.name: old.digest for old in (current and current.parts) or ()}
    inputs = {old.path: (old.size, old.modified) for old in current.inputs} if current else {}
    infos = []
    for part in parts:
        if part.name in digests:
            is_known, is_same = True, digests[part.name] == part.digest
        else:
            own = {without_secrets(file.path): (file.size, file.modified) for file in part.files}
            is_known = not digests and not own.keys().isdisjoint(inputs)
            is_same = is_known and own.items() <= inputs.items()
        change = "unchanged" if is_same else "changed" if is_known else "added"
        infos.append(PartInfo(name=part.name, digest=part.digest, change=change))
    return infos
