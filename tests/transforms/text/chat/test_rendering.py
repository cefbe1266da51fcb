"""Rendering chats and choosing the answers to train, with a tokenizer that has a token for each byte."""

import pickle

import pytest

from recordmill.loaders import open_dataset
from recordmill.schemas import SpecError
from support.chats import CHATML, PLAIN, byte_model, call, chat, each_turn, run, shown
from support.direct import convert
from support.texts import text_spec, tokenized


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') if messages }}", "refuses this chat: 'Roles must alternate'"),
        ("{{ messages[0].content + 1 }}", "fails on this chat: TypeError"),
        ("{{ messages[0].content }}", "leaves out message 2, whose role is 'assistant'"),
        (CHATML.replace("BODY", "m.content ~ m.content | length"), "cannot be found in the rendered text"),
        (each_turn("@", "{{ 'B:' if 'q' in messages[0].content else 'A:' }}@"), "no generation prompt comes before"),
        (each_turn("@:", "@{{ '' if 'q' in messages[0].content else '<end>' }}"), "nothing shows where message 2 ends"),
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'model/tokenizer.json' %}{{ messages }}", "no loader"),
        ("{% for i in range(9999) %}{{ messages }}{% endfor %}", "makes more than"),
        ("{{ messages[0].content * 10**9 }}", "makes more than"),
        ("{{ 9 ** 99999 }}{{ messages }}", "too large"),
        ("{% for i in range(999) %}{% for j in range(999) %}{% endfor %}{% endfor %}{{ messages }}", "steps"),
        ("{% set s = 'x' * 4000 %}{% for a in s %}{% for b in s %}{% endfor %}{% endfor %}{{ messages }}", "steps"),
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
        "text: message 1 has no role; its keys are 'content'",
        "text: message 1 has no role",
        "text: the chat has no answer to train: the roles are 'user'",
    ]
    assert (2, "missing_value") in outcome.reasons
    assert len(outcome.records) == 1


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (True, chat("q"), "came with no chat template"),
        ("\n{% for m in messages %}{% endif %}", chat("q"), "line 2 of the chat template"),
        ("{{ messages | random }}", chat("q"), "No filter named 'random'"),
        (PLAIN, {"text": 7}, "reads a list of {role, content}"),
        ("{{ strftime_now('%Y') }}{{ messages }}", chat("q"), "chat_options: {date: 2026-01-31}"),
        ("absent.jinja", chat("q"), "there is no file absent.jinja"),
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


def test_where_a_model_keeps_its_templates(mill):
    def letters():
        return [bytes(ids[:1]).decode() for ids in convert(mill, spec).column("ids")]

    rest = "{{ messages }}"
    named = [{"name": "tool_use", "template": "T" + rest}, {"name": "default", "template": "D" + rest}]
    rows = [chat("q"), chat("q") | {"tools": [{"name": "f"}]}, {"text": [call("f", {})]}]
    spec = text_spec(mill, rows, byte_model(mill, chat_template=named), {"chat": True})
    assert letters() == ["D", "T", "T"]
    mill.write("model/chat_template.jinja", "F" + rest)
    assert letters() == ["F", "F", "F"]
    mill.write("model/additional_chat_templates/tool_use.jinja", "G" + rest)
    assert letters() == ["F", "G", "G"]


def test_the_template_travels_with_the_dataset(mill, tiny_pieces):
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


def test_a_template_from_a_file_is_kept_and_watched(mill):
    mill.write("my.jinja", each_turn("@:", "@<end>"))
    spec = text_spec(mill, [chat("q", "a")], byte_model(mill), {"chat": "my.jinja"})
    assert mill.build(spec).records() == [{"ids": [*b"q:a", 257]}]
    mill.write("my.jinja", each_turn("@=", "@<end>"))
    dataset = open_dataset(mill.build(spec).folder)
    (mill.folder / "my.jinja").unlink()
    assert dataset.transform(chat("r", "b")) == {"ids": [*b"r=b", 257]}
    assert dataset.tokenizer("ids").encode(chat("r", "b")["text"]) == [*b"r=b", 257]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"chat_options": {"date": "soon"}}, "not a date"),
        ({"chat_options": {"add_generation_prompt": True}}, "`generation_prompt` gives"),
        ({"generation_prompt": True, "end": True}, "would close the answer"),
        ({"tools": "absent"}, "absent"),
        ({"tools": True}, "the name of a column"),
    ],
)
def test_options_that_cannot_work_are_refused(mill, step, message):
    with pytest.raises(SpecError, match=message):
        run(mill, PLAIN, [chat("q", "a")], step)


def test_weights_and_loss_on_choose_the_answers(mill):
    template, rows = each_turn("@:", "@<end>"), [chat("q", "a", "r", "b", "s", "c") for _ in range(2)]
    rows[0]["text"][1]["weight"], rows[0]["text"][3]["weight"], rows[1]["text"][5]["weight"] = 0, 1, 0.0
    assert shown(run(mill, template, rows)) == ["q:a<end>r:[b<end>]s:[c<end>]", "q:[a<end>]r:[b<end>]s:c<end>"]
    outcome = run(mill, template, rows, {"loss_on": "last"})
    assert shown(outcome) == ["q:a<end>r:b<end>s:[c<end>]"]
    assert "no answer to train: its weight is 0" in outcome.rejects[0]["message"]


def test_only_a_completion_is_trained(mill):
    messages = chat("q", "a", "r", "b")["text"]
    rows = [{"prompt": messages[:cut], "chosen": messages[cut:]} for cut in (3, 1, 4)]
    outcome = run(mill, each_turn("@:", "@<end>"), rows, {"from": ["prompt", "chosen"]})
    assert shown(outcome) == ["q:a<end>r:[b<end>]", "q:[a<end>]r:[b<end>]"]
    assert "the completion has no answer" in outcome.rejects[0]["message"]


def test_a_generation_prompt_ends_the_text(mill):
    outcome = tokenized(mill, [chat("q")], byte_model(mill), {"chat": PLAIN, "generation_prompt": True})
    assert outcome.column("ids") == [[256, *b"user\nq", 257, 10, 256, *b"assistant\n"]]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (each_turn("<go>@:", "@<end>\n"), "<go>q:[a<end>]\n"),
        (each_turn("@:", "@"), "<go>q:[a<end>]"),
        (each_turn("@:", "@<pad>\n"), "<go>q:[a<pad>]\n<end>"),
    ],
)
def test_start_and_end_add_only_what_the_template_lacks(mill, template, expected):
    assert shown(run(mill, template, [chat("q", "a")], {"start": True, "end": True})) == [expected]
