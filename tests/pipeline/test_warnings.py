"""A build's warnings reach every place in which a user looks."""

import html
import json
import logging

from recordmill.pipeline import build
from support.specs import jsonl_source, lookup


def test_warnings_reach_the_log_the_command_and_the_report(mill, caplog):
    source = jsonl_source(mill, [{"label": "two\nlines"}])
    steps = [lookup("label", "label", "labels")]
    spec = mill.spec({"source": source, "vocabularies": {"labels": {}}, "steps": steps, "features": {"label": "int64"}})
    with caplog.at_level(logging.WARNING, "recordmill"):
        result = build(spec, mill.folder / "out", workers=1)
    [warning] = result.manifest.warnings
    assert [record.getMessage() for record in caplog.records if record.name == "recordmill.build"] == [warning]
    assert warning in html.unescape((mill.folder / "out" / result.version / "report.html").read_text())
    done = mill.run("build", spec, "--output", "other", "--json")
    assert (json.loads(done.stdout)["warnings"], done.stderr.count(f"warning: {warning}\n")) == ([warning], 1)
    assert f"warning: {warning}" in mill.run("preview", spec).stderr
