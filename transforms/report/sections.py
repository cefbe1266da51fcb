"""The report's sections on rows, splits, features, tokens and rejects."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np

from recordmill.schemas.base import format_size
from recordmill.schemas.id_steps import ToIds
from recordmill.schemas.statistics import Distribution, SplitStatistics
from recordmill.transforms.records.display import brief, describe_feature
from recordmill.transforms.report import charts, tables
from recordmill.transforms.report.charts import bar, colour
from recordmill.transforms.report.markup import Content, Html, note, table, tag
from recordmill.transforms.report.tables import Table, number, share
from recordmill.transforms.report.version import ReportedVersion

_CARDS, _ROWS, _COMMONEST, _REJECTS, _VOCABULARIES = 48, 100, 8, 3, 12


def totals(version: ReportedVersion) -> Html:
    manifest = version.manifest
    shards = [shard for split in manifest.splits.values() for shard in split.shards]
    tiles = [
        ("", number(manifest.records), "records"),
        ("", number(manifest.rows.read), "rows read"),
        ("", number(manifest.rows.filtered), "filtered"),
        (".alert" * bool(manifest.rows.rejected), number(manifest.rows.rejected), "rejected"),
        ("", format_size(sum(shard.bytes for shard in shards)), f"in {len(shards):,} shard{'s' * (len(shards) != 1)}"),
    ]
    return tag("div.tiles", (tag(f"div{kind}", tag("b", figure), label) for kind, figure, label in tiles))


def warnings(version: ReportedVersion) -> Content:
    messages = [tag("p", message) for message in version.manifest.warnings]
    return messages and tag("article", messages)


def rows(version: ReportedVersion) -> Content:
    steps = version.manifest.steps
    whole = max(step.rows_out + step.filtered + step.rejected for step in steps)
    bars = [bar([("kept", s.rows_out), ("filtered", s.filtered), ("rejected", s.rejected)], whole) for s in steps]
    return _gauged(tables.steps(version.manifest), bars, "steps")


def splits(version: ReportedVersion) -> Content:
    counts = [split.records for split in version.statistics.splits.values()]
    bars = [bar([(colour(index), count)], max(counts)) for index, count in enumerate(counts)]
    return _gauged(tables.splits(version.manifest, version.statistics.splits), bars, "splits")


def packing(version: ReportedVersion) -> Content:
    bars = []
    for _, _, tokens in tables.packed_tokens(version.manifest):
        parts = [
            ("kept", tokens.packed),
            ("filtered", tokens.padding),
            ("rejected", tokens.truncated + tokens.remainder),
        ]
        bars.append(bar(parts, tokens.tokens_in + tokens.padding))
    return bars and _gauged(tables.packing(version.manifest), bars, "splits")


def fitted(version: ReportedVersion) -> Content:
    figures = tables.fitted(version.folder)
    shown = replace(figures, rows=figures.rows[:_ROWS])
    return shown.rows and (tag("article", table(shown)), _more(len(shown.rows), len(figures.rows), "fitted steps"))


def features(version: ReportedVersion) -> Content:
    infos = version.manifest.all_features
    cards = [_feature(version, name) for name in islice(infos, _CARDS if version.compared else 0)]
    return cards and (tag("div.cards", cards), _more(len(cards), len(infos), "features"))


def tokens(version: ReportedVersion) -> Content:
    steps = {step.options.to: step.options for step in version.spec.steps if isinstance(step.options, ToIds)}
    cards = [*islice(_lengths(version, steps), _CARDS)]
    # A set of labels shows in its feature's card.
    texts = (name for name, options in version.spec.vocabularies.items() if options.tokenizer is not None)
    cards += [_vocabulary(version, name) for name in islice(texts, _VOCABULARIES)]
    return cards and tag("div.cards", cards)


def rejects(version: ReportedVersion) -> Content:
    counts, cards = version.manifest.rejected, []
    for reason, samples in version.rejects(_REJECTS).items():
        shown = [
            tag(
                "li",
                tag("span.place", f"{sample['file']}, line {sample['line']} · {sample['step']}"),
                tag("p", sample["message"]),
                tag("code", sample["row"] if len(sample["row"]) < 300 else f"{sample['row'][:300]}..."),
            )
            for sample in samples
        ]
        title = tag("h3", reason, tag("small", f"{counts[reason]:,} row{'s' * (counts[reason] != 1)}"))
        cards.append(tag("article", title, bar([("rejected", counts[reason])], sum(counts.values())), tag("ul", shown)))
    return cards and (tag("div.cards.wide", cards), note("Every rejected row is in the folder rejected/."))


def _gauged(figures: Table, bars: list[Html], what: str) -> Content:
    shown = replace(figures, rows=figures.rows[:_ROWS])
    return tag("article", table(shown, after=bars[:_ROWS])), _more(len(shown.rows), len(figures.rows), what)


def _more(shown: int, count: int, what: str) -> Content:
    return (
        note(f"The first {shown} of {count:,} {what}. The command recordmill stats prints all.")
        if shown < count
        else None
    )


def _feature(version: ReportedVersion, name: str) -> Html:
    info, stepped = version.manifest.all_features[name], name in version.manifest.feature_lists
    found = {index: split.features[name] for index, (_, split) in version.compared.items()}
    lengths = {index: each.lengths for index, each in found.items() if each.lengths}
    first = next(iter(found.values()))
    if info.vocabulary or first.histogram is None:
        values = _commonest(version, found, info.vocabulary)
    else:
        values = charts.histograms("values", found)
    hidden = ("min", "median", "max", "mean", "deviation") if info.vocabulary else ()
    figures = _side_by_side(version, lambda split: tables.feature_figures(split, name), hidden)
    title = tag("h3", name, tag("small", describe_feature(info, stepped=stepped)))
    return tag("article", title, values, charts.histograms("steps" if stepped else "lengths", lengths), figures)


def _commonest(version: ReportedVersion, splits: Mapping[int, Distribution], vocabulary: str | None) -> Content:
    first, names = next(iter(splits.values())), version.tokens(vocabulary)
    top = [item.value for item in (first.commonest or [])[:_COMMONEST]]
    if not first.commonest:
        return None
    if first.commonest[0].count < 2 and first.values > _COMMONEST and not vocabulary:
        return tag("figure", tag("figcaption", "for example"), tag("ul.examples", (tag("li", str(v)) for v in top)))
    shares = {}
    for index, found in splits.items():
        counts = {item.value: item.count for item in found.commonest or ()}
        shares[index] = [counts.get(value, 0) / (found.values or 1) for value in top]
    labels = [(names(value) if names and isinstance(value, int) else None) or value for value in top]
    texts = [str(label)[:60] if str(label).strip() else brief(label, 20) for label in labels]
    return charts.commonest("commonest", texts, shares, "commonest" in first.approximate)


def _lengths(version: ReportedVersion, steps: Mapping[str, ToIds]) -> Iterator[Html]:
    for name, step in steps.items():
        found = {index: split.tokenized[name] for index, (_, split) in version.compared.items()}
        if not any(each.longest > 1 or each.unknown_share for each in found.values()):
            continue  # A label.
        cut = None if step.max_length is None else step.max_length - step.start - step.end
        chart = charts.histograms("tokens in a text", {index: each.lengths for index, each in found.items()}, cut)
        figures = _side_by_side(version, lambda split, name=name: tables.token_figures(split, name))  # type: ignore[misc]
        origin = f"{' and '.join(step.inputs)} through {step.vocabulary}"
        yield tag("article", tag("h3", name, tag("small", origin)), chart, figures)


def _vocabulary(version: ReportedVersion, name: str) -> Html:
    size, counts = version.manifest.vocabularies[name].size, version.token_counts(name)
    title = tag("h3", name, tag("small", f"vocabulary of {size:,}"))

    def known(split: SplitStatistics) -> dict[str, str]:
        used = {column: each for column, each in split.tokenized.items() if each.vocabulary == name}
        return {f"coverage of {column}": share(1 - each.unknown_share) for column, each in islice(used.items(), 8)}

    chart, facts = None, None
    if counts is not None and len(counts) > 1:
        covered = np.cumsum(counts) / counts.sum()
        sizes = np.unique(np.geomspace(1, len(counts), 60).round().astype(np.int64))
        chart = charts.coverage(
            "share of known text in the commonest tokens", [(int(n), covered[n - 1]) for n in sizes]
        )
        most, once = int(np.searchsorted(covered, 0.9)) + 1, int((counts == 1).sum())
        facts = note(
            f"The commonest {most:,} cover 90% of the known text." + f" {once:,} occur only once." * bool(once)
        )
    return tag("article", title, chart, facts, _side_by_side(version, known))


def _side_by_side(
    version: ReportedVersion, figures: Callable[[SplitStatistics], dict[str, str]], hidden: tuple[str, ...] = ()
) -> Content:
    """A row for each figure and a column for each split."""
    columns = [figures(split) for _, split in version.compared.values()]
    names = [name for name in (columns[0] if columns else ()) if name not in hidden]
    body = [[name, *(column[name] for column in columns)] for name in names]
    body = [row for row in body if any(row[1:]) and not (row[0] == "missing" and set(row[1:]) == {"0"})]
    header = [(tag(f"i.dot.{colour(index)}"), name) for index, (name, _) in version.compared.items()]
    return body and table(Table("", [], body, list(range(1, len(columns) + 1))), ["", *header])
