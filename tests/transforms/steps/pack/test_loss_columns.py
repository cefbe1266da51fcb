"""`pack` with a loss column."""

import random

import pytest

from recordmill.schemas import SpecError
from support.direct import convert
from support.losses import END, MODEL, PAD, bracketed, chat, chatml
from support.packing import LISTS, chunks
from support.texts import text_spec

LOSSES = {"loss_mask": "mask", "loss_labels": "labels"}
SHORT, LONG = {"text": chat("a", "b")}, {"text": chat("a" * 40, "b" * 20)}


def packed(mill, rows, columns=("ids", "mask", "labels"), *, derive=None, step=None, **options):
    pack = {"pack": {"columns": list(columns), "length": 25, "how": "whole", **options}}
    after = [*({"derive": {name: sql}} for name, sql in (derive or {}).items()), pack]
    spec = text_spec(mill, rows, MODEL, (step or {"chat": True}) | LOSSES, after=after)
    return convert(mill, spec | {"features": dict.fromkeys(columns, LISTS)})


def test_labels_are_padded_with_minus_100(mill):
    outcome = packed(mill, [SHORT])
    assert bracketed(outcome) == [chatml("a", "[b") + "<|pad|>" * 2]
    assert outcome.column("mask") == [[0] * 20 + [1, 1, 0, 0, 0]]


@pytest.mark.parametrize("loss", ["mask", "labels", "weights"])
def test_a_long_chat_is_rejected_by_default(mill, loss):
    outcome = packed(mill, [SHORT, LONG], ["ids", loss], derive={"weights": "[2 * x for x in mask]"})
    assert len(outcome.records) == 1 and outcome.reasons == [(2, "wrong_shape")]
    assert "too_long: truncate" in outcome.rejects[0]["message"]


def test_a_chat_without_its_loss_column_is_cut(mill):
    outcome = packed(mill, [LONG], ["ids"])
    assert len(outcome.records) == 4 and not outcome.rejects


@pytest.mark.parametrize("loss", ["mask", "labels"])
@pytest.mark.parametrize("options", [{"too_long": "cut"}, {"too_long": "truncate"}, {"how": "concatenate"}])
def test_a_cut_drops_exactly_the_sequences_without_a_trained_token(mill, loss, options):
    draw = random.Random(1)
    rows = [{"a": "q" * draw.randrange(70), "b": "z" * draw.randrange(30)} for _ in range(60)]
    outcome = packed(mill, rows, ["ids", loss], step={"from": ["a", "b"], "end": True}, **options)
    texts = [[*(row["a"] + row["b"]).encode(), END] for row in rows]
    if "how" in options:
        whole = [each for each in chunks([index for text in texts for index in text], 25) if len(each) == 25]
        assert outcome.column("ids") == [each for each in whole if set(each) != {ord("q")}]
    else:
        pieces = [
            each for text in texts for each in chunks(text, 25)[: 1 if options["too_long"] == "truncate" else None]
        ]
        kept = [index for each in pieces if set(each) != {ord("q")} for index in each]
        assert sorted(index for ids in outcome.column("ids") for index in ids if index != PAD) == sorted(kept)
    assert all(max(values) > 0 for values in outcome.column(loss))
    assert outcome.stages["steps[1] pack"].tokens["train"].truncated >= 25


def test_a_window_may_lose_all_its_sequences(mill):
    outcome = packed(mill, [LONG], too_long="truncate")
    assert not outcome.records and outcome.stages["steps[1] pack"].filtered == 1


@pytest.mark.parametrize(
    "sql",
    [
        "list_transform(ids, lambda x, i: CASE WHEN mask[i] = 1 THEN x ELSE -100 END)",
        "list_transform(ids, lambda x, i: if(mask[i] = 0, -100, x))",
        "labels[1:]",
    ],
)
def test_derived_labels_are_padded_as_labels(mill, sql):
    outcome = packed(mill, [SHORT, LONG], ["ids", "own"], derive={"own": sql})
    assert bracketed(outcome, labels="own") == [chatml("a", "[b") + "<|pad|>" * 2]


def test_other_columns_from_labels_need_a_fill(mill):
    derive = {"own": "[if(x = -100, -1, x) for x in labels]"}
    with pytest.raises(SpecError, match=r"add `fill: \{own: -100\}`"):
        packed(mill, [SHORT], ["ids", "own"], derive=derive)
    outcome = packed(mill, [SHORT], ["ids", "own"], derive=derive, fill={"own": -1})
    assert outcome.column("own") == [[-1] * 20 + [98, END, -1, -1, -1]]
