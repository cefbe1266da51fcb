"""With several sources, a column that one source lacks is served as missing, as the build stored it."""

from recordmill.loaders import open_dataset
from support.specs import csv_source, python_step


def test_a_column_that_a_source_lacks_is_missing_beside_a_python_step(mill):
    step = python_step(mill, "return batch.append_column('up', pc.utf8_upper(batch['text']))")
    sources = {
        "web": csv_source(mill, "text,url", [("a", "u")], name="web.csv"),
        "books": csv_source(mill, "text", [["b"]], name="books.csv", steps=[step]),
    }
    optional = {"type": "string", "optional": True}
    built = mill.build({"sources": sources, "features": {"text": "string", "url": optional, "up": optional}})
    dataset = open_dataset(built.dataset)
    rows = [{"_source": "web", "text": "a", "url": "u"}, {"_source": "books", "text": "b"}]
    assert dataset.transform(rows, serialized=True, trusted=True) == built.payloads("train")
    assert dataset.transform(rows[1], "up", trusted=True) == {"up": "B"}
