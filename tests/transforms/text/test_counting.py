"""Which rows a vocabulary is counted on."""

from support.direct import convert
from support.texts import IDS, tokenize_lines


def test_counts_come_from_train_and_labels_from_every_split(mill):
    mill.write("train.csv", "text,label\nx y,b\ny,10\n")
    mill.write("test.csv", "text,label\nz z z,a\n")
    spec = {
        "source": {"format": "csv", "path": {"test": "test.csv", "train": "train.csv"}},
        "vocabularies": {"v": {"tokenizer": "words"}, "labels": {}},
        "steps": [
            {"tokenize": {"from": "text", "to": "ids", "vocabulary": "v"}},
            {"filter": "len(ids) > 1 AND vocabulary_size('v') = 4"},
            {"lookup": {"from": "label", "to": "label", "vocabulary": "labels"}},
        ],
        "features": {"ids": IDS, "label": "int64"},
    }
    outcome = convert(mill, spec)
    assert (outcome.tokens("v"), outcome.tokens("labels")) == (["<pad>", "<unk>", "y", "x"], ["10", "a", "b"])
    assert outcome.splits == {"test": [{"ids": [1, 1, 1], "label": [1]}], "train": [{"ids": [3, 2], "label": [2]}]}


def test_rejected_rows_are_not_counted(mill):
    mill.write("in.csv", "text,n\nkept,1\nlost,x\n")
    more = {"source": {"format": "csv", "path": "in.csv"}, "features": {"ids": IDS, "n": "int64"}}
    assert tokenize_lines(mill, "", {}, checks={"max_rejected": 1}, **more).tokens("v") == ["<pad>", "<unk>", "kept"]
