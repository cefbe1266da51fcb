"""A column of chats becomes ids here. Each is rendered and tokenized whole, and the tokens to train are marked."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import SpecError
from recordmill.schemas.id_steps import Tokenize
from recordmill.transforms.kernels.arrays import STRING, Indices, depth_of, leaf_type, mask_of, offsets_from
from recordmill.transforms.rows.faults import faults_at
from recordmill.transforms.runtime.extras import require_extra
from recordmill.transforms.runtime.offload import HelperDied, in_helper
from recordmill.transforms.text.chat.limits import BASE_SECONDS, OUT_OF_TIME
from recordmill.transforms.text.chat.places import tokens_in_spans
from recordmill.transforms.text.ids import Pieces, model_pieces
from recordmill.transforms.text.pretrained import encode_texts
from recordmill.transforms.text.special import setting_names
from recordmill.transforms.text.vocabulary import Vocabulary


def chat_pieces(
    columns: Mapping[str, pa.Array], vocabulary: Vocabulary, options: Tokenize, *, needs_answer: bool
) -> Pieces:
    """Return the ids of each chat, less a start token that the step will add. Those to train are marked with 1."""
    require_extra("chat", "`chat`")
    from recordmill.transforms.text.chat.rendering import Rendering, render_chats

    source = options.chat if isinstance(options.chat, str) else vocabulary.chat_template
    if source is None or vocabulary.model is None:
        raise SpecError("the vocabulary came with no chat template; give a .jinja file or the text of one as `chat`")
    parts = [_checked(columns[name]) for name in options.inputs]
    tools = None if vocabulary.lenient else columns.get(options.tools_column or "")
    text_options, ends_itself = vocabulary.text_options, options.end and not vocabulary.lenient
    changes_text = text_options.normalize or text_options.lowercase or text_options.digits == "zero"
    rendering = Rendering(
        template=source,
        tool_template=vocabulary.tool_template if options.chat is True else None,
        variables=_variables(vocabulary) | options.chat_options,
        control_pattern=vocabulary.pattern_of(vocabulary.is_control),
        forbidden_pattern=_forbidden_pattern(vocabulary),
        text_options=text_options if changes_text else None,
        loss_on=options.loss_on if options.has_loss else None,
        needs_answer=needs_answer,
        generation_prompt=options.generation_prompt,
        end_token=vocabulary.tokens[vocabulary.require("end", "`end`")].as_py() if ends_itself else "",
        lenient=vocabulary.lenient,
    )
    # A slice would be pickled with all of the array that it is cut from.
    tools, *parts = (pa.concat_arrays([each]) for each in (pa.nulls(len(parts[0])) if tools is None else tools, *parts))
    try:
        rendered = in_helper(render_chats, parts, tools, rendering)
    except HelperDied as error:
        if error.status != OUT_OF_TIME:
            raise
        raise SpecError(f"the chat template was stopped after more than {BASE_SECONDS} seconds on one chat") from None
    faults = []
    for reason, problems in rendered.problems.items():
        faults += faults_at(np.array(list(problems), np.int64), reason, problems.__getitem__)
    texts = pa.array(rendered.texts, STRING)
    offsets, ids = encode_texts(vocabulary.model, texts, "chat")
    marks = None
    if options.has_loss:
        trained = np.array(rendered.trained, np.int64).reshape(-1, 3)
        marks = np.where(tokens_in_spans(texts, offsets, ids, trained, vocabulary), 1, -1)
    if options.start and not vocabulary.lenient:
        offsets, kept = _without_first(vocabulary.require("start", "`start`"), offsets, ids)
        ids, marks = ids[kept], None if marks is None else marks[kept]
    if marks is not None and vocabulary.unknown_policy == "drop":
        marks = marks[ids != vocabulary.unknown_id]
    valid = np.logical_and.reduce([mask_of(part.is_valid()) for part in parts])
    return replace(model_pieces(offsets, ids, vocabulary, None if valid.all() else valid, faults), marks=marks)


def _checked(column: pa.Array) -> pa.Array:
    leaf, depth = leaf_type(column.type), depth_of(column.type)
    if not (pa.types.is_null(leaf) or (leaf == STRING and depth <= 1) or (pa.types.is_struct(leaf) and depth == 1)):
        raise SpecError(
            "`chat` reads a list of {role, content} or its JSON text, which this column does not hold; `derive` can "
            "make one"
        )
    return column


def _without_first(token: int, offsets: Indices, ids: Indices) -> tuple[Indices, Indices]:
    """Return the offsets once no row starts with a token, and the indices of the ids that remain."""
    lengths = np.diff(offsets)
    rows = np.flatnonzero(lengths)
    rows = rows[ids[offsets[rows]] == token]
    lengths[rows] -= 1
    return offsets_from(lengths), np.delete(np.arange(len(ids)), offsets[rows])


def _forbidden_pattern(vocabulary: Vocabulary) -> str | None:
    """Return a pattern for the tokens that reject a chat whose messages spell them."""
    if vocabulary.special_in_text == "special":
        return None
    return vocabulary.pattern_of(
        vocabulary.is_control if vocabulary.special_in_text == "plain" else vocabulary.is_special
    )


def _variables(vocabulary: Vocabulary) -> dict[str, str]:
    """Return `bos_token` and its like: as the spec names them, else the model's settings, else its special tokens."""
    variables = dict(vocabulary.chat_tokens)
    for role, index in vocabulary.special.items():
        for name in setting_names(role):
            if role in vocabulary.options.special or name not in variables:
                variables[name] = vocabulary.tokens[index].as_py()
    return variables
