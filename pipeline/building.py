"""`build`: from a spec to a published version."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from recordmill.pipeline.progress import show_progress
from recordmill.pipeline.specs import SpecLike, explained, resolve_spec
from recordmill.schemas.errors import CheckError, RecordmillError, SpecError
from recordmill.schemas.manifest import Manifest
from recordmill.transforms import storage, versions
from recordmill.transforms.exchange.spool import Spool
from recordmill.transforms.plan.inputs import fingerprint, list_inputs
from recordmill.transforms.plan.plan import make_plan
from recordmill.transforms.versions import Destination


@dataclass(frozen=True)
class BuildResult:
    status: str
    """"published"."""
    path: str
    """The version's folder."""
    manifest: Manifest


def build(
    spec: SpecLike,
    output: str | os.PathLike[str],
    *,
    workers: int | None = None,
    limit: int | None = None,
    progress: bool = False,
    beam_args: Sequence[str] = (),
) -> BuildResult:
    """Build a new version of the dataset in `output`, and make it current.

    Args:
        spec: The path of a YAML spec, the same as a dict, or a `Spec`.
        output: The dataset's folder.
        workers: The local runner's workers. By default one for each core.
        limit: Read only this many source rows.
        progress: Report progress on standard error.
        beam_args: Beam's flags, as on the command line.

    Raises:
        SpecError: The spec or an argument is wrong.
        CheckError: The data failed one of the spec's checks.
        RecordmillError: Anything else that kept the version from being published.
    """
    for name, value in (("workers", workers), ("limit", limit)):
        if value is not None and value < 1:
            raise SpecError(f"{name} must be at least 1, not {value}")
    spec = resolve_spec(spec)
    with explained(spec):
        inputs = list_inputs(spec)
    with explained(spec, inputs.names):
        plan = make_plan(spec, inputs, limit)
        destination = Destination.new(storage.resolve(os.getcwd(), os.fspath(output)))
        try:
            os.makedirs(destination.folder)
        except OSError as error:
            raise RecordmillError(
                f"cannot write to the output folder {destination.dataset}: {error.strerror}"
            ) from None
        from recordmill.pipeline.local import run_locally
        from recordmill.transforms.transform import ConvertSource

        spool = Spool(storage.join(destination.folder, versions.WORK))
        graph = ConvertSource(plan, destination, fingerprint(spec, inputs, limit), spool)
        try:
            with show_progress(plan, destination.version, enabled=progress):
                run_locally(graph, destination.version, workers, beam_args)
        except CheckError:
            raise
        except BaseException:
            storage.remove(destination.folder)
            raise
    return BuildResult("published", destination.folder, versions.read_manifest(destination.folder))
