"""`build`: check whether anything changed, plan the job, and hand it to a runner.

Beam and the planner are imported only once there is work to do, so that an unchanged build returns quickly.
"""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from recordmill.pipeline.frames import frame_as_source, without_frame_times
from recordmill.pipeline.runners.flags import DASK, DATAFLOW, LOCAL, PORTABLE, Flags, check_with_beam, parse_flags
from recordmill.pipeline.runners.startup import import_beam_for_local_run
from recordmill.schemas.errors import SpecError, TypesChanged
from recordmill.schemas.manifest import Manifest
from recordmill.transforms.dataset import leases, versions
from recordmill.transforms.dataset.attempt import JobLost, attempt, explain_write_errors, is_published
from recordmill.transforms.dataset.baseline import check_limit
from recordmill.transforms.dataset.history import recover_current
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.plan.inputs import fingerprint, list_inputs, with_media
from recordmill.transforms.plan.spec_loading import SpecLike, locate_errors
from recordmill.transforms.runtime import interrupts
from recordmill.transforms.runtime.monitor import log_warnings
from recordmill.transforms.runtime.offload import available_cores
from recordmill.transforms.storage import storage

if TYPE_CHECKING:
    from recordmill.pipeline.job import BuildJob

_STARTING_AGAIN = "The input has types that its head did not show. Reading all of it for them, and starting again ..."


@dataclass(frozen=True)
class BuildResult:
    """The outcome of `build`.

    Example:
        result = build("spec.yaml", "datasets/pairs")
        if result.status == "published":
            print(result.version, result.manifest.records)
    """

    status: Literal["published", "unchanged", "submitted", "validated"]
    """`submitted` is a job or template that will publish later, and `validated` is a dry run."""
    path: str
    """The version's folder."""
    manifest: Manifest | None = None
    """The version's manifest, or None if the version is not published yet."""
    job: str | None = None
    """The link to a Dataflow job."""

    @property
    def version(self) -> str:
        """The version's name, which is the last component of `path`."""
        return self.path.rpartition("/")[2]


def build(
    spec: SpecLike,
    output: str | os.PathLike[str],
    *,
    source: Any = None,
    variables: Mapping[str, Any] | None = None,
    workers: int | None = None,
    limit: int | None = None,
    force: bool = False,
    wait: bool = True,
    progress: bool = False,
    beam_args: Sequence[str] = (),
) -> BuildResult:
    """Build a new version of the dataset in `output` and make it current, unless nothing has changed.

    Args:
        spec: The path of a YAML spec, a dict with the same keys, or a `Spec`.
        output: The dataset's folder: a local path, or a gs:// or s3:// URL.
        source: A DataFrame or an Arrow table to read instead of the spec's source.
        variables: Values that replace the defaults under the spec's `variables`.
        workers: The number of local threads, or of processes in a local Dask cluster. By default one for each core, and
            fewer threads for a small input.
        limit: Read only this many source rows, as a trial. It cannot replace a full build.
        force: Build even if nothing has changed, or after a rollback, and reuse no partition. The checks still apply.
        wait: Wait for a remote job to end.
        progress: Report progress on standard error.
        beam_args: Beam's flags, as on the command line.

    Returns:
        The build's status, the version's folder and, once the version is published, its manifest.

    Raises:
        SpecError: The spec or an argument is wrong.
        CheckError: The data failed one of the spec's checks, or a rollback holds builds.
        RecordmillError: Anything else that kept the version from being published.

    Example:
        result = build("spec.yaml", "datasets/pairs", workers=4)
        print(result.status, result.path)
    """
    flags = parse_flags(beam_args)
    workers = _check_arguments(flags, workers, limit, wait)
    if not os.fspath(output):
        raise SpecError("the output folder's name is empty")
    dataset = storage.resolve(os.getcwd(), os.fspath(output))
    with frame_as_source(spec, source, variables) as spec:
        with explain_write_errors(dataset):
            recovered = not flags.is_on("dry_run") and recover_current(dataset)
            destination = Destination.new(dataset, force=force, limit=limit)
            check_limit(destination)
        with locate_errors(spec):
            inputs = with_media(spec, without_frame_times(spec, list_inputs(spec, dataset=dataset)))
        inputs_hash, current = fingerprint(spec, inputs, limit), destination.parent_manifest()
        is_unchanged = current is not None and not (force or recovered) and current.fingerprint == inputs_hash
        if current and is_unchanged and not versions.missing_files(current, destination.parent_folder):
            if flags.get("template_location"):
                from recordmill.pipeline.runners.remote import submit_nothing

                submit_nothing(flags)
            return BuildResult("unchanged", destination.parent_folder, current)
        from recordmill.pipeline.job import plan_job

        if flags.given and (unchecked := ", ".join(sorted(check_with_beam(flags)))):
            log_warnings([f"passing {unchecked} to the job server, which ignores a flag that it does not define"])
        with locate_errors(spec, inputs.names):
            job = plan_job(spec, inputs, destination, inputs_hash, limit, force=force, reads_everything=False)
            try:
                result = _run(job, flags, workers=workers, wait=wait, progress=progress)
            except TypesChanged:
                job.discard_parts()
                interrupts.allow()  # The clean-up after the first attempt blocked signals.
                if progress:
                    print(_STARTING_AGAIN, file=sys.stderr, flush=True)
                destination = replace(destination, version=versions.new_name(dataset))
                job = plan_job(spec, inputs, destination, inputs_hash, limit, force=force, reads_everything=True)
                result = _run(job, flags, workers=workers, wait=wait, progress=progress)
    if result.manifest:
        log_warnings(result.manifest.warnings)
    return result


def _check_arguments(flags: Flags, workers: int | None, limit: int | None, wait: bool) -> int | None:
    """Refuse arguments that conflict, and return the number of local workers if one was given."""
    for name, value in (("workers", workers), ("limit", limit)):
        if value is not None and value < 1:
            raise SpecError(f"{name} must be at least 1, not {value}")
    if (not wait or (flags.runner in PORTABLE and flags.is_on("no_wait_until_finish"))) and flags.needs_launcher:
        raise SpecError(
            f"{flags.runner} needs this process until the build ends; --no-wait is for Dataflow, "
            "or for a --job_endpoint with an --environment_type other than LOOPBACK"
        )
    direct = flags.get("direct_num_workers") or "0"
    if not direct.isdecimal() or (workers and int(direct) not in (0, workers)):
        raise SpecError("--direct_num_workers means the same as --workers: give one of them, with a number")
    return workers or int(direct) or None


def _run(job: "BuildJob", flags: Flags, *, workers: int | None, wait: bool, progress: bool) -> BuildResult:
    if flags.runner != LOCAL:
        return _build_remotely(job, flags, workers=workers, wait=wait, progress=progress)
    _build_locally(job, flags, workers=workers, progress=progress)
    return BuildResult("published", job.destination.folder, versions.read_manifest(job.destination.folder))


def _build_locally(job: "BuildJob", flags: Flags, *, workers: int | None, progress: bool) -> None:
    from recordmill.pipeline.runners.workers import default_workers

    plan, destination = job.plan, job.destination
    workers = workers or default_workers(plan, available_cores())
    with attempt(destination, plan.inputs.input_snapshot, in_process=True), _scratch_folder(destination) as scratch:
        import_beam_for_local_run()
        from recordmill.pipeline.progress import show_progress
        from recordmill.pipeline.runners.local import run_locally

        with show_progress(plan, destination.version, enabled=progress):
            run_locally(job.program(scratch, workers), destination.version, workers, flags.args)
            interrupts.hold()


@contextlib.contextmanager
def _scratch_folder(destination: Destination) -> Iterator[str]:
    """Provide a local folder for spill files: inside the new version, unless the dataset is remote."""
    if storage.is_remote(destination.dataset):
        with tempfile.TemporaryDirectory(prefix="recordmill-") as folder:
            yield folder
    else:
        yield storage.join(destination.folder, versions.WORK)


def _build_remotely(job: "BuildJob", flags: Flags, *, workers: int | None, wait: bool, progress: bool) -> BuildResult:
    from recordmill.pipeline.runners import remote

    plan, destination = job.plan, job.destination
    if flags.runner == DATAFLOW:
        remote.check_reachable(plan, destination.dataset)
    # The launcher's small local files travel in the graph, and the workers cannot check them for changes.
    embedded = [file for file in plan.inputs.embedded if storage.is_remote(file.path)]
    plan = replace(plan, inputs=replace(plan.inputs, embedded=embedded))
    program, name = replace(job, plan=plan).program(), remote.job_name(plan.spec.name, destination)
    extras = remote.required_extras(plan, destination.dataset)
    remote.check_credentials(flags, extras)
    if flags.is_on("dry_run"):
        remote.submit(program, flags, name, extras)
        return BuildResult("validated", destination.folder)
    link = None
    with attempt(
        destination,
        plan.inputs.input_snapshot,
        in_process=flags.starts_dask,
        term=leases.RENEWED_TERM if flags.runner == DASK else leases.DETACHED_TERM,
    ):
        if flags.runner == DASK:
            if progress:
                print("Running on the Dask cluster ...", file=sys.stderr, flush=True)
            remote.run_with_dask(program, flags, destination, workers)
        else:
            if progress and flags.runner in PORTABLE:
                print(f"Running on {flags.runner} ...", file=sys.stderr, flush=True)
            submitted = remote.submit(program, flags, name, extras)
            link = submitted.link
            if not wait or flags.get("template_location") or flags.is_on("no_wait_until_finish"):
                return BuildResult("submitted", destination.folder, job=link)
            if progress and link:
                print(f"Waiting for the job {link}", file=sys.stderr, flush=True)
            stop_threads = remote.stop_threads_on_failure(destination.version)
            with stop_threads if flags.needs_launcher else contextlib.nullcontext():
                submitted.wait()
        if not is_published(destination):
            raise JobLost(f"the job ended, but {destination.folder} is not published")
    return BuildResult("published", destination.folder, versions.read_manifest(destination.folder), link)
