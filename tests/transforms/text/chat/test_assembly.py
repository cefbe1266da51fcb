"""Chats that are assembled from a fixed layout get the same text, answers and errors as rendered ones."""

import contextlib
import json
import random
import sys
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from recordmill.schemas import SpecError
from recordmill.transforms.kernels.arrays import canonical
from recordmill.transforms.text.chat import assembly, rendering
from recordmill.transforms.text.chat.rendering import Renderer, RenderOptions
from support.chats import CHATML, CONTROL, PLAIN, chat, each_turn, run, shown, trl_templates

VARIABLES = {"bos_token": "<s>", "eos_token": "</s>", "date": "2026-01-31"}
ORDINARY = ["a", "é", "some longer text", "x y", "😀", "user", "assistant", "B:", "70000001"]
AWKWARD = [
    "",
    " ",
    "\n",
    "\n\n",
    "\u2003",
    "\x1c",
    "\0",
    "<think>",
    "</think>",
    "/no_think",
    "<end>",
    "<",
    "d>",
    "</s>",
]
AWKWARD += ["<tool_response>", "</tool_response>", "\U00100000", "\U00100001", "{0}", "%s", "&", "\nB:"]
FIXED = [
    "m.content",
    "m['content'] | trim",
    "m.get('content').strip()",
    "('[' + m.content + ' ').rstrip()",
    "'[' ~ m.content | string ~ ']'",
    "m.content | default('none', true)",
    "m.content if m.content is string and m.content != '' and m.content != none else 'none'",
    "m.content if m.content != 'a' else 'b'",
    "m.content.split('</think>')[-1].lstrip('\\n')",
    "m.content | replace('<think>', '')",
    "('T' if '<think>' in m.content or m.content.endswith('d>') else '') + m.content",
    "('T' if 'tool_calls' not in m else '') + m.content",
    "messages[loop.index0 :][0].content",
    "(messages | selectattr('role', 'equalto', 'user') | list | length) ~ m.content",
]
LOOKS = [
    "m.content | length > 1",
    "m.content[0] == 'a'",
    "m.content[1:]",
    "m.content | list | length == 1",
    "m.content | first == 'a'",
    "m.content is lower",
    "m.content.isascii()",
    "m.content < 'b'",
    "'a' < m.content < 'z'",
    "m.content in ['a', 'user']",
    "m.content in 'a user'",
    "m.content in {'a': 1}",
    "{m.content: 1}.a",
    "{'a': 1}[m.content]",
    "{'a': 1}.get(m.content)",
    "m.content == messages[0].content",
    "m == messages[0]",
    "'Xa' in 'X' + m.content",
    "m.content.startswith(('a', 'u'))",
    "m.content.split() | length > 1",
    "m.content.strip('a')",
    "m.content.format(1) is string",
    "(m.content % ()) is string",
    "'a' in '%s' % m.content",
    "'a' in '{}'.format(m.content)",
    "'a' in ''.join([m.content])",
    "'a' in [m.content] | join",
    "'x y' in m | tojson",
    "'x y' in m ~ ''",
    "m | first == 'role'",
    "m.keys() | first == 'role'",
    "messages | selectattr('content', 'lower') | list",
    "messages | selectattr('content.0', 'eq', 'a') | list",
    "messages | map(attribute='content') | map('length') | sum > 9",
    "loop.changed(m.content)",
    "range(*m.content)",
]
STATEMENTS = [
    "{% for c in m.content %}.{% endfor %}",
    "{% for key in m %}{{ key }}{% endfor %}",
    "{% set a, b = 'x' + m.content %}",
    "{% for a, b in ['x' + m.content] %}{% endfor %}",
    "{% set a, b %}x{{ m.content }}{% endset %}",
    "{% with (a, b) = 'x' + m.content %}{% endwith %}",
    "{% set s %}{{ m.content }}{% endset %}{{ s | length }}",
    "{% set s | length %}{{ m.content }}{% endset %}{{ s }}",
    "{% macro f(s) %}{{ s }}{% endmacro %}{{ f(m.content) | length }}",
    "{% set n = namespace(['x' + m.content]) %}",
    "{% set n = namespace(s=m.content) %}{% for i in range(9) %}{% set n.s = n.s + n.s %}{% endfor %}",
    "{% set s = ' ' + m.content %}{% for i in range(99) %}{% set copy = s.strip() %}{% endfor %}",
]
TEMPLATES = {body: CHATML.replace("BODY", body) for body in FIXED} | {
    "macro": "{% macro f(s) %}{{ s }}{% endmacro %}" + CHATML.replace("BODY", "f(m.content)"),
    "words": each_turn("A:@", " B:@ STOP ", "</s>"),
    "words at the end": each_turn("A:@", "B:@ STOP"),
    "lines": each_turn("@{{ '\\n' }}", "@<end>"),
    "no stop token": each_turn("<go>@", "<pad>@"),
    "prefill": PLAIN.replace("assistant\n", "assistant\n<think>\n"),
    "prefill under a system message": PLAIN.replace(
        "assistant\n", "assistant\n{{ '<think>' if '/no_think' not in messages[0].content }}"
    ),
    "escapes": CHATML.replace("BODY", "'' | safe + m.content"),
    "autoescape": "{% autoescape true %}" + PLAIN + "{% endautoescape %}",
    "forged": CHATML.replace("BODY", "'%c' % (1048576 + loop.index0)"),
}
TEMPLATES |= trl_templates()


@pytest.fixture
def rendered_rows(monkeypatch):
    """Run templates in this process, and return a list that gets each row that is rendered."""
    rows, render = [], assembly.render_in_helper
    monkeypatch.setattr(rendering, "resource_limits", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(rendering, "call_in_helper", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(assembly, "render_in_helper", lambda *given: rows.extend(given[0]) or render(*given))
    return rows


def options_of(template, **changes):
    return replace(RenderOptions(template, None, VARIABLES, CONTROL, loss_on="assistant"), **changes)


def layout_of(template, *roles):
    return Renderer(options_of(template)).fixed_layout((roles or ("user", "assistant"),))


def random_chat(rng):
    roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randint(1, 2)
    roles += rng.choice([[]] * 8 + [["Human"], ["gpt"], ["tool", "assistant"], ["function_call"], ["system", "ai"]])
    messages = [{"role": role, "content": "".join(rng.choices(ORDINARY, k=rng.randint(1, 2)))} for role in roles]
    for message in rng.sample(messages, rng.choice([0, 1, 1, 2])):
        message["content"] = "".join(rng.choices([message["content"], *rng.sample(AWKWARD, 2)], k=rng.randint(1, 3)))
    return messages


def texts_of(monkeypatch, columns, options, *, assemble):
    monkeypatch.setattr(assembly, "MIN_CHATS", 1 if assemble else sys.maxsize)
    found = assembly.chat_texts([canonical(pa.array(column))[1:] for column in columns], None, options)
    return found.texts.to_pylist(), sorted(found.trained.tolist()), found.problems


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_chats_equal_rendered_ones(monkeypatch, rendered_rows, name):
    rng = random.Random(name)
    varied = options_of(
        TEMPLATES[name],
        forbidden_pattern=CONTROL,
        loss_on=rng.choice(["assistant", "last", None]),
        needs_answer=rng.random() < 0.5,
        **rng.choice([{"generation_prompt": True}, {"end_token": "</s>"}, {"end_token": "<end>"}]),
    )
    chats = [random_chat(rng) for _ in range(80)]
    cuts = [rng.choice([1, 1, -1, len(each)]) for each in chats]
    halves = [each[:cut] for each, cut in zip(chats, cuts, strict=True)]
    halves = halves, [each[len(half) :] for each, half in zip(chats, halves, strict=True)]
    for columns, options in (([chats], options_of(TEMPLATES[name])), (halves, varied)):
        found = texts_of(monkeypatch, columns, options, assemble=True)
        assert found == texts_of(monkeypatch, columns, options, assemble=False)


@pytest.mark.parametrize(
    "name", [*FIXED, "macro", "words", "lines", "prefill", "qwen2_5", "qwen3", "llama3_1", "gemma"]
)
def test_a_template_that_only_passes_contents_on_has_a_layout(rendered_rows, name):
    assert layout_of(TEMPLATES.get(name) or pytest.skip("trl is not installed"), "user", "gpt", "human", "assistant")


@pytest.mark.parametrize("code", [*(f"{{% if {test} %}}{{% endif %}}" for test in LOOKS), *STATEMENTS])
def test_a_template_that_looks_into_a_content_has_no_layout(rendered_rows, code):
    assert layout_of(PLAIN.replace("<go>", code + "<go>", 1)) is None


def test_blank_means_what_it_does_to_python(rendered_rows):
    [pattern] = layout_of(PLAIN).excluded
    characters = [chr(point) for point in range(sys.maxunicode + 1) if not 0xD800 <= point < 0xE000]
    found = pc.filter(characters, pc.match_substring_regex(characters, pattern))
    assert found.to_pylist() == list(filter(str.isspace, characters))


def test_only_unusual_chats_are_rendered(mill, rendered_rows):
    def answered(**fields):
        return {"text": [{"content": "q", "role": "user"}, {"role": "assistant", "content": "a", **fields}]}

    plain = [answered(), answered(name=None), answered(content=" a\n"), answered(content="[1]")]
    unusual = [answered(content=" "), answered(content="<end>"), answered(content=["a"]), answered(content=1)]
    unusual += [answered(weight=0), answered(extra={}), answered() | {"tools": [{"name": "f"}]}, {"text": None}]
    template = each_turn("@:", "@{{ m.extra }}<end>")
    outcome = run(mill, template, [*plain, *unusual])
    assert shown(outcome) == [f"q:[{text}<end>]" for text in ("a", "a", " a\n", "[1]", " ", "a", "a{}", "a")]
    assert rendered_rows == list(range(len(plain), len(plain) + len(unusual)))


def test_share_gpt_chats_are_assembled(mill, rendered_rows):
    rows = [{"text": [{"from": "human", "value": "q"}, {"from": "gpt", "value": f"é{n}"}]} for n in range(4)]
    assert shown(run(mill, each_turn("@:", "@<end>"), rows)) == [f"q:[é{n}<end>]" for n in range(4)]
    assert not rendered_rows


def test_a_step_that_changes_a_content_decides_over_the_raw_json(monkeypatch, rendered_rows):
    raw = json.dumps({"role": "user", "content": "old"})
    column = [[{"role": "user", "content": "new", "_json": each}] for each in (raw, raw, None)]
    options = options_of(each_turn("@:", ""), loss_on=None)
    assert texts_of(monkeypatch, [column], options, assemble=True)[0] == ["new:", "new:"]
    assert not rendered_rows


def test_assembled_chats_interrupt_a_run_of_chats_that_exceed_a_limit(mill):
    template = "{% for i in range(99999 if 'spin' in messages[0].content else 0) %}{% endfor %}" + PLAIN
    assert len(run(mill, template, [chat("spin", "a"), chat("q", "a")] * 9).records) == 9
    with pytest.raises(SpecError, match="as for the 7 chats before it"):
        run(mill, template, [chat("q", "a")] * 4 + [chat("spin", "a")] * 8)


@pytest.mark.parametrize("count", [1, assembly.MIN_CHATS])
def test_the_prefill_under_a_long_system_message_is_not_trained(mill, count):
    prefill = "{{ '<think>' if messages[0].role == 'system' }}"
    answer = "{{ m.role }}\n{% if m.role == 'assistant' %}" + prefill + "{% endif %}"
    template = PLAIN.replace("assistant\n", "assistant\n" + prefill).replace("{{ m.role }}\n", answer)
    row = {"text": [{"role": "system", "content": "s" * 70_000}, *chat("q", "a")["text"]]}
    assert [text[-17:] for text in shown(run(mill, template, [row] * count))] == ["\n<think>[a<end>]\n"] * count


def test_a_template_whose_checks_are_slow_is_rendered(mill):
    loop = "{% set known = range(900) | list %}{% for i in range(60000) %}{{ '' if 0 in known and 1 in known }}"
    assert len(run(mill, loop + "{% endfor %}" + PLAIN, [chat("q", "a")] * 4).records) == 4
