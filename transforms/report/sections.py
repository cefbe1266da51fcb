"""The sections of the report, except the sample records. A section without content is left out."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from recordmill.schemas.base import format_size
from recordmill.schemas.statistics import Distribution, SplitStatistics
from recordmill.schemas.steps.tokenize import ToIds
from recordmill.transforms.accounting.dropped import PAIR_ROLES, PAIRS_FILE
from recordmill.transforms.dataset.diff import describe_partitions
from recordmill.transforms.dataset.versions import WORK
from recordmill.transforms.records.formatting import brief, describe_feature
from recordmill.transforms.report import charts, tables
from recordmill.transforms.report.charts import bar, split_class
from recordmill.transforms.report.markup import Content, Html, caption, table, tag
from recordmill.transforms.report.tables import Table, format_number, format_share
from recordmill.transforms.report.version import ReportedVersion
from recordmill.transforms.storage import storage

# The most of each that the page shows.
_CARDS, _ROWS, _COMMONEST, _REJECTS, _VOCABULARIES, _DROPPING_STEPS = 48, 100, 8, 3, 12, 12
_ROLE_LABELS = {"row": "dropped", "match": "matches"}


def totals(version: ReportedVersion) -> Html:
    manifest = version.manifest
    shards = [shard for split in manifest.splits.values() for shard in split.shards]
    tiles = [
        ("", format_number(manifest.records), "records"),
        ("", format_number(manifest.rows.read), "rows read"),
        ("", format_number(manifest.rows.filtered), "filtered"),
        (".alert" * bool(manifest.rows.rejected), format_number(manifest.rows.rejected), "rejected"),
        ("", format_size(sum(shard.bytes for shard in shards)), f"in {len(shards):,} shard{'s' * (len(shards) != 1)}"),
    ]
    return tag("div.tiles", (tag(f"div{kind}", tag("b", figure), label) for kind, figure, label in tiles))


def warnings(version: ReportedVersion) -> Content:
    messages = [tag("p", message) for message in version.manifest.warnings]
    return messages and tag("article", messages)


def rows(version: ReportedVersion) -> Content:
    steps = version.manifest.steps
    total = max(step.rows_out + step.filtered + step.rejected for step in steps)
    bars = [bar([("kept", s.rows_out), ("filtered", s.filtered), ("rejected", s.rejected)], total) for s in steps]
    return _table_with_bars(tables.steps(version.manifest), bars, "steps")


def splits(version: ReportedVersion) -> Content:
    counts = [split.records for split in version.statistics.splits.values()]
    bars = [bar([(split_class(index), count)], max(counts)) for index, count in enumerate(counts)]
    return _table_with_bars(tables.splits(version.manifest, version.statistics.splits), bars, "splits")


def partitions(version: ReportedVersion) -> Content:
    """List the partitions of an incremental dataset, with the changed and the converted ones first."""
    manifest = version.manifest
    if not manifest.parts:
        return None
    shown = sorted(manifest.parts, key=lambda part: (part.change == "unchanged", part.reused))[:_ROWS]
    body = [
        {
            "part": part.name,
            "files": part.change,
            "shards": "reused" if part.reused else "converted",
            "records": format_number(part.records),
        }
        for part in shown
    ]
    count, reused = len(manifest.parts), sum(part.reused for part in manifest.parts)
    lines = [f"{count - reused:,} converted, {reused:,} reused", *describe_partitions(manifest)]
    more = caption(f"{len(shown)} of {count:,} parts are shown.") if len(shown) < count else None
    figures = table(Table.of("Parts", body, ("part", "files", "shards")))
    return tag("article", (tag("p", line) for line in lines), figures, more)


def packing(version: ReportedVersion) -> Content:
    bars = []
    for _, _, tokens in tables.packed_tokens(version.manifest):
        segments = [
            ("kept", tokens.packed),
            ("filtered", tokens.padding),
            ("rejected", tokens.truncated + tokens.remainder),
        ]
        bars.append(bar(segments, tokens.tokens_in + tokens.padding))
    return bars and _table_with_bars(tables.packing(version.manifest), bars, "splits")


def fitted(version: ReportedVersion) -> Content:
    figures = tables.fitted(version.folder)
    shown = replace(figures, rows=figures.rows[:_ROWS])
    return shown.rows and (
        tag("article", table(shown)),
        _omission_notice(len(shown.rows), len(figures.rows), "fitted steps"),
    )


def features(version: ReportedVersion) -> Content:
    infos = version.manifest.all_features
    cards = [_feature_card(version, name) for name in islice(infos, _CARDS if version.compared else 0)]
    return cards and (tag("div.cards", cards), _omission_notice(len(cards), len(infos), "features"))


def tokens(version: ReportedVersion) -> Content:
    steps = {step.options.to: step.options for step in version.spec.steps if isinstance(step.options, ToIds)}
    cards = [*islice(_length_cards(version, steps), _CARDS)]
    # A vocabulary of labels is shown in its feature's card instead.
    texts = (name for name, options in version.spec.vocabularies.items() if options.tokenizer is not None)
    cards += [_vocabulary_card(version, name) for name in islice(texts, _VOCABULARIES)]
    return cards and tag("div.cards", cards)


def dropped_rows(version: ReportedVersion) -> Content:
    """Show a few dropped rows beside what they match."""
    content = storage.read_if_present(storage.join(version.folder, WORK, PAIRS_FILE))
    by_step = json.loads(content) if content else {}
    cards = []
    for step in [step for step in version.manifest.steps if step.name in by_step][:_DROPPING_STEPS]:
        title = tag("h3", step.name, tag("small", f"{step.filtered:,} of {step.rows_in:,} rows"))
        cards.append(tag("article", title, tag("ul", map(_dropped_pair, by_step[step.name]))))
    return cards and (tag("ul", (tag("li", card) for card in cards)), caption("Every one is in the folder dropped/."))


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
    return cards and (tag("div.cards.wide", cards), caption("Every rejected row is in the folder rejected/."))


def _dropped_pair(pair: dict[str, dict[str, Any]]) -> Html:
    halves = []
    for role in PAIR_ROLES:
        if half := pair.get(role):
            label = f"{_ROLE_LABELS[role]}: {half['file']}, line {half['line']}"
            halves.append(tag("div", tag("span.place", label), tag("code", half["text"])))
    return tag("li.pair", halves)


def _table_with_bars(figures: Table, bars: list[Html], what: str) -> Content:
    shown = replace(figures, rows=figures.rows[:_ROWS])
    return tag("article", table(shown, after=bars[:_ROWS])), _omission_notice(len(shown.rows), len(figures.rows), what)


def _omission_notice(shown: int, count: int, what: str) -> Content:
    if shown >= count:
        return None
    return caption(f"The first {shown} of {count:,} {what}. The command recordmill stats prints all.")


def _feature_card(version: ReportedVersion, name: str) -> Html:
    info, is_feature_list = version.manifest.all_features[name], name in version.manifest.feature_lists
    found = {index: split.features[name] for index, (_, split) in version.compared.items()}
    lengths = {index: each.lengths for index, each in found.items() if each.lengths}
    first = next(iter(found.values()))
    if info.vocabulary or first.histogram is None:
        values = _frequent_values_chart(version, found, info.vocabulary)
    else:
        values = charts.histograms("values", found)
    omitted = ("min", "median", "max", "mean", "deviation") if info.vocabulary else ()
    figures = _side_by_side(version, lambda split: tables.feature_figures(split, name), omitted)
    title = tag("h3", name, tag("small", describe_feature(info, is_feature_list=is_feature_list)))
    return tag("article", title, values, charts.histograms("steps" if is_feature_list else "lengths", lengths), figures)


def _frequent_values_chart(
    version: ReportedVersion, splits: Mapping[int, Distribution], vocabulary: str | None
) -> Content:
    first, names = next(iter(splits.values())), version.tokens(vocabulary)
    if not first.commonest:
        return None
    top = [item.value for item in first.commonest[:_COMMONEST]]
    if first.commonest[0].count < 2 and first.values > _COMMONEST and not vocabulary:
        return tag("figure", tag("figcaption", "for example"), tag("ul.examples", (tag("li", str(v)) for v in top)))
    shares = {}
    for index, found in splits.items():
        counts = {item.value: item.count for item in found.commonest or ()}
        shares[index] = [counts.get(value, 0) / (found.values or 1) for value in top]
    labels = [(names(value) if names and isinstance(value, int) else None) or value for value in top]
    texts = [str(label)[:60] if str(label).strip() else brief(label, 20) for label in labels]
    return charts.ranked_bars("commonest", texts, shares, "commonest" in first.approximate)


def _length_cards(version: ReportedVersion, steps: Mapping[str, ToIds]) -> Iterator[Html]:
    for name, step in steps.items():
        found = {index: split.tokenized[name] for index, (_, split) in version.compared.items()}
        if not any(each.longest > 1 or each.unknown_share for each in found.values()):
            continue  # The column holds labels, not texts.
        cut = None if step.max_length is None else step.max_length - step.start - step.end
        chart = charts.histograms("tokens in a text", {index: each.lengths for index, each in found.items()}, cut)
        figures = _side_by_side(version, lambda split, name=name: tables.token_figures(split, name))  # type: ignore[misc]
        origin = f"{' and '.join(step.inputs)} through {step.vocabulary}"
        yield tag("article", tag("h3", name, tag("small", origin)), chart, figures)


def _vocabulary_card(version: ReportedVersion, name: str) -> Html:
    size, counts = version.manifest.vocabularies[name].size, version.token_counts(name)
    title = tag("h3", name, tag("small", f"vocabulary of {size:,}"))

    def known(split: SplitStatistics) -> dict[str, str]:
        used = {column: each for column, each in split.tokenized.items() if each.vocabulary == name}
        return {
            f"coverage of {column}": format_share(1 - each.unknown_share) for column, each in islice(used.items(), 8)
        }

    chart, facts = None, None
    if counts is not None and len(counts) > 1:
        covered = np.cumsum(counts) / counts.sum()
        sizes = np.unique(np.geomspace(1, len(counts), 60).round().astype(np.int64))
        chart = charts.coverage_curve(
            "share of known text in the commonest tokens", [(int(n), covered[n - 1]) for n in sizes]
        )
        most, once = int(np.searchsorted(covered, 0.9)) + 1, int((counts == 1).sum())
        facts = caption(
            f"The commonest {most:,} cover 90% of the known text." + f" {once:,} occur only once." * bool(once)
        )
    return tag("article", title, chart, facts, _side_by_side(version, known))


def _side_by_side(
    version: ReportedVersion, figures: Callable[[SplitStatistics], dict[str, str]], omitted: tuple[str, ...] = ()
) -> Content:
    """Return a table with a row for each figure, except the `omitted` ones, and a column for each split."""
    columns = [figures(split) for _, split in version.compared.values()]
    names = [name for name in (columns[0] if columns else ()) if name not in omitted]
    body = [[name, *(column[name] for column in columns)] for name in names]
    body = [row for row in body if any(row[1:]) and not (row[0] == "missing" and set(row[1:]) == {"0"})]
    header = [(tag(f"i.dot.{split_class(index)}"), name) for index, (name, _) in version.compared.items()]
    return body and table(Table("", [], body, list(range(1, len(columns) + 1))), ["", *header])
