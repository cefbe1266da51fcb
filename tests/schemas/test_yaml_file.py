"""Expressions that YAML would cut inside braces."""

import pytest

from recordmill.schemas import SpecError
from recordmill.schemas.yaml_file import parse_yaml


@pytest.mark.parametrize("expression", ["hash(_seed, a) % 10", "a IN (1, 1, 1)", "a = 'x,y'", "tags[1]"])
def test_an_expression_that_yaml_cuts_is_to_be_quoted(expression):
    with pytest.raises(SpecError, match=r"spec, line 2: .*expression .*in quotes"):
        parse_yaml(f"steps:\n- derive: {{fold: {expression}}}", "spec")
    assert parse_yaml(f'{{fold: "{expression}"}}', "spec")[0] == {"fold": expression}


def test_brackets_may_still_be_values():
    assert parse_yaml("{a: (, b: ), c: [(, )], d: it's, e: 1}", "spec")[0]["c"] == ["(", ")"]
