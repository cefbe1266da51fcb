"""How many levels of lists the spec takes a source's columns to have. A TFRecord file cannot say."""

from collections.abc import Sequence

from recordmill.schemas.spec import Spec
from recordmill.transforms.steps.explode import Explode
from recordmill.transforms.steps.group import Group
from recordmill.transforms.steps.step import Step
from recordmill.transforms.steps.to_ids import ToIds


def column_depths(spec: Spec, steps: Sequence[Step]) -> dict[str, int]:
    """Follow the features' shapes back through the steps, as far as those leave no doubt."""
    depths: dict[str, int] = {}
    for name, feature in spec.all_features.items():
        column = spec.column_of(name)
        depths[column] = max(depths.get(column, 0), (name not in spec.features) + len(feature.shape))
    for step in reversed(steps):
        written = {name: depths.pop(name) for name in step.writes if name in depths}
        if step.opaque:
            depths = {}
        elif isinstance(step, Explode):
            depths |= {name: depths.get(name, 0) + 1 for name in step.options}
        elif isinstance(step, Group):
            depths = {name: max(depth - (name not in step.options.by), 0) for name, depth in depths.items()}
        elif isinstance(step, ToIds) and step.whole and written:
            depths[step.options.from_] = written[step.options.to]
    return depths
