"""Planning a build that has work to do, whole or by partition, and making its phases."""

from dataclasses import dataclass, replace

from recordmill.schemas.partitions import PartIndex
from recordmill.schemas.spec import Spec
from recordmill.transforms.builds import Build
from recordmill.transforms.dataset.baseline import Baseline
from recordmill.transforms.dataset.checkpoints import CHECKPOINTS, read_index
from recordmill.transforms.dataset.comparison import check_schema
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.engine.phases import Program
from recordmill.transforms.incremental.jobs import (
    IncrementalPlan,
    files_to_scan_for_types,
    plan_partitions,
    widenings_of,
)
from recordmill.transforms.plan.inputs import Inputs
from recordmill.transforms.plan.plan import Plan, make_plan
from recordmill.transforms.shuffle.spill import SpillStore
from recordmill.transforms.sources.widening import EVERYTHING, HEAD, ScanExtent
from recordmill.transforms.storage import storage


@dataclass(frozen=True)
class BuildJob:
    """A planned build. `parts` is None unless it is incremental."""

    plan: Plan
    parts: IncrementalPlan | None
    destination: Destination
    fingerprint: str

    def program(self, scratch: str | None = None, local_workers: int = 0) -> Program:
        """Return the build's phases.

        Args:
            scratch: A local folder for spill files, or None on a cluster.
            local_workers: The number of worker threads in this process, or 0 on a cluster.
        """
        build = Build(self.plan, self.destination, self.fingerprint, SpillStore(scratch), local_workers)
        if self.parts is None:
            return build.program()
        return build.incremental_program(replace(self.parts, plan=replace(self.parts.plan, inputs=self.plan.inputs)))

    def discard_parts(self) -> None:
        """Remove the partitions that a failed job finished, when no later build could reuse them."""
        if self.parts:
            storage.remove(storage.join(self.destination.folder, CHECKPOINTS))
            storage.remove_empty_folders(self.destination.folder)


def plan_job(
    spec: Spec,
    inputs: Inputs,
    destination: Destination,
    fingerprint: str,
    limit: int | None,
    *,
    force: bool,
    reads_everything: bool,
) -> BuildJob:
    """Plan a build.

    Args:
        spec: The validated spec.
        inputs: The files that the spec matches.
        destination: The version to write.
        fingerprint: The hash of the spec and inputs, for the manifest.
        limit: The most source rows to read.
        force: Reuse nothing from earlier builds.
        reads_everything: Infer the columns' types from all the input, instead of its head.
    """
    current, baseline = destination.parent_manifest(), Baseline.of(destination)

    def plan_with(reach: ScanExtent) -> Plan:
        plan = make_plan(spec, inputs, limit, reach=reach).continue_from(destination)
        if baseline:
            check_schema(spec, plan.features, baseline)
        return plan

    # A limit counts rows across all partitions, so a limited build is not incremental.
    if spec.output.incremental is None or limit is not None:
        return BuildJob(plan_with(EVERYTHING if reads_everything else HEAD), None, destination, fingerprint)
    index = read_index(destination.parent_folder) if current else PartIndex()
    plan = by_head = plan_with(HEAD)
    widened_by: set[str] = set()
    if reads_everything:
        plan = plan_with(replace(EVERYTHING, widened_by=widened_by))
    elif not force and (files := files_to_scan_for_types(by_head, index.widenings, current)):
        plan = plan_with(replace(HEAD, files=files, widened_by=widened_by))
    parts = plan_partitions(plan, destination, index, widenings_of(by_head, widened_by), force=force)
    return BuildJob(plan, parts, destination, fingerprint)
