"""A build that has work to do is planned here, as a whole or by its parts, and given its phases."""

from dataclasses import dataclass, replace

from recordmill.schemas.parts import PartIndex
from recordmill.schemas.spec import Spec
from recordmill.transforms.builds import Build
from recordmill.transforms.dataset.baseline import Baseline
from recordmill.transforms.dataset.comparison import check_schema
from recordmill.transforms.dataset.finished_parts import FINISHED, read_index
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.engine.phases import Program
from recordmill.transforms.incremental.jobs import IncrementalPlan, plan_parts
from recordmill.transforms.incremental.widened import files_to_read, widenings_of
from recordmill.transforms.plan.inputs import Inputs
from recordmill.transforms.plan.plan import Plan, make_plan
from recordmill.transforms.shuffle.spill import Spool
from recordmill.transforms.sources.widening import EVERYTHING, HEAD, Reach
from recordmill.transforms.storage import storage


@dataclass(frozen=True)
class BuildJob:
    plan: Plan
    parts: IncrementalPlan | None
    destination: Destination
    fingerprint: str

    def program(self, scratch: str | None = None, local_workers: int = 0) -> Program:
        """Return the build's phases: for a cluster, or for the threads of this process and a folder to spill to."""
        build = Build(self.plan, self.destination, self.fingerprint, Spool(scratch), local_workers)
        if self.parts is None:
            return build.program()
        return build.incremental_program(replace(self.parts, plan=replace(self.parts.plan, inputs=self.plan.inputs)))

    def discard_parts(self) -> None:
        """Remove the parts that the job finished before it failed, where no later build could use them."""
        if self.parts:
            storage.remove(storage.join(self.destination.folder, FINISHED))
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
    """Plan a build with the types that the head of the input shows or, with `reads_everything`, that all of it does."""
    current, baseline = destination.parent_manifest(), Baseline.of(destination)

    def planned(reach: Reach) -> Plan:
        plan = make_plan(spec, inputs, limit, reach=reach).following(destination)
        if baseline:
            check_schema(spec, plan.features, baseline)
        return plan

    # A limit counts rows across all the parts, so such a trial is built in one piece.
    if spec.output.incremental is None or limit is not None:
        return BuildJob(planned(EVERYTHING if reads_everything else HEAD), None, destination, fingerprint)
    index = read_index(destination.parent_folder) if current else PartIndex()
    plan = by_head = planned(HEAD)
    widened_by: set[str] = set()
    if reads_everything:
        plan = planned(replace(EVERYTHING, widened_by=widened_by))
    elif not force and (files := files_to_read(by_head, index.widenings, current)):
        plan = planned(replace(HEAD, files=files, widened_by=widened_by))
    parts = plan_parts(plan, destination, index, widenings_of(by_head, widened_by), force=force)
    return BuildJob(plan, parts, destination, fingerprint)
