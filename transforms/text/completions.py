"""Join a prompt and its completion into one sequence, in which only the completion is trained.

As in TRL, a model tokenizes the joined text, and the completion starts where those ids diverge from the prompt's own.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.kernels.arrays import STRING, Indices, is_list, offsets_from, parents_of, ranges
from recordmill.transforms.rows.cells.convert import convert
from recordmill.transforms.text.ids import TokenIds
from recordmill.transforms.text.vocabulary import Vocabulary


def encode_completions(
    columns: list[tuple[str, pa.Array]], vocabulary: Vocabulary, tokenize: Callable[[str, pa.Array], TokenIds]
) -> TokenIds:
    """Tokenize a prompt column and a completion column as one, annotating the completion's ids with 1.

    A row is null if either side is. `columns` has the name and the values of each.
    """
    (_, first), (name, second) = columns
    prompt = tokenize(*columns[0])
    if vocabulary.model is None or is_list(first.type) or pa.types.is_nested(second.type):
        # A counted vocabulary saw the two texts separately, so a word that spans them would be unknown.
        joined, prefix_lengths = _concatenate(prompt, tokenize(name, second)), prompt.lengths
    else:
        (prompts, _), (completions, row_errors) = convert(first, "string"), convert(second, "string")
        joined = tokenize(name, pc.binary_join_element_wise(prompts, completions, pa.scalar("", STRING)))
        joined, prefix_lengths = (
            replace(joined, row_errors=[*prompt.row_errors, *row_errors, *joined.row_errors]),
            _common_prefix_lengths(prompt, joined),
        )
    annotations = np.ones(len(joined.ids), np.int64)
    annotations[ranges(joined.offsets[:-1], prefix_lengths)] = -1
    return replace(joined, annotations=annotations)


def append_end_token(encoded: TokenIds, end: int) -> TokenIds:
    """Append a trained end token to each completion that lacks one.

    That happens before truncation, so a truncated completion does not teach the model to stop.
    """
    assert encoded.annotations is not None
    needs_end, non_empty = np.ones(len(encoded.lengths), np.bool_), np.flatnonzero(encoded.lengths)
    lasts = encoded.offsets[non_empty + 1] - 1
    needs_end[non_empty] = (encoded.ids[lasts] != end) | (encoded.annotations[lasts] < 0)
    insert_at = encoded.offsets[1:][needs_end]
    ids, annotations = np.insert(encoded.ids, insert_at, end), np.insert(encoded.annotations, insert_at, 1)
    return replace(encoded, offsets=offsets_from(encoded.lengths + needs_end), ids=ids, annotations=annotations)


def _concatenate(first: TokenIds, second: TokenIds) -> TokenIds:
    offsets = first.offsets + second.offsets
    ids = np.empty(offsets[-1], np.int64)
    ids[ranges(offsets[:-1], first.lengths)] = first.ids
    ids[ranges(offsets[:-1] + first.lengths, second.lengths)] = second.ids
    masks = [each.valid for each in (first, second) if each.valid is not None]
    valid = np.logical_and.reduce(masks) if masks else None
    row_errors, has_nulls = [*first.row_errors, *second.row_errors], first.has_nulls or second.has_nulls
    return TokenIds(offsets, ids, first.unknown + second.unknown, valid, row_errors, has_nulls)


def _common_prefix_lengths(first: TokenIds, second: TokenIds) -> Indices:
    """Return the length of the common prefix of each row's two lists of ids."""
    prefix_lengths = np.minimum(first.lengths, second.lengths)
    first_ids, second_ids = (each.ids[ranges(each.offsets[:-1], prefix_lengths)] for each in (first, second))
    offsets, differing = offsets_from(prefix_lengths), np.flatnonzero(first_ids != second_ids)
    rows = parents_of(offsets)[differing]
    np.minimum.at(prefix_lengths, rows, differing - offsets[rows])
    return prefix_lengths
