"""Make the texts of a batch of chats. Plain chats are assembled from fixed layouts, and the others are rendered."""

import functools
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import (
    STRING,
    Indices,
    Mask,
    data_of,
    mask_of,
    offsets_from,
    offsets_of,
    ranges,
    sums_of,
    take,
    text_array,
)
from recordmill.transforms.text.chat.fixed_layouts import FixedLayout
from recordmill.transforms.text.chat.plain_chats import PlainChats, Roles, find_plain_chats
from recordmill.transforms.text.chat.rendering import RenderOptions, find_layouts_in_helper, render_in_helper

MIN_CHATS = 4
"""Finding a layout pays only if this many chats of a batch have its roles."""
_MAX_LAYOUTS = 1024


@dataclass(frozen=True)
class ChatTexts:
    """The texts of a batch. A null or rejected chat has empty text."""

    texts: pa.Array
    trained: Indices
    """Each trained span, as (row, start byte, end byte)."""
    problems: dict[Reason, dict[int, str]]
    """The message for each rejected row, by reason."""


def chat_texts(columns: Sequence[pa.Array], tools: pa.Array | None, options: RenderOptions) -> ChatTexts:
    """Return each row's text. `columns` are the messages, or a prompt and a completion."""
    count = len(columns[0])
    tools = pa.nulls(count) if tools is None else tools
    rows, texts, trained = np.zeros(0, np.int64), pa.array([], STRING), np.zeros((0, 3), np.int64)
    may_assemble = count >= MIN_CHATS and not (options.before_0_3 or options.text_options)
    if may_assemble and (chats := find_plain_chats(columns, tools)):
        layouts = _layout_cache(repr(options)).layouts_for(chats, options)
        if len(chosen := np.flatnonzero(_follow_layouts(chats, layouts, options))):
            rows, (texts, trained) = chats.rows[chosen], _assemble(chats, chosen, layouts)
            if len(rows) == count:
                return ChatTexts(texts, trained, {})
    others = np.delete(np.arange(count), rows)
    rendered = render_in_helper(others, columns, tools, options)
    texts = take(pa.concat_arrays([texts, pa.array(rendered.texts, STRING)]), np.argsort(np.append(rows, others)))
    trained = np.concatenate([trained, np.array(rendered.trained, np.int64).reshape(-1, 3)])
    return ChatTexts(texts, trained, rendered.problems)


class _LayoutCache:
    """The layouts of one step. A chat gets the same text with or without one, so the cache affects only speed."""

    def __init__(self) -> None:
        self._layouts: dict[Roles, FixedLayout | None] = {}
        self._lock = threading.Lock()

    def layouts_for(self, chats: PlainChats, options: RenderOptions) -> list[FixedLayout | None]:
        """Return the layout of each group of chats, or None if it has none or is too small."""
        sizes = np.bincount(chats.groups).tolist()
        with self._lock:  # A second thread would start another helper process to find the same layouts.
            if len(self._layouts) > _MAX_LAYOUTS:
                self._layouts.clear()
            common = [roles for roles, size in zip(chats.roles, sizes, strict=True) if size >= MIN_CHATS]
            if new := [roles for roles in common if roles not in self._layouts]:
                self._layouts.update(zip(new, find_layouts_in_helper(new, options), strict=True))
            return list(map(self._layouts.get, chats.roles))


@functools.lru_cache(maxsize=8)
def _layout_cache(options: str) -> _LayoutCache:
    return _LayoutCache()


if hasattr(os, "register_at_fork"):  # Another thread may hold a lock.
    os.register_at_fork(after_in_child=_layout_cache.cache_clear)


def _follow_layouts(chats: PlainChats, layouts: list[FixedLayout | None], options: RenderOptions) -> Mask:
    """Return which chats have a layout, and no content that it excludes or that has a forbidden token."""
    follows: Mask = np.array([layout is not None for layout in layouts])[chats.groups]
    if follows.any():
        patterns = {pattern for layout in layouts if layout for pattern in layout.excluded}
        for pattern in patterns.union(filter(None, [options.forbidden_pattern])):
            follows &= sums_of(mask_of(pc.match_substring_regex(chats.contents, pattern)), chats.offsets) == 0
    return follows


def _assemble(chats: PlainChats, chosen: Indices, layouts: list[FixedLayout | None]) -> tuple[pa.Array, Indices]:
    """Return the texts of the `chosen` chats, and their trained spans."""
    groups, firsts, counts = chats.groups[chosen], chats.offsets[chosen], np.diff(chats.offsets)[chosen]
    gaps, edges = [each.gaps if each else [] for each in layouts], [each.edges if each else [] for each in layouts]

    # A chat's pieces are its gaps and its contents by turns, and then one more gap.
    bounds = offsets_from(2 * counts + 1)
    pieces = ranges(_starts_of(gaps)[groups] + len(chats.contents), counts + 1)
    pieces = np.insert(pieces, ranges(offsets_from(counts + 1)[:-1] + 1, counts), ranges(firsts, counts))
    joined = take(pa.concat_arrays([chats.contents, pa.array([gap for each in gaps for gap in each], STRING)]), pieces)
    texts = text_array(offsets_of(joined)[bounds], data_of(joined))

    edge_counts = np.array(list(map(len, edges)))[groups]
    table = np.array([edge for each in edges for edge in each], np.int64).reshape(-1, 2)
    contents_before, other_bytes = table[ranges(_starts_of(edges)[groups], edge_counts)].T
    first, content_offsets = np.repeat(firsts, edge_counts), offsets_of(chats.contents)
    places = other_bytes + content_offsets[first + contents_before] - content_offsets[first]
    return texts, np.column_stack([np.repeat(chats.rows[chosen], edge_counts // 2), places.reshape(-1, 2)])


def _starts_of(lists: Sequence[Sequence[object]]) -> Indices:
    """Return where each list starts once they are joined."""
    return offsets_from(np.array(list(map(len, lists))))[:-1]
