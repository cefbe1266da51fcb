"""Mapping an answer's bytes to its tokens."""

from recordmill.transforms.text.pretrained import _HuggingFace
from support.chats import chat, each_turn
from support.texts import letter_pieces, tokenized


def test_tokens_that_differ_from_the_text_are_located_in_linear_time(mill, monkeypatch):
    sizes, encode = [], _HuggingFace.encode
    monkeypatch.setattr(_HuggingFace, "encode", lambda *given: sizes.append(len(given[1][0])) or encode(*given))
    step = {"chat": each_turn("[CLS] @ : ", "@ [SEP] "), "loss_mask": "loss"}
    outcome = tokenized(mill, [chat(*["Q", "Ab c"] * 300)], letter_pieces(mill), step)
    assert outcome.column("loss") == [[0, 0, 0, 1, 1, 1, 1] * 300]
    assert sum(sizes) < 4 * max(sizes)
