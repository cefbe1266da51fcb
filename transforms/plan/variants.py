"""`--into-split` and `--without` make a variant of a spec, for new files that differ from the training data."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from recordmill.schemas.base import listed
from recordmill.schemas.errors import SpecError, unknown
from recordmill.schemas.loading import make_stored_spec, spec_data
from recordmill.schemas.spec import Spec
from recordmill.transforms.dataset import lending
from recordmill.transforms.plan.inputs import Inputs, list_inputs
from recordmill.transforms.plan.needs import Needs, needs_of
from recordmill.transforms.plan.sources import column_types, split_uses, with_branches
from recordmill.transforms.sources.peeking import peek_columns
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.steps.base.step import RowEffect, Step
from recordmill.transforms.steps.registry import make_steps
from recordmill.transforms.steps.vocabularies import analysis_name


def into_split(spec: Spec, name: str) -> Spec:
    """Return the spec with every row in the one split `name`."""
    data = spec_data(spec)
    for source in data["sources"].values() if spec.sources else [data["source"]]:
        paths = source["path"].values() if isinstance(source["path"], dict) else [source["path"]]
        source["path"] = {name: [each for value in paths for each in listed(value)]}
    data.pop("splits", None)
    data.get("checks", {}).pop("max_skew", None)
    if isinstance(shards := spec.output.shards, dict):
        data["output"]["shards"] = {name: shards[name]} if name in shards else None
    dropped = set()
    for index, step in enumerate(spec.steps):
        splits = getattr(step.options, "splits", None)
        if splits is not None and name in splits:
            data["steps"][index][step.kind]["splits"] = [name]
        elif splits is not None:
            dropped.add(index)
    return _without_steps(spec, data, dropped)


def check_fitting_split(spec: Spec, dataset: str | None = None) -> None:
    """Refuse to fit on a spec's only split unless that is `train`. `dataset` is where the build writes."""
    [name] = spec.split_names
    fitted = [f"the vocabulary {each}" for each, options in spec.vocabularies.items() if options.counted]
    fitted += [step.stage.name for step in make_steps(spec) if step.fitted_column is not None]
    may_fit = spec.fitted_from in (None, lending.CURRENT)
    if fitted and name != "train" and may_fit and lending.find_lender(spec, dataset) is None:
        raise SpecError(
            f"--into-split {name} would fit {fitted[0]} on these rows, so it would not match the training data; "
            "add --fitted-from with the dataset that was trained on"
        )


def without_features(spec: Spec, names: Collection[str]) -> Spec:
    """Return the spec without some features, and without the steps, vocabularies and columns that only they need."""
    for name in names:
        if name not in spec.all_features:
            raise SpecError(f"--without: {unknown('feature', name, spec.all_features)}")
    inputs = list_inputs(spec)
    steps = with_branches(spec, make_steps(spec), inputs)
    kept = [name for name in spec.all_features if name not in names]
    before, after = (_needs(spec, steps, each) for each in (spec.all_features, kept))
    gone, dropped = before.inputs - after.inputs, set(before.steps - after.steps)
    if functions := [index for index, step in enumerate(steps) if step.opaque]:
        # A function may read any column, so only what the files have no columns for can go before it.
        gone = _absent(spec, inputs, gone)
        dropped = {index for index in dropped if index > functions[-1] or _lacks(steps, index, gone)}
    data, trimmed, unwritten = spec_data(spec), list(steps), set[str]()
    for index, (old, new) in enumerate(zip(before.trimmed, after.trimmed, strict=True)):
        if new.writes != old.writes:
            trimmed[index] = new
            unwritten |= {*old.writes} - {*new.writes}
            data["steps"][new.at[1]][new.at[2]] = new.options.model_dump(by_alias=True, exclude_defaults=True)
    dropped |= _only_about(trimmed, gone | unwritten, dropped, after)
    _keep_lent_types(spec, steps, data, {spec.column_of(name) for name in names} - gone)
    for section in (data.get("features", {}), data.get("feature_lists", {}), *_limits_by_feature(data)):
        for name in names:
            section.pop(name, None)
    for key in ("types", "lists", "date_format", "decode"):
        if isinstance(data["source"].get(key), dict):
            data["source"][key] = {name: value for name, value in data["source"][key].items() if name not in gone}
    if "timestamp" not in data["source"].get("types", {}).values():
        data["source"].pop("date_format", None)
    remaining = [step for index, step in enumerate(steps) if index not in dropped]
    for name in _vocabularies(spec, steps, spec.all_features) - _vocabularies(spec, remaining, kept):
        del data["vocabularies"][name]
    for step in (steps[index] for index in dropped):
        if step.at[2] == "derive":
            del data["steps"][step.at[1]]["derive"][step.at[3]]
    return _without_steps(spec, data, set(range(len(spec.steps))) - {int(step.at[1]) for step in remaining})


def _needs(spec: Spec, steps: Sequence[Step], features: Collection[str]) -> Needs:
    """Return what some features need, with the splits and all the steps that choose or arrange rows."""
    columns = [*map(spec.column_of, features), *(use.text for use in split_uses(spec))]
    columns += [spec.splits.stratify] if spec.splits and spec.splits.stratify else []
    run = [index for index, step in enumerate(steps) if step.effect is not RowEffect.SAME and not step.writes]
    run += [index for index, step in enumerate(steps) if step.effect is RowEffect.MERGED]
    return needs_of(steps, columns, [*spec.main_source.types, *columns], run)


def _absent(spec: Spec, inputs: Inputs, columns: frozenset[str]) -> frozenset[str]:
    """Return those of some columns that the head of the source is known to lack."""
    names = frozenset({*columns, *map(spec.column_of, spec.all_features)})
    seen = peek_columns(ReadPlan(spec.source, limits=spec.limits, names=names), inputs.files)[0]
    return columns - seen.keys() if seen else frozenset()


def _lacks(steps: Sequence[Step], index: int, gone: Collection[str], dropped: Collection[int] = ()) -> bool:
    """Return whether a step needs a column that is `gone`, or a step that is `dropped`."""
    needs = needs_of(steps[: index + 1], (), gone, [index])
    return not (needs.inputs.isdisjoint(gone) and needs.steps.isdisjoint(dropped))


def _keep_lent_types(spec: Spec, steps: Sequence[Step], data: dict[str, Any], columns: Collection[str]) -> None:
    """Declare the types that features lend to some columns, since the steps must go on seeing those."""
    types = column_types(spec, steps)
    for name in types.keys() & columns:
        source, own_name = data["source"], name
        for step in steps:
            if step.second_source and name in (step.adds or ()):
                source = data["steps"][step.at[1]][step.at[2]]["source"]
                own_name = name.removeprefix(step.second_source.prefix)
        source["types"] = {own_name: types[name], **source.get("types", {})}


def _only_about(steps: Sequence[Step], gone: Collection[str], dropped: Collection[int], after: Needs) -> set[int]:
    """Return the joins that only add columns which are `gone`, and the other steps that cannot do without those."""
    found = set()
    for index, step in enumerate(steps):
        if step.adds:
            if not set(gone).isdisjoint(step.adds) and after.inputs.isdisjoint(step.adds):
                found.add(index)
        elif index not in after.steps and _lacks(steps, index, gone, dropped):
            found.add(index)
    return found


def _limits_by_feature(data: dict[str, Any]) -> list[dict[str, Any]]:
    return [limits for limits in data.get("checks", {}).values() if isinstance(limits, dict)]


def _vocabularies(spec: Spec, steps: Sequence[Step], features: Collection[str]) -> set[str]:
    used = {name for step in steps for name in step.artifacts}
    named = {spec.all_features[name].vocabulary for name in features}
    return {name for name in spec.vocabularies if name in named or analysis_name(name) in used}


def _without_steps(spec: Spec, data: dict[str, Any], dropped: Collection[int]) -> Spec:
    """Return the spec of some data without the steps at some indices. The others keep their lines."""
    kept = [index for index in range(len(spec.steps)) if index not in dropped]
    places = {str(old): str(new) for new, old in enumerate(kept)}
    lines = {keys: line for keys, line in spec.origin.lines.items() if keys[:1] != ("steps",)}
    for keys, line in spec.origin.lines.items():
        if keys[:1] == ("steps",) and keys[1:] and keys[1] in places:
            lines["steps", places[keys[1]], *keys[2:]] = line
    steps = [data["steps"][index] for index in kept]
    return make_stored_spec({**data, "steps": steps}, replace(spec.origin, lines=lines))
