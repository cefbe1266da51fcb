"""Checks that token ids keep their meaning between versions, and that the rate of unknown ids does not jump."""

import posixpath
from collections.abc import Iterator
from typing import TYPE_CHECKING

from recordmill.schemas.errors import excerpt
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.spec import Spec
from recordmill.schemas.statistics import Statistics
from recordmill.schemas.vocabularies import FORGOTTEN, VocabularyOptions
from recordmill.transforms.dataset import versions
from recordmill.transforms.dataset.baseline import Baseline, Problem
from recordmill.transforms.dataset.fitted_version import CURRENT
from recordmill.transforms.storage import storage

if TYPE_CHECKING:
    import pyarrow as pa

_DEFAULT_MAX_UNKNOWN_RISE = 0.25


def moved_id_problems(spec: Spec, old: Baseline, folder: str) -> Iterator[Problem]:
    """Yield a problem for each vocabulary that changes the meaning of a published id, unless it has `stable: false`."""
    is_reused = spec.fitted_from not in (None, CURRENT)
    for name, options in spec.vocabularies.items():
        if options.stable is False or spec.fitted_from == CURRENT or (options.keeps_ids and not is_reused):
            continue
        path, setting = _tokens_path(name), f"vocabularies.{name}.stable=false"
        before, after = (_read_tokens(storage.join(each, path)) for each in (old.folder, folder))
        if before is None or after is None:
            yield Problem.unchecked(f"the ids of the vocabulary {name}", path, setting)
        elif change := _first_change(before, after, has_buckets=options.buckets > 0):
            keep, follow = _remedies(options, is_reused=is_reused)
            advice = f"to keep the published ids, {keep}; to {follow} each time, give it `stable: false`"
            yield Problem(f"the ids of the vocabulary {name} would move: {change}; {advice}", setting)


def moved_id_warnings(spec: Spec, old: Baseline, manifest: Manifest, folder: str) -> Iterator[str]:
    """Yield a warning for each vocabulary whose ids an edited spec has moved, unless it has `stable: false`.

    The warnings quote no token, because the new version stores them and the edit may have been meant to remove one.
    """
    if old.has_spec(spec):  # `moved_id_problems` refuses such a build.
        return
    version = posixpath.basename(old.folder)
    for old_name, name in _vocabulary_pairs(old, manifest):
        options, path = spec.vocabularies[name], _tokens_path(old_name)
        if options.stable is False:
            continue
        before, after = (
            _read_tokens(storage.join(old.folder, path)),
            _read_tokens(storage.join(folder, _tokens_path(name))),
        )
        subject = f"the vocabulary {name}" + ("" if name == old_name else f" (which replaces {old_name})")
        if before is None or after is None:
            yield f"the spec changed, and {subject} may have other ids: {path} of {version} is missing or damaged"
        elif _first_change(before, after, has_buckets=options.buckets > 0):
            moved = _is_moved(before, after).true_count
            extent = f"{moved:,} of {len(before):,} ids" if moved else "the buckets for unknown tokens"
            advice = _how_to_restore(spec, options) if name == old_name else ""
            yield (
                f"the spec changed, and {subject} gave another meaning to {extent}, so a model that was trained on "
                f"{version} does not fit this version{advice}"
            )


def _how_to_restore(spec: Spec, options: VocabularyOptions) -> str:
    """Return a clause on how to get a vocabulary's earlier ids back, or nothing if no setting would keep them."""
    is_reused = spec.fitted_from not in (None, CURRENT)
    if not is_reused and (options.keeps_ids or not options.counted or spec.fitted_from == CURRENT):
        return ""
    setting = "add `fitted_from: current`" if options.trained else "give the vocabulary `stable: true`"
    setting = "set `fitted_from: current`" if is_reused else setting
    return f"; to get the earlier ids back, run `recordmill rollback`, {setting}, and build with --force"


def _vocabulary_pairs(old: Baseline, new: Manifest) -> list[tuple[str, str]]:
    """Return the names of old and new vocabularies that correspond: by name, or by giving one feature its ids."""
    if old.manifest is None:
        return [(name, name) for name in new.vocabularies]
    pairs = [(name, name) for name in new.vocabularies if name in old.manifest.vocabularies]
    for name, feature in new.all_features.items():
        if (earlier := old.manifest.all_features.get(name)) and earlier.vocabulary and feature.vocabulary:
            pairs.append((earlier.vocabulary, feature.vocabulary))
    return list(dict.fromkeys(pairs))


def _remedies(options: VocabularyOptions, *, is_reused: bool) -> tuple[str, str]:
    """Return two phrases for the error: how to keep this vocabulary's ids, and what it does with `stable: false`."""
    if is_reused:
        return "set `fitted_from: current`", "take those of the dataset that `fitted_from` names"
    if not options.counted:
        return "restore its file, or add `fitted_from: current` to the spec", "follow the file"
    return "add `fitted_from: current` to the spec" if options.trained else "give it `stable: true`", "count again"


def unknown_rate_problems(
    spec: Spec, old: Baseline, manifest: Manifest, statistics: Statistics, *, is_unchanged: bool
) -> Iterator[Problem]:
    """Apply `max_unknown_rise` to each column of ids. Its default applies only if the spec `is_unchanged`."""
    limit, setting = spec.checks.max_unknown_rise, "checks.max_unknown_rise=1"
    if limit is None:
        limit = _DEFAULT_MAX_UNKNOWN_RISE if is_unchanged else 1
    features = {info.ids.to: name for name, info in manifest.all_features.items() if info.ids}
    for column, after in _unknown_rates(spec, statistics).items():
        if after <= limit:  # The rise cannot exceed the limit, whatever the old rate was.
            continue
        if old.statistics is None:
            yield Problem.unchecked("the shares of unknown ids", versions.STATISTICS, setting)
            return
        before = _unknown_rates(spec, old.statistics).get(column, after)
        if round(after - before, 12) > round(limit, 12):
            yield Problem(
                f"the share of unknown ids in {features.get(column, column)} went from {before:.1%} to {after:.1%}, "
                f"a rise over checks.max_unknown_rise ({limit * 100:g}%); check the new data, and whether the "
                "vocabulary's `size` or `fitted_from` keeps new tokens out",
                setting,
            )


def _unknown_rates(spec: Spec, statistics: Statistics) -> dict[str, float]:
    """Return the fraction of unknown tokens in each column of ids, over all splits."""
    unknown, seen = dict[str, float](), dict[str, float]()
    for split in statistics.splits.values():
        for column, each in split.tokenized.items():
            tokens: float = each.total
            if (options := spec.vocabularies.get(each.vocabulary)) and options.unknown == "drop":
                # `total` excludes dropped tokens. If all were dropped, use the number of records as the weight.
                tokens = each.total / (1 - each.unknown_share) if each.unknown_share < 1 else split.records
            unknown[column] = unknown.get(column, 0) + tokens * each.unknown_share
            seen[column] = seen.get(column, 0) + tokens
    return {column: unknown[column] / tokens for column, tokens in seen.items() if tokens}


def _first_change(before: "pa.Array", after: "pa.Array", *, has_buckets: bool) -> str | None:
    """Describe the lowest id whose meaning changes, if any.

    Tokens may be forgotten, and added or removed at the end unless that would shift the buckets for unknown tokens.
    """
    import pyarrow.compute as pc

    index = pc.index(_is_moved(before, after), True).as_py()
    if index >= 0:
        return f"id {index} was {excerpt(before[index].as_py(), 40)} and would be {excerpt(after[index].as_py(), 40)}"
    if has_buckets and len(before) != len(after):
        return f"the buckets for unknown tokens started at id {len(before)} and would start at {len(after)}"
    return None


def _is_moved(before: "pa.Array", after: "pa.Array") -> "pa.BooleanArray":
    """Return, for each id that both vocabularies have, whether it now stands for another token."""
    import pyarrow.compute as pc

    shared = min(len(before), len(after))
    return pc.and_not(pc.not_equal(before[:shared], after[:shared]), pc.starts_with(after[:shared], FORGOTTEN))


def _tokens_path(vocabulary: str) -> str:
    return f"vocabularies/{vocabulary}.parquet"


def _read_tokens(path: str) -> "pa.Array | None":
    """Return the tokens in a vocabulary's Parquet file, or None if it is missing or damaged."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    content = storage.read_if_present(path) or b""
    try:
        return pq.ParquetFile(pa.BufferReader(content)).read(["token"], use_threads=False)["token"].combine_chunks()
    except (OSError, ValueError, KeyError):
        return None
