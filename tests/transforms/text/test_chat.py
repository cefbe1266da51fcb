"""Chat templates and loss masks, with a tokenizer that has a token for each byte."""

import contextlib
import json
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from recordmill.loaders import open_dataset
from recordmill.schemas import SpecError
from recordmill.transforms.text.chat.rendering import Renderer, RenderOptions
from recordmill.transforms.text.chat.sandbox import ChatTemplate
from recordmill.transforms.text.pretrained import _HuggingFace
from support.chats import CHATML, PLAIN, WITH_TOOLS, byte_model, call, chat, each_turn, run, shown
from support.direct import convert
from support.texts import letter_pieces, text_spec, tokenized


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
        (each_turn("<go>@", "<go>@"), "<go>é<go>[ é <go>]A<go>[A]"),
        (each_turn("<go>@", "|@", "<end>"), "<go>é|[ é <go>]A|[A<end>]"),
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


def test_options_reach_the_template(mill):
    template = "{{ strftime_now('%d %b %Y') if strftime_now is defined else 'undated' }} {{ mood }} " + each_turn(
        "@:", "@"
    )
    options = {"chat_options": {"date": "2026-01-31", "mood": ["calm"]}}
    assert shown(run(mill, template, [chat("q", "a")], options)) == ["31 Jan 2026 ['calm'] q:[a]"]
    assert shown(run(mill, template, [chat("q", "a")])) == ["undated  q:[a]"]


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


def test_the_mask_covers_what_remains_of_earlier_answers(mill):
    template = CHATML.replace("BODY", "m.content if loop.last else m.content.split('</think>')[-1]")
    rows = [chat("q", "<think>x</think>a", "r", "<think>y</think>", "s", "<think>z</think>c")]
    turns = shown(run(mill, template, rows))[0].split("<go>")[2::2]
    assert turns == ["assistant\n[a<end>]\n", "assistant\n[<end>]\n", "assistant\n[<think>z</think>c<end>]\n"]


def test_a_template_that_looks_at_the_ends_of_a_content(mill):
    user, answer = "@{{ '' if m.content.endswith('/fast') else '/fast' }}<go>", "{{ '=' if m.content else '' }}@<end>"
    rows = [chat("q /fast", "a", "r", "")]
    assert shown(run(mill, each_turn(user, answer) + "{{ '.' if add_generation_prompt }}", rows)) == [
        "q /fast<go>[=a<end>]r/fast<go>[<end>]"
    ]


def test_a_template_that_cuts_off_the_ends_of_answers(mill):
    template = each_turn("@:", "{{ m.content.split('|')[0] }}<end>")
    assert shown(run(mill, template, [chat("q", "a b|c", "r", "d")])) == ["q:[a b<end>]r:[d<end>]"]


def test_the_stop_token_is_trained_after_an_empty_list_of_calls(mill):
    answer = "@{{ '(calls)' if m.tool_calls is defined }}{{ '<pad>' if loop.last else '<end>' }}"
    row = {"text": [each | {"tool_calls": []} for each in chat("q", "a", "r", "b")["text"]]}
    assert shown(run(mill, each_turn("@:", answer), [row])) == ["q:[a(calls)<end>]r:[b(calls)<pad>]"]


def test_a_template_may_leave_out_an_empty_system_message(mill):
    template = PLAIN.replace("in messages", "in messages if m.role != 'system'")
    rows = [{"text": [{"role": "system", "content": text}, *chat("q", "a")["text"]]} for text in ("", "s")]
    outcome = run(mill, template, rows)
    assert shown(outcome) == ["<go>user\nq<end>\n<go>assistant\n[a<end>]\n"] and outcome.reasons == [(2, "bad_chat")]


def test_the_prompt_after_a_later_system_message_is_not_trained(mill):
    template = (
        "{% for m in messages %}{{ '<go>' if m.role == 'assistant' and loop.index > 2 - (messages[0].role == 'user') }}"
        "{{ m.content }}{{ '<end>' if m.role == 'assistant' }}{% endfor %}{{ '<go>' if add_generation_prompt }}"
    )
    question, answer = chat("q", "a")["text"]
    row = {"text": [question, {"role": "system", "content": "s"}, answer]}
    assert shown(run(mill, template, [row])) == ["qs<go>[a<end>]"]


def test_results_that_are_not_text(mill):
    answer = chat("q", "a")["text"][1]
    rows = [{"text": [{"role": "tool", "content": each}, answer]} for each in ([], {}, {"sky": "dry"})]
    written = run(mill, CHATML.replace("BODY", "m.content | tojson if m.role == 'tool' else m.content"), rows)
    assert shown(written) == [
        f"<go>tool\n{each}<end>\n<go>assistant\n[a<end>]\n" for each in ("[]", "{}", '{"sky": "dry"}')
    ]
    [reject] = run(mill, CHATML.replace("BODY", "m.content | join"), rows[2:]).rejects  # That writes only the keys.
    assert "leaves out message 1" in reject["message"]


def test_a_template_that_needs_a_system_message(mill):
    template = "{{ raise_exception('No system') if messages[0].role != 'system' }}" + PLAIN
    row = {"text": [{"role": "system", "content": "s"}, *chat("q", "a")["text"]]}
    assert shown(run(mill, template, [row]))[0].endswith("<go>assistant\n[a<end>]\n")


def test_tokens_that_do_not_spell_the_text_are_placed_in_linear_time(mill, monkeypatch):
    sizes, encode = [], _HuggingFace.encode
    monkeypatch.setattr(_HuggingFace, "encode", lambda *given: sizes.append(len(given[1][0])) or encode(*given))
    step = {"chat": each_turn("[CLS] @ : ", "@ [SEP] "), "loss_mask": "loss"}
    outcome = tokenized(mill, [chat(*["Q", "Ab c"] * 300)], letter_pieces(mill), step)
    assert outcome.column("loss") == [[0, 0, 0, 1, 1, 1, 1] * 300]
    assert sum(sizes) < 4 * max(sizes)


def test_a_template_that_leaves_out_a_call_rejects_the_row(mill):
    rows = [{"text": [*chat("q")["text"], call("f", {}, "Looking.")]}]
    [reject] = tokenized(mill, rows, byte_model(mill), {"chat": PLAIN}).rejects
    assert "leaves out tool call 1 of message 2" in reject["message"]


def test_the_template_is_rendered_a_fixed_number_of_times(monkeypatch):
    rendered, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *a, **k: rendered.append(len(a[1])) or render(*a, **k))
    monkeypatch.setattr("recordmill.transforms.text.chat.rendering.resource_limits", lambda _: contextlib.nullcontext())
    turn = [*chat("q")["text"], call("f", {"x": 1}), {"role": "tool", "content": "t"}, chat("q", "a")["text"][1]]
    renderer = Renderer(RenderOptions(WITH_TOOLS, None, {}, "<go>|<end>", loss_on="assistant"))
    _, spans = renderer.render([turn * 500], None)
    assert len(spans) == 1000 and sum(rendered) < 2 * 2000 + 100


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux bounds a process's memory")
@pytest.mark.parametrize(
    "template",
    [
        "{{ 'x'.ljust(200000000) | length }}",
        "{{ '%999999999s' | format(1) | length }}",
        "{% set n = namespace(s='x') %}{% for i in range(40) %}{% set n.s = n.s + n.s %}{% endfor %}",
    ],
)
def test_a_template_that_allocates_without_bound_is_stopped(mill, template):
    [reject] = run(mill, template + PLAIN, [chat("q", "a")]).rejects
    assert "too much memory" in reject["message"]


def test_a_template_that_runs_away_on_every_chat_stops_the_build(mill):
    with pytest.raises(SpecError, match="steps for this chat, as for the 7 chats before it"):
        run(mill, "{% for i in range(99999) %}{% endfor %}" + PLAIN, [chat("q", "a")] * 1000)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no timer of CPU time")
def test_a_template_that_spins_in_one_operation_is_stopped(mill):
    nested = (
        "{% set n = namespace(a=0, b=0) %}{% for i in range(60) %}{% set n.a = [n.a, n.a] %}{% set n.b = [n.b, n.b] %}"
    )
    with pytest.raises(SpecError, match="was stopped after more than 5 seconds"):
        run(mill, nested + "{% endfor %}{{ n.a == n.b }}" + PLAIN, [chat("q", "a")])
    assert len(run(mill, PLAIN, [chat("q", "a")]).records) == 1


def test_a_version_of_release_0_2_is_served_as_it_was_built(mill):
    template = "{{ 'T' if tools }}" + each_turn("<go>@:", "<think>@")
    step = {"chat": template, "loss_mask": "loss", "start": True}
    row = chat("q", "a", "r", "b") | {"tools": [{"name": "f"}]}
    row["text"][1]["weight"] = 0
    built = mill.build(text_spec(mill, [row], byte_model(mill), step))
    path = Path(open_dataset(built.folder).path) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"release": "0.2.0"}))
    served = SimpleNamespace(records=open_dataset(built.folder).transform([row]))
    assert shown(served) == ["<go><go>q:<think>[a]<go>r:<think>[b]"]
