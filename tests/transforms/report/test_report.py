"""`report.html`, as markup and in headless Chromium."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from support.builds import Mill

Image = pytest.importorskip("PIL.Image")
HOSTILE = '</td><script>document.title="run"</script><img src=x onerror=alert(1)>'


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.elements, self.texts, self.size = [], [], len(markup)
        self.feed(markup)
        self.text = " ".join(self.texts)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def of_class(self, name):
        return [attributes for _, attributes in self.elements if name in attributes.get("class", "").split()]

    @property
    def images(self):
        sources = [attributes["src"] for name, attributes in self.elements if name == "img"]
        return [Image.open(io.BytesIO(base64.b64decode(s.removeprefix("data:image/jpeg;base64,")))) for s in sources]


def report_of(built):
    page = Page((built.folder / "report.html").read_text())
    assert "could not be made" not in page.text
    return page


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    mill = Mill(tmp_path_factory.mktemp("report"))
    Image.new("RGB", (640, 320), (0, 200, 0)).save(mill.folder / "green.jpg")
    rows = [{"text": "w " * (n % 10) + HOSTILE.replace(" ", "/"), "n": n, "part": "ab"[n % 4 // 3]} for n in range(40)]
    rows += [{"text": "late", "n": HOSTILE, "part": "a"}, {"text": "unseen w", "n": 1, "part": "b"}]
    mill.write("<b>.jsonl", "".join(json.dumps(row) + "\n" for row in rows) + HOSTILE + "\n")
    return mill.build(
        {
            "source": {"format": "jsonl", "path": "<b>.jsonl"},
            "vocabularies": {"words": {"tokenizer": "whitespace"}},
            "steps": [
                {"filter": "n <> 7"},
                {"derive": {"file": "'green.jpg'"}},
                {"load": {"from": "file", "to": "image", "as": "image"}},
                {"tokenize": {"from": "text", "to": "ids", "vocabulary": "words", "max_length": 6, "end": True}},
            ],
            "features": {HOSTILE: {"type": "string", "from": "text"}, "n": "int64", "image": "bytes"},
            "feature_lists": {"ids": "int64"},
            "splits": {"column": "part", "names": ["a", "b", "empty"]},
            "output": {"compression": "gzip"},
            "checks": {"max_rejected": 2, "min_records": 0},
        }
    )


def test_the_page_holds_the_figures(built):
    page = report_of(built)
    assert "40 records 43 rows read 1 filtered 2 rejected" in page.text
    assert "steps[0] filter 41 1 40" in page.text
    assert "a 30 75% 30 1" in page.text and "empty 0 0% 0" in page.text
    # Lengths run from 1 to 10, and five tokens leave room for the end token.
    assert "cut after 5" in page.text and page.of_class("cut")[0]["style"] == "left:50.0%"
    unknown = built.statistics["splits"]["b"]["tokenized"]["ids"]["unknown_share"]
    assert unknown and f"coverage of ids 100% {1 - unknown:.1%}" in page.text
    assert f"w {built.tokens('words').index('w')}" in page.text
    assert "bad_number 1 row <b>.jsonl, line 41" in page.text and "bad_json 1 row <b>.jsonl, line 43" in page.text


def test_thumbnails_show_the_images(built):
    images = report_of(built).images
    assert [image.size for image in images] == [(160, 80)] * 6
    assert images[0].getpixel((5, 5)) == pytest.approx((0, 200, 0), abs=4)


def test_data_stays_text_and_nothing_is_fetched(built):
    page = report_of(built)
    assert HOSTILE in page.texts
    assert "script" not in {name for name, _ in page.elements}
    links = [value for _, each in page.elements for key, value in each.items() if key in ("src", "href", "onerror")]
    assert all(link.startswith(("data:", "#")) for link in links)
    assert not re.search(r"url\(|@import|https?:", page.text)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_chromium_draws_the_page(built, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom --window-size=1200,2400 --enable-logging=stderr"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    files = [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'page.png'}"]
    command = ["chromium", *flags.split(), *files, (built.folder / "report.html").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert "CONSOLE" not in done.stderr  # Where a blocked request or a broken path would be logged.
    assert "<title>test · recordmill</title>" in done.stdout and HOSTILE in Page(done.stdout).texts
    colours = {colour: count for count, colour in Image.open(tmp_path / "page.png").convert("RGB").getcolors(1 << 22)}
    assert colours[0x3D, 0x63, 0xDD] > 5000 and colours[0xE3, 0x8A, 0x12] > 5000  # The bars of both splits.
    assert sum(count for (red, green, blue), count in colours.items() if green > 190 > 10 > red + blue) > 160 * 80


def test_the_page_stays_small_whatever_the_data(mill):
    names = [f"f{n}" for n in range(300)]
    mill.write("a.csv", ",".join(["text", *names]) + "\n" + "".join(f"{'x' * 10**n}{f',{n}' * 300}\n" for n in (6, 7)))
    features = {"text": "string", **dict.fromkeys(names, "float32")}
    page = report_of(mill.build({"source": {"format": "csv", "path": "a.csv"}, "features": features}))
    assert page.size < 100_000
    assert "The first 48 of 301 features" in page.text and "(1,000,000 characters)" in page.text


def test_extreme_numbers_and_false_images(mill):
    rows = [(2**63 - 1, 1.7e308, "nan"), (2**63 - 2, -1.7e308, "inf")]
    mill.write("a.csv", "n,x,y,file\n" + "".join(f"{n},{x},{y},false.jpg\n" for n, x, y in rows))
    mill.write("false.jpg", b"\xff\xd8\xff not an image")
    spec = {
        "source": {"format": "csv", "path": "a.csv"},
        "steps": [{"load": {"from": "file", "to": "content"}}],
        "features": {
            "n": "int64",
            "x": {"raw": "float64"},
            "y": {"type": "float32", "finite": False},
            "content": "bytes",
        },
    }
    page = report_of(mill.build(spec))
    assert "9,223,372,036,854,775,807" in page.text and not page.images
    assert not any(re.search("nan|inf", attributes.get("d", "")) for _, attributes in page.elements)


def test_a_dataset_without_records(mill):
    mill.write("a.csv", "text\n")
    spec = {
        "source": {"format": "csv", "path": "a.csv"},
        "vocabularies": {"words": {"tokenizer": "words"}},
        "steps": [{"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}}],
        "feature_lists": {"ids": "int64"},
        "checks": {"min_records": 0},
    }
    assert "0 records 0 rows read" in report_of(mill.build(spec)).text


def test_an_error_in_the_report_does_not_fail_the_build(mill, monkeypatch):
    monkeypatch.setattr("recordmill.transforms.report.version.ReportedVersion.first_records", lambda *_: 1 / 0)
    mill.write("a.txt", "a\n")
    built = mill.build({"source": {"format": "lines", "path": "a.txt"}, "features": {"text": "string"}})
    assert built.column("text") == [[b"a"]]
    assert "This section could not be made: ZeroDivisionError" in (built.folder / "report.html").read_text()
