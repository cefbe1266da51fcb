"""A source on a web server: its password and query string reach no file or message, and its changes are seen."""

import functools
import gzip
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from recordmill.loaders import open_dataset
from support import nightly
from support.nightly import PLAIN
from support.specs import lookup

night = nightly.night
pytest.importorskip("aiohttp")

SECRET = "HUNTER2"
URLS = pytest.mark.parametrize("url", [f"http://user:{SECRET}@{{}}/{{}}", f"http://{{}}/{{}}?for=a b&token={SECRET}"])


class _Handler(SimpleHTTPRequestHandler):
    tells_time = True

    def send_header(self, keyword, value):
        if self.tells_time or keyword != "Last-Modified":
            super().send_header(keyword, value)

    def log_message(self, *_):
        pass


@pytest.fixture
def host(night):
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Handler, directory=night.folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def leaks(night, *messages):
    files = [path for path in Path(night.out).rglob("*") if path.is_file()]
    return [path.name for path in files if SECRET.encode() in path.read_bytes()] + [m for m in messages if SECRET in m]


@URLS
@pytest.mark.parametrize("output", [{"shards": "per_file"}, {"incremental": "file"}], ids=["whole", "parts"])
def test_a_sources_secrets_reach_no_file_or_message(night, host, url, output):
    spec = PLAIN | {"features": {"x": "int64", "_file": "string"}, "checks": {"max_rejected": 1}, "output": output}
    night.define(**spec, source={"format": "csv", "path": url.format(host, "in.csv")})
    for x in (1, 2):
        night.feed("a", "b", xs=[x, "bad"])
        status, *messages = night.command("build")
        assert (status, leaks(night, *messages)) == (0, [])
        assert open_dataset(night.out).to_pandas()["x"].tolist() == [x]
    assert night.build().status == "unchanged"
    night.feed("a", "b", xs=["bad", "bad"])
    status, *messages = night.command("build", "--json")
    assert (status, leaks(night, *messages)) == (3, [])


@URLS
def test_the_error_for_a_missing_file_hides_secrets(night, host, url):
    night.define(**PLAIN, source={"format": "csv", "path": url.format(host, "absent.csv")})
    status, out, err = night.command("build", "--json")
    assert (status > 0, "absent.csv" in err, leaks(night, out, err)) == (True, True, [])


@URLS
def test_a_compressed_file_with_a_space_in_its_name(night, host, url):
    (night.folder / "my rows.csv.gz").write_bytes(gzip.compress(b"x,text\n7,a\n"))
    night.define(**PLAIN, source={"format": "csv", "path": url.format(host, "my rows.csv.gz")})
    status, *messages = night.command("build")
    assert (status, leaks(night, *messages)) == (0, [])
    assert open_dataset(night.out).to_pandas()["x"].tolist() == [7]


@URLS
@pytest.mark.parametrize("output", [{}, {"incremental": "file"}], ids=["whole", "parts"])
def test_the_root_of_a_load_step_hides_secrets(night, host, url, output):
    night.feed("a.bin", "absent one.bin", "../in.csv")
    load = {"from": "text", "to": "text", "root": url.format(host, "media")}
    night.define(**PLAIN | {"steps": [{"load": load}]}, checks={"max_rejected": 2}, output=output)
    for content in ("old", "new"):
        night.write("media/a.bin", content)
        status, *messages = night.command("build")
        assert (status, leaks(night, *messages)) == (0, [])
        assert open_dataset(night.out).to_pandas()["text"].tolist() == [content]


@URLS
def test_the_other_paths_of_a_spec_hide_secrets(night, host, url):
    night.feed("a", "b")
    night.write("other.csv", "x,y\n0,5\n1,bad\n")
    night.write("tokens.txt", "a\nb\n")
    night.write("step.py", "def run(batch):\n    return batch\n")
    other = {"format": "csv", "path": url.format(host, "other.csv"), "types": {"y": "int64"}}
    night.define(
        vocabularies={"words": {"file": url.format(host, "tokens.txt")}},
        steps=[
            {"join": {"source": other, "key": "x", "how": "inner"}},
            {"python": url.format(host, "step.py") + ":run"},
            lookup("text", "id", "words"),
        ],
        features={"id": "int64", "y": "int64"},
        checks={"max_rejected": 2},
    )
    status, *messages = night.command("build")
    assert (status, leaks(night, *messages)) == (0, []), messages


def test_a_server_that_gives_no_sign_of_change_is_always_read(night, host, monkeypatch):
    monkeypatch.setattr(_Handler, "tells_time", False)
    night.define(**PLAIN, source={"format": "csv", "path": f"http://{host}/in.csv"}, output={"incremental": "file"})
    for x in (1, 2):
        night.feed("a", xs=[x])
        night.build()
        assert open_dataset(night.out).to_pandas()["x"].tolist() == [x]
