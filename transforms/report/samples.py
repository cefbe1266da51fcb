"""The report's sample records, with tokens, transcripts and thumbnails."""

import base64
import functools
import io
from importlib.util import find_spec
from itertools import islice
from typing import Any

import numpy as np

from recordmill.transforms.records.decode.single import parse_record
from recordmill.transforms.records.formatting import TokenLookup, brief, collapse_runs, image_kind, is_textual
from recordmill.transforms.report.charts import split_class
from recordmill.transforms.report.markup import Content, Html, caption, tag
from recordmill.transforms.report.version import ReportedVersion
from recordmill.transforms.text.transcripts import Transcript, make_transcripts
from recordmill.transforms.text.vocabulary_files import load_vocabulary

_RECORDS, _FEATURES, _TOKENS, _THUMBNAILS = 6, 30, 60, 12
_THUMBNAIL_SIDE, _MAX_PIXELS = 160, 2_000_000


def sample_records(version: ReportedVersion) -> Content:
    """Return a card for each of the first few records of each split."""
    features = version.manifest.all_features
    shown, splits = dict(islice(features.items(), _FEATURES)), version.compared
    per_split = max(_RECORDS // max(len(splits), 1), 1)
    thumbnails = max(_THUMBNAILS // max(per_split * len(splits), 1), 1) if find_spec("PIL") else 0
    vocabulary_of = functools.partial(load_vocabulary, version.folder)
    cards, has_texts = [], False
    for index, (split, _) in splits.items():
        for number, payload in enumerate(islice(version.first_records(split), per_split), 1):
            record = parse_record(payload, shown)
            rows, images_left = [], thumbnails
            texts = {text.feature: text for text in make_transcripts(record, shown, vocabulary_of)}
            has_texts |= bool(texts)
            for name, value in record.items():
                pictures = [_thumbnail(image) for image in _images_in(value)[:images_left]]
                images_left -= len(pictures)
                tokens = version.tokens(features[name].vocabulary)
                text = _render_transcript(texts[name]) if name in texts else _render_value(value, tokens)
                gallery = tag("div.pictures", pictures) if any(pictures) else None
                rows.append((tag("dt", name), tag("dd", gallery, text)))
            title = tag("h3", tag(f"i.dot.{split_class(index)}"), split, tag("small", f"record {number}"))
            cards.append(tag("article", title, tag("dl", rows)))
    if not cards:
        return caption("The first records are too large to show here; recordmill head prints them.") if splits else None
    cut = caption(f"The first {_FEATURES} of {len(features):,} features.") if len(features) > _FEATURES else None
    return tag("div.cards" + ".wide" * has_texts, cards), cut


def _render_transcript(transcript: Transcript) -> Content:
    spans = [
        tag(("mark" if segment.trained else "span") + ".more" * segment.is_elision, segment.text)
        for segment in transcript.segments
    ]
    return tag("div.transcript", spans), caption(transcript.summary)


def _render_value(value: Any, tokens: TokenLookup | None) -> Content:
    """Show a value briefly or, if it holds ids and `tokens` names them, as a row of tokens."""
    if not (tokens and isinstance(value, np.integer | np.ndarray | list)):
        return tag("span.value", brief(value, 300 if is_textual(value) else 120))
    steps = value[: 20 * _TOKENS] if isinstance(value, list) else [value]
    ids = np.concatenate([np.zeros(0, np.int64), *(np.ravel(step)[: 20 * _TOKENS] for step in steps)])
    if ids.dtype.kind != "i" or not len(ids):
        return tag("span.value", brief(value, 120))
    found = list(islice(collapse_runs(ids[: 20 * _TOKENS]), _TOKENS))
    chips = [
        tag("span.token", (tokens(int(index)) or "")[:40], tag("small", str(index), f" ×{count}" * (count > 1)))
        for index, count in found
    ]
    more = sum(map(np.size, value)) if isinstance(value, list) else np.size(value)
    more -= sum(count for _, count in found)
    return tag("div.tokens", chips, tag("span.more", f"{more:,} more") if more else None)


def _images_in(value: Any) -> list[bytes]:
    items = value[:_THUMBNAILS] if isinstance(value, list | np.ndarray) else [value]
    return [item for item in items if isinstance(item, bytes) and image_kind(item)]


def _thumbnail(content: bytes) -> Html | None:
    """Return an inline JPEG thumbnail, or None if the image is too large or cannot be decoded."""
    from PIL import Image

    output = io.BytesIO()
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=["JPEG", "PNG"])
        width, height = image.size
        image.draft("RGB", (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        if image.width * image.height > _MAX_PIXELS:
            return None
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        image.convert("RGB").save(output, "JPEG", quality=75)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None  # The bytes only start like an image.
    source = f"data:image/jpeg;base64,{base64.b64encode(output.getvalue()).decode()}"
    return tag("img", src=source, alt=f"An image of {width} by {height} pixels", title=f"{width} × {height}")
