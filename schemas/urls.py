"""Keep the credentials and query strings of URLs out of datasets and messages."""

import re
from collections.abc import Iterable
from typing import Any

_CREDENTIALS = re.compile(r"(?<=://)[^/\s:]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@")
_QUERY = re.compile(r"""(https?://[^\s?]*)\?\S*?(?=[,.:;)'"]*(?:\s|$))""")
"""On an object store `?` is a wildcard. The punctuation of a sentence around the URL stays."""
_URL = re.compile(r"[a-z][a-z0-9+]+://")
_PATH_KEYS = ("path", "root", "file", "fitted_from", "python", "huggingface", "sentencepiece", "wordpiece")


def without_secrets(text: str) -> str:
    """Remove the credentials and the query string from every URL in a path or a message."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text)) if "://" in text else text


def with_secrets(url: str, spelled: Iterable[str]) -> str:
    """Restore a URL's secrets from the spec's paths: those of the same path, or else the credentials of its host."""
    secret = [path for path in spelled if without_secrets(path) != path]
    for path in secret:
        if without_secrets(path) == url:
            return path
    for host in ("/".join(path.split("/")[:3]) + "/" for path in secret):
        if url.startswith(public := without_secrets(host)):
            return host + url[len(public) :]
    return url


def without_secret_paths(data: Any, key: object = None) -> Any:
    """Return a spec's data with the secrets removed from its paths. URLs in SQL and in tokens are data, and stay."""
    if isinstance(data, dict):
        return {name: without_secret_paths(value, key if key == "path" else name) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [without_secret_paths(item, key) for item in data]
    if not (key in _PATH_KEYS and isinstance(data, str) and _URL.match(data)):
        return data
    if key == "python":
        file, _, function = data.rpartition(":")
        return f"{without_secrets(file)}:{function}"
    return without_secrets(data)
