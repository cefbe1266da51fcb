"""HTML in which every string is text unless `tag` made it."""

from collections.abc import Iterable
from html import escape

from recordmill.schemas.errors import printable
from recordmill.transforms.report.tables import Table

MOST_CHARACTERS = 600
"""Any longer text is cut, so that no value can make a page large."""


class Html(str):
    """Markup that is safe as it is."""


Content = str | Iterable["Content"] | None


def tag(name: str, /, *content: Content, **attributes: object) -> Html:
    """An element. `name` may end with classes, as in `div.card.wide`."""
    name, *classes = name.split(".")
    named = {"class": " ".join(classes), **{key.replace("_", "-"): value for key, value in attributes.items()}}
    opening = name + "".join(f' {key}="{escape(printable(str(value)))}"' for key, value in named.items() if value != "")
    return Html(f"<{opening}>" if name in ("img", "meta", "link") else f"<{opening}>{joined(content)}</{name}>")


def joined(content: Content) -> Html:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(
            escape(printable(content if len(content) <= MOST_CHARACTERS else f"{content[:MOST_CHARACTERS]}..."))
        )
    return Html("".join(map(joined, content or ())))


def table(figures: Table, header: Iterable[Content] | None = None, after: Iterable[Content] | None = None) -> Html:
    """A table, with another `header` if given, and with a cell `after` each row."""

    def row(kind: str, cells: Iterable[Content], last: Content) -> Html:
        made = (tag(kind + ".number" * (at in figures.numbers), cell) for at, cell in enumerate(cells))
        return tag("tr", made, None if after is None else tag(f"{kind}.gauge", last))

    lasts = [None] * len(figures.rows) if after is None else after
    body = (row("td", cells, last) for cells, last in zip(figures.rows, lasts, strict=True))
    head = tag("thead", row("th", header or figures.header, None))
    return tag("div.scroll", tag("table", head, tag("tbody", body)))


def note(text: str) -> Html:
    return tag("p.note", text)
