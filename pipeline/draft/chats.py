"""Drafting for columns of chats in OpenAI's or ShareGPT's layout.

Only the user knows the model, so a draft stores the roles and texts, and shows in comments how to tokenize them.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from recordmill.pipeline.draft.document import Draft, Entry, unique_name
from recordmill.pipeline.draft.profiles import Path, Profile, format_path

_LAYOUTS = (("role", "content"), ("from", "value"))
_SPEAKERS = frozenset(["user", "assistant", "human", "gpt"])
"""Payments have `from` and `value` too, so a chat must have one of these roles."""
_TOOLS, _PROMPT = "tools", "prompt"
_PREFERENCES = ("chosen", "rejected")
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LEFT_OUT_NOTE = "Left out until the chats are tokenized: {}."


def is_chat(value: Any) -> bool:
    """Return whether a JSON value is a list of messages."""
    messages = [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
    return _has_speaker(str(each.get(role)) for each in messages for role, content in _LAYOUTS if content in each)


def chat_columns(profiles: Mapping[Path, Profile]) -> dict[str, Profile]:
    """Return the columns that hold lists of messages, each with the profile of its roles."""
    fields = {path[:3] for path in profiles}
    return {
        str(path[0]): profile
        for path, profile in profiles.items()
        for role, content in _LAYOUTS
        if path[1:] == (None, role) and (path[0], None, content) in fields and _has_speaker(profile.examples)
    }


def without_chat_details(
    draft: Draft, profiles: Mapping[Path, Profile], chats: Mapping[str, Profile]
) -> dict[Path, Profile]:
    """Return the profiles without those of tools, tool calls and other fields that only a chat template can use."""
    plain = {(name, None, key) for name in chats for layout in _LAYOUTS for key in layout}
    holders = {*chats, _TOOLS} if chats else set()
    details = {path: None for path in profiles if path[0] in holders and len(path) > 1 and path not in plain}
    draft.note(
        _LEFT_OUT_NOTE, list(dict.fromkeys(format_path(path[:3] if path[0] in chats else path[:1]) for path in details))
    )
    return {path: profile for path, profile in profiles.items() if path not in details}


def add_chat_hints(draft: Draft, chats: Mapping[str, Profile], rows: int, taken: set[str]) -> None:
    """Add the commented-out lines that give each chat's ids and labels."""
    vocabulary = unique_name("model", {str(entry.key) for entry in draft.vocabularies})
    draft.vocabularies.append(Entry(vocabulary, {"tokenizer": {"huggingface": _MODEL}}, "name yours", hint=True))
    answers = [name for name in chats if name != _PROMPT]
    for name in answers or chats:
        reads = [_PROMPT, name] if answers and _PROMPT in chats else [name]
        prefix = f"{name}_" if len(answers) > 1 else ""
        ids, labels = unique_name(f"{prefix}input_ids", taken), unique_name(f"{prefix}labels", taken)
        step: dict[str, Any] = {"from": reads if reads[1:] else name, "to": ids, "vocabulary": vocabulary, "chat": True}
        step |= {"loss_labels": labels} if answers else {"generation_prompt": True}
        if reads == [name] and name in _PREFERENCES:  # Both chats start with the same turns.
            step["loss_on"] = "last"
        draft.steps.append(Entry(None, {"tokenize": step}, hint=True))
        has_gaps = any(chats[column].present < rows for column in reads)
        feature = {"type": "int64", "shape": [-1], **({"optional": True} if has_gaps else {})}
        draft.features += [Entry(each, feature, hint=True) for each in ([ids, labels] if answers else [ids])]
    draft.notes.append(
        f"To tokenize the chats, uncomment the vocabulary {vocabulary}, its steps and their features, and name your "
        "model. The steps and features that hold the chats' roles and texts can then go."
    )


def drop_mixed_contents(draft: Draft, reject: str) -> bool:
    """Remove a chat's content feature if the reject message `reject` says that it mixes strings and lists.

    Return whether a feature was removed.
    """
    for prefix, feature in draft.chat_contents.items():
        if reject.startswith(f"{prefix}: expected "):
            draft.steps = [entry for entry in draft.steps if feature not in entry.value.get("derive", ())]
            draft.features = [entry for entry in draft.features if entry.key != feature]
            draft.note(_LEFT_OUT_NOTE, [prefix.replace(": ", ".")])
            del draft.chat_contents[prefix]
            return True
    return False


def is_content(path: Path) -> bool:
    """Return whether a field holds the text of a chat's messages."""
    return any(path[-1] == content for _, content in _LAYOUTS)


def _has_speaker(roles: Iterable[str]) -> bool:
    return not _SPEAKERS.isdisjoint(map(str.lower, roles))
