"""SentencePiece and Hugging Face models keep their own ids."""

import io
import json

from support.texts import tokenize_lines


def test_sentencepiece_brings_its_own_ids(mill):
    import sentencepiece

    texts, model = [f"row {n} of the small corpus" for n in range(50)], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=30, minloglevel=2
    )
    mill.write("m.model", model.getvalue())
    outcome = tokenize_lines(
        mill, "the row 7\n中", {"tokenizer": {"sentencepiece": "m.model"}}, {"start": True, "end": True}
    )
    library = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert outcome.column("ids") == library.encode(["the row 7", "中"], add_bos=True, add_eos=True)
    assert outcome.vocabularies["v"].decode(outcome.column("ids")[0]) == "the row 7"


def test_a_huggingface_file_brings_its_own_ids(mill):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocab = {"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "[SEP]": 3, "un": 4, "##do": 5}
    model = {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 9,
    }
    added = [{"id": vocab[token], "content": token, "special": True, **flags} for token in list(vocab)[:4]]
    content = {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {**model, "vocab": vocab},
    }
    mill.write("tokenizer.json", json.dumps(content))
    step = {"start": True, "end": True, "pad": True, "max_length": 6}
    vocabulary = {"tokenizer": {"huggingface": "tokenizer.json"}, "special": {"start": "[CLS]", "end": "[SEP]"}}
    outcome = tokenize_lines(mill, "undo x", vocabulary, step)
    assert outcome.column("ids") == [[2, 4, 5, 1, 3, 0]]
    assert outcome.statistics["train"]["tokenized"]["ids"]["unknown_share"] == 1 / 3
