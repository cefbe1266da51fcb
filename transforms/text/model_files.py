"""The files of a pretrained tokenizer are found here, in a folder or on the Hugging Face hub."""

import json
import posixpath
from typing import Any

from recordmill.schemas.errors import SpecError
from recordmill.schemas.vocabularies import Pretrained
from recordmill.transforms.runtime.extras import require_extra
from recordmill.transforms.storage import storage

_TOKENIZER, _CONFIG, _TOKEN_MAP = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
_CHAT_TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


def own_files(options: Pretrained, folder: str) -> list[storage.FileInfo]:
    """Return the model file that a tokenizer names and the settings beside it. A model on the hub has none."""
    model = _model_file(options, folder)
    if model is None:
        return []
    settings = (_settings_path(model.path, name) for name in (_CONFIG, _TOKEN_MAP, *_CHAT_TEMPLATES.values()))
    return [model, *filter(None, (storage.info(path) for path in settings if path))]


def fetch_model(options: Pretrained, folder: str) -> bytes:
    if file := _model_file(options, folder):
        return storage.read_bytes(file.path)
    name = options.huggingface
    if name is None or name.endswith(".json"):
        raise SpecError(f"there is no file {storage.resolve(folder, options.location)}")
    require_extra("huggingface", "the huggingface tokenizer")
    from huggingface_hub import hf_hub_download

    try:
        return storage.read_bytes(hf_hub_download(name, _TOKENIZER))
    except Exception as error:  # The hub's client has many ways to fail.
        cause = _first_line(error)
        raise SpecError(f"{name!r} is not a file, and the Hugging Face hub gave no tokenizer for it: {cause}") from None


def fetch_settings(options: Pretrained, folder: str) -> dict[str, Any]:
    """Return the settings that come with a Hugging Face tokenizer, merged as transformers merges them."""
    if options.huggingface is None:
        return {}
    config = _read_settings(_beside(options, folder, _CONFIG))
    # Before transformers listed the added tokens in the configuration, it kept the special ones in a file of their own.
    return config if "added_tokens_decoder" in config else config | _read_settings(_beside(options, folder, _TOKEN_MAP))


def fetch_chat_templates(options: Pretrained, folder: str, settings: dict[str, Any]) -> dict[str, str]:
    """Return a model's `default` and `tool_use` chat templates: its own files, or else those in its `settings`."""
    templates = {}
    for name, file in _CHAT_TEMPLATES.items() if options.huggingface else ():
        if (path := _beside(options, folder, file)) and (content := storage.read_if_present(path)) is not None:
            templates[name] = template_text(content, path)
    if "default" in templates:
        return templates
    given = settings.get("chat_template")
    named = [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []
    for name in _CHAT_TEMPLATES:
        found = next((each.get("template") for each in named if each.get("name") == name), None)
        if isinstance(template := given if name == "default" and not named else found, str):
            templates.setdefault(name, template)
    return templates


def template_text(content: bytes, path: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise SpecError(f"{path} is not UTF-8 text") from None


def _beside(options: Pretrained, folder: str, name: str) -> str | None:
    """Return where a file that comes with a Hugging Face tokenizer would be, after fetching it if need be."""
    model = _model_file(options, folder)
    return _settings_path(model.path, name) if model else _download(options.location, name)


def _model_file(options: Pretrained, folder: str) -> storage.FileInfo | None:
    path = storage.resolve(folder, options.location)
    return storage.info(path) or (storage.info(storage.join(path, _TOKENIZER)) if options.huggingface else None)


def _settings_path(model_path: str, name: str) -> str | None:
    """Return where a model's settings would be. Beside a renamed model file, they may be another model's."""
    folder, model_name = posixpath.split(model_path)
    return storage.join(folder, name) if model_name == _TOKENIZER else None


def _download(model: str, name: str) -> str | None:
    """Return the path of a model's file, or None if the hub has none, or is out of reach and the cache has none."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(model, name)
    except Exception as error:  # The hub's client has many ways to fail.
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        status = next((response.status_code for response in responses if response is not None), None)
        if status == 404 or (status is None and isinstance(error, FileNotFoundError)):
            return None
        cause = _first_line(error.__cause__ or error)
        raise SpecError(f"the Hugging Face hub did not give the {name} of {model!r}: {cause}") from None


def _read_settings(path: str | None) -> dict[str, Any]:
    content = storage.read_if_present(path) if path else None
    try:
        settings = {} if content is None else json.loads(content)
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise SpecError(f"{path} does not hold a JSON object")
    return settings


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
