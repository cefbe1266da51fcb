"""Chat templates for tests, and a tokenizer with one token for each byte."""

import json
from importlib.util import find_spec
from pathlib import Path

from support.texts import tokenized

CHATML = (
    "{% for m in messages %}<go>{{ m.role }}\n{{ BODY }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
)
PLAIN = CHATML.replace("BODY", "m.content")
CALLS = "{% for c in m.tool_calls or [] %}({{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}"
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + CHATML.replace(
    "{{ BODY }}", "{{ m.content or '' }}" + CALLS
)
SPECIAL = ["<go>", "<end>", "<pad>"]
CONTROL = r"<go>|<end>|<\|[^<>\s]+>|<｜[^<>｜]+｜>|</?s>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
"""A pattern for the special tokens of these templates and of TRL's."""


def trl_templates():
    """Return the templates of the trl wheel by name, if it is installed."""
    trl = find_spec("trl")
    paths = sorted(Path(trl.origin).with_name("chat_templates").glob("*.jinja")) if trl else []
    return {path.stem: path.read_text() for path in paths if not path.stem.endswith("_training")}


def byte_model(mill, special=SPECIAL, **settings):
    """Write the byte tokenizer's files, and return the options of a vocabulary that uses it."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable} | {chr(256 + at): byte for at, byte in enumerate(others)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    content = {
        "version": "1.0",
        "added_tokens": [
            {"id": at, "content": token, "special": True, **flags} for at, token in enumerate(special, 256)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    mill.write("model/tokenizer.json", json.dumps(content))
    mill.write("model/tokenizer_config.json", json.dumps({"bos_token": "<go>", "eos_token": "<end>", **settings}))
    return {"tokenizer": {"huggingface": "model"}}


def chat(*contents):
    return {"text": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]}


def run(mill, template, rows, step=None, **vocabulary):
    return tokenized(mill, rows, byte_model(mill) | vocabulary, {"chat": template, "loss_mask": "loss", **(step or {})})


def shown(outcome, special=SPECIAL, brackets="[]"):
    """Return each record's text, with brackets around what its loss mask covers."""
    texts, (opening, closing) = [], map(str.encode, brackets)
    for record in outcome.records:
        parts = [bytes([index]) if index < 256 else special[index - 256].encode() for index in record["ids"]]
        marked = (opening + part + closing if one else part for part, one in zip(parts, record["loss"], strict=True))
        texts.append(b"".join(marked).replace(closing + opening, b"").decode())
    return texts


def each_turn(user, assistant, after=""):
    """Return a template that writes `user` or `assistant` for each message, with `@` replaced by its content."""
    loop = "{% for m in messages %}{% if m.role == 'user' %}USER{% else %}ASSISTANT{% endif %}{% endfor %}"
    return loop.replace("USER", user).replace("ASSISTANT", assistant).replace("@", "{{ m.content }}") + after


def call(name, arguments, content=""):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "content": content, "tool_calls": [{"type": "function", "function": function}]}
