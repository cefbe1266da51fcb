"""The report's sample records, with tokens, transcripts and thumbnails."""

import base64
import functools
import io
from importlib.util import find_spec
from itertools import islice
from typing import Any

import numpy as np

from recordmill.transforms.records.display import Tokens, brief, image_kind, is_textual, parse_record, runs
from recordmill.transforms.report.charts import colour
from recordmill.transforms.report.markup import Content, Html, note, tag
from recordmill.transforms.report.version import ReportedVersion
from recordmill.transforms.text.files import load_vocabulary
from recordmill.transforms.text.transcripts import Transcript, transcripts

_RECORDS, _FEATURES, _TOKENS, _THUMBNAILS = 6, 30, 60, 12
_THUMBNAIL_SIDE, _MOST_PIXELS = 160, 2_000_000


def sample_records(version: ReportedVersion) -> Content:
    features = version.manifest.all_features
    shown, splits = dict(islice(features.items(), _FEATURES)), version.compared
    each = max(_RECORDS // max(len(splits), 1), 1)
    thumbnails = max(_THUMBNAILS // max(each * len(splits), 1), 1) if find_spec("PIL") else 0
    cards, vocabulary_of, has_texts = [], functools.partial(load_vocabulary, version.folder), False
    for index, (split, _) in splits.items():
        for place, payload in enumerate(islice(version.payloads(split), each), 1):
            rows, room, record = [], thumbnails, parse_record(payload, shown)
            texts = {text.feature: text for text in transcripts(record, shown, vocabulary_of)}
            has_texts |= bool(texts)
            for name, value in record.items():
                pictures = [_thumbnail(image) for image in _images(value)[:room]]
                room -= len(pictures)
                tokens = version.tokens(features[name].vocabulary)
                text = _transcript(texts[name]) if name in texts else _value(value, tokens)
                rows.append(
                    (tag("dt", name), tag("dd", tag("div.pictures", pictures) if any(pictures) else None, text))
                )
            title = tag("h3", tag(f"i.dot.{colour(index)}"), split, tag("small", f"record {place}"))
            cards.append(tag("article", title, tag("dl", rows)))
    if not cards:
        return note("The first records are too large to show here; recordmill head prints them.") if splits else None
    cut = note(f"The first {_FEATURES} of {len(features):,} features.") if len(features) > _FEATURES else None
    return tag("div.cards" + ".wide" * has_texts, cards), cut


def _transcript(transcript: Transcript) -> Content:
    parts = [
        tag(("mark" if stretch.trained else "span") + ".more" * stretch.is_remark, stretch.text)
        for stretch in transcript.stretches
    ]
    return tag("div.transcript", parts), note(transcript.summary)


def _value(value: Any, tokens: Tokens | None) -> Content:
    if not (tokens and isinstance(value, np.integer | np.ndarray | list)):
        return tag("span.value", brief(value, 300 if is_textual(value) else 120))
    steps = value[: 20 * _TOKENS] if isinstance(value, list) else [value]
    ids = np.concatenate([np.zeros(0, np.int64), *(np.ravel(step)[: 20 * _TOKENS] for step in steps)])
    if ids.dtype.kind != "i" or not len(ids):
        return tag("span.value", brief(value, 120))
    found = list(islice(runs(ids[: 20 * _TOKENS]), _TOKENS))
    chips = [
        tag("span.token", (tokens(int(index)) or "")[:40], tag("small", str(index), f" ×{count}" * (count > 1)))
        for index, count in found
    ]
    more = sum(map(np.size, value)) if isinstance(value, list) else np.size(value)
    more -= sum(count for _, count in found)
    return tag("div.tokens", chips, tag("span.more", f"{more:,} more") if more else None)


def _images(value: Any) -> list[bytes]:
    items = value[:_THUMBNAILS] if isinstance(value, list | np.ndarray) else [value]
    return [item for item in items if isinstance(item, bytes) and image_kind(item)]


def _thumbnail(content: bytes) -> Html | None:
    from PIL import Image

    output = io.BytesIO()
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=["JPEG", "PNG"])
        width, height = image.size
        image.draft("RGB", (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        if image.width * image.height > _MOST_PIXELS:
            return None
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        image.convert("RGB").save(output, "JPEG", quality=75)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None  # Bytes that merely start as an image does.
    source = f"data:image/jpeg;base64,{base64.b64encode(output.getvalue()).decode()}"
    return tag("img", src=source, alt=f"An image of {width} by {height} pixels", title=f"{width} × {height}")
