"""Keep the credentials and query strings of URLs out of datasets and messages."""

import posixpath
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote

_CREDENTIALS = re.compile(r"(?<=://)[^/\s:]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@")
_WEB_SECRETS = re.compile(r"https?://([^/]*@|[^?]*\?)")
_QUERY = re.compile(r"""(https?://[^\s?]*)\?\S*?(?=[,.:;)'"]*(?:\s|$))""")
"""On an object store `?` is a wildcard. The punctuation of a sentence around the URL stays."""
_URL = re.compile(r"[a-z][a-z0-9+]+://")
_PATH_KEYS = ("path", "root", "file", "fitted_from", "python", "huggingface", "sentencepiece", "wordpiece", "chat")


def without_secrets(text: str) -> str:
    """Remove the credentials and the query string from every URL in a path or a message."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text)) if "://" in text else text


def with_secrets(url: str, spelled: Iterable[str]) -> str:
    """Restore a URL's secrets from the spec's paths: those of itself or its folder, or its host's credentials."""
    secret = [path for path in spelled if without_secrets(path) != path]
    for path in secret:
        if without_secrets(path) == url:
            return path
    for path in secret:
        if url.startswith(folder := posixpath.join(without_secrets(path), "")):
            return path_below(path, url[len(folder) :])
    for host in ("/".join(path.split("/")[:3]) + "/" for path in secret):
        if url.startswith(public := without_secrets(host)):
            return host + url[len(public) :]
    return url


def path_below(folder: str, name: str) -> str:
    """Join a folder and a relative name. A web folder's query string stays at the end."""
    if name.startswith("/") or not _WEB_SECRETS.match(folder):
        return posixpath.join(folder, name)
    folder, mark, query = folder.partition("?")
    return _with_quoted_spaces(posixpath.join(folder, name) + mark + query)


def without_secret_paths(data: Any) -> Any:
    """Return a spec's data with the secrets removed from its paths."""
    return _with_urls_changed(data, without_secrets)


def with_quoted_paths(data: Any) -> Any:
    """Return a spec's data without spaces in the URLs that have secrets, since in a message a space ends a URL."""
    return _with_urls_changed(data, _with_quoted_spaces)


def _with_quoted_spaces(url: str) -> str:
    return re.sub(r"\s", lambda space: quote(space[0]), url) if _WEB_SECRETS.match(url) else url


def _with_urls_changed(data: Any, change: Callable[[str], str], key: object = None) -> Any:
    """Change the URLs among a spec's paths. Those in SQL and in tokens are data, and stay."""
    if isinstance(data, dict):
        return {name: _with_urls_changed(value, change, key if key == "path" else name) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [_with_urls_changed(item, change, key) for item in data]
    if not (key in _PATH_KEYS and isinstance(data, str) and _URL.match(data)):
        return data
    if key == "python":
        file, colon, function = data.rpartition(":")
        return change(file) + colon + function
    return change(data)
