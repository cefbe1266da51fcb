"""This is the report's section on the parts of an incremental dataset."""

from recordmill.transforms.dataset.part_changes import describe_parts
from recordmill.transforms.report.markup import Content, note, table, tag
from recordmill.transforms.report.tables import Table, number
from recordmill.transforms.report.version import ReportedVersion

_ROWS = 100


def parts_section(version: ReportedVersion) -> Content:
    """Return a table of the parts, in which the new and the converted ones come first."""
    manifest = version.manifest
    if not manifest.parts:
        return None
    shown = sorted(manifest.parts, key=lambda part: (part.change == "unchanged", part.reused))[:_ROWS]
    rows = [
        {
            "part": part.name,
            "files": part.change,
            "shards": "reused" if part.reused else "converted",
            "records": number(part.records),
        }
        for part in shown
    ]
    reused = sum(part.reused for part in manifest.parts)
    lines = [f"{len(manifest.parts) - reused:,} converted, {reused:,} reused", *describe_parts(manifest)]
    more = len(shown) < len(manifest.parts) and note(f"{len(shown)} of {len(manifest.parts):,} parts are shown.")
    figures = table(Table.of("Parts", rows, ("part", "files", "shards")))
    return tag("article", (tag("p", line) for line in lines), figures, more or None)
