"""A column of chats becomes ids here. Each is rendered and tokenized whole, and the assistant's tokens are marked."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import SpecError, excerpt
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import (
    STRING,
    Indices,
    is_list,
    items_of,
    list_array,
    mask_of,
    valid_of,
)
from recordmill.transforms.rows.faults import Fault, faults_at
from recordmill.transforms.runtime.extras import require_extra
from recordmill.transforms.runtime.offload import offload
from recordmill.transforms.text.chat.places import tokens_in_spans
from recordmill.transforms.text.ids import Pieces, model_pieces
from recordmill.transforms.text.pretrained import encode_texts
from recordmill.transforms.text.special import setting_names
from recordmill.transforms.text.splitters import prepare
from recordmill.transforms.text.vocabulary import Vocabulary

_MESSAGE = pa.struct([("role", STRING), ("content", STRING)])
_OTHER_ASSISTANTS = ("ai", "assistant", "bot", "chatbot", "gpt", "model")
"""What datasets call the assistant, in any letter case."""
_RENDERING_COST = 16
"""How much more work a byte of a chat is than a byte of a pickle, by which `offload` measures."""


def chat_pieces(column: pa.Array, vocabulary: Vocabulary, chat: bool | str, *, finds_turns: bool) -> Pieces:
    """Return the ids of each chat. If it `finds_turns`, the assistant's ids are marked with 1."""
    require_extra("chat", "`chat`")
    from recordmill.transforms.text.chat.turns import Rendering, render_chats

    source = chat if isinstance(chat, str) else vocabulary.chat_template
    if source is None or vocabulary.model is None:
        raise SpecError("the vocabulary came with no chat template; give the text of one as `chat`")
    pattern = vocabulary.pattern_of(vocabulary.is_control)
    chats = _prepared(column, vocabulary)
    rendering = Rendering(source, _variables(vocabulary), pattern, finds_turns)
    rendered = offload(render_chats, chats, rendering, size=_RENDERING_COST * chats.nbytes)
    faults = faults_at(np.array(list(rendered.problems), np.int64), Reason.BAD_CHAT, rendered.problems.__getitem__)
    warnings = tuple(_doubts(chats, finds_turns))
    faults = _special_token_faults(chats, vocabulary) + faults
    texts = pa.array(rendered.texts, STRING)
    offsets, ids = encode_texts(vocabulary.model, texts, "chat")
    marks = None
    if finds_turns:
        turns = np.array(rendered.turns, np.int64).reshape(-1, 3)
        marks = np.where(tokens_in_spans(texts, offsets, ids, turns, vocabulary), 1, -1)
        if vocabulary.unknown_policy == "drop":
            marks = marks[ids != vocabulary.unknown_id]
    return replace(model_pieces(offsets, ids, vocabulary, valid_of(chats), faults), marks=marks, warnings=warnings)


def _variables(vocabulary: Vocabulary) -> dict[str, str]:
    """Return `bos_token` and its like: as the spec names them, else the model's settings, else its special tokens."""
    variables = dict(vocabulary.chat_tokens)
    for role, index in vocabulary.special.items():
        for name in setting_names(role):
            if role in vocabulary.options.special or name not in variables:
                variables[name] = vocabulary.tokens[index].as_py()
    return variables


def _prepared(column: pa.Array, vocabulary: Vocabulary) -> pa.Array:
    """Return a copy of the chats that holds nothing else, with the vocabulary's `normalize` and the like applied."""
    kind = column.type.value_type if is_list(column.type) else column.type
    if pa.types.is_null(kind):
        return pa.concat_arrays([column.cast(pa.large_list(_MESSAGE))])
    if not (is_list(column.type) and pa.types.is_struct(kind)):
        raise SpecError(
            "`chat` reads a list of {role, content}, which this column does not hold; `derive` can make one"
        )
    offsets, messages = items_of(column)
    fields = dict(zip(kind.names, messages.flatten(), strict=True))
    if fields and fields.keys().isdisjoint(_MESSAGE.names):
        raise SpecError(f"the messages have {', '.join(fields)}, not role and content; `derive` can rename them")
    for name in _MESSAGE.names:
        values = fields.get(name, pa.nulls(len(messages)))
        if values.type not in (STRING, pa.null()):
            raise SpecError(f"the {name} of a message must be text; `derive` can make it so")
        fields[name] = values.cast(STRING)
    content = fields["content"]
    fields["content"] = pc.if_else(content.is_valid(), prepare(content.fill_null(""), vocabulary.text_options), content)
    messages = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    return pa.concat_arrays([list_array(offsets, messages, valid_of(column))])


def _doubts(chats: pa.Array, finds_turns: bool) -> Iterator[str]:
    """Yield a warning for each way in which the chats may not give what their author meant."""
    for role in pc.unique(chats.flatten().field("role")).drop_null().to_pylist() if finds_turns else ():
        if role != "assistant" and role.lower() in _OTHER_ASSISTANTS:
            yield f"`loss_mask` marks only the role 'assistant', and not {role!r}; `derive` can rename it"
    for _, numbers in _leaves_in(chats, np.arange(len(chats) + 1), pa.float64()):
        if pc.any(pc.equal(numbers, pc.floor(numbers))).as_py():
            yield (
                "a whole number in a message is rendered like 1.0, since other values under its key have fractions or "
                "points; give a tool's arguments as JSON text to keep their spelling"
            )


def _special_token_faults(chats: pa.Array, vocabulary: Vocabulary) -> list[Fault]:
    """Return faults for the chats that spell a special token anywhere, unless the spec allows that."""
    if vocabulary.special_in_text == "special":
        return []
    is_plain = vocabulary.special_in_text == "plain"
    pattern = vocabulary.pattern_of(vocabulary.is_control if is_plain else vocabulary.is_special)
    faults = []
    for offsets, texts in _leaves_in(chats, np.arange(len(chats) + 1), STRING):

        def describe(index: int, texts: pa.Array = texts) -> str:
            return (
                f"a message holds the special token {excerpt(re.findall(pattern, texts[index].as_py())[0])}; give the "
                "vocabulary `special_in_text: special` to read it as that token, since a chat cannot keep it `plain`"
            )

        found = np.flatnonzero(mask_of(pc.match_substring_regex(texts, pattern)))
        faults += [fault.of_lists(offsets) for fault in faults_at(found, Reason.SPECIAL_TOKEN, describe)]
    return faults


def _leaves_in(values: pa.Array, offsets: Indices, kind: pa.DataType) -> list[tuple[Indices, pa.Array]]:
    """Return each array of a type below some values, with the offsets of each row's items in it."""
    if is_list(values.type):
        inner, items = items_of(values)
        return _leaves_in(items, inner[offsets], kind)
    if pa.types.is_struct(values.type):
        return [found for field in values.flatten() for found in _leaves_in(field, offsets, kind)]
    return [(offsets, values)] if values.type == kind else []
