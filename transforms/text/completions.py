"""A prompt and its completion become one sequence, in which only the completion's ids are trained.

As in TRL, a model tokenizes the joined text, and the completion starts where those ids leave the prompt's own.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.kernels.arrays import STRING, Indices, is_list, offsets_from, parents_of, ranges
from recordmill.transforms.rows.cells.convert import convert
from recordmill.transforms.text.ids import Pieces
from recordmill.transforms.text.vocabulary import Vocabulary


def completion_pieces(
    columns: list[tuple[str, pa.Array]], vocabulary: Vocabulary, tokenize: Callable[[str, pa.Array], Pieces]
) -> Pieces:
    """Return the ids of two named columns as one, with a mark of 1 on the second's. Either may make a row missing."""
    (_, first), (name, second) = columns
    prompt = tokenize(*columns[0])
    if vocabulary.model is None or is_list(first.type) or pa.types.is_nested(second.type):
        # A counted vocabulary has seen the texts apart, and a word that spans the two would be unknown to it.
        whole, shared = _concatenated(prompt, tokenize(name, second)), prompt.lengths
    else:
        (prompts, _), (completions, faults) = convert(first, "string"), convert(second, "string")
        whole = tokenize(name, pc.binary_join_element_wise(prompts, completions, pa.scalar("", STRING)))
        whole, shared = replace(whole, faults=[*prompt.faults, *faults, *whole.faults]), _shared_lengths(prompt, whole)
    marks = np.ones(len(whole.ids), np.int64)
    marks[ranges(whole.offsets[:-1], shared)] = -1
    return replace(whole, marks=marks)


def with_end(pieces: Pieces, end: int) -> Pieces:
    """Add a trained end token to each completion that lacks one. `max_length` thus cuts it off a cut completion."""
    assert pieces.marks is not None
    lacks, filled = np.ones(len(pieces.lengths), np.bool_), np.flatnonzero(pieces.lengths)
    lasts = pieces.offsets[filled + 1] - 1
    lacks[filled] = (pieces.ids[lasts] != end) | (pieces.marks[lasts] < 0)
    places = pieces.offsets[1:][lacks]
    ids, marks = np.insert(pieces.ids, places, end), np.insert(pieces.marks, places, 1)
    return replace(pieces, offsets=offsets_from(pieces.lengths + lacks), ids=ids, marks=marks)


def _concatenated(first: Pieces, second: Pieces) -> Pieces:
    offsets = first.offsets + second.offsets
    ids = np.empty(offsets[-1], np.int64)
    ids[ranges(offsets[:-1], first.lengths)] = first.ids
    ids[ranges(offsets[:-1] + first.lengths, second.lengths)] = second.ids
    masks = [each.valid for each in (first, second) if each.valid is not None]
    valid = np.logical_and.reduce(masks) if masks else None
    faults, has_nulls = [*first.faults, *second.faults], first.has_nulls or second.has_nulls
    return Pieces(offsets, ids, first.unknown + second.unknown, valid, faults, has_nulls)


def _shared_lengths(first: Pieces, second: Pieces) -> Indices:
    """Return for each row how many ids both start with."""
    shared = np.minimum(first.lengths, second.lengths)
    ours, theirs = (each.ids[ranges(each.offsets[:-1], shared)] for each in (first, second))
    offsets, differing = offsets_from(shared), np.flatnonzero(ours != theirs)
    rows = parents_of(offsets)[differing]
    np.minimum.at(shared, rows, differing - offsets[rows])
    return shared
