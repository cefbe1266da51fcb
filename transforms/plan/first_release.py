"""Release 0.1.0 typed a source's columns otherwise. Its datasets are still served by its rule."""

from collections.abc import Sequence

from recordmill.schemas.spec import Spec
from recordmill.transforms.plan import sources
from recordmill.transforms.steps.base.step import Step


def _declared_columns(spec: Spec, steps: Sequence[Step]) -> set[str]:
    """Return the columns under the `types` of any source, by the names that the steps know them by."""
    joined = [step.second_source for step in steps if step.second_source]
    declared = {source.prefix + name for source in joined for name in source.read_plan.options.types}
    return declared | spec.main_source.types.keys()


def column_types(spec: Spec, steps: Sequence[Step]) -> dict[str, str]:
    """Return the declared or lent types. A float32 feature lent its own, and so rounded what the steps saw."""
    types = sources.column_types(spec, steps)
    rounded = {spec.column_of(name) for name, feature in spec.all_features.items() if feature.value_type == "float32"}
    return types | dict.fromkeys((rounded & types.keys()) - _declared_columns(spec, steps), "float32")
