"""Locate the messages of an ordinary chat without rendering it a second time, as `anchors.py` must.

Most templates write the same text around the contents of all chats that have the same roles. That text, the layout, is
learned from made-up chats, so a result never depends on earlier rows. It is used only for a chat whose own text is
exactly the layout with the chat's contents in it.
"""

import functools
import re

from recordmill.transforms.text.chat.anchors import Anchor, Render
from recordmill.transforms.text.chat.messages import BadChat, Message, calls_of

MAX_MESSAGES = 64
"""Longer chats rarely share their roles."""
_CONTENTS = "7000{:04}", "Other text, 7000{:04}"
"""Two kinds of made-up content, each with its message's index. A layout must be the same for both."""


class Layouts:
    """The layouts of one template."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self._layout_for = functools.lru_cache(maxsize=256)(self._learn)

    def anchors(self, messages: list[Message], text: str) -> list[Anchor] | None:
        """Return an anchor at the end of each content, or None unless the chat's text follows its layout."""
        contents = [message.get("content") for message in messages if not calls_of(message)]
        texts = [content for content in contents if isinstance(content, str) and content.strip()]
        if not len(texts) == len(messages) <= MAX_MESSAGES:
            return None
        layout = self._layout_for(tuple(message["role"] for message in messages))
        if layout is None:
            return None
        return _match(layout, texts, text) or _match(layout, [each.strip() for each in texts], text)

    def _learn(self, roles: tuple[str, ...]) -> list[str] | None:
        """Return the text before each content and after the last, or None if the template does more with them."""
        layouts = []
        for form in _CONTENTS:
            messages = [{"role": role, "content": form.format(index)} for index, role in enumerate(roles)]
            try:
                text = self._render(messages)
            except BadChat:
                return None
            pieces = re.split(f"({form.replace('{:04}', '[0-9]{4}')})", text)
            if pieces[1::2] != [message["content"] for message in messages]:
                return None
            layouts.append(pieces[::2])
        return layouts[0] if layouts[0] == layouts[1] else None


def _match(layout: list[str], contents: list[str], text: str) -> list[Anchor] | None:
    anchors, at = [], 0
    for index, content in enumerate(contents):
        before = layout[index]
        if not text.startswith(before + content, at):
            return None
        at += len(before)
        anchors.append(Anchor(at + len(content.rstrip()), index))
        at += len(content)
    return anchors if text[at:] == layout[-1] else None
