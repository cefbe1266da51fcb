"""A version's figures as tables of text, for the terminal and for the report."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from recordmill.schemas.base import format_size
from recordmill.schemas.manifest import Manifest, TokenCounts
from recordmill.schemas.statistics import Distribution, SplitStatistics, TokenStatistics
from recordmill.transforms.dataset.lending import read_fitted
from recordmill.transforms.records.display import brief, describe_feature

ESTIMATE = "~"


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    numbers: list[int]
    """The columns that hold figures."""

    @classmethod
    def of(cls, title: str, rows: list[dict[str, str]], words: tuple[str, ...] = ()) -> "Table":
        """Columns that are empty throughout are left out. All but the first and those in `words` hold figures."""
        header = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
        numbers = [at for at, name in enumerate(header) if at and name not in words]
        return cls(title, header, [[row[name] for name in header] for row in rows], numbers)


def overview(manifest: Manifest, statistics: Mapping[str, SplitStatistics], folder: str) -> Iterator[Table]:
    """Every table that has rows."""
    tables = [splits(manifest, statistics), steps(manifest), packing(manifest), reasons(manifest)]
    tables += [vocabularies(manifest), fitted(folder)]
    for name, part in statistics.items():
        tables += [features(f"Features of {name}", manifest, part), tokens(f"Tokens of {name}", part)] * bool(
            part.records
        )
    return (table for table in tables if table.rows)


def splits(manifest: Manifest, statistics: Mapping[str, SplitStatistics]) -> Table:
    rows = [
        {
            "split": name,
            "records": number(part.records),
            "share": share(part.records / (manifest.records or 1)),
            "source rows": ESTIMATE * ("source_rows" in part.approximate) + number(part.source_rows),
            "also in train": ""
            if part.overlap is None
            else ESTIMATE * ("overlap" in part.approximate) + share(part.overlap),
            "shards": number(len(manifest.splits[name].shards)),
            "size": format_size(sum(shard.bytes for shard in manifest.splits[name].shards)),
        }
        for name, part in statistics.items()
    ]
    return Table.of("Splits", rows)


def steps(manifest: Manifest) -> Table:
    changes = ("filtered", "rejected", "added", "merged", "unmatched")
    rows = [
        {
            "step": step.name,
            "in": number(step.rows_in),
            **{name: number(getattr(step, name) or None) for name in changes},
            "out": number(step.rows_out),
        }
        for step in manifest.steps
    ]
    return Table.of("Rows", rows)


def packed_tokens(manifest: Manifest) -> Iterator[tuple[str, str, TokenCounts]]:
    """Each `pack` step's name with each of its splits, in the order of the manifest."""
    for step in manifest.steps:
        tokens = step.tokens or {}
        yield from ((step.name, split, tokens[split]) for split in manifest.splits if split in tokens)


def packing(manifest: Manifest) -> Table:
    rows = [
        {
            "step": step,
            "split": split,
            "tokens in": number(tokens.tokens_in),
            "truncated": number(tokens.truncated or None),
            "remainder dropped": number(tokens.remainder or None),
            "packed": number(tokens.packed),
            "padding": number(tokens.padding),
            "real tokens": share(tokens.packed / (tokens.packed + tokens.padding)) if tokens.packed else "",
        }
        for step, split, tokens in packed_tokens(manifest)
    ]
    return Table.of("Packing", rows, ("split",))


def reasons(manifest: Manifest) -> Table:
    return Table.of("Rejects", [{"reason": name, "rows": number(count)} for name, count in manifest.rejected.items()])


def vocabularies(manifest: Manifest) -> Table:
    rows = [
        {
            "vocabulary": name,
            "size": number(info.size),
            "buckets": number(info.buckets or None),
            "special ids": ", ".join(f"{role} {index}" for role, index in info.special.items()),
        }
        for name, info in manifest.vocabularies.items()
    ]
    return Table.of("Vocabularies", rows, ("special ids",))


def fitted(folder: str) -> Table:
    rows = [
        {"step": each.title, "fitted on": number(each.count), "values": ESTIMATE * each.approximate + each.in_words()}
        for each in read_fitted(folder).steps
    ]
    return Table.of("Fitted values", rows, words=("values",))


def features(title: str, manifest: Manifest, part: SplitStatistics) -> Table:
    infos, rows = manifest.all_features, []
    for name, found in part.features.items():
        kind = describe_feature(infos[name], stepped=name in manifest.feature_lists)
        common = found.commonest[:3] if found.commonest and found.mean is None else []
        rows.append(
            {
                "feature": name,
                "type": kind,
                **feature_figures(part, name),
                "commonest": ", ".join(
                    f"{brief(item.value, 24)} {_mark(found, 'commonest')}{item.count:,}"
                    for item in common
                    if item.count > 1
                ),
            }
        )
    return Table.of(title, rows, ("type", "commonest"))


def feature_figures(part: SplitStatistics, name: str) -> dict[str, str]:
    found = part.features[name]
    lengths = found.lengths if found.lengths and found.lengths.min != found.lengths.max else None
    return {
        "count": number(found.count),
        "missing": number(found.missing),
        "defaulted": number(found.defaulted or None),
        "min": number(found.min),
        "median": _quantile(found, "0.5"),
        "max": number(found.max),
        "mean": number(found.mean),
        "deviation": number(found.deviation),
        "NaN": number(found.nan or None),
        "infinite": number((found.positive_infinity or 0) + (found.negative_infinity or 0) or None),
        "distinct": _mark(found, "distinct") + number(found.distinct),
        "length": f"{lengths.min:,} to {lengths.max:,}" if lengths else "",
        "mean length": number(lengths.mean) if lengths else "",
        "mean bytes": number(found.mean_bytes),
    }


def tokens(title: str, part: SplitStatistics) -> Table:
    rows = [
        {"column": name, "vocabulary": found.vocabulary, **token_figures(part, name)}
        for name, found in part.tokenized.items()
    ]
    return Table.of(title, rows, ("vocabulary",))


def token_figures(part: SplitStatistics, name: str) -> dict[str, str]:
    found = part.tokenized[name]
    return {
        "tokens": ESTIMATE * bool(found.approximate) + number(found.total),
        "unknown": share(found.unknown_share),
        "mean length": number(found.mean_length),
        "95% within": _quantile(found.lengths, "0.95"),
        "longest": number(found.longest),
        "max_length": number(found.max_length),
        "truncated": share(found.truncated_share) if found.max_length else "",
    }


def has_estimates(part: SplitStatistics) -> bool:
    tokenized = part.tokenized.values()
    summaries: list[Distribution | TokenStatistics] = [*part.features.values(), *tokenized]
    summaries += [found.lengths for found in tokenized]
    return bool(part.approximate) or any(found.approximate for found in summaries)


def number(value: float | None) -> str:
    """Integers in full, and floats to about five digits."""
    if value is None:
        return ""
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:,.5g}"


def share(value: float) -> str:
    """A percentage that reads 0% or 100% only where it is."""
    if 0 < value < 0.001 or 0.999 < value < 1:
        return "<0.1%" if value < 0.5 else ">99.9%"
    return f"{value:.1%}".replace(".0%", "%")


def _quantile(found: Distribution, key: str) -> str:
    return _mark(found, "quantiles") + number(found.quantiles[key]) if found.quantiles else ""


def _mark(found: Distribution, field: str) -> str:
    return ESTIMATE * (field in found.approximate)
