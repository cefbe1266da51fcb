"""The usual spellings of a chat become the one that templates read: roles, text contents and `tool_calls`."""

import unicodedata
from collections.abc import Iterator
from typing import Any

from recordmill.schemas.errors import excerpt
from recordmill.transforms.rows.written import parsed

Message = dict[str, Any]
SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
_CALLER = "function_call"
_ROLES = {role: role for role in (SYSTEM, "developer", USER, ASSISTANT, TOOL, _CALLER)}
_ROLES |= {"human": USER, "observation": TOOL, "function_response": TOOL}
_ROLES |= dict.fromkeys(["gpt", "chatgpt", "ai", "bot", "chatbot", "model"], ASSISTANT)
_SHARE_GPT = {"from": "role", "value": "content"}
_TEXT_PARTS = ("text", "input_text", "output_text")


class BadChat(Exception):
    """A chat cannot be used, for the reason in the message."""


def messages_of(chat: Any, *, respelled: bool = True) -> list[Message]:
    """Return the messages of a list, or of its JSON text."""
    chat = parsed(chat) if isinstance(chat, str) else chat
    if not isinstance(chat, list):
        raise BadChat(f"{excerpt(str(chat))} is not a list of messages")
    chat = [parsed(given) if isinstance(given, str) else given for given in chat]
    if respelled and any(isinstance(given, dict) and given.get(_CALLER) for given in chat):
        chat = [given | {"role": TOOL} if _is_older_result(given) else given for given in chat]
    return [_message(given, f"message {number}", respelled) for number, given in enumerate(chat, 1)]


def tools_of(given: Any) -> list[Any] | None:
    """Return a row's tools, of which the list or any item may be JSON text."""
    tools = _listed_objects(given, "the tools") if given not in (None, "", "null") else None
    return tools and [_with_parsed(_with_parsed(tool, "function"), "parameters") for tool in tools]


def calls_of(message: Message) -> list[Message]:
    return message.get("tool_calls") or []


def function_of(call: Message) -> Message:
    """Return the part of a call that has its name and arguments. Some data has no object around it."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def with_function(call: Message, **fields: Any) -> Message:
    function = function_of(call)
    return call | fields if function is call else call | {"function": function | fields}


def texts_in(value: Any) -> Iterator[str]:
    """Yield every key and text below a value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from texts_in(item)


def _is_older_result(message: Any) -> bool:
    """OpenAI's older key `function_call` is answered by the role `function`."""
    return isinstance(message, dict) and message.get("role") == "function"


def _message(message: Any, name: str, respelled: bool) -> Message:
    if not isinstance(message, dict):
        raise BadChat(f"{name} has no role")
    # As in transformers, a message's own null keys are left out. Templates would fail on them, or write None.
    message = {key: item for key, item in message.items() if item is not None}
    if "role" not in message:
        message = {_SHARE_GPT.get(key, key): item for key, item in message.items()}
    if not isinstance(message.get("role"), str):
        raise BadChat(f"{name} has no role; its keys are {excerpt(', '.join(message))}")
    if respelled:
        message["role"] = _ROLES.get(_folded(message["role"]), message["role"])
        _respell_content(message, name)
        _respell_calls(message, name)
    if message.get("content") is None and not calls_of(message):
        raise BadChat(f"{name} has no content")
    return message


def _folded(role: str) -> str:
    """An answer whose role is not recognized would go untrained without a word."""
    return unicodedata.normalize("NFKC", role).strip().rstrip(".:").lower()


def _respell_content(message: Message, name: str) -> None:
    content = message.get("content")
    if content is None or isinstance(content, str) or message["role"] == _CALLER:
        return
    if message["role"] == TOOL and not (isinstance(content, list) and any(map(_is_typed_part, content))):
        return  # A tool's result may be any JSON.
    if not isinstance(content, list):
        raise BadChat(f"the content of {name} is {excerpt(str(content))}, and neither text nor a list of parts")
    message["content"] = "".join(_text_of_part(part, name) for part in content)


def _is_typed_part(part: Any) -> bool:
    """Return whether it is like {type: text, text: ...} or {type: image_url, image_url: ...}."""
    return isinstance(part, dict) and (part.get("type") in (*_TEXT_PARTS, "image") or str(part.get("type")) in part)


def _text_of_part(part: Any, name: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else part
    if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
        raise BadChat(f"{name} has a part that is not text: {excerpt(str(part))}")
    return str(part["text"])


def _respell_calls(message: Message, name: str) -> None:
    """Turn ShareGPT's role `function_call`, and OpenAI's older key of that name, into `tool_calls`."""
    functions = None
    if message["role"] == _CALLER:
        functions, message["role"], message["content"] = message.get("content"), ASSISTANT, ""
    elif message.get(_CALLER) and not calls_of(message):
        functions = message.pop(_CALLER)
    if functions is not None:
        calls = _listed_objects(functions, f"the tool calls of {name}")
        message["tool_calls"] = [{"type": "function", "function": function_of(call)} for call in calls]
    elif calls_of(message):
        message["tool_calls"] = _listed_objects(message["tool_calls"], f"the tool calls of {name}")
    if not all(isinstance(function_of(call).get("name", ""), str) for call in calls_of(message)):
        raise BadChat(f"a tool call of {name} has no name")


def _listed_objects(value: Any, name: str) -> list[Message]:
    value = parsed(value) if isinstance(value, str) else value
    items = [parsed(item) if isinstance(item, str) else item for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise BadChat(f"{name} are not JSON objects: {excerpt(str(value))}")
    return items


def _with_parsed(tool: Message, key: str) -> Message:
    holder = tool if key in tool else function_of(tool)
    if isinstance(text := holder.get(key), str) and isinstance(value := parsed(text), dict):
        holder[key] = value
    return tool
