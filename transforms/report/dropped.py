"""The report's section that shows a few dropped rows beside what they match."""

import json
from typing import Any

from recordmill.transforms.accounting.dropped import PAIRS_FILE, SIDES
from recordmill.transforms.dataset.versions import WORK
from recordmill.transforms.report.markup import Content, Html, note, tag
from recordmill.transforms.report.version import ReportedVersion
from recordmill.transforms.storage import storage

_STEPS = 12
_LABELS = {"row": "dropped", "match": "matches"}


def dropped_rows(version: ReportedVersion) -> Content:
    content = storage.read_if_present(storage.join(version.folder, WORK, PAIRS_FILE))
    by_step = json.loads(content) if content else {}
    cards = []
    for step in [step for step in version.manifest.steps if step.name in by_step][:_STEPS]:
        title = tag("h3", step.name, tag("small", f"{step.filtered:,} of {step.rows_in:,} rows"))
        cards.append(tag("article", title, tag("ul", (tag("li.pair", _sides(pair)) for pair in by_step[step.name]))))
    return cards and (tag("ul", (tag("li", card) for card in cards)), note("Every one is in the folder dropped/."))


def _sides(pair: dict[str, dict[str, Any]]) -> list[Html]:
    found = [(_LABELS[side], pair[side]) for side in SIDES if side in pair]
    return [
        tag("div", tag("span.place", f"{label}: {each['file']}, line {each['line']}"), tag("code", each["text"]))
        for label, each in found
    ]
