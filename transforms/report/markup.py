"""HTML building. Every string is escaped, unless `tag` made it."""

from collections.abc import Iterable
from html import escape

from recordmill.schemas.errors import printable
from recordmill.transforms.report.tables import Table

MAX_CHARACTERS = 600
"""Longer text is truncated, so that no value can make a page large."""


class Html(str):
    """Markup that needs no escaping."""


Content = str | Iterable["Content"] | None


def tag(name: str, /, *content: Content, **attributes: object) -> Html:
    """Return an element. `name` may end with classes, as in `div.card.wide`. Attributes use `_` for `-`."""
    name, *classes = name.split(".")
    named = {"class": " ".join(classes), **{key.replace("_", "-"): value for key, value in attributes.items()}}
    opening = name + "".join(f' {key}="{escape(printable(str(value)))}"' for key, value in named.items() if value != "")
    return Html(f"<{opening}>" if name in ("img", "meta", "link") else f"<{opening}>{render(content)}</{name}>")


def render(content: Content) -> Html:
    """Concatenate content as markup, escaping and truncating the plain strings in it."""
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(escape(printable(content if len(content) <= MAX_CHARACTERS else f"{content[:MAX_CHARACTERS]}...")))
    return Html("".join(map(render, content or ())))


def table(data: Table, header: Iterable[Content] | None = None, after: Iterable[Content] | None = None) -> Html:
    """Return a table. `header` replaces its own header, and `after` adds a last cell to each row."""

    def row(kind: str, cells: Iterable[Content], extra_cell: Content) -> Html:
        made = (tag(kind + ".number" * (at in data.numbers), cell) for at, cell in enumerate(cells))
        return tag("tr", made, None if after is None else tag(f"{kind}.gauge", extra_cell))

    extra_cells = [None] * len(data.rows) if after is None else after
    body = (row("td", cells, extra_cell) for cells, extra_cell in zip(data.rows, extra_cells, strict=True))
    head = tag("thead", row("th", header or data.header, None))
    return tag("div.scroll", tag("table", head, tag("tbody", body)))


def caption(text: str) -> Html:
    """Return a paragraph in small print."""
    return tag("p.note", text)
