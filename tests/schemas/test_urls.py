"""Removing the secrets of URLs from a spec's paths."""

import pytest

from recordmill.schemas.urls import without_secret_paths

SECRET, PUBLIC = "https://user:key@example.invalid/a?token=1", "https://example.invalid/a"


@pytest.mark.parametrize(("kind", "key"), [("load", "root"), ("tokenize", "chat")])
def test_a_steps_path_options_lose_their_secrets(kind, key):
    assert without_secret_paths({"steps": [{kind: {key: SECRET}}]}) == {"steps": [{kind: {key: PUBLIC}}]}


def test_a_url_in_sql_is_data():
    spec = {"steps": [{"derive": {"link": SECRET}}]}
    assert without_secret_paths(spec) == spec
