"""Charts as plain elements and inline SVG. Colours come from classes, so that they follow the theme."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from recordmill.schemas.statistics import Distribution
from recordmill.transforms.report.markup import Content, Html, tag
from recordmill.transforms.report.tables import ESTIMATE, number, share

COLOURS = 4
_WIDTH, _HEIGHT = 400, 100


def colour(split: int) -> str:
    return f"split{split % COLOURS}"


def bar(parts: Iterable[tuple[str, float]], whole: float) -> Html:
    """Amounts end to end, each with its class."""
    return tag("div.bar", (tag(f"i.{kind}", style=f"width:{100 * size / whole:.2f}%") for kind, size in parts if size))


def histograms(title: str, splits: Mapping[int, Distribution], cut: int | None = None) -> Content:
    """A strip for each split, over one axis. Lengths above `cut` are truncated."""
    drawn = {index: found.histogram for index, found in splits.items() if found.histogram}
    ends = [end for found in splits.values() for end in (found.min, found.max) if end is not None]
    if not drawn or min(ends) == max(ends):
        return None
    low, high = min(each.edges[0] for each in drawn.values()), max(each.edges[-1] for each in drawn.values())
    last = max(ends)
    if cut is not None:
        low, high, last = min(low, cut), max(high, cut + 1), max(last, cut)

    def across(value: float) -> float:
        return _WIDTH * ((value / 2 - low / 2) / (high / 2 - low / 2 or 1))

    strips = []
    for index, histogram in drawn.items():
        tallest, path = max(histogram.counts) or 1, ""
        for (start, end), count in zip(pairwise(map(across, histogram.edges)), histogram.counts, strict=True):
            width = max(end - start - min(1.5, (end - start) / 5), 1)
            top = _HEIGHT - max(_HEIGHT * count / tallest, 3)
            path += f"M{min(start, _WIDTH - width):.1f} {_HEIGHT}V{top:.0f}h{width:.1f}V{_HEIGHT}z" if count else ""
        strips.append(_svg(f"svg.strip.{colour(index)}", title, tag("path", d=path)))
    marker = None
    if cut is not None:
        at = 100 * across(cut + 1) / _WIDTH
        marker = tag("div.cut" + ".late" * (at > 70), tag("span", f"cut after {cut:,}"), style=f"left:{at:.1f}%")
    estimated = any("histogram" in found.approximate for found in splits.values())
    first = min(ends) if cut is None else min(*ends, cut)
    return _figure(title, estimated, tag("div.plot", strips, marker), _axis([number(first), number(last)]))


def commonest(title: str, labels: Sequence[str], shares: Mapping[int, Sequence[float]], estimated: bool) -> Html:
    """A row for each label, with a bar for each split and the share in the first."""
    largest = max(max(values) for values in shares.values())
    rows = [
        (
            tag("span.label", label),
            tag("div", (bar([(colour(index), values[at])], largest) for index, values in shares.items())),
            tag("span.number", share(next(iter(shares.values()))[at])),
        )
        for at, label in enumerate(labels)
    ]
    return _figure(title, estimated, tag("div.ranks", rows))


def coverage(title: str, points: Sequence[tuple[int, float]]) -> Html:
    """A rising share over a logarithmic number of tokens, from 1."""
    span = math.log(points[-1][0])
    line = "L".join(f"{_WIDTH * math.log(size) / span:.1f} {_HEIGHT * (1 - part):.1f}" for size, part in points)
    grid = tag("path.grid", d=f"M0 0H{_WIDTH}M0 {_HEIGHT // 2}H{_WIDTH}")
    area = tag("path.area", d=f"M0 {_HEIGHT}L{line}V{_HEIGHT}z")
    curve = _svg("svg.curve.split0", title, grid, area, tag("path.line", d=f"M{line}"))
    scale = tag("span.scale", "100%", style="top:0"), tag("span.scale", "50%", style="top:50%")
    ticks = [1, round(math.exp(span / 2)), points[-1][0]]
    return _figure(title, False, tag("div.plot", curve, scale), _axis([number(tick) for tick in ticks]))


def _svg(name: str, title: str, *content: Content) -> Html:
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    return tag(name, *content, viewBox=box, preserveAspectRatio="none", role="img", aria_label=title)


def _axis(labels: Sequence[str]) -> Html:
    return tag("div.axis", (tag("span", label) for label in labels))


def _figure(title: str, estimated: bool, *content: Content) -> Html:
    return tag("figure", tag("figcaption", f"{title} {ESTIMATE * estimated}".strip()), *content)
