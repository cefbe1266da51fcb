"""Find the assistant's answers in a rendered chat, without help from the template or knowledge of any model.

`anchors.py` supplies an anchor in each message, and `probes.py` what the template writes around an answer. An answer
starts after the generation prompt that follows the previous message, and ends with the first stop token after its own
anchor. Each search stays between two neighbouring anchors, so the time is linear in the chat's length.

`FixedAnswerFinder` overrides each method that reads the text of a chat without calls, so change the two together.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from recordmill.transforms.text.chat.anchors import NOT_FOUND, Anchor
from recordmill.transforms.text.chat.messages import ASSISTANT, SYSTEM, TOOL, USER, BadChat, Message
from recordmill.transforms.text.chat.probes import LATER_SYSTEM, AnswerPrefix, AnswerSuffix, TemplateProbe

_SPACE = re.compile(r"\s*")


@dataclass(slots=True)
class Answer:
    """A span of text that the model generates for a message. A message with a tool result inside it has two."""

    message: int
    start: int
    end: int


@dataclass(slots=True)
class _Run:
    """Consecutive anchors of one message. There are none if nothing of the message appears in the text."""

    message: int
    anchors: list[Anchor]


@dataclass(slots=True)
class _Previous:
    """The latest message in the text so far, and the last offset that is known to belong to it."""

    message: int
    role: str
    at: int
    is_exact: bool = True
    """Whether its content ends at that offset. If not, more may follow."""


class AnswerFinder:
    """A search for the answers in the rendered `text` of one chat."""

    def __init__(self, text: str, messages: list[Message], probe: TemplateProbe) -> None:
        self._text, self._messages, self._probe, self._control = text, messages, probe, probe.control
        self._first_question = next((at for at, each in enumerate(messages) if each["role"] == USER), len(messages))

    def answers(self, anchors: list[Anchor]) -> Iterator[Answer]:
        """Yield the span of each answer, in the order of the text."""
        runs, text = list(self._runs(anchors)), self._text
        limits = [len(text)]
        for run in reversed(runs):
            limits.append(run.anchors[0].at if run.anchors else limits[-1])
        limits.reverse()
        previous = _Previous(-1, USER, 0)
        for number, run in enumerate(runs):
            role = self._messages[run.message]["role"]
            if role == ASSISTANT:
                is_continued = number + 1 < len(runs) and self._is_answer(runs[number + 1])
                start = self._start(run, previous, limits[number])
                previous = _Previous(run.message, role, self._end(run, start, limits[number + 1], is_continued))
                yield Answer(run.message, start, previous.at)
            elif run.anchors:
                previous = _Previous(run.message, role, run.anchors[-1].at, run.anchors[-1].is_at_end)
            else:
                previous = _Previous(run.message, role, previous.at, is_exact=False)

    def _is_answer(self, run: _Run) -> bool:
        return bool(self._messages[run.message]["role"] == ASSISTANT)

    def _runs(self, anchors: list[Anchor]) -> Iterator[_Run]:
        """Group the anchors by message, adding an empty run in its turn for each message without any."""
        anchored = {anchor.message for anchor in anchors}
        unanchored = [index for index in reversed(range(len(self._messages))) if index not in anchored]
        for message, group in groupby(anchors, attrgetter("message")):
            while unanchored and unanchored[-1] < message and self._messages[message]["role"] != SYSTEM:
                yield _Run(unanchored.pop(), [])
            yield _Run(message, list(group))
        yield from (_Run(index, []) for index in reversed(unanchored))

    def _start(self, run: _Run, previous: _Previous, limit: int) -> int:
        """Return where an answer starts: after the generation prompt that follows the `previous` message."""
        is_later = previous.role == SYSTEM and self._first_question < previous.message
        prefix = self._probe.answer_prefix(LATER_SYSTEM if is_later else previous.role)
        if prefix is None:
            raise BadChat(f"{NOT_FOUND}: the template writes no answer after a question")
        # A template may put a call's result between the call and the rest of its message.
        is_resumed = previous.role == TOOL and run.message < previous.message
        for header in (*prefix.headers, *(prefix.closers if is_resumed else ())):
            end = self._after(header, previous.at, limit)
            if end is not None and (previous.is_exact or header.strip()):
                return self._after_prefill(prefix, end, limit)
        if previous.role == ASSISTANT:  # The template merges both messages into one turn.
            return previous.at
        raise BadChat(f"{NOT_FOUND}: no generation prompt comes before message {run.message + 1}")

    def _after_prefill(self, prefix: AnswerPrefix, at: int, limit: int) -> int:
        """Skip the text that the generation prompt prefills at `at`, such as <think>."""
        prefills, first = [prefix.prefill], self._messages[0]
        if first["role"] == SYSTEM and self._probe.delimiter.match(self._text, at) and "content" in first:
            prefills.append(self._probe.prefill_under(first["content"], prefix.headers[0]))
        return at + max([len(each) if self._text.startswith(each, at, limit) else 0 for each in prefills])

    def _end(self, run: _Run, start: int, limit: int, is_continued: bool) -> int:
        """Return where an answer ends. `is_continued` means that another answer follows it directly."""
        last = run.anchors[-1] if run.anchors else Anchor(start, run.message, is_at_end=False)
        plain = self._probe.answer_suffix
        if plain is None:
            end = None
        elif last.is_call:
            end = self._end_of_calls(last.at, limit, plain, self._probe.calls_suffix or plain)
        else:
            end = self._end_of_content(last, limit, plain)
        if end is None and is_continued and (last.is_at_end or not run.anchors) and not last.is_call:
            return last.at
        if end is None:
            raise BadChat(f"{NOT_FOUND}: nothing shows where message {run.message + 1} ends")
        return end

    def _end_of_content(self, anchor: Anchor, limit: int, suffix: AnswerSuffix) -> int | None:
        """Return the end of an answer that finishes with text, or None if nothing shows it."""
        if tokens := self._control.findall(suffix.shared):
            return self._after(tokens[-1], anchor.at, limit)
        if words := suffix.shared.rstrip():
            end = self._after(words, anchor.at, limit)
            if end and limit == len(self._text):
                return self._after_next_token(end, limit) or end
            return end
        # The stop token depends on what comes next, or the template writes none.
        if not anchor.is_at_end:
            if token := self._control.search(self._text, anchor.at, limit):
                return token.end()
            return limit if limit == len(self._text) else None
        content = self._messages[anchor.message].get("content") or ""
        spaces = content[len(content.rstrip()) :]
        end = anchor.at + len(spaces) * self._text.startswith(spaces, anchor.at)
        if stop := self._after_next_token(end, limit):
            return stop
        # More of the answer may follow its content, such as an empty list of calls.
        firsts = (self._control.match(each.lstrip()) for each in (suffix.if_continued, suffix.if_last))
        stops = [stop for token in firsts if token and (stop := self._after(token[0], end, limit))]
        return min(stops, default=end + self._text[end : min(end + 1, limit)].isspace())

    def _end_of_calls(self, at: int, limit: int, plain: AnswerSuffix, suffix: AnswerSuffix) -> int | None:
        """Return the end of an answer that finishes with tool calls, or None if nothing shows it.

        `plain` is what the template writes after text, and `suffix` what it writes after calls.
        """
        stop = next(reversed(self._control.findall(plain.shared)), None)
        delimiters = self._probe.delimiter.findall(suffix.shared)
        if stop in delimiters:  # A template may close the call and forget to close the turn.
            closers = delimiters[: delimiters.index(stop)]
            return self._after(str(stop), at, limit) or (self._after(closers[-1], at, limit) if closers else None)
        if not (delimiters and self._control.fullmatch(delimiters[-1])):
            return self._end_of_plain_calls(at, limit, suffix, delimiters)
        if (end := self._after(delimiters[-1], at, limit)) is None:
            return None
        # That token may close only the call. Then the stop token follows it.
        following = end
        while stop and (following := self._after_next_token(following, limit) or 0):
            if self._text.endswith(stop, 0, following):
                return following
        closes_turns = self._control.search(plain.shared + plain.if_last)
        is_stop = closes_turns and not self._control.search(suffix.if_last)
        return end if is_stop else self._after_next_token(end, limit) or end

    def _end_of_plain_calls(self, at: int, limit: int, suffix: AnswerSuffix, tags: list[str]) -> int | None:
        """Return the end of calls that no special token closes. Their arguments may hold any text."""
        if self._control.match(suffix.if_continued.lstrip()) and not self._control.search(suffix.shared):
            if token := self._control.search(self._text, at, limit):
                return token.end()
        elif tags and (found := self._text.rfind(tags[-1], at, limit)) >= 0:
            return self._after_next_token(found + len(tags[-1]), limit) or found + len(tags[-1])
        if limit == len(self._text):
            return limit
        found = self._text.rfind(suffix.if_continued, at, limit) if suffix.if_continued.strip() else -1
        return found if found >= 0 else None

    def _after(self, words: str, at: int, limit: int) -> int | None:
        """Return the end of the first occurrence of `words` between `at` and `limit`, or None."""
        found = self._text.find(words, at, limit)
        return found + len(words) if found >= 0 else None

    def _after_next_token(self, at: int, limit: int) -> int | None:
        """Return the end of a special token that follows `at` after any white space, or None."""
        token = self._control.match(self._text, _SPACE.match(self._text, at, limit).end(), limit)  # type: ignore[union-attr]
        return token.end() if token else None
