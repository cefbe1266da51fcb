"""A chat template's variables, and its limits on memory, steps and time."""

import sys

import pytest

from recordmill.schemas import SpecError
from support.chats import PLAIN, chat, each_turn, run, shown


def test_options_reach_the_template(mill):
    template = "{{ strftime_now('%d %b %Y') if strftime_now is defined else 'undated' }} {{ mood }} " + each_turn(
        "@:", "@"
    )
    options = {"chat_options": {"date": "2026-01-31", "mood": ["calm"]}}
    assert shown(run(mill, template, [chat("q", "a")], options)) == ["31 Jan 2026 ['calm'] q:[a]"]
    assert shown(run(mill, template, [chat("q", "a")])) == ["undated  q:[a]"]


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
