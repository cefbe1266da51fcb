"""Charts as plain HTML and inline SVG. Colours come from CSS classes, so that they follow the theme."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from recordmill.schemas.statistics import Distribution
from recordmill.transforms.report.markup import Content, Html, tag
from recordmill.transforms.report.tables import ESTIMATE, format_number, format_share

COLOURS = 4
_WIDTH, _HEIGHT = 400, 100


def split_class(split: int) -> str:
    """Return the CSS class that colours a split."""
    return f"split{split % COLOURS}"


def bar(segments: Iterable[tuple[str, float]], total: float) -> Html:
    """Draw a stacked bar from (CSS class, amount) segments. `total` is its full width."""
    return tag(
        "div.bar", (tag(f"i.{kind}", style=f"width:{100 * size / total:.2f}%") for kind, size in segments if size)
    )


def histograms(title: str, splits: Mapping[int, Distribution], cut: int | None = None) -> Content:
    """Draw a histogram for each split, by its index, over one axis. `cut` marks the length at which to truncate."""
    drawn = {index: found.histogram for index, found in splits.items() if found.histogram}
    ends = [end for found in splits.values() for end in (found.min, found.max) if end is not None]
    if not drawn or min(ends) == max(ends):
        return None
    low, high = min(each.edges[0] for each in drawn.values()), max(each.edges[-1] for each in drawn.values())
    last = max(ends)
    if cut is not None:
        low, high, last = min(low, cut), max(high, cut + 1), max(last, cut)

    def x_of(value: float) -> float:
        return _WIDTH * ((value / 2 - low / 2) / (high / 2 - low / 2 or 1))

    strips = []
    for index, histogram in drawn.items():
        tallest, path = max(histogram.counts) or 1, ""
        for (start, end), count in zip(pairwise(map(x_of, histogram.edges)), histogram.counts, strict=True):
            width = max(end - start - min(1.5, (end - start) / 5), 1)
            top = _HEIGHT - max(_HEIGHT * count / tallest, 3)
            path += f"M{min(start, _WIDTH - width):.1f} {_HEIGHT}V{top:.0f}h{width:.1f}V{_HEIGHT}z" if count else ""
        strips.append(_svg(f"svg.strip.{split_class(index)}", title, tag("path", d=path)))
    marker = None
    if cut is not None:
        at = 100 * x_of(cut + 1) / _WIDTH
        marker = tag("div.cut" + ".late" * (at > 70), tag("span", f"cut after {cut:,}"), style=f"left:{at:.1f}%")
    estimated = any("histogram" in found.approximate for found in splits.values())
    first = min(ends) if cut is None else min(*ends, cut)
    return _figure(
        title, estimated, tag("div.plot", strips, marker), _axis([format_number(first), format_number(last)])
    )


def ranked_bars(title: str, labels: Sequence[str], shares: Mapping[int, Sequence[float]], estimated: bool) -> Html:
    """Draw a row for each label, with a bar for each split and the first split's share as a figure."""
    largest = max(max(values) for values in shares.values())
    rows = [
        (
            tag("span.label", label),
            tag("div", (bar([(split_class(index), values[at])], largest) for index, values in shares.items())),
            tag("span.number", format_share(next(iter(shares.values()))[at])),
        )
        for at, label in enumerate(labels)
    ]
    return _figure(title, estimated, tag("div.ranks", rows))


def coverage_curve(title: str, points: Sequence[tuple[int, float]]) -> Html:
    """Draw (number of tokens, share) points as a curve, on a logarithmic axis that starts at 1."""
    span = math.log(points[-1][0])
    line = "L".join(f"{_WIDTH * math.log(size) / span:.1f} {_HEIGHT * (1 - fraction):.1f}" for size, fraction in points)
    grid = tag("path.grid", d=f"M0 0H{_WIDTH}M0 {_HEIGHT // 2}H{_WIDTH}")
    area = tag("path.area", d=f"M0 {_HEIGHT}L{line}V{_HEIGHT}z")
    curve = _svg("svg.curve.split0", title, grid, area, tag("path.line", d=f"M{line}"))
    scale = tag("span.scale", "100%", style="top:0"), tag("span.scale", "50%", style="top:50%")
    ticks = [1, round(math.exp(span / 2)), points[-1][0]]
    return _figure(title, False, tag("div.plot", curve, scale), _axis([format_number(tick) for tick in ticks]))


def _svg(name: str, title: str, *content: Content) -> Html:
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    return tag(name, *content, viewBox=box, preserveAspectRatio="none", role="img", aria_label=title)


def _axis(labels: Sequence[str]) -> Html:
    return tag("div.axis", (tag("span", label) for label in labels))


def _figure(title: str, estimated: bool, *content: Content) -> Html:
    return tag("figure", tag("figcaption", f"{title} {ESTIMATE * estimated}".strip()), *content)
