"""The examples' byte-level chat tokenizer, and helpers that show which tokens of a record are trained."""

from support.example_builds import EXAMPLES

MODEL = {"tokenizer": {"huggingface": str(EXAMPLES / "instruction_tuning" / "model")}}
START, END, PAD = 256, 257, 258
_SPECIAL = {START: b"<|im_start|>", END: b"<|im_end|>", PAD: b"<|pad|>"}


def chat(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


def chatml(*contents):
    """Return the text of a chat as `bracketed` shows it. A content that starts with a bracket is trained."""
    turns = ((turn["role"], turn["content"]) for turn in chat(*contents))
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>{']' * text.startswith('[')}\n" for role, text in turns)


def bracketed(outcome, ids="ids", labels="labels"):
    """Return each record's text with brackets around what is trained, and check that every label is its id or -100."""
    texts = []
    for record in outcome.records:
        pairs = list(zip(record[ids], record[labels] if labels else [-100] * len(record[ids]), strict=True))
        assert all(label in (index, -100) for index, label in pairs)
        parts = ((_SPECIAL.get(index) or bytes([index]), label >= 0) for index, label in pairs)
        texts.append(b"".join(b"[%s]" % part if is_trained else part for part, is_trained in parts))
    return [text.replace(b"][", b"").decode() for text in texts]
