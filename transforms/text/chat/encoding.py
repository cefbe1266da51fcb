"""Convert a column of chats to ids. Each chat is rendered and tokenized whole, and its trained tokens are annotated."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import SpecError
from recordmill.schemas.steps.tokenize import Tokenize
from recordmill.transforms.kernels.arrays import STRING, Indices, depth_of, leaf_type, mask_of, offsets_from
from recordmill.transforms.rows.row_errors import row_errors_at
from recordmill.transforms.runtime.extras import require_extra
from recordmill.transforms.text.chat.token_spans import annotate_spans
from recordmill.transforms.text.ids import TokenIds, from_model_ids
from recordmill.transforms.text.pretrained import encode_texts
from recordmill.transforms.text.special_tokens import CONFIG_KEYS
from recordmill.transforms.text.vocabulary import Vocabulary


def encode_chats(
    columns: Mapping[str, pa.Array], vocabulary: Vocabulary, options: Tokenize, *, needs_answer: bool
) -> TokenIds:
    """Return the ids of each chat, without a start token that the step will add. Trained ids are annotated with 1.

    With `needs_answer`, a chat that has no answer to train is a row error.
    """
    require_extra("chat", "`chat`")
    from recordmill.transforms.text.chat.assembly import chat_texts
    from recordmill.transforms.text.chat.rendering import RenderOptions

    source = options.chat if isinstance(options.chat, str) else vocabulary.chat_template
    if source is None or vocabulary.model is None:
        raise SpecError("the vocabulary came with no chat template; give a .jinja file or the text of one as `chat`")
    chats = [_check_type(columns[name]) for name in options.inputs]
    tools = None if vocabulary.before_0_3 else columns.get(options.tools_column or "")
    text_options, adds_end_token = vocabulary.text_options, options.end and not vocabulary.before_0_3
    changes_text = text_options.normalize or text_options.lowercase or text_options.digits == "zero"
    forbidden = vocabulary.forbidden_in_text
    render_options = RenderOptions(
        template=source,
        tool_template=vocabulary.tool_template if options.chat is True else None,
        variables=_token_variables(vocabulary) | options.chat_options,
        control_pattern=vocabulary.token_pattern(vocabulary.is_control),
        forbidden_pattern=None if forbidden is None else vocabulary.token_pattern(forbidden),
        text_options=text_options if changes_text else None,
        loss_on=options.loss_on if options.has_loss else None,
        needs_answer=needs_answer,
        generation_prompt=options.generation_prompt,
        end_token=vocabulary.tokens[vocabulary.require("end", "`end`")].as_py() if adds_end_token else "",
        before_0_3=vocabulary.before_0_3,
    )
    rendered = chat_texts(chats, tools, render_options)
    row_errors = []
    for reason, problems in rendered.problems.items():
        row_errors += row_errors_at(np.array(list(problems), np.int64), reason, problems.__getitem__)
    offsets, ids = encode_texts(vocabulary.model, rendered.texts, "chat")
    annotations = None
    if options.has_loss:
        annotations = annotate_spans(rendered.texts, offsets, ids, rendered.trained, vocabulary)
    if options.start and not vocabulary.before_0_3:
        offsets, kept = _strip_leading(vocabulary.require("start", "`start`"), offsets, ids)
        ids, annotations = ids[kept], None if annotations is None else annotations[kept]
    if annotations is not None and vocabulary.unknown_policy == "drop":
        annotations = annotations[ids != vocabulary.unknown_id]
    valid = np.logical_and.reduce([mask_of(chat.is_valid()) for chat in chats])
    encoded = from_model_ids(offsets, ids, vocabulary, None if valid.all() else valid, row_errors)
    return replace(encoded, annotations=annotations)


def _check_type(column: pa.Array) -> pa.Array:
    leaf, depth = leaf_type(column.type), depth_of(column.type)
    if not (pa.types.is_null(leaf) or (leaf == STRING and depth <= 1) or (pa.types.is_struct(leaf) and depth == 1)):
        raise SpecError(
            "`chat` reads a list of {role, content} or its JSON text, which this column does not hold; `derive` can "
            "make one"
        )
    return column


def _strip_leading(token: int, offsets: Indices, ids: Indices) -> tuple[Indices, Indices]:
    """Remove `token` from the start of each row. Return the new offsets, and the indices of the remaining ids."""
    lengths = np.diff(offsets)
    rows = np.flatnonzero(lengths)
    rows = rows[ids[offsets[rows]] == token]
    lengths[rows] -= 1
    return offsets_from(lengths), np.delete(np.arange(len(ids)), offsets[rows])


def _token_variables(vocabulary: Vocabulary) -> dict[str, str]:
    """Return template variables such as `bos_token`: from the spec, else the model's configuration, else its roles."""
    variables = dict(vocabulary.chat_tokens)
    for role, index in vocabulary.special.items():
        for name in CONFIG_KEYS.get(role, ()):
            if role in vocabulary.options.special or name not in variables:
                variables[name] = vocabulary.tokens[index].as_py()
    return variables
