"""The answers are found in a chat's text here, with no help from the template and no knowledge of any model.

`marks.py` gives a place in each message, and `probes.py` what the template writes around an answer. An answer starts
after the generation prompt that follows the message before it, and ends with the first stop token after its own place.
Each search stays between two neighbouring places, so the time is linear in the chat's length.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from recordmill.transforms.text.chat.marks import NOT_FOUND, Place
from recordmill.transforms.text.chat.messages import ASSISTANT, SYSTEM, TOOL, USER, BadChat, Message
from recordmill.transforms.text.chat.probes import LATER_SYSTEM, Closing, Opening, Probes

_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class Answer:
    """A stretch of text that the model generates for a message. One with a tool's result inside it has two."""

    message: int
    start: int
    end: int


@dataclass(frozen=True)
class _Run:
    """The places of one message that follow each other in the text. It has none if it shows nothing of its own."""

    message: int
    places: list[Place]


@dataclass(frozen=True)
class _Before:
    """The message that the text has last shown, and the last place that is known to belong to it."""

    message: int
    role: str
    at: int
    is_exact: bool = True
    """If not, more of its content may follow."""


class AnswerFinder:
    def __init__(self, text: str, messages: list[Message], probes: Probes) -> None:
        self._text, self._messages, self._probes, self._control = text, messages, probes, probes.control
        self._first_question = next((at for at, each in enumerate(messages) if each["role"] == USER), len(messages))

    def answers(self, places: list[Place]) -> Iterator[Answer]:
        runs, text = list(self._runs(places)), self._text
        limits = [len(text)]
        for run in reversed(runs):
            limits.append(run.places[0].at if run.places else limits[-1])
        limits.reverse()
        before = _Before(-1, USER, 0)
        for number, run in enumerate(runs):
            role = self._messages[run.message]["role"]
            if role == ASSISTANT:
                is_continued = any(map(self._is_answer, runs[number + 1 : number + 2]))
                start = self._start(run, before, limits[number])
                before = _Before(run.message, role, self._end(run, start, limits[number + 1], is_continued))
                yield Answer(run.message, start, before.at)
            elif run.places:
                before = _Before(run.message, role, run.places[-1].at, run.places[-1].is_at_end)
            else:
                before = _Before(run.message, role, before.at, is_exact=False)

    def _is_answer(self, run: _Run) -> bool:
        return bool(self._messages[run.message]["role"] == ASSISTANT)

    def _runs(self, places: list[Place]) -> Iterator[_Run]:
        shown = {place.message for place in places}
        unshown = [index for index in reversed(range(len(self._messages))) if index not in shown]
        for message, own in groupby(places, lambda place: place.message):
            while unshown and unshown[-1] < message and self._messages[message]["role"] != SYSTEM:
                yield _Run(unshown.pop(), [])
            yield _Run(message, list(own))
        yield from (_Run(index, []) for index in reversed(unshown))

    def _start(self, run: _Run, before: _Before, limit: int) -> int:
        """Return where the generation prompt ends that follows the message `before`."""
        is_later = before.role == SYSTEM and self._first_question < before.message
        opening = self._probes.opening(LATER_SYSTEM if is_later else before.role)
        if opening is None:
            raise BadChat(f"{NOT_FOUND}: the template writes no answer after a question")
        # A template may put a call's result between the call and the rest of its message.
        is_resumed = before.role == TOOL and run.message < before.message
        for header in (*opening.headers, *(opening.closers if is_resumed else ())):
            found = self._text.find(header, before.at, limit)
            if found >= 0 and (before.is_exact or header.strip()):
                return self._after_prefill(opening, found + len(header), limit)
        if before.role == ASSISTANT:  # The template makes one turn of both.
            return before.at
        raise BadChat(f"{NOT_FOUND}: no generation prompt comes before message {run.message + 1}")

    def _after_prefill(self, opening: Opening, at: int, limit: int) -> int:
        prefills, first = [opening.prefill], self._messages[0]
        if first["role"] == SYSTEM and self._probes.delimiter.match(self._text, at) and "content" in first:
            prefills.append(self._probes.prefill_under(first["content"], opening.headers[0]))
        return at + max((len(each) for each in prefills if self._text.startswith(each, at, limit)), default=0)

    def _end(self, run: _Run, start: int, limit: int, is_continued: bool) -> int:
        last = run.places[-1] if run.places else Place(start, run.message, is_at_end=False)
        plain, of_calls = self._probes.closing, self._probes.closing_of_calls if last.is_call else None
        end = None
        if plain and last.is_call:
            end = self._end_of_calls(last.at, limit, plain, of_calls or plain)
        elif plain:
            end = self._end_of_content(last, limit, plain)
        if end is None and is_continued and (last.is_at_end or not run.places) and not last.is_call:
            return last.at
        if end is None:
            raise BadChat(f"{NOT_FOUND}: nothing shows where message {run.message + 1} ends")
        return end

    def _end_of_content(self, place: Place, limit: int, closing: Closing) -> int | None:
        if tokens := self._control.findall(closing.shared):
            return self._after(tokens[-1], place.at, limit)
        if words := closing.shared.rstrip():
            end = self._after(words, place.at, limit)
            return end and ((limit == len(self._text) and self._after_next_token(end, limit)) or end)
        # Which token stops generation depends on what comes next, or the template writes none.
        if not place.is_at_end:
            token = self._control.search(self._text, place.at, limit)
            return token.end() if token else limit if limit == len(self._text) else None
        content = self._messages[place.message].get("content") or ""
        spaces = content[len(content.rstrip()) :]
        end = place.at + len(spaces) * self._text.startswith(spaces, place.at)
        if stop := self._after_next_token(end, limit):
            return stop
        # More of the answer may follow its content, such as an empty list of calls.
        firsts = (self._control.match(each.lstrip()) for each in (closing.going_on, closing.at_the_end))
        stops = [stop for token in firsts if token and (stop := self._after(token[0], end, limit))]
        return min(stops, default=end + self._text[end : min(end + 1, limit)].isspace())

    def _end_of_calls(self, at: int, limit: int, plain: Closing, closing: Closing) -> int | None:
        stop = next(reversed(self._control.findall(plain.shared)), None)
        delimiters = self._probes.delimiter.findall(closing.shared)
        if stop in delimiters:  # A template may close the call and forget to close the turn.
            before = delimiters[: delimiters.index(stop)][-1:]
            return self._after(str(stop), at, limit) or (self._after(before[0], at, limit) if before else None)
        if not (delimiters and self._control.fullmatch(delimiters[-1])):
            return self._end_of_plain_calls(at, limit, closing, delimiters)
        if (end := self._after(delimiters[-1], at, limit)) is None:
            return None
        # That token may only close the call. Then the one that stops generation follows.
        following = end
        while stop and (following := self._after_next_token(following, limit) or 0):
            if self._text.endswith(stop, 0, following):
                return following
        closes_turns = self._control.search(plain.shared + plain.at_the_end)
        is_stop = closes_turns and not self._control.search(closing.at_the_end)
        return end if is_stop else self._after_next_token(end, limit) or end

    def _end_of_plain_calls(self, at: int, limit: int, closing: Closing, tags: list[str]) -> int | None:
        """Return the end of calls that no special token closes. Their arguments may hold any text."""
        if self._control.match(closing.going_on.lstrip()) and not self._control.search(closing.shared):
            if token := self._control.search(self._text, at, limit):
                return token.end()
        elif tags and (found := self._text.rfind(tags[-1], at, limit)) >= 0:
            return self._after_next_token(found + len(tags[-1]), limit) or found + len(tags[-1])
        if limit == len(self._text):
            return limit
        found = self._text.rfind(closing.going_on, at, limit) if closing.going_on.strip() else -1
        return found if found >= 0 else None

    def _after(self, words: str, at: int, limit: int) -> int | None:
        found = self._text.find(words, at, limit)
        return found + len(words) if found >= 0 else None

    def _after_next_token(self, at: int, limit: int) -> int | None:
        """Return the end of a special token that comes next, if one does."""
        token = self._control.match(self._text, _SPACE.match(self._text, at, limit).end(), limit)  # type: ignore[union-attr]
        return token.end() if token else None
