"""This is where each step's class is found."""

from recordmill.schemas.errors import Location, located
from recordmill.schemas.spec import Spec
from recordmill.transforms.steps.base.step import Step
from recordmill.transforms.steps.corpus.decontaminate import Decontaminate
from recordmill.transforms.steps.corpus.near_dedupe import NearDedupe
from recordmill.transforms.steps.dedupe import Dedupe
from recordmill.transforms.steps.explode import Explode
from recordmill.transforms.steps.fitting.bucketize import Bucketize
from recordmill.transforms.steps.fitting.fill import Fill
from recordmill.transforms.steps.fitting.hash import Hash
from recordmill.transforms.steps.fitting.scale import Scale
from recordmill.transforms.steps.group import Group
from recordmill.transforms.steps.join import Join
from recordmill.transforms.steps.load.step import Load
from recordmill.transforms.steps.lookup import ToIds
from recordmill.transforms.steps.mask import Mask
from recordmill.transforms.steps.pack.step import Pack
from recordmill.transforms.steps.python.step import Python
from recordmill.transforms.steps.resample.step import Resample
from recordmill.transforms.steps.sql.steps import Derive, Filter, Require
from recordmill.transforms.steps.tokenize import Tokenize
from recordmill.transforms.steps.window import Window

_STEPS: dict[str, type[Step]] = {
    "derive": Derive,
    "filter": Filter,
    "require": Require,
    "explode": Explode,
    "tokenize": Tokenize,
    "lookup": ToIds,
    "group": Group,
    "join": Join,
    "dedupe": Dedupe,
    "near_dedupe": NearDedupe,
    "decontaminate": Decontaminate,
    "load": Load,
    "python": Python,
    "fill": Fill,
    "scale": Scale,
    "bucketize": Bucketize,
    "hash": Hash,
    "window": Window,
    "resample": Resample,
    "pack": Pack,
    "mask": Mask,
}


def make_steps(spec: Spec, source: str | None = None) -> list[Step]:
    """Return the steps of the spec, or of one of its `sources`, not yet prepared. Each derived column is a step."""
    steps, within = [], () if source is None else ("sources", source)
    for index, step in enumerate(spec.steps if source is None else (spec.sources or {})[source].steps):
        at = (*within, "steps", index, step.kind)
        columns: list[tuple[Location, str]] = [((*at, name), sql) for name, sql in (step.derive or {}).items()]
        for place, options in columns or [(at, step.options)]:
            with located(*place):
                made = _STEPS[step.kind](options, place, spec)
                steps += [*made.preceded_by(spec), made]
    return steps
