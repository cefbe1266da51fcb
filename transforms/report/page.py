"""`report.html`: one page about a version, without scripts or outside requests."""

import logging
from collections.abc import Callable
from pathlib import Path

from recordmill.schemas.manifest import Manifest
from recordmill.schemas.spec import Spec
from recordmill.schemas.statistics import Statistics
from recordmill.transforms.report import sections
from recordmill.transforms.report.dropped import dropped_rows
from recordmill.transforms.report.markup import Content, Html, joined, note, tag
from recordmill.transforms.report.parts import parts_section
from recordmill.transforms.report.samples import sample_records
from recordmill.transforms.report.tables import ESTIMATE
from recordmill.transforms.report.version import ReportedVersion

REPORT = "report.html"
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def report_bytes(spec: Spec, manifest: Manifest, statistics: Statistics, folder: str) -> bytes:
    """The page. The shards, vocabularies and rejects are already in `folder`."""
    version = ReportedVersion(spec, manifest, statistics, folder)
    makers: dict[str, Callable[[ReportedVersion], Content]] = {
        "Warnings": sections.warnings,
        "Rows": sections.rows,
        "Splits": sections.splits,
        "Parts": parts_section,
        "Packing": sections.packing,
        "Fitted": sections.fitted,
        "Tokens": sections.tokens,
        "Features": sections.features,
        "Samples": sample_records,
        "Dropped": dropped_rows,
        "Rejects": sections.rejects,
    }
    made = {title: content for title, maker in makers.items() if (content := _guarded(title, maker, version))}
    parts = {title: tag("section", tag("h2", title), content, id=title.lower()) for title, content in made.items()}
    kind = "Example" if manifest.record_type == "example" else "SequenceExample"
    inputs = f"{len(manifest.inputs):,} input file{'s' * (len(manifest.inputs) != 1)}"
    facts = [kind + " records", inputs, manifest.created.replace("T", " ").replace("Z", " UTC"), manifest.version]
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{manifest.name} · recordmill"),
        tag("style", Html(Path(__file__).with_name("report.css").read_text("utf-8"))),
    )
    body = tag(
        "body",
        tag(
            "header",
            tag("div", tag("h1", manifest.name), tag("p", " · ".join(facts))),
            tag("nav", (tag("a", title, href=f"#{title.lower()}") for title in parts)),
        ),
        tag(
            "main",
            sections.totals(version),
            parts.pop("Warnings", None),
            tag("div.pair", parts.pop("Rows"), parts.pop("Splits")),
            parts.values(),
        ),
        tag("footer", f"Built by recordmill {manifest.release}. {ESTIMATE} marks an approximate figure."),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n".encode()


def _guarded(title: str, maker: Callable[[ReportedVersion], Content], version: ReportedVersion) -> Html:
    """A section that cannot be made says so. The records are sound, so the build goes on."""
    try:
        return joined(maker(version))
    except Exception as error:
        logging.getLogger(__name__).warning("the section %s of %s could not be made: %r", title, REPORT, error)
        return note(f"This section could not be made: {error!r}")
