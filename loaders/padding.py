"""The values that pad a feature's lists and replace it where it is absent. The defaults are never a real id."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from recordmill.loaders.options import Names, Selection, as_list, check_names, value_type
from recordmill.schemas.errors import SpecError
from recordmill.schemas.manifest import FeatureInfo, Manifest
from recordmill.schemas.statistics import Distribution
from recordmill.transforms.dataset.versions import read_statistics

NO_LABEL = -100
"""The label that PyTorch's losses ignore."""


def fillers(manifest: Manifest, fill: Mapping[str, Any] | None) -> dict[str, tuple[Any, Any]]:
    """Return each feature's `(padding, value when absent)`. `fill` overrides the spec's values and the defaults."""
    check_names("feature", fill or (), manifest.all_features)
    found = {}
    for name, info in manifest.all_features.items():
        kind = value_type(info)
        if fill and name in fill:
            found[name] = (_validate_fill(name, fill[name], kind),) * 2
        elif info.fill is not None:
            found[name] = (_cast_fill(info.fill, kind),) * 2
        elif kind in ("string", "bytes"):
            found[name] = ("", "") if kind == "string" else (b"", b"")
        elif info.vocabulary is None:
            found[name] = 0, _absent(kind)
        elif (pad := manifest.vocabularies[info.vocabulary].special.get("pad")) is not None:
            found[name] = pad, pad
        elif _is_signed(info):
            found[name] = NO_LABEL, _absent(kind)
        else:
            found[name] = (_largest(kind),) * 2
    return found


def unpaddable_features(
    manifest: Manifest, fill: Mapping[str, Any] | None = None, label: Names | None = None
) -> list[str]:
    """Return the features that a loader must not pad: ids without a pad token or a `fill`, unless they are labels."""
    return [
        name
        for name, info in manifest.all_features.items()
        if info.vocabulary
        and "pad" not in manifest.vocabularies[info.vocabulary].special
        and info.fill is None
        and name not in (fill or ())
        and not (name in as_list(label) and _is_signed(info))
    ]


def check_padding(
    selection: Selection, fill: Mapping[str, Any] | None, label: Names | None, batch_size: int | None
) -> None:
    """Raise before reading if a batch could need padding for which no value is known.

    The version's statistics say whether lengths vary. Lists that all have one length need no padding.
    """
    manifest = selection.manifest
    names = [
        name
        for name in unpaddable_features(manifest, fill, label)
        if name in selection.names and has_variable_length(manifest, name)
    ]
    if not names:
        return
    splits = read_statistics(selection.folder).splits
    for name in names:
        found = [splits[split].features[name] for split in selection.splits if manifest.splits[split].records]
        step_lengths = _extremes(each.step_lengths for each in found)
        record_lengths = _extremes(each.lengths for each in found)
        if any(each.missing for each in found):
            record_lengths.add(0)
        # Steps are padded within one record, but records only against the others in their batch.
        if len(step_lengths) > 1 or (len(record_lengths) > 1 and (batch_size or 1) > 1):
            raise missing_fill_error(manifest, name)


def _extremes(distributions: Iterable[Distribution | None]) -> set[float | None]:
    return {end for each in distributions if each and each.values for end in (each.min, each.max)}


def missing_fill_error(manifest: Manifest, name: str) -> SpecError:
    """Return the error for a feature that must be padded but has no padding value."""
    info = manifest.all_features[name]
    takes_no_label = _is_signed(info) and not (info.ids and info.ids.step == "tokenize")
    value = NO_LABEL if takes_no_label else "ID"
    return SpecError(
        f"the vocabulary {info.vocabulary} has no pad token, so the lists of {name!r} have nothing to be padded with; "
        f"pass `fill={{{name!r}: {value}}}`{f' or `label={name!r}`' * takes_no_label}, or give the feature a `fill`"
    )


def has_variable_length(manifest: Manifest, name: str) -> bool:
    """Return whether a feature has a dimension of varying length."""
    return name in manifest.feature_lists or manifest.all_features[name].shape[:1] == [-1]


def _is_signed(info: FeatureInfo) -> bool:
    return not value_type(info).startswith(("uint", "bool"))


def _absent(kind: str) -> Any:
    """Return the default for an absent number: NaN, -1, or 0 for types that have neither."""
    return {"f": math.nan, "i": -1}.get(np.dtype(kind).kind, 0)


def _largest(kind: str) -> int:
    return 1 if kind == "bool" else int(np.iinfo(kind).max)


def _validate_fill(name: str, fill: Any, kind: str) -> Any:
    """Return the caller's `fill`. Raise if an integer type cannot hold it exactly."""
    if kind.startswith(("int", "uint")):
        limits = np.iinfo(kind)
        if not (isinstance(fill, int | float | np.number) and limits.min <= fill <= limits.max and fill == int(fill)):
            raise SpecError(f"the `fill` of {name!r} must be an integer that {kind} holds, but got {fill!r}")
        return int(fill)
    return fill


def _cast_fill(fill: Any, kind: str) -> Any:
    """Return the manifest's `fill` as a value of a feature's type."""
    if kind in ("string", "bytes"):
        return fill if kind == "string" else fill.encode()
    return {"f": float, "b": bool}.get(np.dtype(kind).kind, int)(fill)
