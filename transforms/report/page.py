"""`report.html`: one page about a version, without scripts or external requests."""

import logging
from collections.abc import Callable
from pathlib import Path

from recordmill.schemas.manifest import Manifest
from recordmill.schemas.spec import Spec
from recordmill.schemas.statistics import Statistics
from recordmill.transforms.report import sections
from recordmill.transforms.report.markup import Content, Html, caption, render, tag
from recordmill.transforms.report.samples import sample_records
from recordmill.transforms.report.tables import ESTIMATE
from recordmill.transforms.report.version import ReportedVersion

REPORT = "report.html"
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def render_report(spec: Spec, manifest: Manifest, statistics: Statistics, folder: str) -> bytes:
    """Render the page. The shards, vocabularies and rejects must already be in `folder`."""
    version = ReportedVersion(spec, manifest, statistics, folder)
    builders: dict[str, Callable[[ReportedVersion], Content]] = {
        "Warnings": sections.warnings,
        "Rows": sections.rows,
        "Splits": sections.splits,
        "Parts": sections.partitions,
        "Packing": sections.packing,
        "Fitted": sections.fitted,
        "Tokens": sections.tokens,
        "Features": sections.features,
        "Samples": sample_records,
        "Dropped": sections.dropped_rows,
        "Rejects": sections.rejects,
    }
    contents = {
        title: content for title, builder in builders.items() if (content := _render_section(title, builder, version))
    }
    panels = {title: tag("section", tag("h2", title), content, id=title.lower()) for title, content in contents.items()}
    kind = "Example" if manifest.record_type == "example" else "SequenceExample"
    inputs = f"{len(manifest.inputs):,} input file{'s' * (len(manifest.inputs) != 1)}"
    facts = [kind + " records", inputs, manifest.created.replace("T", " ").replace("Z", " UTC"), manifest.version]
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_CONTENT_SECURITY_POLICY),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{manifest.name} · recordmill"),
        tag("style", Html(Path(__file__).with_name("report.css").read_text("utf-8"))),
    )
    body = tag(
        "body",
        tag(
            "header",
            tag("div", tag("h1", manifest.name), tag("p", " · ".join(facts))),
            tag("nav", (tag("a", title, href=f"#{title.lower()}") for title in panels)),
        ),
        tag(
            "main",
            sections.totals(version),
            panels.pop("Warnings", None),
            tag("div.pair", panels.pop("Rows"), panels.pop("Splits")),
            panels.values(),
        ),
        tag("footer", f"Built by recordmill {manifest.release}. {ESTIMATE} marks an approximate figure."),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n".encode()


def _render_section(title: str, builder: Callable[[ReportedVersion], Content], version: ReportedVersion) -> Html:
    """Render a section, or a notice if that fails. The records are fine, so the build goes on."""
    try:
        return render(builder(version))
    except Exception as error:
        logging.getLogger(__name__).warning("the section %s of %s could not be made: %r", title, REPORT, error)
        return caption(f"This section could not be made: {error!r}")
