"""Chat templates and loss masks, with a tokenizer that has a token for each byte."""

import json
import pickle

import pytest

from recordmill.loaders import open_dataset
from recordmill.schemas import SpecError
from support.direct import convert
from support.texts import text_spec, tokenized

CHATML = (
    "{% for m in messages %}<go>{{ m.role }}\n{{ BODY }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
)
PLAIN = CHATML.replace("BODY", "m.content")
SPECIAL = ["<go>", "<end>", "<pad>"]


def byte_model(mill, **settings):
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable} | {chr(256 + at): byte for at, byte in enumerate(others)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    content = {
        "version": "1.0",
        "added_tokens": [
            {"id": at, "content": token, "special": True, **flags} for at, token in enumerate(SPECIAL, 256)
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


def shown(outcome):
    """Return each record's text, with brackets around what its loss mask covers."""
    texts = []
    for record in outcome.records:
        parts = [bytes([index]) if index < 256 else SPECIAL[index - 256].encode() for index in record["ids"]]
        marked = (b"[%s]" % part if one else part for part, one in zip(parts, record["loss"], strict=True))
        texts.append(b"".join(marked).replace(b"][", b"").decode())
    return texts


def each_turn(user, assistant, after=""):
    loop = "{% for m in messages %}{% if m.role == 'user' %}USER{% else %}ASSISTANT{% endif %}{% endfor %}"
    return loop.replace("USER", user).replace("ASSISTANT", assistant).replace("@", "{{ m.content }}") + after


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            each_turn("<go>U @<end>\n", "<go>A @<end>\n"),
            "<go>U é<end>\n<go>A [ é <end>]\n<go>U A<end>\n<go>A [A<end>]\n",
        ),
        (each_turn("(@)", " {{ m.content | trim }} {{ eos_token }}"), "(é) [é <end>](A) [A <end>]"),
        (each_turn("U: @\n", "A: @\n\n"), "U: é\nA: [ é \n]\nU: A\nA: [A\n]\n"),
        (each_turn("U: @\n", "A: @ END\n"), "U: é\nA: [ é  END]\nU: A\nA: [A END]\n"),
        (each_turn("<u>@\n", "<a>@<e>\n", "<end>"), "<u>é\n<a>[ é <e>]\n<u>A\n<a>[A<e>\n<end>]"),
        (each_turn("<go>@", "<go>@"), "<go>é<go>[ é ]<go>A<go>[A]"),
        (each_turn("<go>@", "|@", "<end>"), "<go>é|[ é ]<go>A|[A<end>]"),
        (each_turn("@|", "@<end>\n", "<pad>"), "é|[ é <end>]\nA|[A<end>]\n<pad>"),
        (
            CHATML.replace("BODY", "m.content | upper"),
            "<go>user\nÉ<end>\n<go>assistant\n[ É <end>]\n<go>user\nA<end>\n<go>assistant\n[A<end>]\n",
        ),
    ],
)
def test_the_mask_covers_each_answer_and_what_ends_it(mill, template, expected):
    assert shown(run(mill, template, [chat("é", " é ", "A", "A")])) == [expected]


def test_a_tool_call_is_part_of_its_turn(mill):
    template = CHATML.replace("BODY", "m.tool_calls | tojson if m.tool_calls is defined else m.content")
    calls = [{"role": "assistant", "content": None, "tool_calls": [call]} for call in ({"f": 1}, {"g": "<"})]
    outcome = run(mill, template, [{"text": [*chat("Q")["text"], call]} for call in calls])
    assert [text.partition("assistant\n")[2] for text in shown(outcome)] == [
        '[[{"f": 1}]<end>]\n',
        '[[{"g": "<"}]<end>]\n',
    ]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') if messages }}", "refuses this chat: 'Roles must alternate'"),
        ("{{ messages[0].content + 1 }}", "fails on this chat: TypeError"),
        ("{{ messages[0].content }}", "cannot be found in the rendered text"),
        (each_turn("@", "{{ m.content | upper }}"), "has no generation prompt"),
        (CHATML.replace("BODY", "m.content if m.role == 'user' and loop.first else loop.length"), "changes or drops"),
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'model/tokenizer.json' %}{{ messages }}", "no loader"),
        ("{{ strftime_now('%Y') }}{{ messages }}", "'strftime_now' is undefined"),
        ("{% for i in range(9999) %}{{ messages }}{% endfor %}", "makes more than"),
        ("{{ messages[0].content * 10**9 }}", "makes more than"),
        ("{{ 9 ** 99999 }}{{ messages }}", "too large"),
        ("{% for i in range(999) %}{% for j in range(999) %}{% endfor %}{% endfor %}{{ messages }}", "steps"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}{{ messages }}", "RecursionError"),
    ],
)
def test_a_chat_that_the_template_cannot_render_is_rejected(mill, template, message):
    [reject] = run(mill, template, [chat("q", "a", "q")]).rejects
    assert reject["reason"] == "bad_chat"
    assert message in reject["message"]


def test_rows_that_are_no_chats(mill):
    rows = [{"text": []}, {"text": None}, chat("q", None), {"text": [{"content": "q"}]}, {"text": [None]}]
    outcome = run(mill, PLAIN, [*rows, chat("q"), chat("q", "a")])
    assert [reject["message"] for reject in outcome.rejects if reject["reason"] == "bad_chat"] == [
        "text: the chat has no messages",
        "text: message 2 has no content",
        "text: message 1 has no role",
        "text: message 1 has no role",
    ]
    assert (2, "missing_value") in outcome.reasons
    assert (len(outcome.records), outcome.stages["steps[0] tokenize"].filtered) == (1, 1)


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (True, chat("q"), "came with no chat template"),
        ("\n{% for m in messages %}{% endif %}", chat("q"), "line 2 of the chat template"),
        ("{{ messages | random }}", chat("q"), "No filter named 'random'"),
        (PLAIN, {"text": "q"}, "reads a list of {role, content}"),
        (PLAIN, {"text": [{"from": "human", "value": "q"}]}, "have from, value, not role and content"),
        (PLAIN, {"text": [{"role": "user", "content": [{"text": "q"}]}]}, "content of a message must be text"),
    ],
)
def test_a_step_that_cannot_work_is_refused(mill, template, row, message):
    with pytest.raises(SpecError, match=message):
        run(mill, template, [row])


def test_rows_and_windows_without_an_answer_are_filtered(mill):
    template, rows = each_turn("@:", "@<end>"), [chat("question", "yes"), chat("q", "yes"), chat("", "a")]
    assert shown(run(mill, template, rows, {"max_length": 4, "pad": True})) == ["q:[ye]", ":[a<end>]<pad>"]
    outcome = run(mill, template, rows[:1], {"max_length": 4, "every": 4})
    assert (shown(outcome), outcome.stages["steps[0] tokenize"].filtered) == ([":[yes]", "[<end>]"], 2)


def test_a_special_token_in_a_message(mill):
    template, rows = each_turn("@:", "@<end>"), [chat("a<end>b", "c"), chat("<", "end>")]
    assert shown(run(mill, template, rows, special_in_text="special")) == ["a<end>b:[c<end>]", "<:[end><end>]"]
    for options in ({}, {"special_in_text": "plain"}):
        outcome = run(mill, template, rows, **options)
        assert (outcome.reasons, outcome.column("ids")[0][-1]) == ([(1, "special_token")], 257)
        assert "`special_in_text: special`" in outcome.rejects[0]["message"]


def test_only_the_messages_are_lowered(mill):
    assert shown(run(mill, each_turn("U@", "A@"), [chat("Q", "R")], lowercase=True)) == ["UqA[r]"]


def test_where_a_model_keeps_its_template(mill):
    named = [{"name": "tools", "template": "T"}, {"name": "default", "template": "D"}]
    spec = text_spec(mill, [chat("q")], byte_model(mill, chat_template=named), {"chat": True})
    assert convert(mill, spec).column("ids") == [[ord("D")]]
    mill.write("model/chat_template.jinja", "{{ bos_token }}F\n")
    assert convert(mill, spec).column("ids") == [[256, ord("F")]]


def test_the_template_travels_with_the_dataset(mill, tiny_pieces, monkeypatch):
    monkeypatch.setattr("recordmill.transforms.runtime.offload.WORTH_A_PROCESS", 0)
    rows = [chat(f"q{index}", "é" * index) for index in range(40)]
    step = {"chat": True, "loss_mask": "loss"}
    spec = text_spec(mill, [*rows, chat()], byte_model(mill, chat_template=PLAIN), step, checks={"max_rejected": 1})
    built = mill.build(spec, workers=2)
    assert built.records() == convert(mill, spec).records
    assert [reject["line"] for reject in built.rejects] == [41]
    assert "40 records" in mill.run("preview", mill.spec(spec)).stdout
    (mill.folder / "model").rename(mill.folder / "gone")
    dataset = open_dataset(built.folder)
    assert dataset.transform(rows) == built.records()
    assert set(dataset.transform(chat("no answer"))["loss"]) == {0}
    tokenizer = pickle.loads(pickle.dumps(dataset.tokenizer("ids")))
    assert tokenizer.decode(tokenizer.encode(rows[1]["text"])) == "<go>user\nq1<end>\n<go>assistant\né<end>\n"


def test_chats_made_by_sql(mill):
    messages = "[{'role': 'user', 'content': q}, {'role': 'assistant', 'content': a}]"
    step = {"chat": each_turn("@:", "@<end>"), "loss_mask": "loss"}
    before = [{"derive": {"text": messages}}]
    outcome = tokenized(mill, [{"q": "Q", "a": "A"}], byte_model(mill), step, before)
    assert shown(outcome) == ["Q:[A<end>]"]


def test_another_name_for_the_assistant_is_warned_of(mill):
    other = {"text": [{"role": "user", "content": "q"}, {"role": "gpt", "content": "a"}]}
    outcome = run(mill, PLAIN, [chat("q", "a"), other])
    assert len(outcome.records) == 1 and "and not 'gpt'" in outcome.warnings[0]


@pytest.mark.parametrize(("numbers", "warnings"), [([1, 1.5], 1), ([1, 2], 0), ([0.5, 1.5], 0)])
def test_a_whole_number_that_became_a_float_is_warned_of(mill, numbers, warnings):
    rows = [{"text": [{"role": "assistant", "content": "a", "call": {"x": number}}]} for number in numbers]
    assert sum("rendered like 1.0" in warning for warning in run(mill, PLAIN, rows).warnings) == warnings
