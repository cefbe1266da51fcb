"""Layouts find the same answers as markers do, with one render for each chat."""

import contextlib
import random
import re
import subprocess
import sys

import pytest

from recordmill.transforms.text.chat.layouts import Layouts
from recordmill.transforms.text.chat.messages import BadChat
from recordmill.transforms.text.chat.rendering import Renderer, RenderOptions
from recordmill.transforms.text.chat.sandbox import ChatTemplate
from support.chats import CHATML, CONTROL, PLAIN, chat, trl_templates

BODIES = "m.content | trim", "m.content | upper", "m.content[:12]", "m.content * 2", "m.content.split('</think>')[-1]"
TEMPLATES = {body: CHATML.replace("BODY", body) for body in (*BODIES, "(m.content | length) ~ m.content")}
TEMPLATES |= trl_templates()
WORDS = ["a", "é", " ", "\n", "user", "assistant", "70000001", "<think>", "</think>", "/no_think", "some longer text"]


@pytest.fixture(autouse=True)
def no_limits(monkeypatch):
    monkeypatch.setattr("recordmill.transforms.text.chat.rendering.resource_limits", lambda _: contextlib.nullcontext())


def renderer_of(template):
    variables = {"bos_token": "<s>", "eos_token": "</s>", "date": "2026-01-31"}
    return Renderer(RenderOptions(template, None, variables, CONTROL, loss_on="assistant"))


def random_chat(rng):
    roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randint(1, 2)
    roles += rng.choice([[], [], [], ["user"], ["assistant"], ["tool", "assistant"]])
    extra = rng.choice([{}, {}, {}, {"name": "n"}, {"reasoning_content": "why"}, {"tool_calls": []}])
    return [{"role": role, "content": "".join(rng.choices(WORDS, k=rng.randint(1, 3))), **extra} for role in roles]


def outcome(renderer, messages):
    try:
        return renderer.render([messages], None)
    except BadChat as error:
        return str(error)


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_chats_get_the_same_answers_and_errors_as_by_markers(monkeypatch, name):
    renderer, rng = renderer_of(TEMPLATES[name]), random.Random(name)
    chats = [random_chat(rng) for _ in range(25)]
    found = [outcome(renderer, messages) for messages in chats]
    monkeypatch.setattr(Layouts, "anchors", lambda *_: None)
    assert found == [outcome(renderer, messages) for messages in chats]


def test_an_ordinary_chat_is_rendered_once(monkeypatch):
    rendered, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *a, **k: rendered.append(a[1]) or render(*a, **k))
    renderer = renderer_of(PLAIN)
    renderer.render([chat("q", "a")["text"]], None)
    rendered.clear()
    text, [(start, end)] = renderer.render([chat("assistant", "user ")["text"]], None)
    assert (text[start:end], len(rendered)) == ("user <end>", 1)


def test_a_helper_process_imports_neither_numba_nor_the_models():
    code = "import sys, recordmill.transforms.text.chat.rendering; print(*sys.modules)"
    assert not re.search("numba|pydantic", subprocess.check_output([sys.executable, "-P", "-c", code], text=True))
